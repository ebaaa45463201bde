// `tiled` on sm_90a. A block stays for many tiles, and its warps have one role each: warpgroups multiply and run the
// epilogue, loading warps fill the ring, and others work out the side sum meanwhile. Only those wait for its operand.
//
// Where PARTS blocks of a cluster share the depth, each then finishes its OWN columns, adding the parts in order.
template <class Op, class Config> struct TiledWarpgroups {
  using Walk = Tiles<Op, Config>;
  using Slabs = Ring<Op, Config>;
  using Rows = typename Walk::Rows;
  using Tile = typename Op::Tile;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Slabs::COLUMNS, PARTS = Slabs::PARTS, OWN = COLUMNS / PARTS;
  static constexpr int THREADS = Config::THREADS, WARPGROUPS = Config::WARPGROUPS, PANELS = COLUMNS / 64 / WARPGROUPS;
  static constexpr int MULTIPLIERS = 128 * WARPGROUPS, FIRST_SIDE_THREAD = MULTIPLIERS + Slabs::LOADERS;
  static constexpr int SIDE_THREADS = THREADS - FIRST_SIDE_THREAD, STRIP = Config::STRIP;
  using Side = SideOf<Op, Config, OWN, SIDE_THREADS / 32, 1>;
  using Sums = float[PANELS][ROWS / 2];

  struct Shared {
    union {
      typename Slabs::Stage stages[Config::STAGES];
      float partials[PARTS > 1 ? ROWS : 1][COLUMNS + 4];
    };
    alignas(16) float strips[PARTS > 1 ? 1 : WARPGROUPS][PARTS > 1 ? 1 : STRIP][64 + 4];
    typename Side::Shared side;
    typename Op::Row rows[Op::HAS_SIDE ? ROWS : 1];
    typename Slabs::Signals signals;
    Signal side_full, side_empty;
  };

  OW_FN static void run(const Args& args, const TensorMaps& maps, Shared& shared) {
    const int warp = shuffle(warp_index(), 0), thread = thread_index();  // the shuffle shows that roles are uniform
    const bool multiplies = warp < MULTIPLIERS / 32, loads = !multiplies && warp < FIRST_SIDE_THREAD / 32;
    Slabs ring{shared.stages, shared.signals}, reader = ring;  // apart, so that the reader's place is uniform
    if (loads) ring.start(thread - MULTIPLIERS, maps, MULTIPLIERS / 32);
    if (Op::HAS_SIDE && thread == 0) shared.side_full.start(SIDE_THREADS), shared.side_empty.start(MULTIPLIERS);
    if constexpr (Config::SHARE > 1) cluster_barrier();
    else barrier();
    Walk::begin();

    u32 done = 0;
    Walk::for_each(args, [&](const Rows& rows, const Tile& tile, int cluster_base) {
      const int base = cluster_base + Walk::rank() / PARTS * COLUMNS, own_base = base + Slabs::part() * OWN;
      if (multiplies) {
        Sums sums = {};
        reader.multiply(tile, warp / 4 * 64 * PANELS, sums);
        if constexpr (PARTS > 1) leave_partials(shared, sums);
        else {
          if constexpr (Op::HAS_SIDE) shared.side_full.wait(done & 1);
          finish_in_strips(args, shared, rows, tile, base, sums);
          if constexpr (Op::HAS_SIDE) shared.side_empty.arrive();
        }
      } else if (loads) {
        ring.load(args, maps, rows, tile, base, thread - MULTIPLIERS);
        warp_barrier();  // idle lanes must not run ahead into a wait, which would hold up the one that copies
      } else if constexpr (Op::HAS_SIDE) {
        const int side_warp = warp - FIRST_SIDE_THREAD / 32;
        if (done == 0) Side::prefetch(args, rows, tile, own_base, side_warp);
        else if (PARTS == 1) shared.side_empty.wait(~done & 1);
        for (int i = thread - FIRST_SIDE_THREAD; i < ROWS; i += SIDE_THREADS) shared.rows[i] = Walk::row(args, tile, rows, i);
        Side::run(args, shared.side, rows, tile, own_base, side_warp);
        if constexpr (PARTS == 1) shared.side_full.arrive();
      }
      if constexpr (PARTS > 1) finish_parts(args, shared, rows, tile, own_base);
      ++done;
    });
    Walk::end();
    if constexpr (Config::SHARE > 1 && PARTS == 1) cluster_barrier();  // others may still signal this block
  }

  OW_FN static typename Op::Row row(const Args& args, const Shared& shared, const Rows& rows, const Tile& tile, int i) {
    if constexpr (Op::HAS_SIDE) return shared.rows[i];
    else return Walk::row(args, tile, rows, i);
  }

  // Rows [first, first + COUNT) of a panel's sums go to `to`, a row at a time, from its column 0.
  template <int COUNT, int PITCH> OW_FN static void transpose(const float (&sums)[ROWS / 2], int first, float* to) {
    to += lane_index() % 4 * 2 * PITCH + thread_index() % 128 / 32 * 16 + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) to[(i / 4 * 8 + i % 2) * PITCH + i % 4 / 2 * 8] = sums[first / 2 + i];
  }

  OW_FN static void finish_in_strips(const Args& args, Shared& shared, const Rows& rows, const Tile& tile, int base, const Sums& sums) {
    constexpr int TURNS = (STRIP + 15) / 16, STRIPS = ROWS / STRIP;
    const int warpgroup = thread_index() / 128, line = thread_index() % 128 / 8, place = thread_index() % 8 * 8;
    auto& strip = shared.strips[warpgroup];
    auto offset = [&](int step) { return (warpgroup * PANELS + step / STRIPS) * 64 + place; };
    auto index = [&](int step, int turn) { return step % STRIPS * STRIP + (16 * turn + line) % STRIP; };
    typename Op::Row own[2][TURNS];
    typename Op::OutRaw raw[2][TURNS];
    auto fetch = [&](int step) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        own[step % 2][turn] = row(args, shared, rows, tile, index(step, turn));
        raw[step % 2][turn] = Op::fetch_out(args, tile, own[step % 2][turn], base + offset(step));
      }
    };
    fetch(0);
