// A side sum that is only added, in a tile whose rows have many keys. Its operands follow the main product's through the
// ring. A slab has DEPTH depths of up to SLOTS keys' right operands side by side, and each row's own left operand.
// 32 rows at a time get each key's product and keep only their own, so no row meets another key's NaN.
template <class Op, class Config> struct RingSide {
  using Walk = Tiles<Op, Config>;
  using Slabs = Ring<Op, Config>;
  using Side = typename Op::Side;
  using T = typename Side::Operand;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Slabs::COLUMNS, LOADERS = Slabs::LOADERS, WORDS = (ROWS + 31) / 32;
  static constexpr int DEPTH = Config::RING_SIDE_DEPTH, SLOTS = 64 / DEPTH, PRODUCTS = 1 + Config::PAIRED;
  static constexpr int DONE = BAD_KEY, LOWEST = Side::STORES_UNKEYED ? NO_KEY : 0;
  struct Slab { T right[PRODUCTS * COLUMNS][64], left[ROWS][64]; };  // a twin's columns and depths follow
  struct Keys { u32 slots, is_last, members[SLOTS][WORDS]; };
  static_assert(sizeof(Slab) <= sizeof(typename Slabs::Stage));

  OW_FN static Slab& slab_of(Slabs& ring) { return reinterpret_cast<Slab&>(ring.stages[ring.current]); }
  OW_FN static T* swizzled(T (*lines)[64], u32 line, u32 place) { return &lines[line][place ^ line % 8 * 8]; }
  OW_FN static int largest(const int (&keys)[WORDS]) {
    int own = DONE;
#pragma unroll
    for (int word = 0; word < WORDS; ++word) own = maximum(own, keys[word]);
    return __reduce_max_sync(~0u, own);
  }

  // Each loading warp finds the same keys. The last part of the depth takes them.
  OW_FN static void load(const Args& args, Slabs& ring, Keys* told, const typename Walk::Rows& rows, const typename Op::Tile& tile, int base, int loader) {
    if (Config::WAIT == Wait::AT_SIDE && !ring.has_waited) wait_for_previous_kernel(), ring.has_waited = true;
    if (Slabs::part() < Slabs::PARTS - 1) return;
    const int lane = lane_index();
    typename Walk::Place places[WORDS];
    int keys[WORDS];
#pragma unroll
    for (int word = 0; word < WORDS; ++word) places[word] = Walk::place(args, rows, 32 * word + lane);
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      int key = 0;  // with no test ahead of them, all words' loads start together
      if constexpr (Side::KEYED) key = Side::key(args, places[word].live ? places[word].index : 0, true);
      keys[word] = places[word].live ? key : DONE;
    }
    int next = largest(keys);
    do {
      int held = DONE;  // lane s has the key of slot s
      u32 slot_of = ~0u;  // four bits for each word
#pragma unroll 1
      for (int slot = 0; slot < SLOTS && next >= LOWEST; ++slot, next = largest(keys)) {
        if (lane == slot) held = next;
#pragma unroll
        for (int word = 0; word < WORDS; ++word)
          if (keys[word] == next) keys[word] = DONE, slot_of ^= (15 ^ slot) << 4 * word;
      }
      int depth = 0, k = 0;
      if (held >= LOWEST)
        if (const auto side = Side::tile(args, held, rows.batch, tile.first); side.live) depth = side.depth;
      const int deepest = __reduce_max_sync(~0u, depth);
      do {
        const u32 slots = lanes_where(depth > k);
        ring.signals.empty[ring.current].wait(ring.parity ^ 1);
        fill<Side, 0>(args, slab_of(ring), rows, tile, base, k, slots, held, slot_of, loader);
        if constexpr (Config::PAIRED) fill<typename Op::Twin::Side, 1>(args, slab_of(ring), rows, tile, base, k, slots, held, slot_of, loader);
        if (loader < 32) tell(told[ring.current], slots, slot_of, next < LOWEST && k + DEPTH >= deepest);
        arrive(ring.signals.full[ring.current], loader);
        ring.advance();
      } while ((k += DEPTH) < deepest);
    } while (next >= LOWEST);
  }

  template <class Hooks, int PRODUCT>
  OW_FN static void fill(const Args& args, Slab& slab, const typename Walk::Rows& rows, const typename Op::Tile& tile, int base,
                         int k, u32 slots, int held, u32 slot_of, u32 loader) {
    constexpr int VECTORS = DEPTH / 8, AT_ONCE = LOADERS / VECTORS;
    const int place = loader % VECTORS * 8;
#pragma unroll 1
    for (u32 waiting = slots; waiting; waiting &= waiting - 1) {
      const int slot = lowest_bit(waiting);
      const auto side = Hooks::tile(args, shuffle(held, slot), rows.batch, tile.first);
#pragma unroll
      for (int first = 0; first < COLUMNS; first += AT_ONCE) {
        const int line = first + loader / VECTORS, column = base + line;
        if (first + AT_ONCE > COLUMNS && line >= COLUMNS) break;
        T* const to = swizzled(slab.right, PRODUCT * COLUMNS + line, slot * DEPTH + place);
        if constexpr (Hooks::RIGHT_COPIES) copy_async(to, Hooks::right_source(args, side, column, k + place));
        else store<8>(to, Hooks::decode_right(args, side, column, k + place, Hooks::fetch_right(args, side, column, k + place)));
      }
    }
#pragma unroll 1
    for (int word = loader / 32; word < WORDS; word += LOADERS / 32) {
      const int slot = slot_of >> 4 * word & 15, key = shuffle(held, slot), line = 32 * word + lane_index();
      if (!(slots >> slot & 1)) continue;
      const auto side = Hooks::tile(args, key, rows.batch, tile.first);
      auto row = Hooks::row(args, side, Walk::place(args, rows, line).index, true);
      row.live = true;  // as in `Ring::Gathered`
#pragma unroll
      for (int at = 0; at < DEPTH; at += 8) {
        T* const to = swizzled(slab.left, line, PRODUCT * DEPTH + at);
        if constexpr (Hooks::LEFT_COPIES) copy_async(to, Hooks::left_source(args, side, row, k + at));
        else store<8>(to, Hooks::decode_left(args, side, row, k + at, Hooks::fetch_left(args, side, row, k + at)));
      }
    }
  }

  OW_FN static void tell(Keys& told, u32 slots, u32 slot_of, bool is_last) {
    warp_barrier();
#pragma unroll
    for (int i = 0; i < SLOTS * WORDS; ++i) {
      const u32 members = lanes_where((slot_of >> i % WORDS * 4 & 15) == i / WORDS);
      if (lane_index() == 0) told.members[i / WORDS][i % WORDS] = members;
    }
    if (lane_index() == 0) told.slots = slots, told.is_last = is_last;
  }

  // As often as for a slab of the main product.
  OW_FN static void arrive(Signal& full, int loader) {
    if constexpr (!Config::RING_SIDE_COPIES) commit_copies(), wait_for_copies<0>();
    Config::RING_SIDE_COPIES ? full.arrive_after_copies() : full.arrive();
    if (Op::ROW_SCALES) full.arrive();
    if (loader == 0) full.arrive();
  }

  // One lane reads for its warp, since one lane releases the stage.
  OW_FN static u32 read(const u32& told) { return shuffle(lane_index() == 0 ? told : 0, 0); }

  template <int PANELS> OW_FN static void add(Slabs& ring, const Keys* told, int warpgroup, float (&sums)[PANELS][ROWS / 2]) {
    if (Slabs::part() < Slabs::PARTS - 1) return;
    for (bool is_last = false; !is_last; ring.release(ring.current), ring.advance()) {
      ring.signals.full[ring.current].wait(ring.parity);
      publish_to_async_units();
      const Keys& keys = told[ring.current];
      const u32 start = uniform_address(&slab_of(ring));
      is_last = read(keys.is_last);
#pragma unroll 1
      for (u32 waiting = read(keys.slots); waiting; waiting &= waiting - 1) {
        const int slot = lowest_bit(waiting);
        u32 members[WORDS];
#pragma unroll
        for (int word = 0; word < WORDS; ++word) members[word] = read(keys.members[slot][word]);
        add_words(start, slot, members, warpgroup, sums);
      }
    }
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
