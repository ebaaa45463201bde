// A tile's side sum, which WARPS warps leave in shared memory for the epilogue. Its key is its own, so the tile's rows
// go in groups of up to 16 with one key: no row meets another key's operand, or its NaN.
// Where OWNERS blocks of a cluster finish a tile's rows in turn, each takes only its own.
template <class Op, class Config, int COLUMNS, int WARPS, int OWNERS> struct SideSum {
  using Walk = Tiles<Op, Config>;
  using Side = typename Op::Side;
  using Shape = typename Config::Side;
  using Product = Fragments<Side, Shape>;
  using Rows = typename Walk::Rows;
  static constexpr int ROWS = Config::ROWS, CHUNKS = COLUMNS / Product::COLUMNS;
  static constexpr int TEAM = {{ "1" if target.emulates_warps else "WARPS" }};{{ "  // emulated warps cannot go separate ways" if target.emulates_warps }}
  struct Shared { alignas(16) typename Side::Kept sums[ROWS * COLUMNS]; };
  // Swizzled, they are panels of 64 columns, as the copy engine has them.
  OW_FN static int at(int place, int column) {
    return Shape::SWIZZLED ? (column / 64 * ROWS + place) * 64 + (column % 64 ^ place % 8 * 8) : place * COLUMNS + column;
  }
  struct Member { int place, index; bool live; };  // a row of a group: where it is in the tile, and in the tensors

  // Calls body(key, member) for each group. The warp calls `member(i)` together, for i below 16.
  template <class Body> OW_FN static void for_each_group(const Args& args, const Rows& rows, Body body) {
    const int lane = lane_index();
    if constexpr (Shape::ORDER == RowOrder::PLANNED) {
      const Groups groups = Side::groups(args);
      const int count = Op::rows(args), end = minimum(rows.first + ROWS, count);
      for (int first = 0, total = groups.most_tiles(0); first < total; first += 32) {
        const auto tile = load_if<4, 4>(first + lane < total, &groups.tiles(0)[first + lane].key);
        total = shuffle(tile[3], 0);
        bool meets = first + lane < total;
        if (meets && count > ROWS)  // a group's rows ascend
          meets = (groups.order()[tile[1]] < end) & (groups.order()[tile[1] + tile[2] - 1] >= rows.first);
        for (u32 waiting = lanes_where(meets); waiting; waiting &= waiting - 1) {
          const int leader = lowest_bit(waiting), start = shuffle(tile[1], leader), size = shuffle(tile[2], leader);
          body(shuffle(tile[0], leader), [&](int i) {
            const int index = i < size ? groups.order()[start + i] : -1;
            return Member{index - rows.first, index, rows.first <= index && index < end};
          });
        }
      }
    } else {
#pragma unroll 1
      for (int first = 0; first < ROWS; first += 16) {
        const auto own = Walk::place(args, rows, first + lane % 16);
        int key = 0;
        if constexpr (Side::KEYED) key = Side::key(args, own.index, own.live);
        const bool takes_part = own.live && key >= (Side::STORES_UNKEYED ? NO_KEY : 0) && lane % OWNERS == Walk::rank() % OWNERS;
        for (u32 waiting = lanes_where(takes_part); waiting;) {
          const int common = shuffle(key, lowest_bit(waiting));
          const u32 members = lanes_where(takes_part && key == common);
          waiting &= ~members;
          body(common, [&](int i) { return Member{first + i, shuffle(own.index, i), bool(members >> i & 1)}; });
        }
      }
    }
  }

  // Calls body(side tile, member, first column in the block) for each of this warp's chunks of each group.
  template <class Body> OW_FN static void for_each_chunk(const Args& args, const Rows& rows, const typename Op::Tile& tile,
                                                         int warp, Body body) {
    int turn = warp % TEAM;
    for_each_group(args, rows, [&](int key, auto member) {
      if (turn < CHUNKS) {
        const typename Side::Tile side = Side::tile(args, key, rows.batch, tile.first);
#pragma unroll 1
        for (; turn < CHUNKS; turn += TEAM)
          if (side.live) body(side, member, turn * Product::COLUMNS);
      }
      turn -= CHUNKS;
    });
  }

  // Brings the right operand of some of this warp's chunks into the L2. The left one may not be written yet.
  OW_FN static void prefetch(const Args& args, const Rows& rows, const typename Op::Tile& tile, int base, int warp,
                             int first = 0, int count = 2 * Shape::AHEAD) {
    int number = -first;
    if constexpr (Shape::AHEAD > 0)
      for_each_chunk(args, rows, tile, warp, [&](const typename Side::Tile& side, auto, int offset) {
        if (u32(number++) < u32(count)) Product::prefetch(args, side, base + offset);
      });
  }

  OW_FN static void run(const Args& args, Shared& shared, const Rows& rows, const typename Op::Tile& tile, int base, int warp) {
    if constexpr (Config::WAIT == Wait::AT_SIDE) wait_for_previous_kernel();
    int number = 0;
    for_each_chunk(args, rows, tile, warp, [&](const typename Side::Tile& side, auto member, int offset) {
      if constexpr (Shape::AHEAD > 0 && ROWS > 16) {
        if (number > 0 && number % Shape::AHEAD == 0) prefetch(args, rows, tile, base, warp, number + Shape::AHEAD, Shape::AHEAD);
        ++number;
      }
      const Member own[2] = {member(lane_index() / 4), member(lane_index() / 4 + 8)};
      const typename Side::Row row[2] = {Side::row(args, side, own[0].index, own[0].live),
                                         Side::row(args, side, own[1].index, own[1].live)};
      Product product;
      auto run_round = [&](int depth) {
        product.fetch_round(args, side, base + offset, depth), product.add_round(args, side, row, base + offset, depth);
      };
      if constexpr (Shape::ONE_ROUND) run_round(0);
      else {
#pragma unroll 1
        for (int depth = 0; depth < side.depth; depth += Product::ROUND) run_round(depth);
      }
#pragma unroll
      for (int i = 0; i < 2 * Product::GROUPS; ++i) {
        const auto sum = narrow<typename Side::Kept>(product.result(i / 2, i % 2));
        if (own[i % 2].live) store<alignment(2 * Product::BLOCKS)>(&shared.sums[at(own[i % 2].place, offset + Product::column_of(i / 2))], sum);
      }
    });
  }

  OW_FN static void finish(const Args& args, const typename Op::Tile& tile, const typename Op::Row& row, int column,
                           const Pack<float, Op::STORE_WIDTH>& sum, const typename Op::OutRaw& raw, const Shared& shared,
                           int place, int offset) {
    const auto side = load<Op::STORE_WIDTH, alignment(Op::STORE_WIDTH)>(&shared.sums[at(place, offset)]);
    Op::finish(args, tile, row, column, sum, widen(side), raw);
  }

  OW_FN static constexpr int alignment(int width) { return width * sizeof(typename Side::Kept) > 16 ? 4 : width; }
};
