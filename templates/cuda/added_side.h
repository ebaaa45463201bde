// A side sum that the spec adds to the main one, in a tile with few keys. The helpers only lay out its operands, and
// the warpgroups multiply them: each mma.sync of a helper would drain the warpgroups' pipeline.
//
// The operands lie where the tile's results are staged later. Each key's right operand has a slot of DEPTH depths.
template <class Op, class Config> struct AddedSide {
  using Walk = Tiles<Op, Config>;
  using Side = typename Op::Side;
  using T = typename Side::Operand;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Config::COLUMNS / Config::SHARE, WORDS = ROWS / 32;
  static constexpr int DEPTH = Config::ADDED_DEPTH, PANELS = ROWS * (COLUMNS - 64) / (64 * COLUMNS), SLOTS = PANELS * 64 / DEPTH;
  static constexpr bool ALONG_DEPTH = Side::RIGHT_ALONG_DEPTH;
  struct Operands { alignas(1024) T left[ROWS * 64]; T right[PANELS * COLUMNS * 64]; };
  struct Keys {
    int count;  // or -1 if the tile's keys or their depths do not fit
    bool is_uniform;
    int keys[SLOTS];
    u32 members[SLOTS][WORDS];
  };

  OW_FN static int swizzled(int line, int place) { return line * 64 + (place ^ line % 8 * 8); }
  OW_FN static int right_at(int column, int depth) {
    return ALONG_DEPTH ? swizzled(depth / 64 * COLUMNS + column, depth % 64) : swizzled(column / 64 * PANELS * 64 + depth, column % 64);
  }

  // For one warp.
  OW_FN static void find_keys(const Args& args, Keys& found, const typename Walk::Rows& rows, const typename Op::Tile& tile) {
    constexpr int DONE = BAD_KEY, LOWEST = Side::STORES_UNKEYED ? NO_KEY : 0;
    int keys[WORDS], count = 0;
    u32 outside[WORDS];
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      const auto own = Walk::place(args, rows, 32 * word + lane_index());
      int key = 0;
      if constexpr (Config::Side::ORDER == RowOrder::PLANNED) key = Side::groups(args).key(own.index);
      else if constexpr (Side::KEYED) key = Side::key(args, own.index, own.live);
      keys[word] = own.live ? key : DONE, outside[word] = lanes_where(!own.live);
    }
    u32 everyone = 0;
    for (;;) {
      int own = DONE;
#pragma unroll
      for (int word = 0; word < WORDS; ++word) own = maximum(own, keys[word]);
      const int key = __reduce_max_sync(~0u, own);
      if (key < LOWEST) break;
      const typename Side::Tile side = Side::tile(args, key, rows.batch, tile.first);
      const bool adds = side.live && side.depth > 0;
      if (adds && (count == SLOTS || side.depth > DEPTH)) {
        count = -1;
        break;
      }
      if (adds) everyone = ~0u;
#pragma unroll
      for (int word = 0; word < WORDS; ++word) {
        const u32 members = lanes_where(keys[word] == key);
        if (keys[word] == key) keys[word] = DONE;
        if (adds) everyone &= members | outside[word];
        if (adds && lane_index() == 0) found.members[count][word] = members, found.keys[count] = key;
      }
      count += adds;
    }
    if (lane_index() == 0) found.count = count, found.is_uniform = everyone == ~0u;
  }

  template <int THREADS> OW_FN static void lay_out(const Args& args, Operands& operands, const Keys& found,
                                                   const typename Walk::Rows& rows, const typename Op::Tile& tile, int base, int thread) {
    constexpr int RUN = Side::LEFT_WIDTH, WIDTH = ALONG_DEPTH ? RUN : Config::Side::BLOCKS;
#pragma unroll 1
    for (int slot = 0; slot < found.count; ++slot) {
      const typename Side::Tile side = Side::tile(args, found.keys[slot], rows.batch, tile.first);
      auto column = [](u32 i) -> int { return ALONG_DEPTH ? i / (DEPTH / WIDTH) : i % (COLUMNS / WIDTH) * WIDTH; };
      auto depth = [](u32 i) -> int { return ALONG_DEPTH ? i % (DEPTH / WIDTH) * WIDTH : i / (COLUMNS / WIDTH); };
      in_batches<COLUMNS * DEPTH / WIDTH, THREADS>(
          thread, [&](int i) { return Side::fetch_right(args, side, base + column(i), depth(i)); },
          [&](int i, const auto& raw) {
            store<WIDTH>(&operands.right[right_at(column(i), slot * DEPTH + depth(i))],
                         Side::decode_right(args, side, base + column(i), depth(i), raw));
          });
      auto line = [](u32 i) -> int { return i / (DEPTH / RUN); };
      auto place = [](u32 i) -> int { return i % (DEPTH / RUN) * RUN; };
      auto is_member = [&](int i) { return bool(found.members[slot][line(i) / 32] >> line(i) % 32 & 1); };
      auto row = [&](int i) { return Side::row(args, side, rows.first + line(i), is_member(i)); };
      in_batches<ROWS * DEPTH / RUN, THREADS>(
          thread, [&](int i) { return Side::fetch_left(args, side, row(i), place(i)); },
          [&](int i, const auto& raw) {
            if (is_member(i)) store<RUN>(&operands.left[swizzled(line(i), place(i))], Side::decode_left(args, side, row(i), place(i), raw));
          });
    }
    publish_to_async_units();
  }

  template <int COUNT, int THREADS, class Fetch, class Put> OW_FN static void in_batches(int thread, Fetch fetch, Put put) {
    constexpr int BATCH = 6;
#pragma unroll 1
    for (int first = thread; first < COUNT; first += BATCH * THREADS) {
      decltype(fetch(0)) raw[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) raw[i] = fetch(minimum(first + i * THREADS, COUNT - 1));
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * THREADS < COUNT) put(first + i * THREADS, raw[i]);
    }
  }

  // For a warpgroup. Where rows differ in their key, 32 at a time get each key's product, and keep only their own.
  OW_FN static void add(const Operands& operands, const Keys& found, int first_column, float (&sums)[ROWS / 2]) {
    if (found.is_uniform) return multiply(operands, 0, first_column, 0, sums);
#pragma unroll 1
    for (int slot = 0; slot < found.count; ++slot)
#pragma unroll
      for (int word = 0; word < WORDS; ++word) {
        const u32 members = shuffle(found.members[slot][word], 0);
        if (!members) continue;
        float product[16] = {};
        multiply(operands, slot, first_column, 32 * word, product);
#pragma unroll
        for (int i = 0; i < 16; ++i)
          if (members >> lane_index() % 4 * 2 >> (i / 4 * 8 + i % 2) & 1) sums[16 * word + i] += product[i];
      }
  }

  template <int COUNT> OW_FN static void multiply(const Operands& operands, int slot, int first_column, int first_row, float (&sums)[COUNT]) {
    const u32 left = shared_address(operands.left), right = shared_address(&operands.right[right_at(first_column, slot * DEPTH)]);
    pin(sums);
    begin_products();
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16)
      warpgroup_step<T, !ALONG_DEPTH>(sums, swizzled_lines(right, ALONG_DEPTH ? k : 64 * k), swizzled_lines(left, first_row * 64 + k));
    commit_products();
    wait_for_products<0>();
    pin(sums);
  }
};
