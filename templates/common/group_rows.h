// A stable counting sort of rows by key. Each block counts all rows and places its own run of them, so none waits for
// another. A pass takes WINDOW keys. With many rows, a kernel that only FINDS the keys runs ahead of one that only SORTS.
template <class Op, class Config> struct GroupRows {
  static constexpr int THREADS = Config::THREADS, WARPS = THREADS / 32, WINDOW = Config::WINDOW, HEIGHTS = Groups::HEIGHTS;
  static constexpr int BATCH = Config::BATCH;  // keys that a thread loads at once
  OW_FN static constexpr bool is_listed(int h) { return h == HEIGHTS || Config::LISTED >> h & 1; }
  using Counts = int[HEIGHTS + 1];  // of tiles at each height, and then of rows
  struct Shared {
    int ahead[WINDOW];  // a key's rows ahead of this block's, and then its next place in the order
    int others[WINDOW];
    Counts of_warps[WARPS];
  };

  OW_FN static void run(const Args& args, Shared& shared) {
    wait_for_previous_kernel();
    const Groups groups = Op::groups(args);
    const int rows = Op::rows(args), thread = thread_index();
    const i64 share = i64(ceil_div(groups.capacity, block_count() * THREADS)) * THREADS;
    const int begin = minimum<i64>(block_index() * share, groups.capacity), end = minimum<i64>(begin + share, groups.capacity);
    if constexpr (Config::FINDS)
      for (int first = begin; first < end; first += THREADS) {
        const int row = first + thread, key = Op::key(args, row, row < rows);
        if (row < end) groups.keys()[row] = row < rows ? key : NO_KEY;
      }
    if constexpr (!Config::SORTS) return;

    Counts totals = {};
    for (int low = 0; low < groups.slots; low += WINDOW) {
      const int width = minimum(WINDOW, groups.slots - low);
      auto within = [&](int key) { return u32(key) - low < u32(width) ? key - low : NO_KEY; };
      auto stored = [&](int row) { return within(row < rows ? groups.keys()[row] : NO_KEY); };
      for (int key = thread; key < width; key += THREADS) shared.ahead[key] = shared.others[key] = 0;
      barrier();
#pragma unroll 1
      for (int first = 0; first < rows; first += BATCH * THREADS) {
        int keys[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const int row = first + i * THREADS + thread;
          if constexpr (Config::FINDS && !Config::IS_ALONE) {
            const int key = Op::key(args, row, row < rows);  // another block may not have stored it yet
            keys[i] = row < rows ? within(key) : NO_KEY;
          } else keys[i] = stored(row);
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (keys[i] >= 0) atomic_next(&(first + i * THREADS < begin ? shared.ahead : shared.others)[keys[i]]);
      }
      barrier();
      place_groups(groups, shared, low, width, totals);
      barrier();
      for (int first = begin; first < minimum(end, rows); first += THREADS) place_rows(groups, shared, first, rows - first, stored(first + thread));
    }
    if (block_index() == 0 && thread == 0) groups.starts()[groups.slots] = totals[HEIGHTS];
#pragma unroll
    for (int h = 0; h < HEIGHTS; ++h)
      for (int tile = block_index() * THREADS + thread; is_listed(h) && tile < groups.most_tiles(h); tile += block_count() * THREADS)
        groups.tiles(h)[tile].total = totals[h];
  }

  OW_FN static void add_group(Counts& counts, int size) {
#pragma unroll
    for (int h = 0; h <= HEIGHTS; ++h) counts[h] += h < HEIGHTS ? ceil_div(size, Groups::height(h)) : size;
  }

  // A thread takes a run of keys. The blocks take turns at listing each one's tiles.
  OW_FN static void place_groups(const Groups& groups, Shared& shared, int low, int width, Counts& totals) {
    const int each = ceil_div(width, THREADS), first = thread_index() * each, last = minimum(first + each, width), lane = lane_index();
    Counts next = {};
    for (int key = first; key < last; ++key) add_group(next, shared.ahead[key] + shared.others[key]);
#pragma unroll
    for (int h = 0; h <= HEIGHTS; ++h) {
      if (!is_listed(h)) continue;
      int through = next[h];
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        const int before = shuffle(through, maximum(lane - step, 0));
        through += lane >= step ? before : 0;
      }
      if (lane == 31) shared.of_warps[warp_index()][h] = through;
      next[h] = totals[h] + through - next[h];
    }
    barrier();
    for (int warp = 0; warp * 32 * each < width; ++warp)
#pragma unroll
      for (int h = 0; h <= HEIGHTS; ++h) {
        if (!is_listed(h)) continue;
        totals[h] += shared.of_warps[warp][h];
        next[h] += warp < warp_index() ? shared.of_warps[warp][h] : 0;
      }
    for (int key = first; key < last; ++key) {
      const int size = shared.ahead[key] + shared.others[key];
      if (block_index() == 0) groups.starts()[low + key] = next[HEIGHTS];
      if (size == 0) continue;
      const int turn = u32(block_index() + key) % u32(block_count());
#pragma unroll
      for (int h = 0; h < HEIGHTS; ++h)
        if (is_listed(h)) groups.list_tiles(h, next[h], low + key, next[HEIGHTS], size, turn, block_count());
      shared.ahead[key] += next[HEIGHTS];
      add_group(next, size);
    }
  }

  // The warps take turns, which keeps the rows of a key in their order.
  OW_FN static void place_rows(const Groups& groups, Shared& shared, int first, int count, int key) {
    const u32 peers = lanes_with(key), earlier = peers & ((1u << lane_index()) - 1);
    int place = 0;
    for (int warp = 0; warp < WARPS && warp * 32 < count; ++warp) {
      if (warp == warp_index() && key >= 0 && !earlier) place = shared.ahead[key], shared.ahead[key] = place + popcount(peers);
      barrier();
    }
    place = shuffle(place, lowest_bit(peers)) + popcount(earlier);
    if (key >= 0) groups.order()[place] = first + thread_index();
  }
};
