// Combines the totals of each COUNT neighbouring threads of a warp. All of them get the same bits.
template <class How, int COUNT, class T> OW_FN T among_neighbours(T total) {
  if constexpr (COUNT > 1) {
#pragma unroll
    for (int step = COUNT / 2; step; step /= 2) total = How::combine(total, shuffle(total, lane_index() ^ step));
{% if target.dialect != "cuda" %}
    total = shuffle(total, lane_index() & -COUNT);  // here the maximum of 0 and -0 depends on their order
{% endif %}
  }
  return total;
}

// The warps of a block, which combine their totals through shared memory. Two buffers spare a second barrier.
template <int WARPS> struct BlockTeam {
  struct Shared { i64 by_warp[2][WARPS]; };
  Shared& shared;
  int buffer = 0;

  OW_FN void sync() const { WARPS > 1 ? barrier() : warp_barrier(); }
  template <class How, class T> OW_FN T among_warps(T total) {
    T* const by_warp = reinterpret_cast<T*>(shared.by_warp[buffer ^= 1]);
    if (lane_index() == 0) by_warp[warp_index()] = total;
    barrier();
    total = by_warp[0];
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) total = How::combine(total, by_warp[warp]);
    return total;
  }
  // Lane w gets the value of warp w's last lane.
  template <class T> OW_FN T of_last_lanes(T value) {
    T* const by_warp = reinterpret_cast<T*>(shared.by_warp[buffer ^= 1]);
    if (lane_index() == 31) by_warp[warp_index()] = value;
    barrier();
    return by_warp[lane_index() % WARPS];
  }
};
template <int WARPS, int BLOCKS> struct ClusterTeam;

// Any loop nest. A team of threads takes one point of the outer loops, and shares its reductions and inner loops.
template <class Op, class Config> struct Loops {
  static constexpr int THREADS = Config::THREADS, OWN = Config::TEAM, CLUSTER = Config::CLUSTER, SIZE = OWN * CLUSTER;
  using Warps = typename Choose<(CLUSTER > 1), ClusterTeam<OWN / 32, CLUSTER>, BlockTeam<(OWN + 31) / 32>>::type;
  using Shared = typename Warps::Shared;

  struct Team {
    Warps warps;
    int member;
    bool live;

    // Makes the team's stores visible to its members.
    OW_FN void sync() {
      if constexpr (SIZE > 1) warps.sync();
    }
    // Over each COUNT neighbouring members.
    template <class How, int COUNT = SIZE, class T, int V> OW_FN T reduce(const Pack<T, V>& lanes) {
      T total = lanes[0];
#pragma unroll
      for (int i = 1; i < V; ++i) total = How::combine(total, lanes[i]);
      total = among_neighbours<How, (COUNT < 32 ? COUNT : 32)>(total);
      if constexpr (COUNT > 32) total = warps.template among_warps<How>(total);
      return total;
    }
  };

  template <class... More> OW_FN static void run(const Args& args, Shared& shared, More&... more) {
    constexpr int TEAMS = THREADS / OWN;
    Team team{Warps{shared}, int(u32(block_index()) % CLUSTER * OWN + u32(thread_index()) % OWN), true};
    const i64 points = Op::points(args), step = i64(u32(block_count()) / CLUSTER) * TEAMS;
    const int own = TEAMS > 1 ? u32(thread_index()) / OWN : 0;
    i64 first = i64(u32(block_index()) / CLUSTER) * TEAMS;
    wait_for_previous_kernel();
    if constexpr (SIZE == 1) {
#pragma unroll 1
      for (first += own; first < points; first += step) Op::run(args, first, team, more...);
    } else {
      // Teams that share a warp must shuffle together, so one without a point repeats the last.
#pragma unroll 1
      for (; first < points; first += step) team.live = first + own < points, Op::run(args, team.live ? first + own : points - 1, team, more...);
    }
  }
};

// The same, for a block that is one team and keeps arrays in shared memory.
template <class Op, class Config> struct LoopsWithArrays {
  struct Shared { typename Loops<Op, Config>::Shared team; typename Op::Arrays arrays; };
  OW_FN static void run(const Args& args, Shared& shared) { Loops<Op, Config>::run(args, shared.team, shared.arrays); }
};
