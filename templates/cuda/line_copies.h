// Fills the ring with operands that lie across their depth and that TMA cannot bring, such as the rows of one key. Eight
// loaders copy a depth's line of each panel by cp.async. The loads that find the lines start a slab ahead.
template <class Op, class Config> struct LineCopies {
  using Slabs = Ring<Op, Config>;
  using Tile = typename Op::Tile;
  static constexpr int DEPTH = Config::DEPTH, AT_ONCE = Slabs::LOADERS / 8, TURNS = (DEPTH + AT_ONCE - 1) / AT_ONCE;
  struct Lines { typename Op::Line at[TURNS]; };

  OW_FN static Lines find(const Args& args, const Tile& tile, int first_depth) {
    Lines lines;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) lines.at[turn] = Op::line(args, tile, first_depth + turn * AT_ONCE);
    return lines;
  }

  OW_FN static void load(const Args& args, const TensorMaps& maps, Slabs& ring, int first_row, const Tile& tile, int base, u32 loader) {
    const int place = loader % 8 * 8, first_line = loader / 8;
    Lines next = find(args, tile, Slabs::first_slab(tile) * DEPTH + first_line);
    ring.for_each_slab(tile, [&](typename Slabs::Stage& stage, int k) {
      ring.signals.empty[ring.current].wait(ring.parity ^ 1);
      if (loader == 0) ring.copy_right(args, maps, ring.current, tile, base, k), ring.copy_left(args, maps, stage, first_row, tile, k);
      const Lines lines = next;
      next = find(args, tile, k + DEPTH + first_line);
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        const u32 line = turn * AT_ONCE + first_line, at = place ^ line % 8 * 8;
        if ((turn + 1) * AT_ONCE > DEPTH && line >= DEPTH) break;
        if constexpr (!Config::RIGHT_BOXED)
#pragma unroll
          for (int panel = 0; panel < Slabs::Right::PANELS; ++panel)
            copy_async(&stage.right.lines[panel][line][at], Op::right_source(args, tile, lines.at[turn], base + 64 * panel + place, k + line));
        if constexpr (!Config::LEFT_BOXED)
#pragma unroll
          for (int panel = 0; panel < Slabs::Left::PANELS; ++panel)
            if (Config::ROWS >= 64 || place < Config::ROWS)
              copy_async(&stage.left.lines[panel][line][at], Op::left_source(args, tile, lines.at[turn], first_row + 64 * panel + place, k + line));
      }
      ring.signals.full[ring.current].arrive_after_copies();
    });
  }
};
