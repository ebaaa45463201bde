// Merges the tiles that `ChainPieces` has cut. Each part has SPREAD blocks, and all of a tile's blocks share its
// vectors, so that each reads the same amount however many parts there are.
template <class Op, class Config> struct ChainJoin {
  using Lots = ChainLots<Op, Config>;
  static constexpr int THREADS = Config::THREADS, SPREAD = Config::SPREAD, VECTORS = ChainShare<Op>::VECTORS;
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    const int members = Lots::members(args);
    wait_for_previous_kernel();
    for (int at = block_index(); at < 2 * Op::pourers(args) * SPREAD; at += block_count()) {
      const auto entry = Lots::entries(args)[at / SPREAD];
      if (entry.rows == 0) continue;
      const auto tile = Op::tile(args, entry.batch, entry.segment);
      auto piece_of = [&](u32 position) { return int(u64(position) * entry.pieces / entry.length); };
      const int first_piece = piece_of(entry.position), parts = piece_of(entry.position + entry.weight - 1) - first_piece + 1;
      const int ticket = at / SPREAD / 2, own = ticket / members - first_piece, first_ticket = ticket - own * members;
      const int points = entry.rows * VECTORS, each = ceil_div(points, parts * SPREAD);
      const int begin = (own * SPREAD + at % SPREAD) * each, end = minimum(begin + each, points);
      const int team = merging_team(parts, each, THREADS);
      for (int first = begin; first < end; first += THREADS / team) {
        const int wanted = first + thread_index() / team, point = minimum(wanted, end - 1);
        const int i = point / VECTORS, place = point % VECTORS * Op::WIDTH;
        auto share = merged<Op>(args, parts, team, place, [&](int part) { return Lots::record(args, 2 * (first_ticket + part * members) + (part == 0)) + i; });
        const auto row = Op::row(args, tile, entry.first_row + i, tile.live);
        if (thread_index() % team == 0 && wanted < end && row.live) share.finish(args, tile, row, place);
      }
    }
  }
};
