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
