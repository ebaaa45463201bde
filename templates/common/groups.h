// Rows sorted by a key, and the tiles that they make at each height. The layout is that of opweave/ir/groups.py.
constexpr int NO_KEY = {{ groups.NO_KEY }}, BAD_KEY = {{ groups.BAD_KEY }};
struct Groups {
  static constexpr int HEIGHTS = {{ groups.TILE_HEIGHTS | length }};
  struct alignas(16) Tile { int key, first, count, unused; };
  int* words;
  int capacity, slots;

  OW_FN static constexpr int height(int h) { return {% for height in groups.TILE_HEIGHTS %}{{ "h == %d ? %d : " % (loop.index0, height) }}{% endfor %}0; }
  OW_FN int most_tiles(int h) const { return minimum<i64>(capacity, i64(slots) + capacity / height(h)); }
  OW_FN int& tile_count(int h) const { return words[h]; }
  OW_FN Tile* tiles(int h) const {
    Tile* at = reinterpret_cast<Tile*>(words + {{ groups.HEADER_WORDS }});
#pragma unroll
    for (int lower = 0; lower < h; ++lower) at += most_tiles(lower);
    return at;
  }
  OW_FN int* keys() const { return reinterpret_cast<int*>(tiles(HEIGHTS)); }
  OW_FN int* order() const { return keys() + capacity; }
  OW_FN int key(int row) const { return row < capacity ? keys()[row] : NO_KEY; }
};
