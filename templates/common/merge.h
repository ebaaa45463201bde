// Adds a tile's partial sums in a fixed order, first over a block's warps and then over a cluster's blocks, and runs
// the epilogue. Block b of the cluster finishes rows b, b + SPLIT, and so on.
template <class Op, class Config> struct Merge {
  using Walk = Tiles<Op, Config>;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Config::COLUMNS, SPLIT = Config::SPLIT, THREADS = Config::THREADS;
  static constexpr int WIDTH = Op::STORE_WIDTH, PER_ROW = COLUMNS / WIDTH, VECTORS = ROWS / SPLIT * PER_ROW;
  static constexpr int TURNS = (VECTORS + THREADS - 1) / THREADS, ALIGN = WIDTH < 4 ? WIDTH : 4;
  struct Partials { alignas(16) float sums[Config::DEPTH_WARPS][ROWS][COLUMNS + 8]; };
  struct Inbox { alignas(16) float sums[SPLIT][SPLIT > 1 ? ROWS / SPLIT : 1][COLUMNS]; };

  typename Op::Row row[TURNS];
  typename Op::OutRaw raw[TURNS];

  // The cluster's barrier has two phases a tile: "my inbox is free" and "I have pushed".
  OW_FN static void begin_kernel() { if constexpr (SPLIT > 1) cluster_arrive(); }
  OW_FN static void end_kernel() { if constexpr (SPLIT > 1) cluster_wait(); }

  // Starts the epilogue's own loads, which may be long before `finish`.
  OW_FN void fetch(const Args& args, const typename Walk::Rows& rows, const typename Op::Tile& tile, int base) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int vector = turn * THREADS + thread_index();
      row[turn] = Walk::row(args, tile, rows, vector < VECTORS ? vector / PER_ROW * SPLIT + block_index() % SPLIT : ROWS);
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      raw[turn] = Op::fetch_out(args, tile, row[turn], base + (turn * THREADS + thread_index()) % PER_ROW * WIDTH);
  }

  OW_FN void finish(const Args& args, const typename Op::Tile& tile, int base, const Partials& partials, Inbox& inbox) const {
    barrier();
    if constexpr (SPLIT > 1) {
      cluster_wait();
      for (int element = thread_index(); element < ROWS * COLUMNS; element += THREADS) {
        const int i = element / COLUMNS, j = element % COLUMNS;
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < Config::DEPTH_WARPS; ++warp) sum += partials.sums[warp][i][j];
        cluster_push(&inbox.sums[block_index() % SPLIT][i / SPLIT][j], i % SPLIT, sum);
      }
      cluster_publish();
      cluster_wait();
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (!row[turn].live) continue;
      const int vector = turn * THREADS + thread_index(), i = vector / PER_ROW, j = vector % PER_ROW * WIDTH;
      Pack<float, WIDTH> sum{};
#pragma unroll
      for (int part = 0; part < (SPLIT > 1 ? SPLIT : Config::DEPTH_WARPS); ++part) {
        const auto piece = load<WIDTH, ALIGN>(SPLIT > 1 ? &inbox.sums[part][i][j] : &partials.sums[part][i][j]);
#pragma unroll
        for (int lane = 0; lane < WIDTH; ++lane) sum.set(lane, part ? sum[lane] + piece[lane] : piece[lane]);
      }
      Op::finish(args, tile, row[turn], base + j, sum, raw[turn]);
    }
    if constexpr (SPLIT > 1) cluster_arrive();
    else barrier();
  }
};
