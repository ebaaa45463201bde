// A stable counting sort of rows by key, in one work-item. A pass takes WINDOW keys.
template <class Op, class Config> struct GroupRowsCpu {
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    const Groups groups = Op::groups(args);
    const int rows = Op::rows(args);
    int* const keys = groups.keys();
    for (int row = 0; row < groups.capacity; ++row) keys[row] = row < rows ? Op::key(args, row, true) : NO_KEY;

    int totals[Groups::HEIGHTS] = {};
    int placed = 0;
    for (int low = 0; low < groups.slots; low += Config::WINDOW) {
      const int width = minimum(Config::WINDOW, groups.slots - low);
      int next[Config::WINDOW] = {};  // a group's size, and then its next free place
      for (int row = 0; row < rows; ++row)
        if (keys[row] >= low && keys[row] - low < width) ++next[keys[row] - low];
      for (int key = 0; key < width; ++key) {
        const int size = next[key];
        for (int h = 0; h < Groups::HEIGHTS; ++h) {
          groups.list_tiles(h, totals[h], low + key, placed, size, 0, 1);
          totals[h] += ceil_div(size, Groups::height(h));
        }
        next[key] = groups.starts()[low + key] = placed;
        placed += size;
      }
      for (int row = 0; row < rows; ++row)
        if (keys[row] >= low && keys[row] - low < width) groups.order()[next[keys[row] - low]++] = row;
    }
    groups.starts()[groups.slots] = placed;
    for (int h = 0; h < Groups::HEIGHTS; ++h)
      for (int tile = 0; tile < groups.most_tiles(h); ++tile) groups.tiles(h)[tile].total = totals[h];
  }
};
