// A side sum that is only added, in a tile whose rows have many keys. Its operands follow the main product's through the
// ring. A slab has DEPTH depths of up to SLOTS keys' right operands side by side, and each row's own left operand.
// 32 rows at a time get each key's product and keep only their own, so no row meets another key's NaN.
template <class Op, class Config> struct RingSide {
  using Side = typename Op::Side;
  using T = typename Side::Operand;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Config::COLUMNS, LOADERS = 32 * Config::LOADING_WARPS, WORDS = (ROWS + 31) / 32;
  static constexpr int DEPTH = Config::RING_SIDE_DEPTH, SLOTS = 64 / DEPTH, PRODUCTS = 1 + Config::PAIRED;
  static constexpr int LOWEST = Side::STORES_UNKEYED ? NO_KEY : 0, NO_NUMBER = 255;
  struct Slab { T right[PRODUCTS * COLUMNS][64], left[ROWS][64]; };  // a twin's columns and depths follow
  // The keys that have a depth are numbered. Each SLOTS of them take `rounds` slabs.
  struct Keys {
    int count, rounds, slabs, keys[ROWS];
    u16 own_rounds[ROWS];
    u8 numbers[ROWS];  // of each row's key
  };

  // For the scout. Returns the slabs that these rows need.
  template <class Place>
  OW_FN static int find(const Args& args, const Place (&places)[WORDS], int batch, const typename Op::Tile& tile, Keys& found, bool reports) {
    const int lane = lane_index();
    int keys[WORDS], numbers[WORDS], count = 0, rounds = 0;
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      int key = 0;  // with no test ahead of them, all words' loads start together
      if constexpr (Side::KEYED) key = Side::key(args, places[word].live ? places[word].index : 0, true);
      keys[word] = places[word].live ? key : BAD_KEY, numbers[word] = NO_NUMBER;
    }
    for (;;) {
      int own = BAD_KEY;
#pragma unroll
      for (int word = 0; word < WORDS; ++word) own = maximum(own, keys[word]);
      const int key = __reduce_max_sync(~0u, own);
      if (key < LOWEST) break;
      const auto side = Side::tile(args, key, batch, tile.first);
      const int needed = side.live && side.depth > 0 ? ceil_div(side.depth, DEPTH) : 0;
#pragma unroll
      for (int word = 0; word < WORDS; ++word)
        if (keys[word] == key) keys[word] = BAD_KEY, numbers[word] = needed ? count : NO_NUMBER;
      if (needed && reports && lane == 0) found.keys[count] = key, found.own_rounds[count] = needed;
      count += needed > 0, rounds = maximum(rounds, needed);
    }
#pragma unroll
    for (int word = 0; word < WORDS; ++word)
      if (reports && 32 * word + lane < ROWS) found.numbers[32 * word + lane] = numbers[word];
    if (reports && lane == 0) found.count = count, found.rounds = rounds;
    return ceil_div(count, SLOTS) * rounds;
  }

  // Calls body(first key's number, round) for each slab. Of a depth in parts, the last takes them.
  template <class Slabs, class Body> OW_FN static void for_each_slab(Slabs& ring, const Keys& found, Body body) {
    static_assert(sizeof(Slab) <= sizeof(typename Slabs::Stage));
    const int slabs = Slabs::part() == Slabs::PARTS - 1 ? shuffle(found.slabs, 0) : 0, rounds = shuffle(found.rounds, 0);
#pragma unroll 1
    for (int slab = 0, first = 0, round = 0; slab < slabs; ++slab, ring.advance()) {
      body(reinterpret_cast<Slab&>(ring.stages[ring.current]), first, round);
      if (++round >= rounds) round = 0, first += SLOTS;
    }
  }
  OW_FN static bool takes_part(const Keys& found, int number, int round) { return number < found.count && round < found.own_rounds[number]; }

  template <class Slabs, class Rows>
  OW_FN static void load(const Args& args, Slabs& ring, const Rows& rows, const typename Op::Tile& tile, int base, int loader) {
    if (Config::WAIT == Wait::AT_SIDE && !ring.has_waited) wait_for_previous_kernel(), ring.has_waited = true;
    for_each_slab(ring, rows.report.side, [&](Slab& slab, int first, int round) {
      ring.signals.empty[ring.current].wait(ring.parity ^ 1);
      fill<Side, 0>(args, slab, rows, tile, base, first, round, loader);
      if constexpr (Config::PAIRED) fill<typename Op::Twin::Side, 1>(args, slab, rows, tile, base, first, round, loader);
      // As often as for a slab of the main product.
      Signal& full = ring.signals.full[ring.current];
      if constexpr (Config::RING_SIDE_COPIES) full.arrive_after_copies();
      else commit_copies(), wait_for_copies<0>(), full.arrive();
      if (Op::ROW_SCALES) full.arrive();
      if (loader == 0) full.arrive();
    });
  }

  OW_FN static T* swizzled(T (*lines)[64], u32 line, u32 place) { return &lines[line][place ^ line % 8 * 8]; }

  template <class Hooks, int PRODUCT, class Rows>
  OW_FN static void fill(const Args& args, Slab& slab, const Rows& rows, const typename Op::Tile& tile, int base, int first_key, int round, u32 loader) {
    constexpr int VECTORS = DEPTH / 8, AT_ONCE = LOADERS / VECTORS;
    const Keys& found = rows.report.side;
    const int place = loader % VECTORS * 8, k = round * DEPTH, line = loader / VECTORS;
#pragma unroll 1
    for (int slot = 0; slot < SLOTS; ++slot) {
      if (!takes_part(found, first_key + slot, round)) continue;
      const auto side = Hooks::tile(args, found.keys[first_key + slot], rows.batch, tile.first);
      T* const to = swizzled(slab.right, PRODUCT * COLUMNS + line, slot * DEPTH + place);
#pragma unroll
      for (int first = 0; first < COLUMNS; first += AT_ONCE) {
        const int column = base + first + line;
        if (first + AT_ONCE > COLUMNS && first + line >= COLUMNS) break;
        if constexpr (Hooks::RIGHT_COPIES) copy_async(to + 64 * first, Hooks::right_source(args, side, column, k + place));
        else store<8>(to + 64 * first, Hooks::decode_right(args, side, column, k + place, Hooks::fetch_right(args, side, column, k + place)));
      }
    }
#pragma unroll 1
    for (int at = loader; at < rows.count; at += LOADERS) {
      const int number = found.numbers[at];
      if (u32(number - first_key) >= SLOTS || !takes_part(found, number, round)) continue;
      const auto side = Hooks::tile(args, found.keys[number], rows.batch, tile.first);
      auto row = Hooks::row(args, side, rows.report.indices[at], true);
      row.live = true;  // as in `Ring::Gathered`
#pragma unroll
      for (int i = 0; i < DEPTH; i += 8) {
        T* const to = swizzled(slab.left, at, PRODUCT * DEPTH + i);
        if constexpr (Hooks::LEFT_COPIES) copy_async(to, Hooks::left_source(args, side, row, k + i));
        else store<8>(to, Hooks::decode_left(args, side, row, k + i, Hooks::fetch_left(args, side, row, k + i)));
      }
    }
  }

  template <class Slabs, int PANELS> OW_FN static void add(Slabs& ring, const Keys& found, int warpgroup, float (&sums)[PANELS][ROWS / 2]) {
    for_each_slab(ring, found, [&](Slab& slab, int first, int round) {
      ring.signals.full[ring.current].wait(ring.parity);
      publish_to_async_units();
#pragma unroll 1
      for (int slot = 0; slot < SLOTS; ++slot) {
        if (!lanes_where(takes_part(found, first + slot, round))) continue;
        u32 members[WORDS];
#pragma unroll
        for (int word = 0; word < WORDS; ++word)
          members[word] = lanes_where(32 * word + lane_index() < ROWS && found.numbers[32 * word + lane_index()] == first + slot);
        add_words(uniform_address(&slab), slot, members, warpgroup, sums);
      }
      ring.release(ring.current);
    });
  }

  template <int WORD = 0, int PANELS>
  OW_FN static void add_words(u32 slab, int slot, const u32 (&members)[WORDS], int warpgroup, float (&sums)[PANELS][ROWS / 2]) {
    constexpr int COUNT = ROWS - 32 * WORD < 32 ? 8 : 16;
    if (members[WORD]) {
      float products[PANELS][COUNT];
      begin_products();
#pragma unroll
      for (int i = 0; i < PANELS * DEPTH / 16; ++i) {
        const int panel = i % PANELS, k = i / PANELS * 16;
        const int first_column = Config::TWIN_PANELS ? panel * COLUMNS + 64 * warpgroup : 64 * (warpgroup * PANELS + panel);
        const int product = Config::TWIN_PANELS ? panel : Config::PAIRED * warpgroup;
        narrow_step(products[panel], swizzled_lines(slab + 128 * first_column + 2 * slot * DEPTH, k),
                    swizzled_lines(slab + sizeof(Slab::right) + 2 * product * DEPTH, 32 * WORD * 64 + k), k > 0, T());
      }
      commit_products();
      const u32 own = members[WORD] >> lane_index() % 4 * 2;
      wait_for_products<0>();
      pin(products);
#pragma unroll
      for (int i = 0; i < COUNT * PANELS; ++i)
        if (const int at = i / PANELS; own >> (at / 4 * 8 + at % 2) & 1) sums[i % PANELS][16 * WORD + at] += products[i % PANELS][at];
    }
    if constexpr (WORD + 1 < WORDS) add_words<WORD + 1>(slab, slot, members, warpgroup, sums);
  }
};
