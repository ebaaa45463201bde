// A stable counting sort of rows by key, in one block. Each warp takes a run of rows, and a pass takes WINDOW keys.
template <class Op, class Config> struct GroupRows {
  static constexpr int THREADS = Config::THREADS, WARPS = THREADS / 32, WINDOW = Config::WINDOW, HEIGHTS = Groups::HEIGHTS;
  struct Shared {
    int ahead[WARPS][WINDOW];  // rows with this key in earlier warps, and then in this warp's earlier steps too
    int size[WINDOW];
    int start[HEIGHTS + 1][WINDOW];  // a group's first tile at each height, then its first place in the order
  };

  OW_FN static void run(const Args& args, Shared& shared) {
    wait_for_previous_kernel();
    const Groups groups = Op::groups(args);
    const int rows = Op::rows(args), lane = lane_index(), warp = warp_index();
#pragma unroll 4
    for (int first = 0; first < groups.capacity; first += THREADS) {
      const int row = first + thread_index(), key = Op::key(args, row, row < rows);
      if (row < groups.capacity) groups.keys()[row] = row < rows ? key : NO_KEY;
    }

    const int share = ceil_div(rows, THREADS) * 32, begin = warp * share, end = minimum(begin + share, rows);
    int totals[HEIGHTS + 1] = {};
    for (int low = 0; low < groups.slots; low += WINDOW) {
      const int width = minimum(WINDOW, groups.slots - low);
      // Calls visit(row, key, rank among the rows that `ahead` has counted), and counts the row.
      auto sweep = [&](auto visit) {
        int next = begin + lane < end ? groups.keys()[begin + lane] : NO_KEY;
        for (int step = 0; step < share; step += 32) {
          const int row = begin + step + lane, key = next >= low && next - low < width ? next - low : NO_KEY;
          next = row + 32 < end ? groups.keys()[row + 32] : NO_KEY;
          const u32 peers = lanes_with(key);
          const int rank = key < 0 ? 0 : shared.ahead[warp][key] + popcount(peers & ((1u << lane) - 1));
          warp_barrier();
          if (key >= 0) {
            visit(row, key, rank);
            if (peers >> lane == 1) shared.ahead[warp][key] = rank + 1;
          }
          warp_barrier();
        }
      };
      barrier();
      for (int key = lane; key < width; key += 32) shared.ahead[warp][key] = 0;
      warp_barrier();
      sweep([](int, int, int) {});
      barrier();
      for (int key = thread_index(); key < width; key += THREADS) {
        int size = 0;
#pragma unroll
        for (int other = 0; other < WARPS; ++other) {
          const int count = shared.ahead[other][key];
          shared.ahead[other][key] = size;
          size += count;
        }
        shared.size[key] = size;
      }
      barrier();
      place_groups(shared, width, totals);
      barrier();
      sweep([&](int row, int key, int rank) {
        const int place = shared.start[HEIGHTS][key] + rank, left = shared.size[key] - rank;
        groups.order()[place] = row;
#pragma unroll
        for (int h = 0; h < HEIGHTS; ++h)
          if (rank % Groups::height(h) == 0) {
            Groups::Tile& tile = groups.tiles(h)[shared.start[h][key] + rank / Groups::height(h)];
            tile.key = low + key, tile.first = place, tile.count = minimum(Groups::height(h), left);
          }
      });
    }
#pragma unroll
    for (int h = 0; h < HEIGHTS; ++h)
      for (int tile = thread_index(); tile < groups.most_tiles(h); tile += THREADS) groups.tiles(h)[tile].total = totals[h];
  }

  OW_FN static void place_groups(Shared& shared, int width, int (&totals)[HEIGHTS + 1]) {
    const int lane = lane_index();
    for (int first = 0; first < width; first += 32) {
      const int key = first + lane, size = key < width ? shared.size[key] : 0;
#pragma unroll
      for (int h = 0; h <= HEIGHTS; ++h) {
        const int own = h < HEIGHTS ? ceil_div(size, Groups::height(h)) : size;
        int through = own;
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
          const int before = shuffle(through, maximum(lane - step, 0));
          through += lane >= step ? before : 0;
        }
        if (key < width && warp_index() == 0) shared.start[h][key] = totals[h] + through - own;
        totals[h] += shuffle(through, 31);
      }
    }
  }
};
