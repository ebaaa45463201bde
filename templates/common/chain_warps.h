// A chain on matrix steps. The left operand stays in registers, and slabs of KEYS keys pass through a ring in shared
// memory. A warp takes 16 rows and its share of each slab; KEY_WARPS warps with the same rows merge at the end.
// Where one warp's registers are too few, COLUMN_WARPS warps each take a part of the depth and of the values' columns.
template <class Op, class Config> struct ChainWarps {
  using T = typename Op::Operand;
  using Walk = ChainTiles<Op, Config>;
  using Share = ChainShare<Op>;
  using Rows = ChainRows<Op, Config, Config::KEYS / Config::KEY_WARPS>;
  using Turn = typename Walk::Turn;
  static constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS, STAGES = Config::STAGES, THREADS = Config::THREADS;
  static constexpr int KEY_WARPS = Config::KEY_WARPS, OWN = KEYS / KEY_WARPS, ALIGN = 16 / sizeof(T);
  static constexpr int DEPTH = Config::DEPTH, COLUMNS = Config::COLUMNS, PITCH = COLUMNS + 8;
  static constexpr int COLUMN_WARPS = Config::COLUMN_WARPS, OWN_COLUMNS = COLUMNS / COLUMN_WARPS;
  static constexpr int RUNS = DEPTH / 32, OWN_RUNS = (RUNS + COLUMN_WARPS - 1) / COLUMN_WARPS;
  static constexpr int SECOND_RUNS = Op::HAS_SECOND ? OWN_COLUMNS / 32 : 1;  // of one warp
  static constexpr bool SHARES = Config::VALUES_ARE_KEYS;

  using Rights = ChainSlab<typename Op::StoredRight, KEYS, DEPTH, true, SHARES>;
  using Values = typename Choose<SHARES, Rights, ChainSlab<typename Op::StoredValue, KEYS, COLUMNS, Op::HAS_SECOND, true>>::type;
  struct Apart { Rights rights; Values values; };
  union Together { Rights rights; Values values; };
  using Stage = typename Choose<SHARES, Together, Apart>::type;
  struct Slabs { Stage stages[STAGES]; };
  struct SlabsAndLeft : Slabs { alignas(16) T left[ROWS][DEPTH]; };
  using Ring = typename Choose<Config::STAGES_LEFT, SlabsAndLeft, Slabs>::type;
  struct RingWithDots : Ring { float dots[THREADS / 32][OWN / 2][32]; };
  struct Results { alignas(16) float sums[KEY_WARPS][ROWS][PITCH]; float top[KEY_WARPS][ROWS], total[KEY_WARPS][ROWS]; };
  struct Shared {
    union { typename Choose<COLUMN_WARPS == 1, Ring, RingWithDots>::type ring; Results results; };
    int ticket;
  };
  static constexpr int LINES = KEYS / (THREADS / 32);  // of a slab, that one warp copies
  struct Lines { ChainLines<typename Op::StoredRight, LINES> rights; ChainLines<typename Op::StoredValue, LINES> values; };

  OW_FN static void run(const Args& args, Shared& shared) {
    auto draw = [&](int* counter) {
      barrier();
      if (thread_index() == 0) shared.ticket = atomic_next(counter);
      barrier();
      return shared.ticket;
    };
    for_each_turn<Op, Config>(args, thread_index() == 0, draw, [&](const Turn& turn) { run_turn(args, shared, turn); });
  }

  OW_FN static void run_turn(const Args& args, Shared& shared, const Turn& turn) {
    int filled = 0;
    Lines lines;
    auto find_next = [&] {
      if (filled < turn.slabs) find(args, turn, lines, filled);
    };
    auto fill_next = [&] {
      if (filled < turn.slabs) fill(args, turn, lines, shared.ring.stages[filled % STAGES], filled);
      commit_copies();
      ++filled;
    };
    if constexpr (Op::HAS_PROLOGUE) {
      const int written = turn.slabs ? Op::first_written_key(args, turn.tile) : 0;
#pragma unroll 1
      while (filled < minimum(STAGES - 1, turn.slabs) && turn.key(filled + 1) <= written) find_next(), fill_next();
      stage_left(args, turn, shared.ring);
      if (turn.runs_prologue) Op::prologue(args, turn.batch);
      barrier();
    }
    if (!turn.tile.live) return;
#pragma unroll 1
    while (filled < STAGES - 1) find_next(), fill_next();
    if constexpr (Config::STAGES_LEFT && !Op::HAS_PROLOGUE) stage_left(args, turn, shared.ring), barrier();

    const int first_row = warp_index() / COLUMN_WARPS / KEY_WARPS * 16, own_row = first_row + lane_index() / 4;
    const int key_warp = warp_index() / COLUMN_WARPS % KEY_WARPS, column_warp = warp_index() % COLUMN_WARPS;
    const int first_column = column_warp * OWN_COLUMNS;
    const bool has_rows = !Config::SKIPS_IDLE_WARPS || first_row < Walk::count(args, turn);
    auto own_run = [&](int i) { return i * COLUMN_WARPS + column_warp; };
    Rows rows(args, turn, own_row);
    Pack<T, 8> left[2][OWN_RUNS];
#pragma unroll
    for (int i = 0; i < 2 * OWN_RUNS; ++i) {
      const int place = own_run(i / 2) * 32 + lane_index() % 4 * 8, line = own_row + i % 2 * 8;
      if constexpr (Config::STAGES_LEFT) left[i % 2][i / 2] = load_if<8, ALIGN>(rows.row[i % 2].live && place < DEPTH, &shared.ring.left[line][0] + place);
      else left[i % 2][i / 2] = Op::left(args, turn.tile, rows.row[i % 2], place);
    }
#pragma unroll
    for (int i = 0; i < 2 * OWN_RUNS; ++i) left[i % 2][i / 2] = copied(left[i % 2][i / 2]);  // a matrix step mixes the two rows' words
    Pack<T, 8> second[2][SECOND_RUNS];
    if constexpr (Op::HAS_SECOND)
#pragma unroll
      for (int i = 0; i < 2 * SECOND_RUNS; ++i)
        second[i % 2][i / 2] = copied(Op::second(args, turn.tile, rows.row[i % 2], own_run(i / 2) * 32 + lane_index() % 4 * 8));
    float sums[OWN_COLUMNS / 2] = {};
#pragma unroll 1
    for (int slab = 0; slab < turn.slabs; ++slab) {
      find_next();
      rows.look_at(args, turn, slab, key_warp * OWN);
      if constexpr (STAGES > 1) wait_for_copies<STAGES - 2>();
      barrier();
      fill_next();
      if constexpr (STAGES == 1) wait_for_copies<0>(), barrier();
      Stage& stage = shared.ring.stages[slab % STAGES];
      float dots[OWN / 2] = {}, second_dots[OWN / 2] = {};
      if (has_rows)
#pragma unroll
        for (int i = 0; i < OWN_RUNS; ++i) add_dots<RUNS>(stage.rights, key_warp * OWN, own_run(i), left[0][i], left[1][i], dots);
      if constexpr (COLUMN_WARPS > 1) join_dots(shared.ring, dots);
      if constexpr (Op::HAS_SECOND) {
        if (has_rows)
#pragma unroll
          for (int i = 0; i < SECOND_RUNS; ++i) add_dots<COLUMNS / 32>(stage.values, key_warp * OWN, own_run(i), second[0][i], second[1][i], second_dots);
        if constexpr (COLUMN_WARPS > 1) barrier(), join_dots(shared.ring, second_dots);
      }
      if (!has_rows) continue;
      rows.score(args, turn, slab, dots, second_dots);
      if (rows.weigh(dots)) rows.rescale(sums);
      rows.scale_values(args, turn, slab, dots);
      add_values(stage.values, key_warp * OWN, first_column, dots, sums);
    }
    rows.share_totals();
    barrier();  // the results take the ring's memory
#pragma unroll
    for (int i = 0; i < OWN_COLUMNS / 2; ++i)
      shared.results.sums[key_warp][own_row + i / 2 % 2 * 8][first_column + Values::column(i / 4, lane_index() % 4 * 2 + i % 2)] = sums[i];
    if (lane_index() % 4 == 0 && first_column == 0)
#pragma unroll
      for (int h = 0; h < 2; ++h) shared.results.top[key_warp][own_row + 8 * h] = rows.top[h], shared.results.total[key_warp][own_row + 8 * h] = rows.total[h];
    barrier();
    deliver(args, shared.results, turn);
    barrier();
  }

  // A left operand that several warps need is computed once. The last threads start, since a prologue takes the first.
  OW_FN static void stage_left(const Args& args, const Turn& turn, Ring& ring) {
    if constexpr (Config::STAGES_LEFT)
#pragma unroll 1
      for (int at = THREADS - 1 - thread_index(); at < minimum(ROWS, Walk::count(args, turn)) * (DEPTH / 8); at += THREADS) {
        const int i = at / (DEPTH / 8), place = at % (DEPTH / 8) * 8;
        store<ALIGN>(&ring.left[i][place], Op::left(args, turn.tile, Walk::row(args, turn, i), place));
      }
  }

  OW_FN static bool has_right(const Args& args, const Turn& turn, int key) { return SHARES ? Walk::uses(args, turn, key) : turn.spans(key); }

  OW_FN static void find(const Args& args, const Turn& turn, Lines& lines, int slab) {
    const int first = turn.key(slab) + warp_index() * LINES;
    const auto tile = turn.tile_at(slab);
    if constexpr (Op::RIGHT_COPIES) lines.rights.find([&](int i) { return Op::right_line(args, tile, first + i, has_right(args, turn, first + i)); });
    if constexpr (Op::VALUE_COPIES && !SHARES)
      lines.values.find([&](int i) { return Op::value_line(args, tile, first + i, Walk::uses(args, turn, first + i)); });
  }

  OW_FN static void fill(const Args& args, const Turn& turn, const Lines& lines, Stage& stage, int slab) {
    constexpr bool ONCE = Config::READS_KEYS_ONCE;
    const int own = warp_index() * LINES, first = turn.key(slab);
    const auto tile = turn.tile_at(slab);
    if constexpr (Op::RIGHT_COPIES) lines.rights.template copy_to<Op::DEPTH, DEPTH, ONCE, true>(stage.rights, own);
    else
      Rights::template for_own_vectors<THREADS>([&](int i, int place) {
        store<ALIGN>(stage.rights.at(i, place), Op::right(args, tile, first + i, has_right(args, turn, first + i), place));
      });
    if constexpr (SHARES) return;
    else if constexpr (Op::VALUE_COPIES) lines.values.template copy_to<Op::COLUMNS, COLUMNS, ONCE, true>(stage.values, own);
    else
      Values::template for_own_vectors<THREADS>([&](int i, int place) {
        store<ALIGN>(stage.values.at(i, place), Op::value(args, tile, first + i, Walk::uses(args, turn, first + i), place));
      });
  }

  template <int N> OW_FN static auto& four(float (&all)[N], int block) { return *reinterpret_cast<float(*)[4]>(all + 4 * block); }

  // A lane takes 8 consecutive depths of both operands, for two steps.
  template <int ALL_RUNS, class Slab> OW_FN static void add_dots(Slab& rights, int first, int run, const Pack<T, 8>& top, const Pack<T, 8>& bottom, float (&dots)[OWN / 2]) {
#pragma unroll
    for (int block = 0; block < OWN / 8; ++block) {
      Pack<T, 8> right{};
      if (ALL_RUNS % COLUMN_WARPS == 0 || run < ALL_RUNS) right = rights.template run<T>(first + 8 * block + lane_index() / 4, 32 * run + lane_index() % 4 * 8);
      matrix_step(four(dots, block), pairs<0, 1>(top), pairs<0, 1>(bottom), pairs<0, 1>(right));
      matrix_step(four(dots, block), pairs<2, 3>(top), pairs<2, 3>(bottom), pairs<2, 3>(right));
    }
  }

  // The warps that share a depth add their parts in one order, so all get the same weights.
  OW_FN static void join_dots(RingWithDots& ring, float (&dots)[OWN / 2]) {
#pragma unroll
    for (int i = 0; i < OWN / 2; ++i) ring.dots[warp_index()][i][lane_index()] = dots[i], dots[i] = 0;
    barrier();
#pragma unroll {{ "COLUMN_WARPS" if target.has_tensor_cores else 1 }}
    for (int other = 0; other < COLUMN_WARPS; ++other)
#pragma unroll
      for (int i = 0; i < OWN / 2; ++i) dots[i] += ring.dots[warp_index() / COLUMN_WARPS * COLUMN_WARPS + other][i][lane_index()];
  }

  OW_FN static void add_values(const Values& values, int first, int first_column, const float (&weights)[OWN / 2], float (&sums)[OWN_COLUMNS / 2]) {
#pragma unroll
    for (int step = 0; step < OWN / 16; ++step) {
      Pack<float, 8> wide{};
#pragma unroll
      for (int i = 0; i < 8; ++i) wide.set(i, weights[8 * step + i]);
      const Pack<T, 8> own = narrow<T>(wide);
#pragma unroll
      for (int column = 0; column < OWN_COLUMNS; column += Values::BREADTH)
        values.template for_fragments<T>(first + 16 * step, first_column + column, [&](int block, const Pack<T, 8>& right) {
          matrix_step(four(sums, column / 8 + block), pairs<0, 2>(own), pairs<1, 3>(own), pairs<0, 1>(right));
          matrix_step(four(sums, column / 8 + block + 1), pairs<0, 2>(own), pairs<1, 3>(own), pairs<2, 3>(right));
        });
    }
  }

  OW_FN static void deliver(const Args& args, const Results& results, const Turn& turn) {
    const u32 count = minimum(ROWS, Walk::count(args, turn)) * Share::VECTORS;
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
