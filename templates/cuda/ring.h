// The slabs of a warpgroup product, in a ring in shared memory that loading warps fill. An operand that is a box of a
// tensor comes by the copy engine, as do the stored tensors of one that `NarrowProducts` decodes. Any other comes through
// the hooks, or by cp.async if it is LEFT_ASYNC or the left one lies along its rows. If PAIRED, the right operand has a twin. The second warpgroup multiplies
// that, or with TWIN_PANELS each one's second panel does.
// In a cluster, SHARE blocks have the same rows and STACK blocks the same columns. Each copies its piece of their common operand to all of them.
template <class Op, class Config> struct ScoutedTiles;
template <class Op, class Config> struct LineCopies;
template <class Op, class Config> using WalkOf = typename Choose<Op::KEYED, ScoutedTiles<Op, Config>, Tiles<Op, Config>>::type;
template <class Op, class Config> struct Ring {
  using T = typename Op::Operand;
  using Walk = WalkOf<Op, Config>;
  using Tile = typename Op::Tile;
  static constexpr int ROWS = Config::ROWS, SHARE = Config::SHARE, COLUMNS = Config::COLUMNS / SHARE;
  static constexpr int DEPTH = Config::DEPTH, STAGES = Config::STAGES, STACK = Config::STACK;
  static constexpr int PARTS = Config::SPLIT / SHARE / STACK, PEERS = SHARE + STACK - 1;
  static constexpr int LOADERS = 32 * Config::LOADING_WARPS;
  static constexpr bool LEFT_BOXED = Config::LEFT_BOXED, RIGHT_BOXED = Config::RIGHT_BOXED, ALONG_DEPTH = Op::RIGHT_ALONG_DEPTH;
  static constexpr bool PAIRED = Config::PAIRED, ONLY_BOXES = LEFT_BOXED && RIGHT_BOXED && !Op::ROW_SCALES;
  static constexpr bool ALONG_ROWS = Op::LEFT_ALONG_ROWS, COPIES_LINES = ALONG_ROWS && !ONLY_BOXES;
  static constexpr int LINE = 128 / sizeof(T);
  // Where threads write what lanes have read, racecheck does not see that one lane speaks for its warp.
  static constexpr bool EACH_LANE_RELEASES = Op::ROW_SCALES || (Config::DECODES && Config::RING_SIDE_DEPTH > 0);

  // Panels of swizzled lines, each 128 bytes long.
  template <int LINES, int LENGTH> struct Slab {
    static constexpr int PANELS = LENGTH / LINE, TURNS = (LINES * LENGTH / 8 + LOADERS - 1) / LOADERS;
    alignas(1024) T lines[PANELS][LINES][LINE];

    // fetch(line, place) gives the raw bits of 8 elements, and decode(line, place, raw) their values.
    template <class Fetch, class Decode> OW_FN void fill(int loader, Fetch fetch, Decode decode) {
      constexpr int AT_ONCE = TURNS < 8 ? TURNS : 8;
      const int place = loader % (LENGTH / 8) * 8;
      auto line = [&](int turn) { return (turn * LOADERS + loader) / (LENGTH / 8); };
#pragma unroll 1
      for (int first = 0; first < TURNS && line(first) < LINES; first += AT_ONCE) {
        decltype(fetch(0, 0)) raw[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) raw[i] = fetch(line(first + i), place);
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
          const int at = line(first + i);
          store<8>(&lines[place / 64][at][place % 64 ^ at % 8 * 8], decode(at, place, raw[i]));
        }
      }
    }
  };
  using Left = Slab<ALONG_ROWS ? DEPTH : ROWS, !ALONG_ROWS ? DEPTH : ROWS < LINE ? LINE : ROWS>;
  using Twin = typename Choose<PAIRED, typename Op::Twin, Op>::type;  // its hooks
  template <class Hooks>
  using RightOf = typename Choose<Config::DECODES, typename Hooks::Staged, Slab<ALONG_DEPTH ? COLUMNS : DEPTH, ALONG_DEPTH ? DEPTH : COLUMNS>>::type;
  using Right = RightOf<Op>;
  struct SingleStage { Right right; Left left; };
  struct PairedStage { Right right; alignas(1024) RightOf<Twin> twin; Left left; };
  static constexpr int BLOCK = 32 * Config::BURST, BLOCKS = Op::ROW_SCALES ? DEPTH / (BLOCK + !BLOCK) : 1;  // with a scale each
  using Operands = typename Choose<PAIRED, PairedStage, SingleStage>::type;
  template <class Base> struct Scaled : Base { float row_scales[BLOCKS][ROWS]; };
  template <class Base> struct Padded : Base { char room[Config::LEAST_STAGE - sizeof(Base)]; };
  using Needed = typename Choose<Op::ROW_SCALES, Scaled<Operands>, Operands>::type;
  using Stage = typename Choose<(sizeof(Needed) < Config::LEAST_STAGE), Padded<Needed>, Needed>::type;
  // Eight loaders copy a line of the left operand, and keep where their rows start.
  struct Gathered {
    static constexpr int AT_ONCE = LOADERS / 8, TURNS = (ROWS + AT_ONCE - 1) / AT_ONCE, WIDTH = LINE / 8;
    typename Op::Row own[TURNS];
    const T* starts[TURNS];
    u32 places[2], first_depth;  // in a panel, for the first two turns, after which the swizzle repeats
    bool has_last_turn;

    OW_FN void find(const Args& args, const typename Walk::Rows& rows, const Tile& tile, u32 loader) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        const auto place = Walk::place(args, rows, turn * AT_ONCE + loader / 8);
        own[turn] = Op::row(args, tile, place.index, place.live);
        if (Op::KEYED) own[turn].live = place.live;  // a row that stores nothing is rare, and finding out takes loads
        starts[turn] = Op::left_start(args, tile, own[turn]);
        asm("" : "+l"(starts[turn]));  // or the compiler would work it out again for each slab
      }
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        const u32 line = turn * AT_ONCE + loader / 8;
        pin(places[turn] = line * 128 + (loader % 8 ^ line % 8) * 16);
      }
      pin(first_depth = loader % 8 * WIDTH);
      has_last_turn = ROWS % AT_ONCE == 0 || loader / 8 < ROWS % AT_ONCE;
    }
    OW_FN void copy(const Args& args, const Tile& tile, Left& left, int k) const {
#pragma unroll
      for (int panel = 0; panel < Left::PANELS; ++panel) {
        const int depth = k + panel * LINE + first_depth;
        const i64 offset = Op::left_offset(args, tile, depth);
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn)
          if (turn + 1 < TURNS || has_last_turn)
            copy_or_zero(shared_address(left.lines[panel][turn / 2 * 2 * AT_ONCE]) + places[turn % 2], starts[turn] + offset, Op::has_left(args, tile, own[turn], depth));
      }
    }
  };
  struct Signals { Signal full[STAGES], empty[STAGES]; };

  Stage* stages;
  Signals& signals;
  u32 current = 0, parity = 0;
  bool has_waited = false;

  OW_FN static int part() { return Walk::rank() % PARTS; }  // of the depth
  OW_FN static int across() { return Walk::rank() / PARTS % SHARE; }
  OW_FN static int down() { return Walk::rank() / PARTS / SHARE; }
  OW_FN static int block_at(int down, int across) { return (down * SHARE + across) * PARTS + part(); }
  OW_FN void advance() {
    if (++current == STAGES) current = 0, parity ^= 1;
  }
  OW_FN static int first_slab(const Tile& tile, int of_part = part()) { return of_part * ceil_div(ceil_div(tile.depth, DEPTH), PARTS); }
  template <class Body> OW_FN void for_each_slab(const Tile& tile, Body body) {
    const int end = minimum<int>(ceil_div(tile.depth, DEPTH), first_slab(tile, part() + 1));
#pragma unroll 1
    for (int slab = first_slab(tile); slab < end; ++slab, advance()) body(stages[current], slab * DEPTH);
  }

  OW_FN void start(int loader, const TensorMaps& maps, int readers) {
    if (loader < STAGES) {
      signals.full[loader].start((LEFT_BOXED || RIGHT_BOXED) + LOADERS * (!(LEFT_BOXED && RIGHT_BOXED) + Op::ROW_SCALES));
      signals.empty[loader].start(readers * (PEERS + 32 * EACH_LANE_RELEASES));
    }
    if (loader == 0 && LEFT_BOXED) prefetch_map(maps.left);
    if constexpr (Config::DECODES) {
      if (loader == 0) Op::prefetch_maps(maps);
      if (loader == 0 && PAIRED) Twin::prefetch_maps(maps);
    } else if (loader == 0 && RIGHT_BOXED) prefetch_map(maps.right);
  }

  OW_FN void load(const Args& args, const TensorMaps& maps, const typename Walk::Rows& rows, const Tile& tile, int base, int loader) {
    if constexpr (COPIES_LINES) LineCopies<Op, Config>::load(args, maps, *this, rows.first, tile, base, loader);
    else load_slabs(args, maps, rows, tile, base, loader);
  }

  OW_FN void load_slabs(const Args& args, const TensorMaps& maps, const typename Walk::Rows& rows, const Tile& tile, int base, int loader) {
    int ahead = Config::WAIT != Wait::AT_ROWS || has_waited ? 0 : run_ahead(args, maps, tile, base, loader);
    if (ONLY_BOXES && loader > 0) return;
    Gathered gathered;
    if constexpr (Config::LEFT_ASYNC) gathered.find(args, rows, tile, loader);
    for_each_slab(tile, [&](Stage& stage, int k) {
      signals.empty[current].wait(parity ^ 1);
      if (loader == 0 && (Config::WAIT != Wait::AT_ROWS || ahead-- <= 0)) copy_right(args, maps, current, tile, base, k);
      if (loader == 0) copy_left(args, maps, stage, rows.first, tile, k);
      if constexpr (Op::ROW_SCALES) fill_scales(args, rows, tile, k / BLOCK, loader, stage.row_scales);
      if constexpr (!RIGHT_BOXED) {
        auto column = [&](int line, int place) { return base + (ALONG_DEPTH ? line : place); };
        auto depth = [&](int line, int place) { return k + (ALONG_DEPTH ? place : line); };
        stage.right.fill(loader, [&](int line, int place) { return Op::fetch_right(args, tile, column(line, place), depth(line, place)); },
                         [&](int line, int place, const auto& raw) { return Op::decode_right(args, tile, column(line, place), depth(line, place), raw); });
      }
      if constexpr (Config::LEFT_ASYNC) {
        gathered.copy(args, tile, stage.left, k);
        signals.full[current].arrive_after_copies();
      } else if constexpr (!LEFT_BOXED) {
        auto row = [&](int line) { return Walk::row(args, tile, rows, line); };
        stage.left.fill(loader, [&](int line, int place) { return Op::fetch_left(args, tile, row(line), k + place); },
                        [&](int line, int place, const auto& raw) { return Op::decode_left(args, tile, row(line), k + place, raw); });
      }
      if constexpr (!(LEFT_BOXED && RIGHT_BOXED) && !Config::LEFT_ASYNC) publish_to_async_units(), signals.full[current].arrive();
    });
  }

  // A scale that must be worked out holds the loader up for its loads, about half a microsecond a slab.
  OW_FN void fill_scales(const Args& args, const typename Walk::Rows& rows, const Tile& tile, int first, int loader, float (&to)[BLOCKS][ROWS]) {
    constexpr int COUNT = BLOCKS * ROWS, TURNS = (COUNT + LOADERS - 1) / LOADERS, AT_ONCE = TURNS < 4 ? TURNS : 4;
    warp_barrier();
#pragma unroll 1
    for (u32 at = loader; at < COUNT; at += AT_ONCE * LOADERS) {
      auto scale = [&](int i) {
        return Op::row_scale(args, tile, Walk::row(args, tile, rows, (at + i * LOADERS) % ROWS), first + (at + i * LOADERS) / ROWS);
      };
      decltype(scale(0)) scales[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) scales[i] = scale(i);
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (COUNT % (AT_ONCE * LOADERS) && at + i * LOADERS >= COUNT) break;
        if constexpr (Op::COPIES_SCALES) copy_word(&to[0][0] + at + i * LOADERS, scales[i]);
        else (&to[0][0])[at + i * LOADERS] = scales[i];
      }
    }
    Op::COPIES_SCALES ? signals.full[current].arrive_after_copies() : signals.full[current].arrive();
  }

  // Starts the right operand's copies into the empty ring, and returns their count once the kernel ahead has ended.
  OW_FN int run_ahead(const Args& args, const TensorMaps& maps, const Tile& tile, int base, int loader) {
    const int all = ceil_div(tile.depth, DEPTH), each = ceil_div(all, PARTS);
    const int count = minimum(minimum(each, all - part() * each), STAGES);
    if (loader == 0)
#pragma unroll 1
      for (int slab = 0; slab < count; ++slab) copy_right(args, maps, slab, tile, base, (part() * each + slab) * DEPTH);
    warp_barrier();
    wait_for_previous_kernel(), has_waited = true;
    return count;
  }

  // It also tells the stage's signal of both operands' bytes.
  OW_FN void copy_right(const Args& args, const TensorMaps& maps, int number, const Tile& tile, int base, int k) {
    Stage& stage = stages[number];
    Signal& full = signals.full[number];
    if constexpr (Config::DECODES) full.arrive_expecting(LEFT_BOXED * sizeof(Left) + Op::STAGED_BYTES + PAIRED * Twin::STAGED_BYTES);
    else if constexpr (LEFT_BOXED || RIGHT_BOXED) full.arrive_expecting(LEFT_BOXED * sizeof(Left) + RIGHT_BOXED * (1 + PAIRED) * sizeof(Right));
    u16 same_columns = 0;
#pragma unroll
    for (int i = 0; i < STACK; ++i) same_columns |= 1 << block_at(i, across());
    if constexpr (Config::DECODES) {
      Op::copy_right(args, tile, base, k, maps, stage.right, full, cache_policy<Config::READS_RIGHT_ONCE>());
      if constexpr (PAIRED) Twin::copy_right(args, tile, base, k, maps, stage.twin, full, cache_policy<Config::READS_RIGHT_ONCE>());
    } else if constexpr (RIGHT_BOXED) {
      const int line = down() * ((ALONG_DEPTH ? COLUMNS : DEPTH) / STACK);
#pragma unroll
      for (int panel = 0; panel < Right::PANELS; ++panel) {
        const int column = base + (ALONG_DEPTH ? line : 64 * panel), depth = k + (ALONG_DEPTH ? LINE * panel : line);
        const i64 policy = cache_policy<Config::READS_RIGHT_ONCE>();
        copy_box<(STACK > 1)>(stage.right.lines[panel][line], maps.right, Op::right_corner(args, tile, column, depth), full, policy, same_columns);
        if constexpr (PAIRED)
          copy_box<(STACK > 1)>(stage.twin.lines[panel][line], Twin::map(maps), Twin::right_corner(args, tile, column, depth), full, policy, same_columns);
      }
    }
  }

  OW_FN void copy_left(const Args& args, const TensorMaps& maps, Stage& stage, int first_row, const Tile& tile, int k) {
    u16 same_rows = 0;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) same_rows |= 1 << block_at(down(), i);
    if constexpr (LEFT_BOXED) {
      const int line = across() * ((ALONG_ROWS ? DEPTH : ROWS) / SHARE);
#pragma unroll
      for (int panel = 0; panel < Left::PANELS; ++panel) {
        const auto corner = Op::left_corner(args, tile, first_row + (ALONG_ROWS ? LINE * panel : line), k + (ALONG_ROWS ? line : LINE * panel));
        copy_box<(SHARE > 1)>(stage.left.lines[panel][line], maps.left, corner, signals.full[current], cache_policy<false>(), same_rows);
      }
    }
  }

  // Tells each block that writes to a stage that this warp has read it.
  OW_FN void release(int stage) {
    const int lane = lane_index();
    if constexpr (EACH_LANE_RELEASES) signals.empty[stage].arrive();
    if constexpr (PEERS == 1) {
      if (lane == 0) signals.empty[stage].arrive();
    } else if (lane < PEERS)
      signals.empty[stage].arrive_in(lane < SHARE ? block_at(down(), lane) : block_at((down() + lane - SHARE + 1) % STACK, across()));
  }

  // The right operand takes the product's side of 64, so that any multiple of 8 rows fills the other. It multiplies USED rows.
  template <int USED, int PANELS> OW_FN void multiply(const Tile& tile, int first_column, bool is_twin, float (&sums)[PANELS][ROWS / 2]) {
    // Two warpgroups fill each other's pauses. A lone one starts a slab before the last has ended.
    constexpr bool LAGS = Config::WARPGROUPS == 1 && STAGES > 3;
    int last = -1;
    pin(sums);
    for_each_slab(tile, [&](Stage& stage, int) {
      signals.full[current].wait(parity);
      if constexpr (Config::LEFT_ASYNC || COPIES_LINES) publish_to_async_units();
      const u32 left = shared_address(stage.left.lines);
      const u32 right = shared_address(ALONG_DEPTH ? stage.right.lines[0][first_column] : stage.right.lines[first_column / 64][0]) + is_twin * sizeof(Right);
      begin_products();
#pragma unroll
      for (int k = 0; k < DEPTH; k += 16)
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
          const int own = Config::TWIN_PANELS ? 0 : panel, twin_at = (panel - own) * sizeof(Right) / sizeof(T);
          const int right_at = twin_at + (ALONG_DEPTH ? (k / 64 * COLUMNS + 64 * own) * 64 + k % 64 : (own * DEPTH + k) * 64);
          const i64 rows = ALONG_ROWS ? swizzled_lines<128 * DEPTH>(left, k * 64) : swizzled_lines(left, k / 64 * ROWS * 64 + k % 64);
          warpgroup_step<T, !ALONG_DEPTH, ALONG_ROWS>(first_of<USED / 2>(sums[panel]), swizzled_lines(right, right_at), rows);
        }
      commit_products();
      wait_for_products<LAGS>();
      if (!LAGS || last >= 0) release(LAGS ? last : current);
      last = current;
    });
    wait_for_products<0>();
    if (LAGS && last >= 0) release(last);
    pin(sums);
  }
};
