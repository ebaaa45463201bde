// `chain` for a CPU: one work-item takes a turn. Each slab serves the rows BLOCK at a time, in vectors of 16 floats.
template <class Op, class Config> struct ChainCpu {
  using Walk = ChainTiles<Op, Config>;
  using Share = ChainShare<Op>;
  using Turn = typename Walk::Turn;
  using Tile = typename Op::Tile;
  using Floats = Vector<float, 16>;
  static constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS, BLOCK = ROWS < 4 ? ROWS : 4;
  static constexpr int RUNS = (Op::DEPTH + 15) / 16, VECTORS = Share::VECTORS;
  struct Shared {};
  struct Row {
    typename Op::Row place;
    float top, total;
    Floats lefts[RUNS + Op::HAS_SECOND * VECTORS], sums[VECTORS];  // the second operand follows the left one
    alignas(64) float weights[KEYS + Op::HAS_SECOND * KEYS];  // and its dots the first
  };

  OW_FN static void run(const Args& args, Shared&) {
    for_each_turn<Op, Config>(args, true, atomic_next, [&](const Turn& turn) {
      if constexpr (Op::HAS_PROLOGUE)
        if (turn.runs_prologue) Op::prologue(args, turn.batch);
      if (turn.tile.live) run_turn(args, turn);
    });
  }

  OW_FN static void run_turn(const Args& args, const Turn& turn) {
    const int count = minimum(ROWS, Walk::count(args, turn));
    Row rows[ROWS];
#pragma nounroll
    for (int i = 0; i < ceil_div(count, BLOCK) * BLOCK; ++i) {
      rows[i].place = Walk::row(args, turn, i), rows[i].top = LOWEST, rows[i].total = 0;
#pragma nounroll
      for (int run = 0; run < RUNS; ++run) rows[i].lefts[run] = Op::left(args, turn.tile, rows[i].place, 16 * run).lanes;
      if constexpr (Op::HAS_SECOND)
#pragma nounroll
        for (int run = 0; run < VECTORS; ++run) rows[i].lefts[RUNS + run] = Op::second(args, turn.tile, rows[i].place, 16 * run).lanes;
      for (Floats& sum : rows[i].sums) sum = 0.f;
    }
    for (int slab = 0; slab < turn.slabs; ++slab) {
      const int start = turn.key(slab), first = maximum(start, turn.any.first), last = minimum(start + KEYS, turn.any.last);
      const Tile tile = turn.tile_at(slab);
      bool used[KEYS];
      if constexpr (Op::MAY_LEAVE_GAPS)
#pragma nounroll
        for (int i = 0; i < KEYS; ++i) used[i] = Walk::uses(args, turn, start + i);
#pragma nounroll
      for (Row* block = rows; block < rows + count; block += BLOCK) {
        dots<false>(args, tile, block, start, first, last);
        if constexpr (Op::HAS_SECOND) dots<true>(args, tile, block, start, first, last);
#pragma nounroll
        for (int i = 0; i < BLOCK; ++i) weigh(args, tile, block[i], start);
        add_values(args, tile, block, used, start, first, last);
      }
    }
#pragma nounroll
    for (int i = 0; i < count * VECTORS; ++i)
      if (const Row& row = rows[i / VECTORS]; row.place.live)
        Walk::deliver(args, turn, i / VECTORS, row.place, i % VECTORS * 16, {row.top, row.total, {row.sums[i % VECTORS]}});
  }

  template <bool SECOND> OW_FN static void dots(const Args& args, const Tile& tile, Row* block, int start, int first, int last) {
    for (int key = first; key < last; key += 2) {
      const int keys[2] = {key, minimum(key + 1, last - 1)};
      Vector<float, 8> sums[BLOCK][2] = {};
#pragma nounroll
      for (int run = 0; run < (SECOND ? VECTORS : RUNS); ++run)
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const Floats right = (SECOND ? Op::value(args, tile, keys[j], true, 16 * run) : Op::right(args, tile, keys[j], true, 16 * run)).lanes;
#pragma unroll
          for (int i = 0; i < BLOCK; ++i) {
            const Floats left = block[i].lefts[SECOND * RUNS + run];
            sums[i][j] = left.hi * right.hi + (left.lo * right.lo + sums[i][j]);
          }
        }
#pragma unroll
      for (int i = 0; i < 2 * BLOCK; ++i) block[i / 2].weights[SECOND * KEYS + keys[i % 2] - start] = across(sums[i / 2][i % 2]);
    }
  }

  // Turns a row's dots into weights, which are 0 outside its keys.
  OW_FN static void weigh(const Args& args, const Tile& tile, Row& row, int start) {
    const int first = row.place.first - start, last = row.place.last - start;
    float scale = 1, sign = 1;
    if constexpr (Op::ONLY_SCALES) scale = Share::scale_of(Op::factor(args, tile)), sign = Op::factor(args, tile) < 0 ? -1 : 1;
    else
#pragma nounroll
      for (int i = maximum(first, 0); i < minimum(last, KEYS); ++i)
        row.weights[i] = chain_score<Op>(args, tile, row.place, Op::key(args, tile, start + i, true), start + i, true, row.weights[i], row.weights[Op::HAS_SECOND * KEYS + i]);
    const Vector<int, 16> lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Floats outside = Op::SOFTMAX ? no_score() : 0.f;
    Floats highest = LOWEST, total = 0.f;
    for (int i = 0; i < KEYS; i += 16) {
      const Floats scores = (lanes + i >= first) & (lanes + i < last) ? load<16, 16>(row.weights + i).lanes * (sign * scale) : outside;
      store<16>(row.weights + i, Pack<float, 16>{scores});
      highest = larger(scores, highest);
    }
    if constexpr (Op::SOFTMAX) {
      const auto eight = larger(highest.lo, highest.hi);
      const auto four = larger(eight.lo, eight.hi);
      const float top = larger(larger(larger(four.x, four.y), larger(four.z, four.w)), row.top);
      for (int i = 0; i < KEYS; i += 16) {
        const Floats weights = Share::share(load<16, 16>(row.weights + i).lanes - top);
        store<16>(row.weights + i, Pack<float, 16>{weights});
        total += weights;
      }
      if (top > row.top) {
        const float kept = Share::share(row.top - top);
        for (Floats& sum : row.sums) sum *= kept;
        row.top = top, row.total *= kept;
      }
      row.total += across(total.lo + total.hi);
    } else if constexpr (Op::SUMS_SCORES) {
      for (int i = 0; i < KEYS; i += 16) total += load<16, 16>(row.weights + i).lanes;
      row.total += across(total.lo + total.hi);
    } else row.total = 1;
    if constexpr (Op::SCALES_VALUES)
#pragma nounroll
      for (int i = maximum(first, 0); i < minimum(last, KEYS); ++i)
        row.weights[i] *= Op::value_scale(args, tile, Op::key(args, tile, start + i, true), start + i, true);
  }

  OW_FN static void add_values(const Args& args, const Tile& tile, Row* block, const bool* used, int start, int first, int last) {
#pragma nounroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      Floats sums[BLOCK];
#pragma unroll
      for (int i = 0; i < BLOCK; ++i) sums[i] = block[i].sums[vector];
#pragma nounroll
      for (int key = first; key < last; ++key) {
        const Floats value = Op::value(args, tile, key, !Op::MAY_LEAVE_GAPS || used[key - start], 16 * vector).lanes;
#pragma unroll
        for (int i = 0; i < BLOCK; ++i) sums[i] += block[i].weights[key - start] * value;
      }
#pragma unroll
      for (int i = 0; i < BLOCK; ++i) block[i].sums[vector] = sums[i];
    }
  }

  OW_FN static float across(Vector<float, 8> lanes) {
    const auto four = lanes.lo + lanes.hi;
    return (four.x + four.z) + (four.y + four.w);
  }
};
