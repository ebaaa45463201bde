// What a thread loads for so many steps, each with TURNS vectors.
template <class T, int V, int TURNS, int STEPS> struct Round { Pack<T, V> packs[STEPS][TURNS]; };

// What some consecutive steps make of a state: How(scale * state, term), or the term alone unless it `keeps` the state.
template <class How, class T, bool SCALES, bool RESETS> struct Update {
  T term, scale = 1;
  bool keeps = true;

  // A product of many scales may overflow where the loop's own state stays at zero.
  OW_FN T times(T value) const { return SCALES && value != 0 ? T(Wrapping<T>(scale) * value) : value; }
  OW_FN T applied_to(T state) const { return !RESETS || keeps ? How::combine(times(state), term) : term; }
  OW_FN void add(bool step_keeps, T step_scale, T step_term) {
    term = step_keeps ? How::combine(T(Wrapping<T>(step_scale) * term), step_term) : step_term;
    scale = Wrapping<T>(scale) * step_scale, keeps &= step_keeps;
  }
  OW_FN Update behind(const Update& ahead) const { return {applied_to(ahead.term), times(ahead.scale), keeps && ahead.keeps}; }
  OW_FN void add_composed(bool its_keeps, T its_scale, T its_term) { *this = Update{its_term, its_scale, its_keeps}.behind(*this); }
  // Sends only the fields that are in use.
  template <class Move> OW_FN Update moved(Move move) const {
    Update other{move(term)};
    if constexpr (SCALES) other.scale = move(scale);
    if constexpr (RESETS) other.keeps = move(int(keeps));
    return other;
  }
  OW_FN Update of_lane(int lane) const { return moved([=](auto field) { return shuffle(field, lane & 31); }); }
  // With those of the lanes ahead, in each group of COUNT.
  template <int COUNT> OW_FN Update scanned() const {
    Update all = *this;
#pragma unroll
    for (int step = 1; step < COUNT; step *= 2) {
      const Update ahead = all.of_lane(lane_index() - step);
      if (lane_index() % COUNT >= step) all = all.behind(ahead);
    }
    return all;
  }
};

// Gives a member the state after the updates of the members ahead of it, and moves `state` past those of all.
template <int SIZE, class Team, class Own, class T> OW_FN T scan(Team& team, const Own& own, T& state) {
  constexpr int LANES = SIZE < 32 ? SIZE : 32, WARPS = SIZE / LANES;
  const Own in_warp = own.template scanned<LANES>(), ahead = in_warp.of_lane(lane_index() - 1);
  T start = state;
  if constexpr (WARPS > 1) {
    const Own warps = in_warp.moved([&](auto field) { return team.warps.of_last_lanes(field); }).template scanned<WARPS>();
    const Own warps_ahead = warps.of_lane(warp_index() - 1);
    if (warp_index()) start = warps_ahead.applied_to(state);
    state = warps.of_lane(WARPS - 1).applied_to(state);
  } else state = in_warp.of_lane(lane_index() | LANES - 1).applied_to(state);
  return lane_index() % LANES ? T(ahead.applied_to(start)) : start;
}

// As `Loops`, where a block's warps are the members and its lanes the points, so that a warp's accesses to states run
// along neighbouring points.
template <class Op, class Config> struct TeamsAcrossWarps {
  static constexpr int SIZE = Config::TEAM;
  struct Shared { i64 totals[2][SIZE][32]; };
  struct Team {
    Shared& shared;
    int member;
    bool live;
    int buffer;

    OW_FN void sync() { barrier(); }
    template <class How, class T, int V> OW_FN T reduce(const Pack<T, V>& lanes) {
      T total = lanes[0];
#pragma unroll
      for (int i = 1; i < V; ++i) total = How::combine(total, lanes[i]);
      T* const own = reinterpret_cast<T*>(shared.totals[buffer ^= 1]) + lane_index();
      own[32 * member] = total;
      barrier();
      total = own[0];
#pragma unroll
      for (int other = 1; other < SIZE; ++other) total = How::combine(total, own[32 * other]);
      return total;
    }
  };

  OW_FN static void run(const Args& args, Shared& shared) {
    Team team{shared, int(u32(thread_index()) / 32 % SIZE), true, 0};
    const i64 points = Op::points(args);
    wait_for_previous_kernel();
#pragma unroll 1
    for (i64 first = i64(block_index()) * 32; first < points; first += i64(block_count()) * 32)
      team.live = first + lane_index() < points, Op::run(args, team.live ? first + lane_index() : points - 1, team);
  }
};
