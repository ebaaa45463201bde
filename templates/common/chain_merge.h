// Merges the parts of a chain's keys in a fixed order. TEAM neighbouring lanes share the parts of one vector of a row.
template <class Op, class Config> struct ChainMerge {
  using Share = ChainShare<Op>;
  static constexpr int TEAM = Config::TEAM, TEAMS = Config::THREADS / TEAM;
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    const u32 rows = Op::rows(args), points = Op::batches(args) * rows * Share::VECTORS;
    const int parts = Op::parts(args), member = thread_index() % TEAM;
    for (u32 first = block_index() * TEAMS; first < points; first += block_count() * TEAMS) {
      const u32 wanted = first + thread_index() / TEAM, point = minimum(wanted, points - 1);
      const int batch = point / Share::VECTORS / rows, index = point / Share::VECTORS % rows, place = point % Share::VECTORS * Op::WIDTH;
      const auto tile = Op::tile(args, batch);
      const auto row = Op::row(args, tile, index, tile.live);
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
};
