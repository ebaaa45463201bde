// Finding a tile by key and its rows takes several dependent loads, longer than a ring can bridge. So one warp, the scout,
// finds them a tile ahead and reports them in shared memory. STACK blocks of a cluster each take a part of a tile's rows.
template <class Op, class Config> struct RingSide;
struct NoRingSide { struct Keys {}; };
template <class Op, class Config> using RingSideOf = typename Choose<(Config::RING_SIDE_DEPTH > 0), RingSide<Op, Config>, NoRingSide>::type;

template <class Op, class Config> struct ScoutedTiles : Tiles<Op, Config> {
  using Base = Tiles<Op, Config>;
  using Place = typename Base::Place;
  using Ringed = RingSideOf<Op, Config>;
  static constexpr int ROWS = Config::ROWS, STACK = Config::STACK, WORDS = (ROWS + 31) / 32, DONE = -1;
  struct Report {
    int key, count, batch, column;
    int indices[ROWS];  // -1 for no row
    typename Ringed::Keys side;
  };
  struct Shared { Report reports[2]; Signal written[2], read[2]; };
  struct Rows { int key, first, count, batch; const Report& report; };

  OW_FN static void start(Shared& shared) {
    for (int i = 0; i < 2; ++i) shared.written[i].start(32), shared.read[i].start(Config::THREADS - 32);
  }
  OW_FN static Place place(const Args&, const Rows& rows, int i) {
    const int index = i < ROWS ? rows.report.indices[i] : -1;
    return {maximum(index, 0), index >= 0};
  }
  OW_FN static typename Op::Row row(const Args& args, const typename Op::Tile& tile, const Rows& rows, int i) {
    const Place found = place(args, rows, i);
    return Op::row(args, tile, found.index, found.live);
  }

  // For the other warps, as `Tiles::for_each`.
  template <class Body> OW_FN static void follow(const Args& args, Shared& shared, Body body) {
    for (u32 turn = 0;; shared.read[turn++ % 2].arrive()) {
      shared.written[turn % 2].wait(turn / 2 % 2);
      const Report& report = shared.reports[turn % 2];
      const int count = shuffle(report.count, 0), column = shuffle(report.column, 0);
      if (count == DONE) return;
      const Rows rows{shuffle(report.key, 0), 0, count, shuffle(report.batch, 0), report};
      body(rows, Op::tile(args, rows.key, rows.batch, column), column / Config::COLUMNS * Config::COLUMNS);
    }
  }

  template <class Body> OW_FN static void scout(const Args& args, Shared& shared, Body body) {
    const int lane = lane_index(), own = Base::rank() / (Config::SPLIT / STACK);
    u32 turn = 0;
    auto next = [&]() -> Report& { return shared.read[turn % 2].wait(turn / 2 % 2 ^ 1), shared.reports[turn % 2]; };
    Base::for_each(args, [&](const typename Base::Rows& rows, const typename Op::Tile& tile, int base) {
      const int each = ceil_div(rows.count, 16 * STACK) * 16, count = maximum(0, minimum(each, rows.count - own * each));
      Report& report = next();
      int slabs = 0;  // of a side sum. The blocks' rings go in step, so all take the most that one needs
#pragma unroll 1
      for (int part = Config::RING_SIDE_DEPTH ? 0 : own; part < (Config::RING_SIDE_DEPTH ? STACK : own + 1); ++part) {
        Place places[WORDS];
#pragma unroll
        for (int word = 0; word < WORDS; ++word)
          places[word] = Base::place(args, rows, 32 * word + lane < each ? part * each + 32 * word + lane : rows.count);
#pragma unroll
        for (int word = 0; word < WORDS; ++word)
          if (part == own && 32 * word + lane < ROWS) report.indices[32 * word + lane] = places[word].live ? places[word].index : -1;
        if constexpr (Config::RING_SIDE_DEPTH > 0) slabs = maximum(slabs, Ringed::find(args, places, rows.batch, tile, report.side, part == own));
      }
      if (lane == 0) {
        report.key = rows.key, report.count = count, report.batch = rows.batch, report.column = maximum(base, tile.first);
        if constexpr (Config::RING_SIDE_DEPTH > 0) report.side.slabs = slabs;
      }
      shared.written[turn++ % 2].arrive();
      body(Rows{rows.key, 0, count, rows.batch, report}, tile, base);
    });
    if (Report& report = next(); lane == 0) report.count = DONE;
    shared.written[turn % 2].arrive();
  }
};
