// A box of a tensor in shared memory, as the copy engine leaves it: panels of up to 128 bytes a line, swizzled if tall.
template <class T, int LINES, int LENGTH> struct Boxed {
  static constexpr int BYTES = LENGTH * sizeof(T) < 128 ? LENGTH * sizeof(T) : 128, PIECE = BYTES / sizeof(T);
  static constexpr int SWIZZLE = LINES >= 8 ? BYTES / 16 - 1 : 0;
  alignas(SWIZZLE ? 8 * BYTES : 128) T lines[LENGTH / PIECE][LINES][PIECE];

  template <int AXES> OW_FN void copy(const TensorMap& map, Corner<AXES> corner, Signal& signal, i64 policy) {
#pragma unroll
    for (int panel = 0; panel < LENGTH / PIECE; ++panel, corner.at[0] += PIECE) copy_box<false>(lines[panel], map, corner, signal, policy);
  }
  OW_FN const T* at(u32 line, u32 place) const {
    const u32 low = line % 16;  // lanes differ only in this, so the rest is a constant offset
    return lines[place / PIECE][line / 16 * 16] + (low * PIECE + (place % PIECE ^ (low * BYTES / 128 & SWIZZLE) * (16 / sizeof(T))));
  }
  // Reads of the words of one vector become one read.
  template <int V> OW_FN Pack<T, V> along(u32 line, u32 place) const {
    if constexpr (sizeof(T) == 4 && V == 1) {
      const auto four = load<4, 4>(at(line, place / 4 * 4));
      return {place & 2 ? (place & 1 ? four[3] : four[2]) : place & 1 ? four[1] : four[0]};
    } else return load<V, V>(at(line, place));
  }
  template <int V> OW_FN Pack<T, V> across(u32 line, u32 place) const {
    Pack<T, V> pack{};
#pragma unroll
    for (int i = 0; i < V; ++i) pack.set(i, *at(line + i, place));
    return pack;
  }
};

// The scales of a thread's two columns in each panel. Where a warp's columns share them, each lane holds one block's.
template <class Op, class Hooks, int PANELS, int WIDTH = 64> struct ColumnScales {
  int first_column, held = -1;  // those of blocks [32 held, 32 held + 32)
  float scales[PANELS];

  OW_FN int column(int panel) const { return first_column + WIDTH * panel + (WIDTH == 64 ? thread_index() % 128 / 32 * 16 : 0); }
  OW_FN void fetch(const Args& args, const typename Op::Tile& tile, u32 block) {
    if (!Op::WARPS_SHARE_SCALES || int(block / 32) == held) return;
    held = block / 32;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) scales[panel] = Hooks::column_scale(args, tile, column(panel), 32 * held + lane_index());
  }
  OW_FN Pack<float, 2> of(const Args& args, const typename Op::Tile& tile, int panel, u32 block) const {
    if constexpr (!Op::COLUMN_SCALES) return {1.f, 1.f};
    else if constexpr (Op::WARPS_SHARE_SCALES) {
      const float scale = shuffle(scales[panel], block % 32);
      return {scale, scale};
    } else {
      const int own = column(panel) + lane_index() / 4;
      return {Hooks::column_scale(args, tile, own, block), Hooks::column_scale(args, tile, own + 8, block)};
    }
  }
};

// What a thread's two columns in each panel load once for a slab, such as a block's scale. It comes a slab ahead.
template <class Hooks, int PANELS, bool DECODES> struct EarlyLoads {};
template <class Hooks, int PANELS> struct EarlyLoads<Hooks, PANELS, true> {
  typename Hooks::EarlyRaw current[PANELS][2], next[PANELS][2];

  template <class Tile> OW_FN void fetch(const Args& args, const Tile& tile, int first_column, int depth) {
#pragma unroll
    for (int i = 0; i < 2 * PANELS; ++i) {
      current[i / 2][i % 2] = next[i / 2][i % 2];
      const int column = first_column + i / 2 * 64 + thread_index() % 128 / 32 * 16 + lane_index() / 4 + i % 2 * 8;
      next[i / 2][i % 2] = Hooks::fetch_early(args, tile, column, depth);
    }
  }
};

