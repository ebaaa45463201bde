// `tiled` on sm_90a. A block stays for many tiles, and its warps have one role each: warpgroups multiply and run the
// epilogue, loaders fill the ring, and helpers work out the side sum meanwhile. Only they wait for its operand.
template <class Op, class Config> struct TiledWarpgroups {
  using Walk = Tiles<Op, Config>;
  using Slabs = Ring<Op, Config>;
  using Finish = Epilogues<Op, Config>;
  using Side = typename Finish::Side;
  using Rows = typename Walk::Rows;
  using Tile = typename Op::Tile;
  static constexpr int PARTS = Slabs::PARTS, HELPERS = Finish::HELPERS;
  static constexpr int MULTIPLIERS = 128 * Config::WARPGROUPS, FIRST_HELPER = MULTIPLIERS + Slabs::LOADERS;

  struct Shared {
    union { typename Slabs::Stage stages[Config::STAGES]; typename Finish::Partials partials; };
    union { typename Side::Shared side; typename Finish::Staging staging; };
    alignas(16) typename Finish::Strips strips;
    typename Op::Row rows[Finish::KEEPS_ROWS ? Config::ROWS : 1];
    typename Slabs::Signals signals;
    Signal helped, finished;
  };

  OW_FN static void run(const Args& args, const TensorMaps& maps, Shared& shared) {
    const int warp = shuffle(warp_index(), 0), thread = thread_index();  // the shuffle shows that roles are uniform
    const bool multiplies = warp < MULTIPLIERS / 32, loads = !multiplies && warp < FIRST_HELPER / 32;
    Slabs ring{shared.stages, shared.signals}, reader = ring;  // apart, so that the reader's place is uniform
    if (loads) ring.start(thread - MULTIPLIERS, maps, MULTIPLIERS / 32);
    if (HELPERS && thread == 0) shared.helped.start(HELPERS), shared.finished.start(MULTIPLIERS);
    if constexpr (Slabs::PEERS > 1) cluster_barrier();
    else barrier();
    Walk::begin();

    u32 parity = 0;
    Walk::for_each(args, [&](const Rows& rows, const Tile& tile, int cluster_base) {
      const int base = cluster_base + Slabs::across() * Slabs::COLUMNS, own_base = base + Slabs::part() * Finish::OWN;
      if (multiplies) {
        typename Finish::Sums sums = {};
        reader.multiply(tile, warp / 4 * 64 * Finish::PANELS, sums);
        if constexpr (PARTS > 1) Finish::leave_partials(shared.partials, sums);
        else {
          if constexpr (HELPERS) shared.helped.wait(parity);
          if constexpr (Config::STAGED) Finish::stage(args, shared, tile, base, sums);
          else Finish::finish_in_strips(args, shared, rows, tile, base, sums);
          if constexpr (HELPERS) shared.finished.arrive();
        }
      } else if (loads) {
        ring.load(args, maps, rows, tile, base, thread - MULTIPLIERS);
        warp_barrier();  // idle lanes must not run ahead into a wait, which would hold up the one that copies
      } else if constexpr (HELPERS) help(args, maps, shared, rows, tile, own_base, warp - FIRST_HELPER / 32, parity);
      if constexpr (PARTS > 1) Finish::finish_parts(args, shared, rows, tile, own_base);
      parity ^= 1;
    });
    Walk::end();
    if constexpr (Slabs::PEERS > 1 && PARTS == 1) cluster_barrier();  // others may still signal this block
  }

  OW_FN static void help(const Args& args, const TensorMaps& maps, Shared& shared, const Rows& rows, const Tile& tile,
                         int base, int warp, u32 parity) {
    const int helper = thread_index() - FIRST_HELPER;
    if (Config::STAGED && helper == 0) prefetch_map(maps.out);
    Side::prefetch(args, rows, tile, base, warp);
    for (int i = helper; i < Config::ROWS; i += HELPERS) shared.rows[i] = Walk::row(args, tile, rows, i);
    Side::run(args, shared.side, rows, tile, base, warp);
    if constexpr (PARTS == 1) {
      shared.helped.arrive();
      if (!Config::STAGED || helper == 0) shared.finished.wait(parity);
      if constexpr (Config::STAGED) {
        if (helper == 0) Finish::store_staged(args, maps.out, shared.staging, rows, tile, base);
        warp_barrier();
        barrier_among<HELPERS>(1);
      }
    }
  }
};
