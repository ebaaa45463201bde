// Any loop nest. A team of threads takes one point of the outer loops, and shares its reductions and inner loops.
template <class Op, class Config> struct Loops {
  static constexpr int THREADS = Config::THREADS, SIZE = Config::TEAM;  // 1, a warp, or the block
  struct Shared { i64 by_warp[SIZE > 32 ? SIZE / 32 : 1]; };

  struct Team {
    Shared& shared;
    int member;

    // Makes the team's stores visible to its members.
    OW_FN void sync() const {
      if constexpr (SIZE > 32) barrier();
      else if constexpr (SIZE > 1) warp_barrier();
    }
    // Every member gets the same bits.
    template <class How, class T, int V> OW_FN T reduce(const Pack<T, V>& lanes) const {
      T total = lanes[0];
#pragma unroll
      for (int i = 1; i < V; ++i) total = How::combine(total, lanes[i]);
      if constexpr (SIZE > 1) {
#pragma unroll
        for (int step = 16; step; step /= 2) total = How::combine(total, shuffle(total, (member % 32) ^ step));
        total = shuffle(total, 0);
      }
      if constexpr (SIZE > 32) {
        T* by_warp = reinterpret_cast<T*>(shared.by_warp);
        barrier();
        if (member % 32 == 0) by_warp[member / 32] = total;
        barrier();
        total = by_warp[0];
#pragma unroll
        for (int warp = 1; warp < SIZE / 32; ++warp) total = How::combine(total, by_warp[warp]);
      }
      return total;
    }
  };

  OW_FN static void run(const Args& args, Shared& shared) {
    wait_for_previous_kernel();
    const Team team{shared, thread_index() % SIZE};
    const i64 points = Op::points(args), teams = i64(block_count()) * (THREADS / SIZE);
    i64 point = i64(block_index()) * (THREADS / SIZE);
    if constexpr (SIZE < THREADS) point += SIZE == 1 ? thread_index() : warp_index();
    for (; point < points; point += teams) Op::run(args, point, team);
  }
};
