// Rows sorted by a key, and the tiles that they make at each height. The layout is that of opweave/ir/groups.py.
constexpr int NO_KEY = {{ groups.NO_KEY }}, BAD_KEY = {{ groups.BAD_KEY }};
struct Groups {
  static constexpr int HEIGHTS = {{ groups.TILE_HEIGHTS | length }};
  struct alignas(16) Tile { int key, first, count, total; };  // past the total, only that is set
  int* words;
  int capacity, slots;

  OW_FN static constexpr int height(int h) { return {% for height in groups.TILE_HEIGHTS %}{{ "h == %d ? %d : " % (loop.index0, height) }}{% endfor %}0; }
  OW_FN int most_tiles(int h) const { return minimum<u32>(capacity, u32(slots) + u32(capacity) / height(h)); }
  OW_FN Tile* tiles(int h) const {
    Tile* at = reinterpret_cast<Tile*>(words);
#pragma unroll
    for (int lower = 0; lower < h; ++lower) at += most_tiles(lower);
    return at;
  }
  OW_FN int* keys() const { return reinterpret_cast<int*>(tiles(HEIGHTS)); }
  OW_FN int* order() const { return keys() + capacity; }
  OW_FN int key(int row) const { return row < capacity ? keys()[row] : NO_KEY; }
};
