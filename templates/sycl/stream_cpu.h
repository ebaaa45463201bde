// `stream` for a CPU: one work-item takes a tile, and works in vectors of 16 floats.
template <class Op, class Config> struct StreamCpu {
  using Walk = Tiles<Op, Config>;
  using Tile = typename Op::Tile;
  struct Row : Op::Row { int index, batch; };
  using Floats = Vector<float, 16>;
  using Total = typename Op::Total;
  static constexpr int WIDTH = Op::STORE_WIDTH;
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    Walk::for_each(args, [&](const typename Walk::Rows& rows, const Tile& tile, int base) {
      Row row[Config::ROWS];
      int count = 0;
      for (int i = 0; i < rows.count; ++i) {
        const auto place = Walk::place(args, rows, i);
        row[count] = {Op::row(args, tile, place.index, place.live), place.index, rows.batch};
        count += row[count].live;
      }
      const int last = minimum(base + Config::COLUMNS, tile.last);
      for (int column = maximum(base, tile.first / WIDTH * WIDTH); count && column < last; column += WIDTH) {
        if constexpr (Config::DOTS) {
          int i = 0;
          for (; i + 1 < count; i += 2) dots<2>(args, tile, row + i, column);
          if (i < count) dots<1>(args, tile, row + i, column);
        } else panel(args, tile, row, count, column);
      }
    });
  }

  OW_FN static Floats left(const Args& args, const Tile& tile, Row row, int k) {
    row.live = true;  // only live rows get here, and the loads need no test
    return widen(Op::decode_left(args, tile, row, k, Op::fetch_left(args, tile, row, k))).lanes;
  }
  OW_FN static Floats right(const Args& args, const Tile& tile, int column, int k) {
    return widen(Op::decode_right(args, tile, column, k, Op::fetch_right(args, tile, column, k))).lanes;
  }

  // Calls body(first, last) for runs of the depth. Whole numbers are exact in f32 only for so many terms.
  template <class Body> OW_FN static void for_each_run(const Tile& tile, Body body) {
    if constexpr (Op::EXACT_DEPTH == 0) body(0, tile.depth);
    else for (int first = 0; first < tile.depth; first += Op::EXACT_DEPTH) body(first, minimum(first + Op::EXACT_DEPTH, tile.depth));
  }

  // For a long depth along which both operands lie: ROWS x WIDTH dot products, with lanes along the depth. They go four
  // columns at a time, TURNS apart, so that short ones still make long runs for the processor to fetch ahead.
  template <int ROWS> OW_FN static void dots(const Args& args, const Tile& tile, const Row* row, int column) {
    constexpr int TURNS = WIDTH / 4;
    alignas(64) Total totals[ROWS][WIDTH] = {};
#pragma nounroll
    for (int turn = 0; turn < TURNS; ++turn)
      for_each_run(tile, [&](int first, int last) {
        Vector<float, 8> sums[ROWS][4] = {};
        for (int start = first; start < last; start += Config::RUN) {
#pragma nounroll
          for (int step = 0; step < Config::RUN; step += 16) {
            const int k = start | (step & (Config::RUN - 1));  // so that the compiler sees which depths share a scale
            Floats x[ROWS];
#pragma unroll
            for (int i = 0; i < ROWS; ++i) x[i] = left(args, tile, row[i], k);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
              const Floats w = right(args, tile, column + j * TURNS + turn, k);
#pragma unroll
              for (int i = 0; i < ROWS; ++i) sums[i][j] = fused(x[i].hi, w.hi, fused(x[i].lo, w.lo, sums[i][j]));
            }
          }
        }
#pragma unroll
        for (int i = 0; i < ROWS * 4; ++i) totals[i / 4][i % 4 * TURNS + turn] += Total(across(sums[i / 4][i % 4]));
      });
