// Hands a contraction's tiles of ROWS x COLUMNS to blocks. All rows of a tile have one key, and all its columns lie
// in one segment.
enum class RowOrder {
  NATURAL,  // there is no key
  WINDOW,   // among 16 consecutive rows, the first with each key takes the others along
  PLANNED,  // from `Groups`; ahead of its tiles come natural ones for the rows without a key, if those store
};
// Where a kernel first needs what the one ahead of it writes.
enum class Wait { AT_START, AT_ROWS, AT_LEFT, AT_SIDE };

template <class Op, class Config> struct Tiles {
  static constexpr int ROWS = Config::ROWS, COLUMNS = Config::COLUMNS, SPLIT = Config::SPLIT;
  static constexpr int STACK = Config::STACK, TALL = STACK * ROWS;  // row tiles that a cluster takes at once
  static constexpr RowOrder ORDER = Config::ORDER;
  struct Rows { int tiles, key, first, count; u32 mask; int batch; };
  struct Place { int index; bool live; };

  OW_FN static int rank() { return u32(block_index()) % SPLIT; }  // in the cluster
  OW_FN static void begin() {
    if constexpr (Config::WAIT == Wait::AT_START) wait_for_previous_kernel();
  }
  // Even with no tiles, a kernel must not end before the one ahead of it.
  OW_FN static void end() {
    if (Config::WAIT != Wait::AT_START && block_index() == 0) wait_for_previous_kernel();
  }

  OW_FN static Rows locate(const Args& args, u32 index) {
    const int rows = Op::rows(args);
    if constexpr (ORDER == RowOrder::NATURAL) {
      return {ceil_div(rows, TALL), 0, int((index * STACK + rank() / (SPLIT / STACK)) * ROWS), ROWS, 0};
    } else if constexpr (ORDER == RowOrder::WINDOW) {
      const int first = index / 16 * 16, leader = index % 16, lane = lane_index();
      const bool live = int(index) < rows && first + lane % 16 < rows;
      const int found = Op::key(args, first + lane % 16, live), own = live ? found : BAD_KEY;
      const int key = shuffle(own, leader);
      const u32 mask = lanes_where(own == key);
      const bool leads = (mask & ((1u << leader) - 1)) == 0 && key >= (Op::STORES_UNKEYED ? NO_KEY : 0);
      return {rows, key, first, leads ? 16 : 0, mask};
    } else {
      const Groups groups = Op::groups(args);
      const u32 natural = Op::STORES_UNKEYED ? ceil_div(rows, TALL) : 0, most = groups.most_tiles(Config::HEIGHT);
      if (int(index) < int(natural))
        return {int(natural + most), NO_KEY, int(index * TALL), has_unkeyed(groups, index * TALL, rows) ? TALL : 0, 0};
      if (index - natural >= most) return {};
      const auto tile = load<4, 4>(&groups.tiles(Config::HEIGHT)[index - natural].key);
      return {int(natural) + tile[3], tile[0], tile[1], tile[2], 0};
    }
  }

  // `Rows::tiles` comes without a load of its own, but may be too high.
  OW_FN static int tile_count(const Args& args) {
    const int natural = ceil_div(Op::rows(args), TALL);
    if constexpr (ORDER != RowOrder::PLANNED) return natural;
    else {
      const Groups groups = Op::groups(args);
      return Op::STORES_UNKEYED * natural + (groups.most_tiles(Config::HEIGHT) ? groups.tiles(Config::HEIGHT)->total : 0);
    }
  }

  OW_FN static bool has_unkeyed(const Groups& groups, int first, int rows) {
    constexpr int LANES = Config::THREADS > 1 ? 32 : 1;
    bool any = false;
    for (int i = thread_index() % LANES; i < TALL && first + i < rows; i += LANES) any |= groups.key(first + i) == NO_KEY;
    if constexpr (LANES > 1) return lanes_where(any) != 0;
    else return any;
  }

  OW_FN static Place place(const Args& args, const Rows& rows, int i) {
    int index = rows.first + i;
    bool live = i < rows.count;
    if constexpr (ORDER == RowOrder::WINDOW) live = live && (rows.mask >> i & 1);
    if constexpr (ORDER == RowOrder::PLANNED) {
      if (Op::STORES_UNKEYED && rows.key == NO_KEY) live = live && Op::groups(args).key(index) == NO_KEY;
      else if (live) index = Op::groups(args).order()[index];
    }
    return {index, live && index < Op::rows(args)};
  }

  OW_FN static typename Op::Row row(const Args& args, const typename Op::Tile& tile, const Rows& rows, int i) {
    const Place found = place(args, rows, i);
    return Op::row(args, tile, found.index, found.live);
  }

  // An item's row tile, and its number within that. Within a band of row tiles the rows change fastest, so that the
  // blocks that run together share both operands in the L2.
  struct Item { u32 tile, part; };
  OW_FN static Item item_at(const Args& args, u32 item, u32 per_tile) {
    if constexpr (Config::BAND == 1) return {item / per_tile, item % per_tile};
    const u32 tiles = tile_count(args), first = item / per_tile / Config::BAND * Config::BAND;
    if (first >= tiles) return {first, 0};
    const u32 height = minimum<u32>(Config::BAND, tiles - first), within = item - first * per_tile;
    return {first + within % height, within / height};
  }

  // Calls body(rows, tile, first column). Blocks stride over the tiles in use, so unused slots cost nothing.
  template <class Body> OW_FN static void for_each(const Args& args, Body body) {
    const u32 parts = Op::parts(args), per_tile = Op::batches(args) * parts;
    u32 item = u32(block_index()) / SPLIT;
    for (u32 items = per_tile ? item + 1 : 0; item < items; item += u32(block_count()) / SPLIT) {
      const Item at = item_at(args, item, per_tile);
      Rows rows = locate(args, at.tile);
      rows.batch = at.part / parts;
      items = (Config::BAND > 1 ? tile_count(args) : rows.tiles) * per_tile;
      if (item >= items || rows.count == 0) continue;
      for (u32 next = at.part % parts * COLUMNS; next < u32(Op::columns(args));) {
        const int column = next, base = next / COLUMNS * COLUMNS;
        const typename Op::Tile tile = Op::tile(args, rows.key, rows.batch, column);
        if (tile.last <= column) break;
        if (tile.live && tile.first < base + COLUMNS) body(rows, tile, base);
        next = Op::SEGMENTED && tile.last < base + COLUMNS ? tile.last : base + parts * COLUMNS;
        if (!Op::SEGMENTED && next >= u32(tile.last)) break;  // without waiting for the loads of another tile
      }
    }
  }
};

// What stands in for `SideSum` where a stage has only one sum.
template <class Op> struct NoSide {
  struct Shared {};
  template <class... Any> OW_FN static void prefetch(const Any&...) {}
  template <class... Any> OW_FN static void run(const Any&...) {}
  OW_FN static void finish(const Args& args, const typename Op::Tile& tile, const typename Op::Row& row, int column,
                           const Pack<typename Op::Total, Op::STORE_WIDTH>& sum, const typename Op::OutRaw& raw, const Shared&, int, int) {
    Op::finish(args, tile, row, column, sum, raw);
  }
};
template <class Op, class Config, int COLUMNS, int WARPS, int OWNERS> struct SideSum;
template <class Op, class Config, int COLUMNS, int WARPS, int OWNERS>
using SideOf = typename Choose<Op::HAS_SIDE, SideSum<Op, Config, COLUMNS, WARPS, OWNERS>, NoSide<Op>>::type;
