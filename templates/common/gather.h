// A weighted sum of rows that the data choose. A warp takes a point, whose lists of items it lays end to end. Each lane
// works out one item. Then teams of LANES take the items in turns, with their lanes along the columns.
template <class Op, class Config> struct Gather {
  using Item = typename Op::Item;
  using Point = typename Op::Point;
  static constexpr int WIDTH = Op::WIDTH, LANES = Config::LANES, TURNS = Config::TURNS, UNROLL = Config::UNROLL, TEAMS = 32 / LANES;
  using Sums = Pack<float, WIDTH>[TURNS];
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    wait_for_previous_kernel();
    constexpr u32 WARPS = Config::THREADS / 32;
    const u32 chunks = Op::chunks(args), tasks = Op::points(args) * chunks;
    for (u32 task = block_index() * WARPS + warp_index(); task < tasks; task += block_count() * WARPS)
      if (const Point point = Op::point(args, task / chunks); point.live)
        run_point(args, point, (task % chunks * LANES * TURNS + lane_index() % LANES) * WIDTH);
  }

  OW_FN static void run_point(const Args& args, const Point& point, int place) {
    const int lane = lane_index();
    Sums sums = {};
    for (int first = 0; first < point.lists; first += 32) {
      const int own_list = Op::ONE_LIST ? 0 : first + lane;
      const u32 length = own_list < point.lists ? Op::length(args, point, own_list) : 0;
      u32 end = length, total = length;
      if constexpr (!Op::ONE_LIST) {
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
          const u32 before = shuffle(end, maximum(lane - step, 0));
          end += lane >= step ? before : 0;
        }
        total = shuffle(end, 31);
      }
      for (u32 start = 0; start < total; start += 32) {
        u32 list = 0, at = start + lane;
        if constexpr (!Op::ONE_LIST) {
#pragma unroll
          for (int step = 16; step; step /= 2) list += shuffle(end, list + step - 1) <= at ? step : 0;
          at -= shuffle(end - length, list);
        }
        Item item{};
        if (start + lane < total) item = Op::item(args, point, first + list, at);
        add_items(args, point, item, place, sums);
      }
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
#pragma unroll
      for (int step = LANES; step < 32; step *= 2)
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) sums[turn].set(i, sums[turn][i] + shuffle(sums[turn][i], lane ^ step));
      if (lane < LANES) Op::finish(args, point, place + turn * LANES * WIDTH, sums[turn]);
    }
  }

  OW_FN static void add_items(const Args& args, const Point& point, const Item& own, int place, Sums& sums) {
    constexpr int AT_ONCE = TEAMS * UNROLL;
    const u32 live = lanes_where(own.live);
#pragma unroll 1
    for (int first = 0; first < 32 && live >> first; first += AT_ONCE) {
      if (live >> first << (32 - AT_ONCE) == 0) continue;
      float weights[UNROLL];
      Pack<float, WIDTH> values[UNROLL][TURNS];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        const int lane = first + i * TEAMS + lane_index() / LANES;
        const Item item = Op::item_of(own, lane, live >> lane & 1);
        weights[i] = item.weight;
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) values[i][turn] = Op::value(args, point, item, place + turn * LANES * WIDTH);
      }
#pragma unroll
      for (int i = 0; i < UNROLL * TURNS * WIDTH; ++i) {
        const int turn = i / WIDTH % TURNS;
        sums[turn].set(i % WIDTH, sums[turn][i % WIDTH] + weights[i / WIDTH / TURNS] * values[i / WIDTH / TURNS][turn][i % WIDTH]);
      }
    }
  }
};
