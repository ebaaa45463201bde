// Fills the ring with operands that lie across their depth and that TMA cannot bring, such as the rows of one key. Eight
// loaders copy a depth's line of each panel by cp.async.
template <class Op, class Config> struct LineCopies {
  using Slabs = Ring<Op, Config>;
  using Tile = typename Op::Tile;
  static constexpr int DEPTH = Config::DEPTH, AT_ONCE = Slabs::LOADERS / 8, TURNS = (DEPTH + AT_ONCE - 1) / AT_ONCE;
  struct Items { int at[TURNS]; };

  // They are loaded a slab ahead, and brought to the L1 before that, or each slab would wait for the L2.
  OW_FN static Items items_from(const Args& args, const Tile& tile, int first) {
    Items items;
    const int* const sorted = Op::items(args, tile);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int k = first + turn * AT_ONCE;
      items.at[turn] = k >= tile.depth ? -1 : Op::SORTED_DEPTH ? sorted[k] : k;
    }
    if (const int k = first + 2 * DEPTH + first % 16 * 8; Op::SORTED_DEPTH && k < tile.depth) asm volatile("prefetch.global.L1 [%0];" :: "l"(sorted + k));
    return items;
  }

  template <int PANELS> OW_FN static void copy(u32 to, Source<typename Op::Operand> line) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) copy_or_zero(to + panel * DEPTH * 128, line.at + 64 * panel, line.count > 64 * panel);
  }

  OW_FN static void load(const Args& args, const TensorMaps& maps, Slabs& ring, int first_row, const Tile& tile, int base, u32 loader) {
    const int place = loader % 8 * 8, first_line = loader / 8;
    Items next = items_from(args, tile, Slabs::first_slab(tile) * DEPTH + first_line);
    u32 places[2];  // in a panel, for the first two turns, after which the swizzle repeats
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      const u32 line = turn * AT_ONCE + first_line;
      pin(places[turn] = line * 128 + (loader % 8 ^ line % 8) * 16);
    }
    ring.for_each_slab(tile, [&](typename Slabs::Stage& stage, int k) {
      const Items items = next;
      next = items_from(args, tile, k + DEPTH + first_line);
      ring.signals.empty[ring.current].wait(ring.parity ^ 1);
      if (loader == 0) ring.copy_right(args, maps, ring.current, tile, base, k), ring.copy_left(args, maps, stage, first_row, tile, k);
      const u32 left = shared_address(stage.left.lines), right = shared_address(stage.right.lines);
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        const int line = turn * AT_ONCE + first_line, at = places[turn % 2] + turn / 2 * 2 * AT_ONCE * 128;
        if ((turn + 1) * AT_ONCE > DEPTH && line >= DEPTH) break;
        if constexpr (!Config::RIGHT_BOXED) copy<Slabs::Right::PANELS>(right + at, Op::right_line(args, tile, items.at[turn], base + place));
        if constexpr (!Config::LEFT_BOXED)
          if (Config::ROWS >= 64 || place < Config::ROWS) copy<Slabs::Left::PANELS>(left + at, Op::left_line(args, tile, items.at[turn], first_row + place));
      }
      ring.signals.full[ring.current].arrive_after_copies();
    });
  }
};
