// A contraction with many rows a key. Slabs of DEPTH pass through a ring of STAGES buffers in shared memory: plain
// aligned operands by asynchronous copies, others through registers, where they are decoded.
template <class Op, class Config> struct Tiled {
  using T = typename Op::Operand;
  using Walk = Tiles<Op, Config>;
  using Sums = Merge<Op, Config>;
  using Tile = typename Op::Tile;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Config::COLUMNS, DEPTH = Config::DEPTH, STAGES = Config::STAGES;
  static constexpr int THREADS = Config::THREADS, SPLIT = Config::SPLIT;
  static constexpr int WARP_ROWS = ROWS / Config::ROW_WARPS, WARP_COLUMNS = COLUMNS / Config::COLUMN_WARPS;
  static constexpr bool ALONG_DEPTH = Op::RIGHT_ALONG_DEPTH, ALONG_ROWS = Op::LEFT_ALONG_ROWS;

  // LINES x LENGTH elements, moved 8 at a time. The padding spreads a fragment's rows over all banks.
  template <int LINES, int LENGTH> struct Slab {
    static constexpr int PITCH = LENGTH + 8, VECTORS = LINES * LENGTH / 8, TURNS = (VECTORS + THREADS - 1) / THREADS;
    alignas(16) T elements[LINES * PITCH];
    OW_FN static int line(int turn) { return (turn * THREADS + thread_index()) / (LENGTH / 8); }
    OW_FN static int place() { return thread_index() % (LENGTH / 8) * 8; }
    OW_FN static bool has(int turn) { return VECTORS % THREADS == 0 || line(turn) < LINES; }
    OW_FN T* vector(int turn) { return elements + line(turn) * PITCH + place(); }
  };
  using Left = Slab<ALONG_ROWS ? DEPTH : ROWS, ALONG_ROWS ? ROWS : DEPTH>;
  using Right = Slab<ALONG_DEPTH ? COLUMNS : DEPTH, ALONG_DEPTH ? DEPTH : COLUMNS>;
  using WarpSums = StepSums<typename Op::Total>[WARP_ROWS / 16][WARP_COLUMNS / 8];
  struct Stage { Left left; Right right; };
  struct Shared {
    union { Stage stages[STAGES]; typename Sums::Partials partials; };
    typename Sums::Inbox inbox;
  };

  // One thread's share of a slab's loads.
  struct Loader {
    const Args& args;
    const Tile& tile;
    int base;
    typename Choose<ALONG_ROWS, int, typename Op::Row>::type row[Left::TURNS];
    typename Op::LeftRaw left[Left::TURNS];
    typename Op::RightRaw right[Right::TURNS];

    OW_FN int column(int turn) const { return base + (ALONG_DEPTH ? Right::line(turn) : Right::place()); }
    OW_FN static int depth(int turn) { return ALONG_DEPTH ? Right::place() : Right::line(turn); }
    OW_FN static int left_depth(int turn) { return ALONG_ROWS ? Left::line(turn) : Left::place(); }

    OW_FN void begin(Stage& stage, int k) {
#pragma unroll
      for (int turn = 0; turn < Right::TURNS; ++turn) {
        if (!Right::has(turn)) continue;
        if constexpr (Op::RIGHT_COPIES) copy_async(stage.right.vector(turn), Op::right_source(args, tile,
            column(turn), k + depth(turn)));
        else right[turn] = Op::fetch_right(args, tile, column(turn), k + depth(turn));
      }
#pragma unroll
      for (int turn = 0; turn < Left::TURNS; ++turn) {
        if (!Left::has(turn)) continue;
        if constexpr (Op::LEFT_COPIES) copy_async(stage.left.vector(turn), Op::left_source(args, tile, row[turn],
            k + left_depth(turn)));
        else left[turn] = Op::fetch_left(args, tile, row[turn], k + left_depth(turn));
      }
    }
    OW_FN void end(Stage& stage, int k) {
#pragma unroll
      for (int turn = 0; turn < Right::TURNS; ++turn)
        if (!Op::RIGHT_COPIES && Right::has(turn))
          store<8>(stage.right.vector(turn), Op::decode_right(args, tile, column(turn), k + depth(turn), right[turn]));
#pragma unroll
      for (int turn = 0; turn < Left::TURNS; ++turn)
        if (!Op::LEFT_COPIES && Left::has(turn))
          store<8>(stage.left.vector(turn), Op::decode_left(args, tile, row[turn], k + left_depth(turn), left[turn]));
    }
  };

  OW_FN static void run(const Args& args, Shared& shared) {
    typename Sums::Cluster cluster(shared.inbox.arrivals);
    Walk::begin();
    Walk::for_each(args, [&](const typename Walk::Rows& rows, const Tile& tile, int base) {
      run_tile(args, shared, cluster, rows, tile, base);
    });
    Walk::end();
    cluster.open();
  }

  OW_FN static void run_tile(const Args& args, Shared& shared, typename Sums::Cluster& cluster,
                             const typename Walk::Rows& rows, const Tile& tile, int base) {
    const int warp = warp_index(), lane = lane_index();
    const int first_row = warp / Config::COLUMN_WARPS * WARP_ROWS, first_column = warp % Config::COLUMN_WARPS * WARP_COLUMNS;
    Loader loader{args, tile, base};
#pragma unroll
    for (int turn = 0; turn < Left::TURNS; ++turn) {
      if constexpr (ALONG_ROWS) loader.row[turn] = rows.first + Left::place();
      else loader.row[turn] = Walk::row(args, tile, rows, Left::line(turn));
    }
    Sums merge;
    Sums::Side::prefetch(args, rows, tile, base, warp);
    if constexpr (Config::FETCH_OUT_FIRST) merge.fetch(args, rows, tile, base);

    // Each block of a cluster takes a run of slabs.
    const int all = ceil_div(tile.depth, DEPTH), share = ceil_div(all, SPLIT), skipped = Walk::rank() * share;
    const int slabs = minimum(share, all - skipped);
#pragma unroll 1
    for (int slab = 0; slab < STAGES - 1; ++slab) {
      if (slab < slabs) {
        loader.begin(shared.stages[slab], (skipped + slab) * DEPTH);
        loader.end(shared.stages[slab], (skipped + slab) * DEPTH);
      }
      commit_copies();
    }
    WarpSums sums = {};
#pragma unroll 1
    for (int slab = 0, current = 0; slab < slabs; ++slab, current = current + 1 == STAGES ? 0 : current + 1) {
      wait_for_copies<STAGES - 2>();
      barrier();
      const int ahead = slab + STAGES - 1;
      Stage& emptied = shared.stages[current ? current - 1 : STAGES - 1];
      if (ahead < slabs) loader.begin(emptied, (skipped + ahead) * DEPTH);
      commit_copies();
      accumulate(shared.stages[current], first_row, first_column, sums);
      if (ahead < slabs) loader.end(emptied, (skipped + ahead) * DEPTH);
      if constexpr (Op::EXACT_DEPTH > 0)
        if ((slabs - 1 - slab) % (Op::EXACT_DEPTH / DEPTH) == 0)
#pragma unroll
          for (int i = 0; i < WARP_ROWS / 16 * (WARP_COLUMNS / 8); ++i) sums[i % (WARP_ROWS / 16)][i / (WARP_ROWS / 16)].settle();
    }
    wait_for_copies<0>();
    barrier();  // the partial sums take the ring's memory

#pragma unroll
    for (int i = 0; i < WARP_ROWS / 8; ++i)
#pragma unroll
      for (int j = 0; j < WARP_COLUMNS / 8; ++j) {
        Pack<typename Op::Total, 2> pair{};
        pair.set(0, sums[i / 2][j][i % 2 * 2]), pair.set(1, sums[i / 2][j][i % 2 * 2 + 1]);
        store<2>(&shared.partials.sums[0][first_row + 8 * i + lane / 4][first_column + 8 * j + lane % 4 * 2], pair);
      }
    Sums::Side::run(args, shared.partials.side, rows, tile, base, warp);
    if constexpr (!Config::FETCH_OUT_FIRST) merge.fetch(args, rows, tile, base);
    merge.finish(args, tile, base, shared.partials, shared.inbox, cluster);
  }

  OW_FN static void accumulate(const Stage& stage, int first_row, int first_column, WarpSums& sums) {
    const int lane = lane_index();
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) {
      Pack<T, 8> left[WARP_ROWS / 16];
#pragma unroll
      for (int i = 0; i < WARP_ROWS / 16; ++i)
        left[i] = load_fragments<ALONG_ROWS>(
            stage.left.elements,
            ALONG_ROWS ? (k + lane / 16 * 8 + lane % 8) * Left::PITCH + first_row + 16 * i + lane % 16 / 8 * 8
                       : (first_row + 16 * i + lane % 16) * Left::PITCH + k + lane / 16 * 8);
#pragma unroll
      for (int j = 0; j < WARP_COLUMNS / 16; ++j) {
        const int column = first_column + 16 * j + lane / 16 * 8;
        const Pack<T, 8> right = load_fragments<!ALONG_DEPTH>(
            stage.right.elements,
            ALONG_DEPTH ? (column + lane % 8) * Right::PITCH + k + lane % 16 / 8 * 8 : (k + lane % 16) * Right::PITCH + column);
#pragma unroll
        for (int i = 0; i < WARP_ROWS / 16; ++i) {
          matrix_step(sums[i][2 * j].recent, pairs<0, 2>(left[i]), pairs<1, 3>(left[i]), pairs<0, 1>(right));
          matrix_step(sums[i][2 * j + 1].recent, pairs<0, 2>(left[i]), pairs<1, 3>(left[i]), pairs<2, 3>(right));
        }
      }
    }
  }
};
