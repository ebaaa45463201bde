// One warp has the copy engine bring a chain's slabs. Where keys lie in pages a slab has several boxes, and each has a lane.
template <class Op, class Config> struct ChainBoxCopier {
  using Walk = ChainTiles<Op, Config>;
  using Turn = typename Walk::Turn;
  static constexpr int KEYS = Config::KEYS, STAGES = Config::STAGES, COLUMNS = Config::COLUMNS, BOXES = KEYS / Config::BOX_LINES;
  static constexpr int WRITERS = 1;
  u32 landings = 0;

  OW_FN static int own_line() { return BOXES > 1 ? lane_index() * Config::BOX_LINES : 0; }
  template <class Slab, class At> OW_FN static void copy(Slab& slab, const TensorMap& map, At corner, Signal& signal) {
    warp_barrier();  // all lanes have seen the stage empty before it can fill and empty again
    if (lane_index() == 0) signal.arrive_expecting(sizeof(slab));
    warp_barrier();
    if (lane_index() < BOXES)
#pragma unroll
      for (auto& panel : slab.lines) copy_box<false>(panel[own_line()], map, corner, signal, cache_policy<false>()), corner.at[0] += 64;
    warp_barrier();
  }

  // Brings the keys of that slab and the values of the one that lags, where the turn has them.
  template <class Feed> OW_FN void step(const Args& args, const ChainMaps& maps, Feed& feed, const Turn& turn, int slab, u32 use, bool takes_rights, bool takes_values) {
    if (!Config::VALUES_ARE_KEYS && takes_rights && slab < turn.slabs) {
      const auto corner = Op::right_corner(args, turn.tile_at(slab), turn.key(slab) + own_line(), 0);  // a page's number comes during the wait
      copy(feed.buffers.slabs.rights[use % STAGES], maps.right, corner, feed.notes.right.claim(use));
    }
    if (slab == (Feed::LAG ? 0 : turn.slabs) || !takes_values) return;
    slab -= Feed::LAG, use -= Feed::LAG;
    auto& values = feed.buffers.slabs.values[use % STAGES];
    const int first = turn.key(slab);
    const auto corner = Op::value_corner(args, turn.tile_at(slab), first + own_line(), 0);
    Signal& full = feed.notes.value.claim(use);
    const bool is_whole = Op::MAY_LEAVE_GAPS ? turn.needs_no_mask(slab) : turn.any.first <= first && first + KEYS <= turn.any.last;
    copy(values, maps.value, corner, is_whole ? full : feed.notes.landed);
    if (is_whole) return;
    feed.notes.landed.wait(landings++ % 2);
    clear_unused(args, turn, first, values);
    publish_to_async_units(), warp_barrier();
    if (lane_index() == 0) full.arrive();
  }

  // Outside the keys in use a tensor may hold NaN, which a weight of 0 would not hide.
  template <class Slab> OW_FN static void clear_unused(const Args& args, const Turn& turn, int first, Slab& values) {
    const Pack<typename Op::Operand, 8> zeros{};
    const int unused = Config::START_STEP > 1 ? turn.any.first - first : 0, used = turn.any.last - first;
    auto clear = [&](int from, int to) {
#pragma unroll 1
      for (int line = from + lane_index() / 8; line < to; line += 4)
#pragma unroll
        for (int panel = 0; panel < COLUMNS / 64; ++panel) store<8>(&values.lines[panel][line][lane_index() % 8 * 8], zeros);
    };
    clear(0, unused), clear(used, KEYS);
    if constexpr (Op::MAY_LEAVE_GAPS)
#pragma unroll 1
      for (int line = maximum(unused, 0) + lane_index(); line < minimum(used, KEYS); line += 32)
        if (!Walk::uses(args, turn, first + line))
#pragma unroll 1
          for (int at = 0; at < COLUMNS; at += 8) store<8>(&values.lines[at / 64][line][at % 64], zeros);
  }
};
