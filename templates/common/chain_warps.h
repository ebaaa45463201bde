// A chain on matrix steps. The left operand stays in registers, and slabs of KEYS keys pass through a ring in shared
// memory. A warp takes 16 rows and its share of each slab; KEY_WARPS warps with the same rows merge at the end.
// Where registers are few, COLUMN_WARPS warps each find the same weights and take a part of the values' columns.
template <class Op, class Config> struct ChainWarps {
  using T = typename Op::Operand;
  using Walk = ChainTiles<Op, Config>;
  using Share = ChainShare<Op>;
  using Rows = ChainRows<Op, Config>;
  using Turn = typename Walk::Turn;
  static constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS, STAGES = Config::STAGES, THREADS = Config::THREADS;
  static constexpr int KEY_WARPS = Config::KEY_WARPS, OWN = KEYS / KEY_WARPS, ALIGN = 16 / sizeof(T);
  static constexpr int DEPTH = (Op::DEPTH + 31) / 32 * 32, COLUMNS = (Op::COLUMNS + 15) / 16 * 16, PITCH = COLUMNS + 8;
  static constexpr int COLUMN_WARPS = Config::COLUMN_WARPS, OWN_COLUMNS = COLUMNS / COLUMN_WARPS;
  static constexpr bool HOLDS_LEFT = COLUMN_WARPS == 1;
  struct Stage {
    alignas(16) T rights[KEYS * DEPTH], values[KEYS * PITCH];
    // Two neighbouring keys must fill all banks.
    OW_FN T* right(int key, int place) { return rights + key * DEPTH + (DEPTH % 64 ? place : place ^ key % 2 * 32); }
  };
  struct Results { alignas(16) float sums[KEY_WARPS][ROWS][PITCH]; float top[KEY_WARPS][ROWS], total[KEY_WARPS][ROWS]; };
  union Shared { Stage stages[STAGES]; Results results; };

  OW_FN static void run(const Args& args, Shared& shared) {
    Walk::for_each(args, [&](const Turn& turn) { run_turn(args, shared, turn); });
  }

  OW_FN static void run_turn(const Args& args, Shared& shared, const Turn& turn) {
    int filled = 0;
    auto fill_next = [&] {
      if (filled < turn.slabs) fill(args, turn, shared.stages[filled % STAGES], turn.key(filled));
      commit_copies();
      ++filled;
    };
    if constexpr (Op::HAS_PROLOGUE) {
      const int written = turn.slabs ? Op::first_written_key(args, turn.tile) : 0;
#pragma unroll 1
      while (filled < minimum(STAGES - 1, turn.slabs) && turn.key(filled + 1) <= written) fill_next();
      if (turn.runs_prologue()) Op::prologue(args, turn.batch);
      barrier();
    }
    if (!turn.tile.live) return;
#pragma unroll 1
    while (filled < STAGES - 1) fill_next();

    const int own_row = warp_index() / COLUMN_WARPS / KEY_WARPS * 16 + lane_index() / 4, key_warp = warp_index() / COLUMN_WARPS % KEY_WARPS;
    const int first_column = warp_index() % COLUMN_WARPS * OWN_COLUMNS;
    Rows rows(args, turn, own_row);
    auto fetch_left = [&](int half, int run) { return Op::left(args, turn.tile, rows.row[half], run * 32 + lane_index() % 4 * 8); };
    Pack<T, 8> left[2][DEPTH / 32];
#pragma unroll
    for (int i = 0; i < DEPTH / 16 * HOLDS_LEFT; ++i) left[i % 2][i / 2] = fetch_left(i % 2, i / 2);
    float sums[OWN_COLUMNS / 2] = {};
#pragma unroll 1
    for (int slab = 0; slab < turn.slabs; ++slab) {
      if constexpr (STAGES > 1) wait_for_copies<STAGES - 2>();
      barrier();
      fill_next();
      if constexpr (STAGES == 1) wait_for_copies<0>(), barrier();
      float dots[OWN / 2] = {};
      if constexpr (HOLDS_LEFT) {
#pragma unroll
        for (int run = 0; run < DEPTH / 32; ++run) add_dots(shared.stages[slab % STAGES], key_warp * OWN, run, left[0][run], left[1][run], dots);
      } else {
#pragma unroll 1
        for (int run = 0; run < DEPTH / 32; ++run) add_dots(shared.stages[slab % STAGES], key_warp * OWN, run, fetch_left(0, run), fetch_left(1, run), dots);
      }
      rows.weigh(args, turn, slab, key_warp * OWN, dots);
      rows.rescale(sums);
      add_values(shared.stages[slab % STAGES], key_warp * OWN, first_column, dots, sums);
    }
    rows.share_totals();
    barrier();  // the results take the ring's memory
#pragma unroll
    for (int i = 0; i < OWN_COLUMNS / 2; ++i) shared.results.sums[key_warp][own_row + i / 2 % 2 * 8][first_column + i / 4 * 8 + lane_index() % 4 * 2 + i % 2] = sums[i];
    if (lane_index() % 4 == 0 && first_column == 0)
#pragma unroll
      for (int h = 0; h < 2; ++h) shared.results.top[key_warp][own_row + 8 * h] = rows.top[h], shared.results.total[key_warp][own_row + 8 * h] = rows.total[h];
    barrier();
    deliver(args, shared.results, turn);
    barrier();
  }

  // Calls body(key in the slab, place) for this thread's vectors of 8.
  template <int LENGTH, class Body> OW_FN static void for_own_vectors(Body body) {
    constexpr u32 VECTORS = KEYS * LENGTH / 8;
#pragma unroll {{ 8 if target.has_tensor_cores else 1 }}
    for (u32 first = 0; first < VECTORS; first += THREADS)
      if (const u32 at = first + thread_index(); VECTORS % THREADS == 0 || at < VECTORS) body(at / (LENGTH / 8), at % (LENGTH / 8) * 8);
  }

  OW_FN static void fill(const Args& args, const Turn& turn, Stage& stage, int first) {
    for_own_vectors<DEPTH>([&](int i, int place) {
      if constexpr (Op::RIGHT_COPIES) copy_async<Config::READS_KEYS_ONCE>(stage.right(i, place), Op::right_source(args, turn.tile, first + i, turn.uses(first + i), place));
      else store<ALIGN>(stage.right(i, place), Op::right(args, turn.tile, first + i, turn.uses(first + i), place));
    });
    for_own_vectors<COLUMNS>([&](int i, int place) {
      T* const to = stage.values + i * PITCH + place;
      if constexpr (Op::VALUE_COPIES) copy_async<Config::READS_KEYS_ONCE>(to, Op::value_source(args, turn.tile, first + i, turn.uses(first + i), place));
      else store<ALIGN>(to, Op::value(args, turn.tile, first + i, turn.uses(first + i), place));
    });
  }

  template <int N> OW_FN static auto& four(float (&all)[N], int block) { return *reinterpret_cast<float(*)[4]>(all + 4 * block); }

  // A lane takes 8 consecutive depths of both operands, for two steps.
  OW_FN static void add_dots(Stage& stage, int first, int run, const Pack<T, 8>& top, const Pack<T, 8>& bottom, float (&dots)[OWN / 2]) {
#pragma unroll
    for (int block = 0; block < OWN / 8; ++block) {
      const auto right = load<8, ALIGN>(stage.right(first + 8 * block + lane_index() / 4, 32 * run + lane_index() % 4 * 8));
      matrix_step(four(dots, block), pairs<0, 1>(top), pairs<0, 1>(bottom), pairs<0, 1>(right));
      matrix_step(four(dots, block), pairs<2, 3>(top), pairs<2, 3>(bottom), pairs<2, 3>(right));
    }
  }

  OW_FN static void add_values(const Stage& stage, int first, int first_column, const float (&weights)[OWN / 2], float (&sums)[OWN_COLUMNS / 2]) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < OWN / 16; ++step) {
      Pack<float, 8> wide{};
#pragma unroll
      for (int i = 0; i < 8; ++i) wide.set(i, weights[8 * step + i]);
      const Pack<T, 8> own = narrow<T>(wide);
#pragma unroll
      for (int j = 0; j < OWN_COLUMNS / 16; ++j) {
        const int corner = (first + 16 * step) * PITCH + first_column + 16 * j;
        Pack<T, 8> values{};
        if constexpr (sizeof(T) == 2) values = load_fragments<true>(stage.values, corner + lane % 16 * PITCH + lane / 16 * 8);
        else
#pragma unroll
          for (int i = 0; i < 8; ++i) values.set(i, stage.values[corner + (i % 4 / 2 * 8 + lane % 4 * 2 + i % 2) * PITCH + i / 4 * 8 + lane / 4]);
        matrix_step(four(sums, 2 * j), pairs<0, 2>(own), pairs<1, 3>(own), pairs<0, 1>(values));
        matrix_step(four(sums, 2 * j + 1), pairs<0, 2>(own), pairs<1, 3>(own), pairs<2, 3>(values));
      }
    }
  }

  OW_FN static void deliver(const Args& args, const Results& results, const Turn& turn) {
    const u32 count = minimum(ROWS, Op::rows(args) - turn.first_row) * Share::VECTORS;
#pragma unroll 1
    for (u32 at = thread_index(); at < count; at += THREADS) {
      const int i = at / Share::VECTORS, place = at % Share::VECTORS * 8;
      const auto row = Walk::row(args, turn, i);
      if (!row.live) continue;
      Share share;
#pragma unroll
      for (int warp = 0; warp < KEY_WARPS; ++warp)
        share.absorb({results.top[warp][i], results.total[warp][i], load<8, 4>(&results.sums[warp][i][place])});
      Walk::deliver(args, turn, i, row, place, share);
    }
  }
};
