template <class Op, class Key>
OW_FN float chain_score(const Args& args, const typename Op::Tile& tile, const typename Op::Row& row, const Key& loaded, int key, bool live, float dot, float second_dot) {
  if constexpr (Op::HAS_SECOND) return Op::score(args, tile, row, loaded, key, live, dot, second_dot);
  else return Op::score(args, tile, row, loaded, key, live, dot);
}

// A turn is a tile of ROWS rows at one batch point, with all the keys that they use or with a part of those.
template <class Op, class Config> struct ChainTiles {
  using Share = ChainShare<Op>;
  static constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS, FAR = 0x7fffffff, WHOLE = -1;
  struct Span { int first, last; };
  struct Rows { int segment, first, last; };  // `last` ends the rows that share their keys
  // A turn before its keys are known. It takes their slabs from `from / of` to `to / of`, and `of` is at most 65536.
  struct Job { int batch; Rows rows; int record; u32 from, to, of; };
  struct Turn {
    typename Op::Tile tile;
    int batch, first_row, last_row;
    int record;  // its first row's in scratch, or WHOLE
    bool runs_prologue;  // the first part does even without keys, so that someone does
    Span any, all;  // the keys of some row, and those of every row
    int start, slabs;
    // With rounds, each run of KEYS keys gives a slab for every round.
    OW_FN int key(int slab) const {
      if constexpr (Op::HAS_ROUNDS) slab = slab / Op::rounds(tile);
      return start + slab * KEYS;
    }
    OW_FN typename Op::Tile tile_at(int slab) const {
      auto own = tile;
      if constexpr (Op::HAS_ROUNDS) own.round = slab % Op::rounds(tile);
      return own;
    }
    OW_FN bool spans(int key) const { return any.first <= key && key < any.last; }
    OW_FN bool needs_no_mask(int slab) const { return all.first <= key(slab) && (Op::HAS_ROUNDS ? key(slab) + KEYS : key(slab + 1)) <= all.last; }
  };

  OW_FN static typename Op::Row row(const Args& args, const Turn& turn, int i) {
    return Op::row(args, turn.tile, turn.first_row + i, turn.tile.live && i < count(args, turn));
  }
  // The rows from its first on. They may be more than it takes.
  OW_FN static int count(const Args& args, const Turn& turn) { return (Op::SEGMENTED ? turn.last_row : Op::rows(args)) - turn.first_row; }

  // Whether some row has the key. The value of any other may be NaN, which a weight of 0 would not hide.
  OW_FN static bool uses(const Args& args, const Turn& turn, int key) {
    if (!Op::MAY_LEAVE_GAPS || !turn.spans(key) || (turn.all.first <= key && key < turn.all.last)) return turn.spans(key);
    const int rows = minimum(ROWS, count(args, turn));
#pragma unroll 1
    for (int i = 0; i < rows; ++i)  // from both ends, which mostly have all keys between them
      if (const auto own = row(args, turn, i % 2 ? i / 2 : rows - 1 - i / 2); own.first <= key && key < own.last) return true;
    return false;
  }

  // Stores row i's result, or leaves it for a later kernel to merge.
  OW_FN static void deliver(const Args& args, const Turn& turn, int i, const typename Op::Row& row, int place, Share share) {
    if (turn.record == WHOLE) share.finish(args, turn.tile, row, place);
    else share.write(args, turn.record + i, place);
  }

  // Cuts the rows into runs of `height`. A segment's are numbered from its first row / height + its index. That needs no
  // sum over the segments ahead of it, and leaves at most one number unused behind each.
  OW_FN static u32 run_count(const Args& args, u32 height) {
    if constexpr (Op::SEGMENTED) return u32(Op::rows(args)) / height + Op::segments(args);
    else return maximum<u32>(ceil_div<u32>(Op::rows(args), height), Op::HAS_PROLOGUE);
  }
  struct Run : Rows { bool is_first; };
  OW_FN static Run run_of(const Args& args, u32 number, u32 height) {
    if constexpr (Op::SEGMENTED) {
      const u32 each = Op::rows_of_a_position(args);
      const auto segment = Op::segment(args, [&](int index, u32 last) { return number <= last * each / height + index; });
      const u32 first = segment.first * each, last = segment.last * each, own = number - (first / height + segment.index);
      if (segment.index < 0 || own >= ceil_div(last - first, height)) return {};
      return {Rows{segment.index, int(first + own * height), int(last)}, own == 0};
    } else return {Rows{0, int(number * height), Op::rows(args)}, number == 0};
  }

  // From a multiple of KEYS, a row's slabs do not depend on the other rows. From that of a box, none crosses a page.
  OW_FN static int start_of(Span keys) { return keys.first & -Config::START_STEP; }
  OW_FN static u32 slabs_of(Span keys) { return keys.first < keys.last ? ceil_div(u32(keys.last) - start_of(keys), KEYS) : 0; }

  // Whole warps call this.
  OW_FN static Turn turn_of(const Args& args, const Job& job) {
    constexpr int LANES = Config::THREADS > 1 ? 32 : 1;
    Turn turn{Op::tile(args, job.batch, job.rows.segment), job.batch, job.rows.first, job.rows.last, job.record};
    Span any{FAR, -FAR}, all{-FAR, FAR};
#pragma unroll 1
    for (int first = 0; first < ROWS; first += LANES) {
      const auto own = row(args, turn, first + u32(thread_index()) % LANES % ROWS);
      if (own.first < own.last) any = {minimum(any.first, own.first), maximum(any.last, own.last)};
      if (own.live) all = {maximum(all.first, own.first), minimum(all.last, own.last)};
    }
    if constexpr (LANES > 1) {
      any = {warp_minimum(any.first), -warp_minimum(-any.last)};
      all = {-warp_minimum(-all.first), warp_minimum(all.last)};
    }
    const u32 slabs = slabs_of(any), each = slabs / job.of, rest = slabs - each * job.of;
    const u32 skipped = each * job.from + rest * job.from / job.of;
    turn.any = any, turn.all = all, turn.start = start_of(any) + skipped * KEYS;
    turn.slabs = uniform(each * job.to + rest * job.to / job.of - skipped);
    if constexpr (Op::HAS_ROUNDS) turn.slabs *= Op::rounds(turn.tile);
    turn.runs_prologue = job.from == 0 || turn.slabs > 0;
    return turn;
  }
};
