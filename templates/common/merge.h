struct NoExchange { OW_FN explicit NoExchange(i64&) {} OW_FN void open() const {} };
{% if "cuda/cluster.h" not in headers %}
using Exchange = NoExchange;
{% endif %}

// Adds a tile's partial sums in a fixed order, first over a block's warps and then over a cluster's blocks, and runs
// the epilogue. Block b of the cluster finishes rows b, b + SPLIT, and so on.
template <class Op, class Config> struct Merge {
  using Walk = Tiles<Op, Config>;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Config::COLUMNS, SPLIT = Config::SPLIT, THREADS = Config::THREADS;
  // Up to a warp of threads lies along a row; with narrow stores each takes several of its vectors.
  static constexpr int WIDTH = Op::STORE_WIDTH, ALONG = COLUMNS / WIDTH < 32 ? COLUMNS / WIDTH : 32, DOWN = THREADS / ALONG;
  static constexpr int COLUMN_TURNS = COLUMNS / WIDTH / ALONG, ROW_TURNS = (ROWS / SPLIT + DOWN - 1) / DOWN;
  using Side = SideOf<Op, Config, COLUMNS, THREADS / 32, SPLIT>;
  using Total = typename Op::Total;
  struct Partials { alignas(16) Total sums[Config::DEPTH_WARPS][ROWS][COLUMNS + 8]; typename Side::Shared side; };
  struct Inbox { alignas(16) Total sums[SPLIT][SPLIT > 1 ? ROWS / SPLIT : 1][COLUMNS]; i64 arrivals; };
  // A kernel makes one at its start, and opens it once more at its end so that no block leaves while others send.
  using Cluster = typename Choose<(SPLIT > 1), Exchange, NoExchange>::type;

  typename Op::Row row[ROW_TURNS];
  typename Op::OutRaw raw[ROW_TURNS][COLUMN_TURNS];

  OW_FN static int own_row(int turn) { return turn * DOWN + u32(thread_index()) / ALONG; }
  OW_FN static int own_column(int turn) { return (turn * ALONG + u32(thread_index()) % ALONG) * WIDTH; }

  // Starts the epilogue's own loads, which may be long before `finish`.
  OW_FN void fetch(const Args& args, const typename Walk::Rows& rows, const typename Op::Tile& tile, int base) {
#pragma unroll
    for (int i = 0; i < ROW_TURNS; ++i) row[i] = Walk::row(args, tile, rows, own_row(i) * SPLIT + Walk::rank());
#pragma unroll
    for (int i = 0; i < ROW_TURNS; ++i)
#pragma unroll
      for (int j = 0; j < COLUMN_TURNS; ++j) raw[i][j] = Op::fetch_out(args, tile, row[i], base + own_column(j));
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
    for (int down = 0; down < ROW_TURNS; ++down) {
      if (!row[down].live) continue;
#pragma unroll
      for (int along = 0; along < COLUMN_TURNS; ++along) {
        const int i = own_row(down), j = own_column(along);
        const auto sum = SPLIT > 1 ? add<WIDTH, SPLIT>(&inbox.sums[0][i][j], ROWS / SPLIT * COLUMNS)
                                   : add<WIDTH, Config::DEPTH_WARPS>(&partials.sums[0][i][j], ROWS * (COLUMNS + 8));
        Side::finish(args, tile, row[down], base + j, sum, raw[down][along], partials.side, i * SPLIT + Walk::rank(), j);
      }
    }
    if constexpr (SPLIT > 1) cluster.close();
    barrier();  // the next tile reuses the partial sums' memory
  }

  template <int V, int PARTS> OW_FN static Pack<Total, V> add(const Total* first, int stride) {
    constexpr int ALIGN = V < 4 ? V : 4;
    Pack<Total, V> sum = load<V, ALIGN>(first);
#pragma unroll
    for (int part = 1; part < PARTS; ++part) {
      const auto piece = load<V, ALIGN>(first + part * stride);
#pragma unroll
      for (int lane = 0; lane < V; ++lane) sum.set(lane, sum[lane] + piece[lane]);
    }
    return sum;
  }
};
