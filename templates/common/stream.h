// A contraction with few rows a key. Both operands go from global memory straight into matrix fragments.
//
// A sum may take its depths in any order and a tile its columns, so each lane loads consecutive ones: RUN depths, and
// BLOCKS columns of each group. It ends up with 2 BLOCKS consecutive columns of two rows, which is one vector store.
template <class Op, class Config> struct Stream {
  using T = typename Op::Operand;
  using Walk = Tiles<Op, Config>;
  using Sums = Merge<Op, Config>;
  static constexpr int RUN = Op::LEFT_WIDTH, STEP = 4 * RUN, UNROLL = Config::UNROLL;
  static constexpr int BLOCKS = Config::BLOCKS, GROUP = 8 * BLOCKS, GROUPS = Config::GROUPS;
  static constexpr int DEPTH_WARPS = Config::DEPTH_WARPS, SPLIT = Config::SPLIT;
  static constexpr int PIECES = Op::RIGHT_ALONG_DEPTH ? BLOCKS : RUN;
  static constexpr bool MERGES = Config::MERGES;
  struct Merging { typename Sums::Partials partials; typename Sums::Inbox inbox; };
  struct Nothing { struct { i64 arrivals; } inbox; };
  using Shared = typename Choose<MERGES, Merging, Nothing>::type;

  OW_FN static void run(const Args& args, Shared& shared) {
    typename Sums::Cluster cluster(shared.inbox.arrivals);
    if constexpr (!Config::EARLY) wait_for_previous_kernel();
    Walk::for_each(args, [&](const typename Walk::Rows& rows, const typename Op::Tile& tile, int base) {
      run_tile(args, shared, cluster, rows, tile, base);
    });
    // Even with no tiles, this kernel must not end before the one ahead of it.
    if (Config::EARLY && block_index() == 0) wait_for_previous_kernel();
    cluster.open();
  }

  OW_FN static void run_tile(const Args& args, Shared& shared, typename Sums::Cluster& cluster,
      const typename Walk::Rows& rows,
                             const typename Op::Tile& tile, int base) {
    const int warp = warp_index(), g = lane_index() / 4, c = lane_index() % 4;
    const int depth_warp = warp % DEPTH_WARPS, offset = warp / DEPTH_WARPS * GROUPS * GROUP, first = base + offset;
    const typename Op::Row row[2] = {Walk::row(args, tile, rows, g), Walk::row(args, tile, rows, g + 8)};

    Sums merge;
    typename Op::OutRaw out[GROUPS][2];
    if constexpr (MERGES) merge.fetch(args, rows, tile, base);
    else {
#pragma unroll
      for (int i = 0; i < 2 * GROUPS; ++i)
        out[i / 2][i % 2] = Op::fetch_out(args, tile, row[i % 2], first + i / 2 * GROUP + c * 2 * BLOCKS);
    }

    float sums[GROUPS][BLOCKS][4] = {};
    constexpr int ROUND = DEPTH_WARPS * UNROLL * STEP;
#pragma unroll 1
    for (int depth = Walk::rank() * ROUND; depth < tile.depth; depth += SPLIT * ROUND)
      accumulate(args, tile, row, first + g * BLOCKS, depth + depth_warp * UNROLL * STEP + c * RUN, sums);
    if constexpr (Config::EARLY) wait_for_previous_kernel();

#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) {
      const int group = i / 2, half = i % 2, column = offset + group * GROUP + c * 2 * BLOCKS;
      Pack<float, 2 * BLOCKS> sum{};
#pragma unroll
      for (int j = 0; j < 2 * BLOCKS; ++j) sum.set(j, sums[group][j % BLOCKS][2 * half + j / BLOCKS]);
      if constexpr (MERGES) store<BLOCKS == 1 ? 2 : 4>(&shared.partials.sums[depth_warp][g + 8 * half][column], sum);
      else Op::finish(args, tile, row[half], base + column, sum, out[group][half]);
    }
    if constexpr (MERGES) merge.finish(args, tile, base, shared.partials, shared.inbox, cluster);
  }

  // All loads of UNROLL steps are in flight before the first is used.
  OW_FN static void accumulate(const Args& args, const typename Op::Tile& tile, const typename Op::Row (&row)[2], int column,
                               int depth, float (&sums)[GROUPS][BLOCKS][4]) {
    constexpr int ACROSS = Op::RIGHT_ALONG_DEPTH, DOWN = !ACROSS;
    typename Op::RightRaw right[UNROLL][GROUPS][PIECES];
    typename Op::LeftRaw left[UNROLL][2];
    // A depth that the data decide may leave whole steps empty.
    const int left_to_do = tile.depth - (depth - lane_index() % 4 * RUN);
    auto is_empty = [&](int step) { return Config::SKIPS_STEPS && step > 0 && step * STEP >= left_to_do; };
#pragma unroll
    for (int step = 0; step < UNROLL; ++step) {
      if (is_empty(step)) break;
#pragma unroll
      for (int i = 0; i < GROUPS * PIECES; ++i) {
        const int group = i / PIECES, piece = i % PIECES;
        right[step][group][piece] =
            Op::fetch_right(args, tile, column + group * GROUP + ACROSS * piece, depth + step * STEP + DOWN * piece);
      }
    }
    if constexpr (Config::EARLY) wait_for_previous_kernel();  // which writes only what the left operand reads
#pragma unroll
    for (int i = 0; i < 2 * UNROLL; ++i) left[i / 2][i % 2] = Op::fetch_left(args, tile, row[i % 2], depth + i / 2 * STEP);

#pragma unroll
    for (int step = 0; step < UNROLL; ++step) {
      if (is_empty(step)) break;
      const int k = depth + step * STEP;
      const Pack<T, RUN> top = Op::decode_left(args, tile, row[0], k, left[step][0]);
      const Pack<T, RUN> bottom = Op::decode_left(args, tile, row[1], k, left[step][1]);
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        Pack<T, RUN> columns[BLOCKS] = {};
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
          const auto decoded =
              Op::decode_right(args, tile, column + group * GROUP + ACROSS * piece, k + DOWN * piece,
                  right[step][group][piece]);
          if constexpr (Op::RIGHT_ALONG_DEPTH) columns[piece] = decoded;
          else {
#pragma unroll
            for (int block = 0; block < BLOCKS; ++block) columns[block].set(piece, decoded[block]);
          }
        }
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) {
          matrix_step(sums[group][block], pairs<0, 1>(top), pairs<0, 1>(bottom), pairs<0, 1>(columns[block]));
          if constexpr (RUN == 8)
            matrix_step(sums[group][block], pairs<2, 3>(top), pairs<2, 3>(bottom), pairs<2, 3>(columns[block]));
        }
      }
    }
  }
};