#pragma unroll
    for (int i = 0; i < ROWS; ++i) finish(args, tile, row[i], column, load<WIDTH, 4>(totals[i]));
  }

  // Otherwise: 16 x 16 of the right operand, decoded once for all rows, with lanes along the columns.
  OW_FN static void panel(const Args& args, const Tile& tile, const Row* row, int count, int column) {
    Vector<Total, 16> totals[Config::ROWS];
    for (int i = 0; i < count; ++i) totals[i] = 0;
    for_each_run(tile, [&](int first, int last) {
      Floats sums[Config::ROWS];
      for (int i = 0; i < count; ++i) sums[i] = 0.f;
      for (int k = first; k < last; k += 16) {
        Floats w[16];
#pragma unroll
        for (int j = 0; j < 16; ++j) w[j] = Op::RIGHT_ALONG_DEPTH ? right(args, tile, column + j, k) : right(args, tile, column, k + j);
        if constexpr (Op::RIGHT_ALONG_DEPTH) transpose(w);
        for (int i = 0; i < count; ++i) {
          const Floats x = left(args, tile, row[i], k);
          Floats even = sums[i], odd = 0.f;
#pragma unroll
          for (int j = 0; j < 16; j += 2) even += x[j] * w[j], odd += x[j + 1] * w[j + 1];
          sums[i] = even + odd;
        }
      }
      for (int i = 0; i < count; ++i) totals[i] += convert<Total, 16>(sums[i]);
    });
    for (int i = 0; i < count; ++i) finish(args, tile, row[i], column, {totals[i]});
  }

  OW_FN static void finish(const Args& args, const Tile& tile, const Row& row, int column, const Pack<Total, WIDTH>& sum) {
    const auto raw = Op::fetch_out(args, tile, row, column);
    if constexpr (Op::HAS_SIDE) Op::finish(args, tile, row, column, sum, side_sum<typename Op::Side>(args, tile, row, column), raw);
    else Op::finish(args, tile, row, column, sum, raw);
  }

  // One row at a time, so its key needs no grouping.
  template <class Side> OW_FN static Pack<float, WIDTH> side_sum(const Args& args, const Tile& main, const Row& own, int column) {
    Pack<float, WIDTH> total{};
    int key = 0;
    if constexpr (Side::KEYED) key = Side::key(args, own.index, true);
    if (key < (Side::STORES_UNKEYED ? NO_KEY : 0)) return total;
    const auto tile = Side::tile(args, key, own.batch, main.first);
    const auto row = Side::row(args, tile, own.index, true);
    for (int k = 0; tile.live && k < tile.depth; k += 16) {
      const Floats x = widen(Side::decode_left(args, tile, row, k, Side::fetch_left(args, tile, row, k))).lanes;
      auto right = [&](int j, int depth) { return widen(Side::decode_right(args, tile, j, depth, Side::fetch_right(args, tile, j, depth))).lanes; };
#pragma nounroll
      for (int j = 0; j < (Side::RIGHT_ALONG_DEPTH ? WIDTH : 16); ++j) {
        if constexpr (Side::RIGHT_ALONG_DEPTH) {
          const Floats terms = x * right(column + j, k);
          total.set(j, total[j] + across(terms.lo + terms.hi));
        } else total.lanes += x[j] * right(column, k + j);
      }
    }
    return widen(narrow<typename Side::Kept>(total));
  }

  // Left to itself, the compiler rounds another product first when ROWS is 1, and a row's bits would follow its neighbours.
  OW_FN static Vector<float, 8> fused(Vector<float, 8> a, Vector<float, 8> b, Vector<float, 8> c) { return __builtin_elementwise_fma(a, b, c); }

  OW_FN static float across(Vector<float, 8> lanes) {
    const auto four = lanes.lo + lanes.hi;
    return (four.x + four.z) + (four.y + four.w);
  }

  // Swaps ever larger blocks across the diagonal, with shuffles that x86 does in one instruction.
  OW_FN static void transpose(Floats (&w)[16]) {
    Floats v[16];
#define OW_FOUR(A, B, C, D) A, B, C, D, A + 4, B + 4, C + 4, D + 4, A + 8, B + 8, C + 8, D + 8, A + 12, B + 12, C + 12, D + 12
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      v[i] = __builtin_shufflevector(w[i], w[i + 1], OW_FOUR(0, 16, 1, 17));
      v[i + 1] = __builtin_shufflevector(w[i], w[i + 1], OW_FOUR(2, 18, 3, 19));
    }
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      const int a = i / 4 * 4 + i % 4 / 2;
      w[i] = __builtin_shufflevector(v[a], v[a + 2], OW_FOUR(0, 1, 16, 17));
      w[i + 1] = __builtin_shufflevector(v[a], v[a + 2], OW_FOUR(2, 3, 18, 19));
    }
#undef OW_FOUR
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int a = i / 4 * 8 + i % 4;
      v[a] = __builtin_shufflevector(w[a], w[a + 4], 0, 1, 2, 3, 16, 17, 18, 19, 8, 9, 10, 11, 24, 25, 26, 27);
      v[a + 4] = __builtin_shufflevector(w[a], w[a + 4], 4, 5, 6, 7, 20, 21, 22, 23, 12, 13, 14, 15, 28, 29, 30, 31);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) w[i].lo = v[i].lo, w[i].hi = v[i + 8].lo, w[i + 8].lo = v[i].hi, w[i + 8].hi = v[i + 8].hi;
  }
};
