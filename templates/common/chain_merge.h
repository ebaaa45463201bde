// Merges the parts of a chain's keys in a fixed order. TEAM neighbouring lanes share the parts of one vector of a row.
template <class Op, class Config> struct ChainMerge {
  using Share = ChainShare<Op>;
  static constexpr int TEAM = Config::TEAM, TEAMS = Config::THREADS / TEAM, SLOTS = Config::SLOTS;  // a row's vectors, or a few more
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    const u32 rows = Op::rows(args), points = Op::batches(args) * rows * SLOTS;
    const int parts = Op::parts(args), member = thread_index() % TEAM;
    for (u32 first = block_index() * TEAMS; first < points; first += block_count() * TEAMS) {
      const u32 wanted = first + thread_index() / TEAM, point = minimum(wanted, points - 1);
      const int batch = point / SLOTS / rows, index = point / SLOTS % rows, place = point % SLOTS * Op::WIDTH;
      const int segment = segment_of_row(args, index);
      if (segment < 0) continue;
      const auto tile = Op::tile(args, batch, segment);
      const auto row = Op::row(args, tile, index, tile.live && (SLOTS == Share::VECTORS || place < Op::COLUMNS));
      auto read = [&](int part) { return part < parts ? Share::read(Share::record(args, batch, index, part), place) : Share{}; };
      if (row.live) wait_for_previous_kernel();  // the chain writes nothing that a tile or a row loads
      Share share;
#pragma unroll 1
      for (int part = member; row.live && part < parts; part += 2 * TEAM) {
        const Share one = read(part), next = read(part + TEAM);
        share.absorb(one), share.absorb(next);
      }
      if constexpr (TEAM > 1)
#pragma unroll
        for (int step = 1; step < TEAM; step *= 2) {
          Share other{shuffle(share.top, lane_index() ^ step), shuffle(share.total, lane_index() ^ step)};
#pragma unroll
          for (int i = 0; i < Op::WIDTH; ++i) other.sums.set(i, shuffle(share.sums[i], lane_index() ^ step));
          share.absorb(other);
        }
      if (member == 0 && wanted < points && row.live) share.finish(args, tile, row, place);
    }
    wait_for_previous_kernel();
  }

  OW_FN static int segment_of_row(const Args& args, int index) {
    if constexpr (Op::SEGMENTED) {
      const u32 position = index / Op::rows_of_a_position(args);
      const auto segment = Op::segment(args, [&](int, u32 last) { return position < last; });
      return u32(segment.first) <= position ? segment.index : -1;
    } else return 0;
  }
};
