// A stable sort of each batch point's items by a key in [0, capacity], in one block. Each warp takes a run of the items,
// and a pass takes one digit of WINDOW values.
template <class Op, class Config> struct SortBuckets {
  static constexpr int THREADS = Config::THREADS, WARPS = THREADS / 32, WINDOW = Config::WINDOW, OWN = (WINDOW + THREADS - 1) / THREADS;
  struct Shared {
    int next[WARPS][WINDOW], by_warp[WARPS];  // `next` is a count, and then a free place
    u16 order[Config::STAGED];                // of few items, so that it goes to memory in whole lines
  };

  OW_FN static void run(const Args& args, Shared& shared) {
    wait_for_previous_kernel();
    const int count = Op::items(args), capacity = Op::capacity(args);
    int passes = 1;
    for (u32 rest = u32(capacity) / WINDOW; rest; rest /= WINDOW) ++passes;
    const bool is_staged = passes == 1 && count <= Config::STAGED;
    for (int batch = block_index(); batch < Op::batches(args); batch += block_count()) {
      int* const order = Op::order(args) + i64(batch) * count;
      int* const starts = Op::starts(args) + i64(batch) * (capacity + 1);
      int* const spare = Op::spare(args) + i64(batch) * count * Config::SPARES;  // keys, keys again, and an order
      copy_keys(args, batch, count, spare);
      u32 unit = 1;
      for (int pass = 0; pass < passes; ++pass, unit *= WINDOW) {
        const bool ends_in_order = (passes - pass) % 2;
        const int *const keys = spare + i64(pass % 2) * count, *const from = ends_in_order ? spare + 2ll * count : order;
        int *const moved_keys = spare + i64(1 - pass % 2) * count, *const to = ends_in_order ? order : spare + 2ll * count;
        barrier();
        for (int digit = lane_index(); digit < WINDOW; digit += 32) shared.next[warp_index()][digit] = 0;
        sweep(shared, keys, count, unit, [](int, int, int) {});
        barrier();
        add_up(shared, [&](int digit, int place) {
          if (passes == 1 && digit <= capacity) starts[digit] = place;
        });
        barrier();
        sweep(shared, keys, count, unit, [&](int at, int key, int place) {
          if (is_staged) shared.order[place] = at;
          else to[place] = pass ? from[at] : at;
          if (passes > 1) moved_keys[place] = key;
        });
      }
      barrier();
      for (int place = thread_index(); is_staged && place < count; place += THREADS) order[place] = shared.order[place];
      if (passes > 1) find_starts(spare + i64(passes % 2) * count, count, capacity, starts);
    }
  }

  // A store between two loads would make the second wait for the first.
  OW_FN static void copy_keys(const Args& args, int batch, u32 count, int* to) {
    constexpr u32 AT_ONCE = 8;
#pragma unroll 1
    for (u32 first = thread_index(); first < count; first += AT_ONCE * THREADS) {
      int keys[AT_ONCE];
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i) keys[i] = Op::key(args, batch, minimum(first + i * THREADS, count - 1));
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i)
        if (first + i * THREADS < count) to[first + i * THREADS] = keys[i];
    }
  }

  // Calls visit(at, key, its digit's next place) for the warp's items, and counts each.
  template <class Visit> OW_FN static void sweep(Shared& shared, const int* keys, int count, u32 unit, Visit visit) {
    const int lane = lane_index(), share = ceil_div(count, THREADS) * 32, begin = warp_index() * share, end = minimum(begin + share, count);
    int* const next = shared.next[warp_index()];
    int coming = begin + lane < end ? keys[begin + lane] : -1;
    for (int at = begin + lane; at - lane < begin + share; at += 32) {
      const int key = coming, digit = key < 0 ? -1 : Config::SPARES > 1 ? int(key / unit % WINDOW) : key;
      coming = at + 32 < end ? keys[at + 32] : -1;
      const u32 peers = lanes_with_digit(digit);
      warp_barrier();
      const int place = key < 0 ? 0 : next[digit] + popcount(peers & ((1u << lane) - 1));
      warp_barrier();
      if (key < 0) continue;
      visit(at, key, place);
      if (peers >> lane == 1) next[digit] = place + 1;
    }
  }

  // A vote on each bit is faster than `lanes_with`, whose time grows with the values that differ.
  OW_FN static u32 lanes_with_digit(int digit) {
    u32 lanes = lanes_where(digit >= 0);
#pragma unroll
    for (int bit = 1; bit < WINDOW; bit *= 2) lanes &= lanes_where(digit & bit) ^ (digit & bit ? 0u : ~0u);
    return lanes;
  }

  // Turns the counts into places, and calls found(digit, its first place).
  template <class Found> OW_FN static void add_up(Shared& shared, Found found) {
    const int lane = lane_index(), first = thread_index() * OWN, last = minimum(first + OWN, WINDOW);
    int own = 0;
    for (int digit = first; digit < last; ++digit)
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) own += shared.next[warp][digit];
    int through = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int before = shuffle(through, maximum(lane - step, 0));
      through += lane >= step ? before : 0;
    }
    if (lane == 31) shared.by_warp[warp_index()] = through;
    barrier();
    int place = through - own;
    for (int warp = 0; warp < warp_index(); ++warp) place += shared.by_warp[warp];
    for (int digit = first; digit < last; ++digit) {
      found(digit, place);
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        const int size = shared.next[warp][digit];
        shared.next[warp][digit] = place, place += size;
      }
    }
  }

  OW_FN static void find_starts(const int* sorted, int count, int capacity, int* starts) {
    const int share = capacity / THREADS + 1, first = thread_index() * share;
    for (int key = first, low = 0; key - first < share && key <= capacity; ++key) {
      if (low < count && sorted[low] < key)
        for (int high = count; low < high;) {
          const int middle = low + (high - low) / 2;
          if (sorted[middle] < key) low = middle + 1;
          else high = middle;
        }
      starts[key] = low;
    }
  }
};
