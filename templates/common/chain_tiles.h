// Hands a chain's work to blocks. A turn is a tile of ROWS rows at one batch point, and one part of the keys that they use.
template <class Op, class Config> struct ChainTiles {
  using Share = ChainShare<Op>;
  static constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS, FAR = 0x7fffffff;
  struct Span { int first, last; };
  struct Turn {
    typename Op::Tile tile;
    int batch, first_row, last_row, part;  // `last_row` ends the rows that share its keys
    Span any, all;  // the keys of some row, and those of every row
    int start, slabs;
    OW_FN int key(int slab) const { return start + slab * KEYS; }
    OW_FN bool spans(int key) const { return any.first <= key && key < any.last; }
    OW_FN bool needs_no_mask(int slab) const { return all.first <= key(slab) && key(slab + 1) <= all.last; }
    // The first part of each tile runs the prologue even without keys, so that someone does.
    OW_FN bool runs_prologue() const { return part == 0 || slabs > 0; }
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

  OW_FN static float* record(const Args& args, const Turn& turn, int i) { return Share::record(args, turn.batch, turn.first_row + i, turn.part); }

  // Stores row i's result, or leaves it for `ChainMerge`.
  OW_FN static void deliver(const Args& args, const Turn& turn, int i, const typename Op::Row& row, int place, Share share) {
    if (Op::parts(args) > 1) share.write(record(args, turn, i), place);
    else share.finish(args, turn.tile, row, place);
  }

  // Later rows tend to have more keys, so they go first, and every other wave runs backwards. The tiles of a band of
  // batch points go together, so that their keys stay in the L2. The last parts are often empty. Whole warps call this.
  template <class Body> OW_FN static void for_each(const Args& args, Body body) {
    const u32 batches = Op::batches(args), band = Op::band(args), blocks = block_count();
    const u32 tiles = tile_count(args), items = uniform(batches * tiles * Op::parts(args));
    if (items == 0) wait_for_previous_kernel();
#pragma unroll 1
    for (u32 before = 0, own = block_index(); before + own < items; before += blocks, own = blocks - 1 - own) {
      const u32 part = (before + own) / (batches * tiles), whole = before + own - part * batches * tiles, first_batch = whole / (band * tiles) * band;
      const u32 width = minimum(band, batches - first_batch), within = whole - first_batch * tiles;
      const int batch = first_batch + within % width;
      if (batch >= 0) wait_for_previous_kernel();  // the test keeps the divisions ahead of the wait
      const Rows rows = rows_of(args, tiles - 1 - within / width);
      if (Op::SEGMENTED && rows.first >= rows.last) continue;
      Turn turn{Op::tile(args, batch, rows.segment), batch, rows.first, rows.last, int(part)};
      find_keys(args, turn);
      turn.slabs = uniform(turn.slabs);
      body(turn);
    }
  }

  // A segment's tiles are numbered from its first row / ROWS + its index. That needs no sum over the segments ahead of
  // it, and leaves at most one number unused behind each.
  OW_FN static u32 tile_count(const Args& args) {
    if constexpr (Op::SEGMENTED) return u32(Op::rows(args)) / ROWS + Op::segments(args);
    else return maximum<u32>(ceil_div<u32>(Op::rows(args), ROWS), Op::HAS_PROLOGUE);
  }
  struct Rows { int segment, first, last; };
  OW_FN static Rows rows_of(const Args& args, u32 tile) {
    if constexpr (Op::SEGMENTED) {
      const u32 each = Op::rows_of_a_position(args);
      const auto segment = Op::segment(args, [&](int index, u32 last) { return tile <= last * each / ROWS + index; });
      const u32 first = segment.first * each, last = segment.last * each, own = tile - (first / ROWS + segment.index);
      if (segment.index < 0 || own >= ceil_div(last - first, ROWS)) return {};
      return {segment.index, int(first + own * ROWS), int(last)};
    } else return {0, int(tile * ROWS), Op::rows(args)};
  }

  OW_FN static void find_keys(const Args& args, Turn& turn) {
    constexpr int LANES = Config::THREADS > 1 ? 32 : 1;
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
    if (any.first >= any.last) return;
    // From a multiple of KEYS, a row's slabs do not depend on the other rows. From that of a box, none crosses a page.
    const int start = any.first & -Config::START_STEP;
    const u32 length = u32(any.last) - start, slabs = ceil_div(length, KEYS);
    const u32 wanted = maximum<u32>(Op::filling_parts(args), ceil_div(length, Config::LONG_PART));
    const int each = ceil_div(slabs, minimum<u32>(wanted, Op::parts(args))), skipped = minimum<u32>(turn.part * each, slabs);
    turn.any = any, turn.all = all, turn.start = start + skipped * KEYS, turn.slabs = minimum<int>(each, slabs - skipped);
  }
};
