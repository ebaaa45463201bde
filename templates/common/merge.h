struct NoExchange { OW_FN explicit NoExchange(i64&) {} OW_FN void open() const {} };
{% if not uses_clusters %}
using Exchange = NoExchange;
{% endif %}

// Adds a tile's partial sums in a fixed order, first over a block's warps and then over a cluster's blocks, and runs
// the epilogue. Block b of the cluster finishes rows b, b + SPLIT, and so on.
template <class Op, class Config> struct Merge {
  using Walk = Tiles<Op, Config>;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Config::COLUMNS, SPLIT = Config::SPLIT, THREADS = Config::THREADS;
  static constexpr int WIDTH = Op::STORE_WIDTH, PER_ROW = COLUMNS / WIDTH, VECTORS = ROWS / SPLIT * PER_ROW;
  static constexpr int TURNS = (VECTORS + THREADS - 1) / THREADS;
  struct Partials { alignas(16) float sums[Config::DEPTH_WARPS][ROWS][COLUMNS + 8]; };
  struct Inbox { alignas(16) float sums[SPLIT][SPLIT > 1 ? ROWS / SPLIT : 1][COLUMNS]; i64 arrivals; };
  // A kernel makes one at its start, and opens it once more at its end so that no block leaves while others send.
  using Cluster = typename Choose<(SPLIT > 1), Exchange, NoExchange>::type;

  typename Op::Row row[TURNS];
  typename Op::OutRaw raw[TURNS];

  // Starts the epilogue's own loads, which may be long before `finish`.
  OW_FN void fetch(const Args& args, const typename Walk::Rows& rows, const typename Op::Tile& tile, int base) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int vector = turn * THREADS + thread_index();
      row[turn] = Walk::row(args, tile, rows, vector < VECTORS ? vector / PER_ROW * SPLIT + Walk::rank() : ROWS);
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      raw[turn] = Op::fetch_out(args, tile, row[turn], base + (turn * THREADS + thread_index()) % PER_ROW * WIDTH);
  }

  OW_FN void finish(const Args& args, const typename Op::Tile& tile, int base, const Partials& partials, Inbox& inbox,
                    Cluster& cluster) const {
    barrier();
    if constexpr (SPLIT > 1) {
      cluster.open();
#pragma unroll
      for (int first = 0; first < ROWS * COLUMNS; first += 4 * THREADS) {
        const int element = first + 4 * thread_index(), i = element / COLUMNS, j = element % COLUMNS;
        if (i >= ROWS) break;
        const auto sum = add<4, Config::DEPTH_WARPS>(&partials.sums[0][i][j], ROWS * (COLUMNS + 8));
        cluster.send(&inbox.sums[Walk::rank()][i / SPLIT][j], i % SPLIT, sum);
      }
      cluster.receive(sizeof(inbox.sums));
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (!row[turn].live) continue;
      const int vector = turn * THREADS + thread_index(), i = vector / PER_ROW, j = vector % PER_ROW * WIDTH;
      const auto sum = SPLIT > 1 ? add<WIDTH, SPLIT>(&inbox.sums[0][i][j], ROWS / SPLIT * COLUMNS)
                                 : add<WIDTH, Config::DEPTH_WARPS>(&partials.sums[0][i][j], ROWS * (COLUMNS + 8));
      Op::finish(args, tile, row[turn], base + j, sum, raw[turn]);
    }
    if constexpr (SPLIT > 1) cluster.close();
    barrier();  // the next tile reuses the partial sums' memory
  }

  template <int V, int PARTS> OW_FN static Pack<float, V> add(const float* first, int stride) {
    constexpr int ALIGN = V < 4 ? V : 4;
    Pack<float, V> sum = load<V, ALIGN>(first);
#pragma unroll
    for (int part = 1; part < PARTS; ++part) {
      const auto piece = load<V, ALIGN>(first + part * stride);
#pragma unroll
      for (int lane = 0; lane < V; ++lane) sum.set(lane, sum[lane] + piece[lane]);
    }
    return sum;
  }
};