#pragma unroll
    for (int step = 0; step < PANELS * STRIPS; ++step) {
      if (step + 1 < PANELS * STRIPS) fetch(step + 1);
      barrier_among<128>(1 + warpgroup);
      transpose<STRIP, 64 + 4>(sums[step / STRIPS], step % STRIPS * STRIP, strip[0]);
      barrier_among<128>(1 + warpgroup);
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn)
        if (line < STRIP)
          Side::finish(args, tile, own[step % 2][turn], base + offset(step), load<8, 4>(&strip[16 * turn + line][place]),
                       raw[step % 2][turn], shared.side, index(step, turn), offset(step));
    }
  }

  OW_FN static void leave_partials(Shared& shared, const Sums& sums) {
    barrier_among<MULTIPLIERS>(1);  // they take the ring's memory
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      transpose<ROWS, COLUMNS + 4>(sums[panel], 0, &shared.partials[0][(thread_index() / 128 * PANELS + panel) * 64]);
  }

  OW_FN static void finish_parts(const Args& args, Shared& shared, const Rows& rows, const Tile& tile, int own_base) {
    cluster_barrier();
    const int vectors = minimum(ROWS, Op::rows(args) - rows.first) * (OWN / 8), first_block = Walk::rank() - Slabs::part();
#pragma unroll 2
    for (int vector = thread_index(); vector < vectors; vector += THREADS) {
      const int i = u32(vector) / (OWN / 8), offset = u32(vector) % (OWN / 8) * 8;
      const typename Op::Row own = row(args, shared, rows, tile, i);
      const typename Op::OutRaw raw = Op::fetch_out(args, tile, own, own_base + offset);
      Pack<float, 8> sum{};
#pragma unroll
      for (int piece = 0; piece < 2 * PARTS; ++piece) {
        const auto four = load_from_block(&shared.partials[i][Slabs::part() * OWN + offset + piece % 2 * 4], first_block + piece / 2);
#pragma unroll
        for (int j = 0; j < 4; ++j) sum.set(piece % 2 * 4 + j, sum[piece % 2 * 4 + j] + four[j]);
      }
      Side::finish(args, tile, own, own_base + offset, sum, raw, shared.side, i, offset);
    }
    publish_to_async_units();
    cluster_barrier();
  }
};
