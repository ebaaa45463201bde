// A warp's product of 16 rows by GROUPS x BLOCKS x 8 columns, with both operands straight from global memory.
//
// A sum may take its depths in any order and a tile its columns, so each lane loads consecutive ones: RUN depths, and
// BLOCKS columns of each group. It ends up with 2 BLOCKS consecutive columns of two rows, which is one vector store.
template <class Op, class Shape> struct Fragments {
  using T = typename Op::Operand;
  using Tile = typename Op::Tile;
  static constexpr int RUN = Op::LEFT_WIDTH, STEP = 4 * RUN, UNROLL = Shape::UNROLL, ROUND = UNROLL * STEP;
  static constexpr int BLOCKS = Shape::BLOCKS, GROUP = 8 * BLOCKS, GROUPS = Shape::GROUPS, COLUMNS = GROUPS * GROUP;
  static constexpr int ACROSS = Op::RIGHT_ALONG_DEPTH, DOWN = !ACROSS, PIECES = ACROSS ? BLOCKS : RUN;
  // Swapped, a step takes 8 rows and two blocks of columns. Only decoding can fill that side's registers without moves.
  static constexpr bool SWAPS = Shape::SWAPS;
  static constexpr int HALVES = Shape::HALVES, OWN_ROWS = SWAPS ? 2 * HALVES : 2, OWN_COLUMNS = SWAPS ? BLOCKS : 2 * BLOCKS;
  static constexpr bool FETCHES_LEFT_AHEAD = RUN <= 8;  // a longer run would take too many registers
  StepSums<typename Op::Total> sums[GROUPS][BLOCKS * HALVES / 2] = {};
  typename Op::RightRaw right[UNROLL][GROUPS][PIECES];
  typename Op::LeftRaw left[UNROLL][2];

  // This lane has OWN_ROWS rows, and in each group a vector of their sums from `column_of(group)` on.
  OW_FN static int row_of(int i) { return SWAPS ? lane_index() % 4 * 2 + i % 2 + i / 2 * 8 : lane_index() / 4 + 8 * i; }
  OW_FN static int column_of(int group) { return group * GROUP + (SWAPS ? lane_index() / 4 : lane_index() % 4 * 2) * BLOCKS; }
  OW_FN auto result(int group, int i) const {
    Pack<typename Op::Total, OWN_COLUMNS> sum{};
#pragma unroll
    for (int j = 0; j < OWN_COLUMNS; ++j)
      sum.set(j, SWAPS ? sums[group][j / 2 * HALVES + i / 2][j % 2 * 2 + i % 2] : sums[group][j % BLOCKS][2 * i + j / BLOCKS]);
    return sum;
  }

  // Asks the L2 for the right operand at all depths: at once if it lies in one piece, or else as the loads will.
  OW_FN static void prefetch(const Args& args, const Tile& tile, int first_column) {
    const auto* const first = Op::right_address(args, tile, first_column, 0);
    const auto* const last = Op::right_address(args, tile, first_column + ACROSS * (COLUMNS - 1), 0);
    if (ACROSS && first && last && last - first == (COLUMNS - 1) * i64(tile.depth) && prefetch_piece(first, COLUMNS * tile.depth)) return;
    const int column = first_column + lane_index() / 4 * BLOCKS;
#pragma unroll 1
    for (int depth = lane_index() % 4 * RUN; depth < tile.depth; depth += STEP)
#pragma unroll
      for (int i = 0; i < GROUPS * PIECES; ++i)
        prefetch_address(Op::right_address(args, tile, column + i / PIECES * GROUP + ACROSS * (i % PIECES), depth + DOWN * (i % PIECES)));
  }

  // A depth that the data decide may leave whole steps empty.
  OW_FN static bool is_empty(const Tile& tile, int first_depth, int step) {
    return Shape::SKIPS_STEPS && step > 0 && step * STEP >= tile.depth - first_depth;
  }

  // All of a round's loads of the right operand are in flight before `add_round` uses the first.
  OW_FN void fetch_round(const Args& args, const Tile& tile, int first_column, int first_depth) {
#pragma unroll
    for (int step = 0; step < UNROLL; ++step) {
      if (is_empty(tile, first_depth, step)) break;
      fetch_right(args, tile, first_column, first_depth, step);
    }
  }
  OW_FN void fetch_right(const Args& args, const Tile& tile, int first_column, int first_depth, int step) {
    const int column = first_column + lane_index() / 4 * BLOCKS, depth = first_depth + lane_index() % 4 * RUN;
#pragma unroll
    for (int i = 0; i < GROUPS * PIECES; ++i) {
      const int group = i / PIECES, piece = i % PIECES;
      right[step][group][piece] = Op::fetch_right(args, tile, column + group * GROUP + ACROSS * piece, depth + step * STEP + DOWN * piece);
    }
  }
  OW_FN void fetch_left(const Args& args, const Tile& tile, const typename Op::Row (&row)[2], int first_depth, int step) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half)
      left[step][half] = Op::fetch_left(args, tile, row[half], first_depth + lane_index() % 4 * RUN + step * STEP);
  }

  // If it ROLLS, both operands have been fetched, and each step's registers at once take those of the round at `next_depth`.
  template <bool ROLLS = false, bool IS_LAST = true>
  OW_FN void add_round(const Args& args, const Tile& tile, const typename Op::Row (&row)[2], int first_column, int first_depth, int next_depth = 0) {
    const int column = first_column + lane_index() / 4 * BLOCKS, depth = first_depth + lane_index() % 4 * RUN;
#pragma unroll
    for (int step = 0; step < UNROLL * (FETCHES_LEFT_AHEAD && !ROLLS); ++step) fetch_left(args, tile, row, first_depth, step);

#pragma unroll
    for (int step = 0; step < UNROLL; ++step) {
      if (is_empty(tile, first_depth, step)) break;
      if constexpr (!FETCHES_LEFT_AHEAD && !ROLLS) fetch_left(args, tile, row, first_depth, step);
      const int k = depth + step * STEP;
      const Pack<T, RUN> top = Op::decode_left(args, tile, row[0], k, left[step][0]);
      Pack<T, RUN> bottom{};
      if constexpr (HALVES > 1) bottom = Op::decode_left(args, tile, row[1], k, left[step][1]);
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        Pack<T, RUN> columns[BLOCKS] = {};
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
          const auto decoded =
              Op::decode_right(args, tile, column + group * GROUP + ACROSS * piece, k + DOWN * piece, right[step][group][piece]);
          if constexpr (Op::RIGHT_ALONG_DEPTH) columns[piece] = decoded;
          else {
#pragma unroll
            for (int block = 0; block < BLOCKS; ++block) columns[block].set(piece, decoded[block]);
          }
        }
#pragma unroll
        for (int i = 0; i < BLOCKS * HALVES / 2; ++i) {
          if constexpr (SWAPS) add_run(sums[group][i].recent, columns[i / HALVES * 2], columns[i / HALVES * 2 + 1], i % HALVES ? bottom : top);
          else add_run(sums[group][i].recent, top, bottom, columns[i]);
        }
      }
      if constexpr (!IS_LAST) fetch_right(args, tile, first_column, next_depth, step), fetch_left(args, tile, row, next_depth, step);
    }
#pragma unroll
    for (int i = 0; i < GROUPS * BLOCKS * HALVES / 2; ++i) sums[i % GROUPS][i / GROUPS].settle();
  }

  template <int I = 0>
  OW_FN static void add_run(float (&sums)[4], const Pack<T, RUN>& top, const Pack<T, RUN>& bottom, const Pack<T, RUN>& column) {
    matrix_step(sums, pairs<I, I + 1>(top), pairs<I, I + 1>(bottom), pairs<I, I + 1>(column));
    if constexpr (2 * I + 4 < RUN) add_run<I + 2>(sums, top, bottom, column);
  }
};
