// Rows sorted by a key, and the tiles that they make at each height. The layout is that of opweave/ir/groups.py.
constexpr int NO_KEY = {{ groups.NO_KEY }}, BAD_KEY = {{ groups.BAD_KEY }};
struct Groups {
  static constexpr int HEIGHTS = {{ groups.TILE_HEIGHTS | length }};
  struct alignas(16) Tile { int key, first, count, total; };  // past the total, only that is set
  int* words;
  int capacity, slots;

  OW_FN static constexpr int height(int h) { return {% for height in groups.TILE_HEIGHTS %}{{ "h == %d ? %d : " % (loop.index0, height) }}{% endfor %}1; }
  OW_FN static constexpr int unit(int h) { return height(0) << (height(h) >= {{ groups.HALVED_HEIGHT }}); }
  OW_FN int most_tiles(int h) const { return minimum<u32>(capacity, u32(slots) + u32(capacity) / height(h)); }
  OW_FN Tile* tiles(int h) const {
    Tile* at = reinterpret_cast<Tile*>(words);
#pragma unroll
    for (int lower = 0; lower < h; ++lower) at += most_tiles(lower);
    return at;
  }
  OW_FN int* keys() const { return reinterpret_cast<int*>(tiles(HEIGHTS)); }
  OW_FN int* order() const { return keys() + capacity; }
  OW_FN int* starts() const { return order() + capacity; }
  OW_FN int key(int row) const { return row < capacity ? keys()[row] : NO_KEY; }

  // Writes every `step`-th tile of a group, from `turn` on. They share its rows evenly, in units of `unit(h)`.
  OW_FN void list_tiles(int h, int first_tile, int key, int first, int size, int turn, int step) const {
    const u32 count = ceil_div(size, height(h)), units = ceil_div(size, unit(h));
    if (u32(turn) >= count) return;
    const u32 each = h == 0 ? 1 : count == 1 ? units : units / count, longer = units - each * count;
    for (u32 i = turn; i < count; i += step) {
      const int start = unit(h) * (i * each + minimum(i, longer));
      Tile& tile = tiles(h)[first_tile + i];
      tile.key = key, tile.first = first + start, tile.count = minimum<int>(unit(h) * (each + (i < longer)), size - start);
    }
  }
};
