// `stream` for a CPU: one work-item takes a tile, and works in vectors of 16 floats.
template <class Op, class Config> struct StreamCpu {
  using Walk = Tiles<Op, Config>;
  using Tile = typename Op::Tile;
  using Row = typename Op::Row;
  using Floats = Vector<float, 16>;
  static constexpr int WIDTH = Op::STORE_WIDTH;
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    Walk::for_each(args, [&](const typename Walk::Rows& rows, const Tile& tile, int base) {
      Row row[Config::ROWS];
      int count = 0;
      for (int i = 0; i < rows.count; ++i) {
        row[count] = Walk::row(args, tile, rows, i);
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

  OW_FN static Floats left(const Args& args, const Tile& tile, const Row& row, int k) {
    return widen(Op::decode_left(args, tile, row, k, Op::fetch_left(args, tile, row, k))).lanes;
  }
  OW_FN static Floats right(const Args& args, const Tile& tile, int column, int k) {
    return widen(Op::decode_right(args, tile, column, k, Op::fetch_right(args, tile, column, k))).lanes;
  }

  // For a long depth along which both operands lie: ROWS x WIDTH dot products, with lanes along the depth.
  template <int ROWS> OW_FN static void dots(const Args& args, const Tile& tile, const Row* row, int column) {
    Vector<float, 8> sums[ROWS][WIDTH] = {};
    for (int k = 0; k < tile.depth; k += 16) {
      Floats x[ROWS];
#pragma unroll
      for (int i = 0; i < ROWS; ++i) x[i] = left(args, tile, row[i], k);
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) {
        const Floats w = right(args, tile, column + j, k);
#pragma unroll
        for (int i = 0; i < ROWS; ++i) sums[i][j] = x[i].hi * w.hi + (x[i].lo * w.lo + sums[i][j]);
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      Pack<float, WIDTH> total{};
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) {
        const auto four = sums[i][j].lo + sums[i][j].hi;
        total.set(j, (four.x + four.z) + (four.y + four.w));
      }
      Op::finish(args, tile, row[i], column, total, Op::fetch_out(args, tile, row[i], column));
    }
  }

  // Otherwise: 16 x 16 of the right operand, decoded once for all rows, with lanes along the columns.
  OW_FN static void panel(const Args& args, const Tile& tile, const Row* row, int count, int column) {
    Floats sums[Config::ROWS];
    for (int i = 0; i < count; ++i) sums[i] = 0.f;
    for (int k = 0; k < tile.depth; k += 16) {
      Floats w[16];
#pragma unroll
      for (int j = 0; j < 16; ++j) w[j] = Op::RIGHT_ALONG_DEPTH ? right(args, tile, column + j, k) : right(args,
          tile, column, k + j);
      if constexpr (Op::RIGHT_ALONG_DEPTH) transpose(w);
      for (int i = 0; i < count; ++i) {
        const Floats x = left(args, tile, row[i], k);
        Floats even = sums[i], odd = 0.f;
#pragma unroll
        for (int j = 0; j < 16; j += 2) even += x[j] * w[j], odd += x[j + 1] * w[j + 1];
        sums[i] = even + odd;
      }
    }
    for (int i = 0; i < count; ++i) Op::finish(args, tile, row[i], column, {sums[i]}, Op::fetch_out(args, tile,
        row[i], column));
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
