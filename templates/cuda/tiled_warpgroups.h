// `tiled` on sm_90a. A block stays for many tiles, and its warps have one role each: warpgroups multiply and run the
// epilogue, loaders fill the ring, and helpers work out the side sum meanwhile. Only they wait for its operand.
// Where rows have a key, the last warp is the scout of `ScoutedTiles`, and a helper stores the results.
template <class Op, class Config> struct AddedSide;
template <class Op, class Config> struct NarrowProducts;
template <class Op, class Config> struct RowsFirst;
template <class Op, class Config> struct RingSide;
struct NoScout { struct Shared {}; };
struct NoAddedSide { struct Operands {}; struct Keys {}; };
template <int N> struct Number { static constexpr int VALUE = N; };
template <class Op, class Config> struct TiledWarpgroups {
  using Walk = WalkOf<Op, Config>;
  using Slabs = Ring<Op, Config>;
  using Finish = Epilogues<Op, Config>;
  using Side = typename Finish::Side;
  static constexpr bool ADDS = Config::ADDED_DEPTH > 0;
  using Added = typename Choose<ADDS, AddedSide<Op, Config>, NoAddedSide>::type;
  using Rows = typename Walk::Rows;
  using Tile = typename Op::Tile;
  static constexpr int PARTS = Slabs::PARTS, HELPERS = Finish::HELPERS;
  static constexpr int MULTIPLIERS = 128 * Config::WARPGROUPS, FIRST_HELPER = MULTIPLIERS + Slabs::LOADERS;

  struct Turn {
    const Rows& rows;
    const Tile& tile;
    int base;  // the block's first column
    u32 parity;
    OW_FN int own_base() const { return base + Slabs::part() * Finish::OWN; }
  };
  struct Shared {
    union { typename Slabs::Stage stages[Config::STAGES]; typename Finish::Partials partials; };
    union { typename Side::Shared side; typename Added::Operands operands; typename Finish::Staging staging; };
    alignas(16) typename Finish::Strips strips;
    typename Op::Row rows[Finish::KEEPS_ROWS ? Config::ROWS : 1];
    typename Added::Keys keys;
    typename Choose<Op::KEYED, Walk, NoScout>::type::Shared scouted;
    typename Slabs::Signals signals;
    Signal helped, finished;
  };

  OW_FN static void run(const Args& args, const TensorMaps& maps, Shared& shared) {
    const int warp = shuffle(warp_index(), 0), thread = thread_index();  // the shuffle shows that roles are uniform
    const bool multiplies = warp < MULTIPLIERS / 32, loads = !multiplies && warp < FIRST_HELPER / 32;
    const bool scouts = Op::KEYED && warp == Config::THREADS / 32 - 1;
    Slabs ring{shared.stages, shared.signals}, reader = ring;  // apart, so that the reader's place is uniform
    if (loads) ring.start(thread - MULTIPLIERS, maps, MULTIPLIERS / 32);
    if (HELPERS && thread == 0) shared.helped.start(HELPERS), shared.finished.start(MULTIPLIERS);
    if constexpr (Op::KEYED)
      if (thread == 32) Walk::start(shared.scouted);
    if constexpr (Slabs::PEERS > 1) cluster_barrier();
    else barrier();
    Walk::begin();
    if (Config::WAIT == Wait::AT_ROWS && !loads && !scouts) wait_for_previous_kernel();

    // A twin of narrow types has hooks of its own, and so a main loop of its own.
    constexpr bool TWO_LOOPS = Config::PAIRED && Config::BURST > 0 && !Config::ROWS_FIRST;
    auto multiply_tile = [&](const Turn& turn) {
      if constexpr (Config::ROWS_FIRST) multiply_rows_first(args, shared, reader, turn, warp);
      else multiply<false>(args, shared, reader, turn, warp);
    };
    auto multiply_twin = [&](const Turn& turn) {
      if constexpr (TWO_LOOPS) multiply<true>(args, shared, reader, turn, warp);
    };
    auto load_tile = [&](const Turn& turn) {
      ring.load(args, maps, turn.rows, turn.tile, turn.base, thread - MULTIPLIERS);
      warp_barrier();  // idle lanes must not run ahead into a wait, which would hold up the one that copies
      if constexpr (Config::RING_SIDE_DEPTH > 0) RingSide<Op, Config>::load(args, ring, turn.rows, turn.tile, turn.base, thread - MULTIPLIERS);
    };
    auto help_tile = [&](const Turn& turn) {
      if constexpr (HELPERS) help(args, maps, shared, turn, warp - FIRST_HELPER / 32);
    };
    if constexpr (PARTS > 1) {
      auto finish = [&](const Turn& turn) { Finish::finish_parts(args, shared, turn.rows, turn.tile, turn.own_base()); };
      if (scouts) for_each_turn<true>(args, shared, finish);
      else
        for_each_turn(args, shared, [&](const Turn& turn) {
          !multiplies ? (loads ? load_tile(turn) : help_tile(turn)) : TWO_LOOPS && warp >= 4 ? multiply_twin(turn) : multiply_tile(turn);
          finish(turn);
        });
    } else if (multiplies) {
      if constexpr (Config::TAKEN_REGISTERS) take_registers<Config::TAKEN_REGISTERS>();
      if (TWO_LOOPS && warp >= 4) for_each_turn(args, shared, multiply_twin);
      else for_each_turn(args, shared, multiply_tile);
    } else {
      if constexpr (Config::TAKEN_REGISTERS) yield_registers<3 * 168 - 2 * Config::TAKEN_REGISTERS>();
      if (loads) for_each_turn(args, shared, load_tile);
      else if (scouts) for_each_turn<true>(args, shared, [](const Turn&) {});
      else for_each_turn(args, shared, help_tile);
    }
    if constexpr (Config::LEFT_ASYNC || Slabs::COPIES_LINES || Op::COPIES_SCALES) commit_copies(), wait_for_copies<0>();
    Walk::end();
    if constexpr (Slabs::PEERS > 1 && PARTS == 1) cluster_barrier();  // others may still signal this block
  }

  template <bool SCOUTS = false, class Body> OW_FN static void for_each_turn(const Args& args, Shared& shared, Body body) {
    u32 parity = 0;
    auto visit = [&](const Rows& rows, const Tile& tile, int cluster_base) {
      body(Turn{rows, tile, cluster_base + Slabs::across() * Slabs::COLUMNS, parity});
      parity ^= 1;
    };
    if constexpr (Op::KEYED && SCOUTS) Walk::scout(args, shared.scouted, visit);
    else if constexpr (Op::KEYED) Walk::follow(args, shared.scouted, visit);
    else if constexpr (!SCOUTS) Walk::for_each(args, visit);
  }

  // A tile of few rows takes narrower products, each with a main loop of its own.
  template <int USED = Config::ROWS, class Body> OW_FN static void with_used_rows(int count, Body body) {
    if constexpr (Op::KEYED && USED > 16) {
      if (count <= USED - 16) return with_used_rows<USED - 16>(count, body);
    }
    body(Number<USED>());
  }

  template <bool IS_TWIN> OW_FN static void multiply(const Args& args, Shared& shared, Slabs& ring, const Turn& turn, int warp) {
    typename Finish::Sums sums = {};
    const int first_column = Finish::SWAPS ? 0 : warp / 4 * 64 * (Finish::PANELS - Config::TWIN_PANELS);
    if constexpr (Config::BURST > 0) NarrowProducts<Op, Config>::template multiply<IS_TWIN>(args, ring, turn.tile, turn.base, first_column, sums);
    else
      with_used_rows(turn.rows.count, [&](auto used) {
        ring.template multiply<decltype(used)::VALUE>(turn.tile, first_column, Finish::SWAPS && warp >= 4, sums);
      });
    if constexpr (Config::RING_SIDE_DEPTH > 0) RingSide<Op, Config>::add(ring, turn.rows.report.side, warp / 4, sums);
    if constexpr (PARTS > 1) Finish::leave_partials(shared.partials, sums);
    else {
      if constexpr (HELPERS) shared.helped.wait(turn.parity);
      if constexpr (Config::STAGED && Finish::SWAPS) Finish::swap_halves(shared.staging, sums);
      if constexpr (Config::STAGED) Finish::stage(args, shared, turn.tile, turn.base, turn.rows.count, sums, Op::HAS_SIDE && !add_side(shared, warp, sums));
      else Finish::finish_in_strips(args, shared, turn.rows, turn.tile, turn.base, sums);
      if constexpr (HELPERS) shared.finished.arrive();
    }
  }

  OW_FN static void multiply_rows_first(const Args& args, Shared& shared, Slabs& ring, const Turn& turn, int warp) {
    using Products = RowsFirst<Op, Config>;
    typename Products::Sums sums = {};
    Products::multiply(args, ring, turn.tile, turn.base, warp, sums);
    if constexpr (PARTS > 1) Products::leave_partials(shared.partials, warp, sums);
    else shared.helped.wait(turn.parity), Products::stage(args, shared, turn.tile, turn.base, warp, sums), shared.finished.arrive();
  }

  // Returns whether the sums now hold the side sum too.
  OW_FN static bool add_side(Shared& shared, int warp, typename Finish::Sums& sums) {
    if constexpr (ADDS) {
      if (shared.keys.count < 0) return false;
#pragma unroll
      for (int panel = 0; panel < Finish::PANELS; ++panel)
        Added::add(shared.operands, shared.keys, (warp / 4 * Finish::PANELS + panel) * 64, sums[panel]);
      barrier_among<MULTIPLIERS>(2);  // the results take the operands' memory
    }
    return ADDS;
  }

  OW_FN static void help(const Args& args, const TensorMaps& maps, Shared& shared, const Turn& turn, int warp) {
    const Rows& rows = turn.rows;
    const Tile& tile = turn.tile;
    const int helper = thread_index() - FIRST_HELPER, base = turn.own_base();
    if (Config::STAGED && !Op::KEYED && helper == 0) prefetch_map(maps.out);
    Side::prefetch(args, rows, tile, base, warp);
#pragma unroll
    for (int first = 0; first < Config::ROWS; first += HELPERS)
      if (const int i = first + helper; i < Config::ROWS) shared.rows[i] = Walk::row(args, tile, rows, i);
    if constexpr (ADDS) {
      if (warp == 0) Added::find_keys(args, shared.keys, rows, tile);
      if constexpr (Config::WAIT == Wait::AT_SIDE) wait_for_previous_kernel();
      barrier_among<HELPERS>(1);
      if (shared.keys.count < 0) Side::run(args, shared.side, rows, tile, base, warp);
      else Added::template lay_out<HELPERS>(args, shared.operands, shared.keys, rows, tile, base, helper);
    } else Side::run(args, shared.side, rows, tile, base, warp);
    if constexpr (PARTS == 1) {
      shared.helped.arrive();
      if (!Config::STAGED || Op::KEYED || helper == 0) shared.finished.wait(turn.parity);
      if constexpr (Config::STAGED) {
        if constexpr (Op::KEYED) Finish::scatter_staged(args, shared, tile, base, rows.count);
        else if (helper == 0) Finish::store_staged(args, maps.out, shared.staging, rows, tile, base);
        warp_barrier();
        barrier_among<HELPERS>(1);
      }
    }
  }
};
