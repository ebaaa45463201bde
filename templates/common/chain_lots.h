// Where the data decide how many keys a tile has, work is shared out in lots. A lot's members are a stack of row tiles
// at each of GANG neighbouring batch points. They run side by side, each in a block, since they read the same keys or
// neighbouring ones. A lot's weight estimates a member's time, in slabs; any weights give right results.
template <class Op, class Config> struct ChainLots {
  using Walk = ChainTiles<Op, Config>;
  static constexpr u32 GANG = Config::GANG, TURN = Config::TURN_WEIGHT, MOST_WEIGHT = 65535;

  // A turn that has only some of its tile's keys. A ticket has two: one that goes on with a lot, and one that begins one.
  struct alignas(16) Entry {
    int batch, segment, first_row, rows;  // without rows it is unused
    u32 position, weight;  // its lot's, on the line
    u32 length, pieces;  // the line's
  };
  // In scratch: the count of tickets drawn, the entries, and then each segmented lot's weight and whether it is alone.
  OW_FN static int* counter(const Args& args) { return Op::ledger(args); }
  OW_FN static Entry* entries(const Args& args) { return reinterpret_cast<Entry*>(Op::ledger(args)) + 1; }
  OW_FN static u32* weights(const Args& args) { return reinterpret_cast<u32*>(entries(args) + 2 * Op::pourers(args)); }
  OW_FN static int record(const Args& args, u32 entry) { return entry * minimum(Walk::ROWS, Op::rows(args)); }

  OW_FN static u32 members(const Args& args) { return GANG * Op::stack(args); }
  OW_FN static u32 height(const Args& args) { return Walk::ROWS * Op::stack(args); }
  OW_FN static u32 stacks(const Args& args) { return Op::SEGMENTED ? Walk::run_count(args, height(args)) : 1; }
  OW_FN static u32 gangs(const Args& args) { return Op::batches(args) / GANG; }
  OW_FN static u32 count(const Args& args) { return gangs(args) * stacks(args); }

  // From its first row and its last. All weights together fit 31 bits.
  OW_FN static u32 weigh(const Args& args, u32 gang, const typename Walk::Rows& rows) {
    const auto tile = Op::tile(args, gang * GANG, rows.segment);
    const auto first = Op::row(args, tile, rows.first, tile.live);
    const auto last = Op::row(args, tile, rows.first + minimum<u32>(rows.last - rows.first, height(args)) - 1, tile.live);
    const u32 slabs = Walk::slabs_of({minimum(first.first, last.first), maximum(first.last, last.last)});
    return minimum(TURN + slabs, minimum(MOST_WEIGHT, Walk::FAR / count(args)));
  }

  struct Lot { u32 weight; bool is_alone; };  // if no other lot reads its keys
  OW_FN static Lot lot(const Args& args, u32 number) {
    const u32 inside = minimum(number, count(args) - 1);
    u32 word;
    if constexpr (Op::SEGMENTED) word = weights(args)[inside];
    else word = 2 * weigh(args, inside, {0, 0, Op::rows(args)}) + 1;
    return {number == inside ? word / 2 : 0, word % 2 == 1};
  }

  // With all its keys. It may have no rows.
  OW_FN static typename Walk::Job job(const Args& args, u32 lot, u32 member) {
    typename Walk::Rows rows = Walk::run_of(args, lot % stacks(args), height(args));
    rows.first += minimum<u32>(member / GANG * Walk::ROWS, rows.last - rows.first);
    return {int(lot / stacks(args) * GANG + member % GANG), rows, Walk::WHOLE, 0, 1, 1};
  }
};