// The main loop for narrow types. The right operand stays packed in the ring, and is decoded into the registers that the
// tensor cores read, a burst of steps while the last burst is multiplied. Or both operands are bytes that they take as they are.
template <class Op, class Config> struct NarrowProducts {
  using T = typename Op::Operand;
  using Slabs = Ring<Op, Config>;
  static constexpr int ROWS = Config::ROWS, LINE = Slabs::LINE, STEP = LINE / 4, BURST = Config::BURST;
  // Tensor cores keep about 14 bits of a sum of FP8 products, so each burst's is added in f32, with its scales if it has any.
  static constexpr bool PROMOTES = is_same<T, e4m3> || is_same<T, e5m2>, DECODES = Config::DECODES;

  template <bool TWIN, int PANELS>
  OW_FN static void multiply(const Args& args, Slabs& ring, const typename Op::Tile& tile, int base, int first_column,
                             typename Op::Total (&sums)[PANELS][ROWS / 2]) {
    static_assert(PROMOTES || Config::DEPTH / STEP / BURST % 2 == 0, "a slab must end with the second set of registers");
    u32 registers[2][PANELS][BURST][4];
    using Hooks = typename Choose<TWIN, typename Slabs::Twin, Op>::type;
    ColumnScales<Op, Hooks, PANELS> column_scales{base + first_column};
    EarlyLoads<Hooks, PANELS, DECODES> early{};
    int last = -1;
    pin(sums);
    ring.for_each_slab(tile, [&](typename Slabs::Stage& stage, int slab_depth) {
      if constexpr (Op::COLUMN_SCALES) column_scales.fetch(args, tile, slab_depth / (BURST * STEP));
      if constexpr (DECODES) {
        if (last < 0) early.fetch(args, tile, base + first_column, slab_depth);
        early.fetch(args, tile, base + first_column, slab_depth + Config::DEPTH * (slab_depth + Config::DEPTH < tile.depth));
      }
      const u32 start = PROMOTES ? uniform_address(&stage) : shared_address(&stage), left = start + bytes_between(&stage, &stage.left);
      const u32 right = start + TWIN * sizeof(stage.right) + first_column * 128;
      ring.signals.full[ring.current].wait(ring.parity);
      if constexpr (Config::LEFT_ASYNC) publish_to_async_units();
#pragma unroll
      for (int burst = 0; burst < Config::DEPTH / (BURST * STEP); ++burst) {
        const int first = burst * BURST * STEP;
        auto& own = registers[burst % 2];
        if constexpr (TWIN && DECODES) decode<Hooks>(args, tile, stage.twin, base, slab_depth, first_column, first, early.current, own);
        else if constexpr (DECODES) decode<Op>(args, tile, stage.right, base, slab_depth, first_column, first, early.current, own);
        auto start = [&](auto& into, int panel, int step) {
          const int k = first + step * STEP, adds = !PROMOTES || step > 0;
          const i64 wide = swizzled_lines(left, k / LINE * ROWS * 64 + k % LINE / STEP * 16);
          if constexpr (DECODES) narrow_step(into, own[panel][step], wide, adds, T());
          else narrow_step(into, swizzled_lines(right, (k / LINE * Slabs::COLUMNS + 64 * panel) * 64 + k % LINE / STEP * 16), wide, adds, T());
        };
        if constexpr (PROMOTES) {
          // One panel at a time, so that the sums and the burst's fit the registers. The other warpgroup fills the pauses.
#pragma unroll
          for (int panel = 0; panel < PANELS; ++panel) {
            float recent[ROWS / 2];
            begin_products();
#pragma unroll
            for (int step = 0; step < BURST; ++step) start(recent, panel, step);
            commit_products();
            const auto by_column = column_scales.of(args, tile, panel, (slab_depth + first) / (BURST * STEP));
            wait_for_products<0>();
            const bool is_last = first + BURST * STEP == Config::DEPTH && panel == PANELS - 1;
            if (is_last && !Op::ROW_SCALES) ring.release(ring.current);
            pin(recent);
#pragma unroll
            for (int i = 0; i < ROWS / 2; i += 4) {
              Pack<float, 2> by_row{1.f, 1.f};
              if constexpr (Op::ROW_SCALES) by_row = load<2, 2>(&stage.row_scales[burst][2 * i + lane_index() % 4 * 2]);
#pragma unroll
              for (int j = 0; j < 4; ++j) sums[panel][i + j] += recent[i + j] * (by_row[j % 2] * by_column[j / 2]);
            }
            if (is_last && Op::ROW_SCALES) warp_barrier(), ring.release(ring.current);
          }
        } else {
          begin_products();
#pragma unroll
          for (int i = 0; i < BURST * PANELS; ++i) start(sums[i % PANELS], i % PANELS, i / PANELS);
          commit_products();
          wait_for_products<1>();
          if (first == 0 && last >= 0) ring.release(last);
        }
      }
      last = ring.current;
    });
    wait_for_products<0>();
    if (!PROMOTES && last >= 0) ring.release(last);
    pin(sums);
  }

  // A lane has a register's worth of depths, twice in each step, of columns lane / 4 and 8 further on.
  template <class Hooks, class Staged, int PANELS>
  OW_FN static void decode(const Args& args, const typename Op::Tile& tile, const Staged& staged, int base, int slab_depth,
                           int first_column, int first_depth, const typename Hooks::EarlyRaw (&early)[PANELS][2],
                           u32 (&registers)[PANELS][BURST][4]) {
#pragma unroll
    for (int i = 0; i < PANELS * BURST * 4; ++i) {
      const int panel = i / (BURST * 4), step = i / 4 % BURST;
      const int line = first_column + 64 * panel + thread_index() % 128 / 32 * 16 + lane_index() / 4 + i % 2 * 8;
      // Joined by | and not +, so that the compiler sees which lanes share a scale.
      const int place = (first_depth + step * STEP + i % 4 / 2 * (STEP / 2)) | (lane_index() & 3) * (STEP / 8);
      const auto raw = Hooks::read_right(args, tile, base + line, slab_depth | place, staged, line, place, early[panel][i % 2]);
      registers[panel][step][i % 4] = Hooks::decode_right(args, tile, base + line, slab_depth | place, raw).words[0];
    }
    pin(registers);
  }
};
