// A contraction with few rows a key. Each warp streams its share of the right operand through `Fragments`.
template <class Op, class Config> struct Stream {
  using Walk = Tiles<Op, Config>;
  using Sums = Merge<Op, Config>;
  using Product = Fragments<Op, Config>;
  using Side = typename Sums::Side;
  static constexpr int GROUPS = Config::GROUPS, DEPTH_WARPS = Config::DEPTH_WARPS, SPLIT = Config::SPLIT;
  static constexpr bool MERGES = Config::MERGES, ROWS_WAIT = Config::WAIT == Wait::AT_ROWS, LEFT_WAITS = Config::WAIT == Wait::AT_LEFT;
  struct Merging { typename Sums::Partials partials; typename Sums::Inbox inbox; };
  struct Nothing { struct { i64 arrivals; } inbox; };
  using Shared = typename Choose<MERGES, Merging, Nothing>::type;

  OW_FN static void run(const Args& args, Shared& shared) {
    typename Sums::Cluster cluster(shared.inbox.arrivals);
    Walk::begin();
    Walk::for_each(args, [&](const typename Walk::Rows& rows, const typename Op::Tile& tile, int base) {
      run_tile(args, shared, cluster, rows, tile, base);
    });
    Walk::end();
    cluster.open();
  }

  OW_FN static void run_tile(const Args& args, Shared& shared, typename Sums::Cluster& cluster,
                             const typename Walk::Rows& rows, const typename Op::Tile& tile, int base) {
    const int warp = warp_index(), g = lane_index() / 4;
    const int depth_warp = warp % DEPTH_WARPS, offset = warp / DEPTH_WARPS * Product::COLUMNS, first = base + offset;
    constexpr int ROUND = DEPTH_WARPS * Product::ROUND;
    Product product;
    auto fetch_round = [&](int depth) {
      if (depth < tile.depth) product.fetch_round(args, tile, first, depth + depth_warp * Product::ROUND);
    };
    if constexpr (ROWS_WAIT) fetch_round(Walk::rank() * ROUND), wait_for_previous_kernel();
    const typename Op::Row row[2] = {Walk::row(args, tile, rows, g), Walk::row(args, tile, rows, g + 8)};

    Sums merge;
    typename Op::OutRaw out[GROUPS][2];
    Side::prefetch(args, rows, tile, base, warp);
    if constexpr (MERGES) merge.fetch(args, rows, tile, base);
    else {
#pragma unroll
      for (int i = 0; i < 2 * GROUPS; ++i)
        out[i / 2][i % 2] = Op::fetch_out(args, tile, row[i % 2], first + Product::column_of(i / 2));
    }

    if constexpr (Config::ROLLS) {
      int depth = Walk::rank() * ROUND;
      if (const int own = depth_warp * Product::ROUND; depth < tile.depth) {
        if constexpr (!ROWS_WAIT) fetch_round(depth);
        if constexpr (LEFT_WAITS) wait_for_previous_kernel();
#pragma unroll
        for (int step = 0; step < Config::UNROLL; ++step) product.fetch_left(args, tile, row, depth + own, step);
#pragma unroll 1
        for (; depth + SPLIT * ROUND < tile.depth; depth += SPLIT * ROUND)
          product.template add_round<true, false>(args, tile, row, first, depth + own, depth + own + SPLIT * ROUND);
        product.template add_round<true>(args, tile, row, first, depth + own);
      }
    } else {
#pragma unroll 1
      for (int depth = Walk::rank() * ROUND; depth < tile.depth; depth += SPLIT * ROUND) {
        if constexpr (!ROWS_WAIT) fetch_round(depth);
        if constexpr (LEFT_WAITS) wait_for_previous_kernel();
        product.add_round(args, tile, row, first, depth + depth_warp * Product::ROUND);
        if constexpr (ROWS_WAIT) fetch_round(depth + SPLIT * ROUND);
      }
    }
    if constexpr (LEFT_WAITS) wait_for_previous_kernel();

#pragma unroll
    for (int i = 0; i < Product::OWN_ROWS * GROUPS; ++i) {
      const int group = i / Product::OWN_ROWS, own = i % Product::OWN_ROWS, column = offset + Product::column_of(group);
      const auto sum = product.result(group, own);
      if constexpr (MERGES) store<Product::OWN_COLUMNS == 2 ? 2 : 4>(&shared.partials.sums[depth_warp][Product::row_of(own)][column], sum);
      else Op::finish(args, tile, row[own], base + column, sum, out[group][own]);
    }
    if constexpr (MERGES) {
      Side::run(args, shared.partials.side, rows, tile, base, warp);
      merge.finish(args, tile, base, shared.partials, shared.inbox, cluster);
    }
  }
};
