// Hands out tiles by the sizes alone, each with its keys in the same number of parts. The tiles of a band of batch points
// go together, so that their keys stay in the L2. Later rows tend to have more keys. So the last band starts with them,
// every other band runs backwards, and so does every other wave. A key's gradient has its longest rows first.
template <class Op, class Config> struct ChainWaves {
  using Walk = ChainTiles<Op, Config>;
  u32 before = 0, own = block_index();

  OW_FN bool next(const Args& args, typename Walk::Job& job) {
    const u32 batches = Op::batches(args), band = Op::band(args), parts = Op::parts(args), tiles = Walk::run_count(args, Config::ROWS);
    const u32 item = before + own;
    if (item >= uniform(batches * tiles * parts)) {
      if (item == 0) wait_for_previous_kernel();
      return false;
    }
    before += block_count(), own = block_count() - 1 - own;
    const u32 part = item / (batches * tiles), whole = item - part * batches * tiles, own_band = whole / (band * tiles);
    const u32 width = minimum(band, batches - own_band * band), within = whole - own_band * band * tiles;
    const u32 place = within / width, tile = ((batches - 1) / band - own_band) % 2 ? place : tiles - 1 - place;
    const int batch = own_band * band + within % width;
    if (batch >= 0) wait_for_previous_kernel();  // the test keeps the divisions ahead of the wait
    const auto rows = Walk::run_of(args, starts_long(args) ? tiles - 1 - tile : tile, Config::ROWS);
    job = {batch, rows, parts > 1 ? int((batch * parts + part) * Op::rows(args) + rows.first) : Walk::WHOLE, part, part + 1, parts};
    return true;
  }

  OW_FN static bool starts_long(const Args& args) {
    if constexpr (Op::SOFTMAX || Op::SEGMENTED || Op::HAS_PROLOGUE || Config::THREADS == 1) return false;
    else {
      const auto tile = Op::tile(args, 0, 0);
      const auto first = Op::row(args, tile, 0, tile.live), last = Op::row(args, tile, Op::rows(args) - 1, tile.live);
      return i64(first.last) - first.first > i64(last.last) - last.first;
    }
  }
};

template <class Op, class Config> struct ChainPieces;

// Calls body(turn) for a block's turns. Whole warps call this. Where they are more than one, all have the same turns.
// draw(counter) counts once for all of them, and one of their threads `is_first`.
template <class Op, class Config, class Draw, class Body> OW_FN void for_each_turn(const Args& args, bool is_first, Draw draw, Body body) {
  using Walk = ChainTiles<Op, Config>;
  auto take_all = [&](auto next) {
#pragma unroll 1
    for (typename Walk::Job job; next(job);)
      if (job.rows.first < job.rows.last || Op::HAS_PROLOGUE) body(Walk::turn_of(args, job));
  };
  ChainWaves<Op, Config> waves;
  if constexpr (Op::MAY_POUR) {
    const bool pours = Op::SEGMENTED || Op::pourers(args) > 0;
    ChainPieces<Op, Config> pieces;
    if (pours) pieces.start(args, is_first);
    take_all([&](auto& job) { return pours ? pieces.next(args, job, is_first, draw) : waves.next(args, job); });
  } else take_all([&](auto& job) { return waves.next(args, job); });
}
