// One vector of a row, from all parts of its keys, in a fixed order. A team of neighbouring lanes shares the parts.
template <class Op, class Record> OW_FN ChainShare<Op> merged(const Args& args, int parts, int team, int place, Record record) {
  using Share = ChainShare<Op>;
  auto read = [&](int part) { return part < parts ? Share::read(args, record(part), place) : Share{}; };
  Share share;
#pragma unroll 1
  for (int part = thread_index() & (team - 1); part < parts; part += 2 * team) {
    const Share one = read(part), next = read(part + team);
    share.absorb(one), share.absorb(next);
  }
  for (int step = 1; step < team; step *= 2) {
    Share other{shuffle(share.top, lane_index() ^ step), shuffle(share.total, lane_index() ^ step)};
#pragma unroll
    for (int i = 0; i < Op::WIDTH; ++i) other.sums.set(i, shuffle(share.sums[i], lane_index() ^ step));
    share.absorb(other);
  }
  return share;
}

// The largest that leaves each member two parts, and each of `points` a team among `threads`.
OW_FN int merging_team(int parts, u32 points, u32 threads) {
  int team = 1;
  while (team < {{ 1 if target.is_cpu else 32 }} && 2 * team < parts && points <= threads / (2 * team)) team *= 2;
  return team;
}

// Merges the parts that `ChainWaves` makes of every tile.
template <class Op, class Config> struct ChainMerge {
  static constexpr int THREADS = Config::THREADS, VECTORS = ChainShare<Op>::VECTORS;
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    const u32 rows = Op::rows(args), points = Op::batches(args) * rows * VECTORS;
    const int parts = Op::parts(args), team = merging_team(parts, points, block_count() * THREADS), teams = THREADS / team;
    for (u32 first = block_index() * teams; first < points; first += block_count() * teams) {
      const u32 wanted = first + thread_index() / team, point = minimum(wanted, points - 1);
      const int batch = point / VECTORS / rows, index = point / VECTORS % rows, place = point % VECTORS * Op::WIDTH;
      const int segment = segment_of_row(args, index);
      if (segment < 0) continue;
      const auto tile = Op::tile(args, batch, segment);
      const auto row = Op::row(args, tile, index, tile.live);
      if (row.live) wait_for_previous_kernel();  // the chain writes nothing that a tile or a row loads
      auto share = merged<Op>(args, row.live ? parts : 0, team, place, [&](int part) { return (batch * parts + part) * rows + index; });
      if (thread_index() % team == 0 && wanted < points && row.live) share.finish(args, tile, row, place);
    }
    wait_for_previous_kernel();
  }

  OW_FN static int segment_of_row(const Args& args, int index) {
    if constexpr (Op::SEGMENTED) {
      static_assert(THREADS == 1, "on a GPU, segments are poured");
      const u32 position = index / Op::rows_of_a_position(args);
      const auto segment = Op::segment(args, [&](int, u32 last) { return position < last; });
      return u32(segment.first) <= position ? segment.index : -1;
    } else return 0;
  }
};
