// A warpgroup's two products for 64 rows and COLUMNS columns, and the way of its sums to memory.
template <class Op, class Config, int COLUMNS> struct ChainProducts {
  using T = typename Op::Operand;
  using Walk = ChainTiles<Op, Config>;
  using Share = ChainShare<Op>;
  using Rows = ChainRows<Op, Config, Config::KEYS, (Config::KEY_STAGES > 0)>;
  static constexpr int KEYS = Config::KEYS, VECTORS = ((Op::COLUMNS < COLUMNS ? Op::COLUMNS : COLUMNS) + 31) / 32 * 2;
  using Dots = float[KEYS / 2];
  using Weights = u32[KEYS / 16][4];
  using Sums = float[COLUMNS / 2];

  template <int DEPTH = Op::DEPTH> OW_FN static void start_dots(Dots& dots, u32 left, u32 right) {
    begin_products();
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16)
      narrow_step(dots, swizzled_lines(left, k / 64 * Config::ROWS * 64 + k % 64), swizzled_lines(right, k / 64 * KEYS * 64 + k % 64), k > 0, T());
    commit_products();
  }
  OW_FN static void round(const Dots& dots, Weights& weights) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) weights[i / 4][i % 4] = narrow_pair<T>(dots[2 * i], dots[2 * i + 1]);
  }
  OW_FN static void start_values(Sums& sums, Weights& weights, u32 values) {
    constexpr i64 NEXT_PANEL = i64(KEYS * 128 / 16 - 1) << 16;  // in the descriptor's leading offset, which holds 1
    pin(sums), pin(weights), begin_products();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step)
#pragma unroll
      for (int first = 0; first < COLUMNS; first += Config::STEP_COLUMNS) {
        auto& own = reinterpret_cast<float(&)[Config::STEP_COLUMNS / 2]>(sums[first / 2]);
        transposed_step(own, weights[step], swizzled_lines(values, step * 16 * 64 + first * KEYS) + NEXT_PANEL, 1, T());
      }
    commit_products();
  }

  OW_FN static void deliver(const Args& args, const typename Walk::Turn& turn, const Rows& rows, int own_row, int first_column, Sums& sums) {
    if (turn.record != Walk::WHOLE) return write(args, rows, turn.record + own_row, first_column, sums);
    gather_vectors(sums);
    for_each_share(rows, first_column, sums, [&](int h, int place, Share share) { share.finish(args, turn.tile, rows.row[h], place); });
  }

  // As the sums lie, a row's four lanes fill whole sectors.
  OW_FN static void write(const Args& args, const Rows& rows, int record, int first_column, const Sums& sums) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (!rows.row[h].live) continue;
      float* const to = Share::record(args, record + 8 * h);
#pragma unroll
      for (int block = 0; block < COLUMNS / 8; ++block)
        if (first_column + 8 * block < Share::PADDED)
          store<2>(to + first_column + 8 * block + lane_index() % 4 * 2, Pack<float, 2>{sums[4 * block + 2 * h], sums[4 * block + 2 * h + 1]});
      if (first_column == 0 && lane_index() % 4 == 0) to[Share::PADDED] = rows.top[h], to[Share::PADDED + 1] = rows.total[h];
    }
  }

  // Where `sums` has element i of a vector of 8. Vector 2 r + h is row h's, among the columns from 32 r.
  OW_FN static int element(int vector, int i) { return vector / 2 * 16 + i / 2 * 4 + vector % 2 * 2 + i % 2; }

  // A row's four lanes swap pairs of columns, until each has whole vectors.
  OW_FN static void gather_vectors(Sums& sums) {
#pragma unroll
    for (int at = 0; at < 8 * VECTORS; ++at) {
      const int step = 1 + at / (4 * VECTORS), vector = at / 4 % VECTORS, first = at % 4 / 2 * (4 / step) + at % 2;
      float &low = sums[element(vector, first)], &high = sums[element(vector, first + 2 * step)];
      const bool sends_low = lane_index() & step;
      const float swapped = shuffle(sends_low ? low : high, lane_index() ^ step);
      low = sends_low ? swapped : low, high = sends_low ? high : swapped;
    }
  }

  template <class Body> OW_FN static void for_each_share(const Rows& rows, int first_column, const Sums& sums, Body body) {
#pragma unroll
    for (int h = 0; h < 2; ++h)
      if (rows.row[h].live)
#pragma unroll
        for (int vector = h; vector < VECTORS; vector += 2) {
          Share share{rows.top[h], rows.total[h]};
#pragma unroll
          for (int i = 0; i < 8; ++i) share.sums.set(i, sums[element(vector, i)]);
          if (const int place = first_column + vector / 2 * 32 + lane_index() % 4 * 8; place < Op::COLUMNS) body(h, place, share);
        }
  }
};
