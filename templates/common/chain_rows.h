// The two rows that a lane has in a tensor core's results, with their running softmax. Element 4j + 2h + e of such
// results is row h's, at key or column 8j + 2 (lane % 4) + e.
template <class Op, class Config> struct ChainRows {
  using Walk = ChainTiles<Op, Config>;
  using Share = ChainShare<Op>;
  typename Op::Row row[2];
  float top[2] = {LOWEST, LOWEST}, total[2] = {}, kept[2] = {1, 1};  // `kept` of the sums before the last slab
  float scale = 1;
  bool negates = false;

  OW_FN ChainRows(const Args& args, const typename Walk::Turn& turn, int first)
      : row{Walk::row(args, turn, first), Walk::row(args, turn, first + 8)} {
    if constexpr (Op::ONLY_SCALES) scale = Share::scale_of(Op::factor(args, turn.tile)), negates = Op::factor(args, turn.tile) < 0;
  }

  // Turns dots into weights. They are those of a slab's keys from `offset` on.
  template <int N> OW_FN void weigh(const Args& args, const typename Walk::Turn& turn, int slab, int offset, float (&dots)[N]) {
    const int first_key = turn.key(slab) + offset + lane_index() % 4 * 2;
    const bool needs_no_mask = turn.needs_no_mask(slab);
    auto step = [](int i) { return i / 4 * 8 + i % 2; };
    auto has = [&](int i) { return row[i / 2 % 2].first - first_key <= step(i) && step(i) < row[i / 2 % 2].last - first_key; };
    if constexpr (Op::ONLY_SCALES) {
      if (negates || !needs_no_mask)
#pragma unroll
        for (int i = 0; i < N; ++i) dots[i] = has(i) ? dots[i] * (negates ? -1.f : 1.f) : no_score();
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const bool live = needs_no_mask || has(i);
        const float score = Op::score(args, turn.tile, row[i / 2 % 2], first_key + step(i), live, dots[i]);
        dots[i] = live ? score : Op::SOFTMAX ? no_score() : 0.f;
      }
    }
    if constexpr (Op::SOFTMAX) normalize(dots);
    else total[0] = total[1] = 1;
  }

  template <int N> OW_FN void normalize(float (&scores)[N]) {
    float highest[2] = {no_score(), no_score()};
#pragma unroll
    for (int i = 0; i < N; ++i) highest[i / 2 % 2] = larger(highest[i / 2 % 2], scores[i]);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int other = 1; other < 4; other *= 2) highest[h] = larger(highest[h], shuffle(highest[h], lane_index() ^ other));
      const float raised = larger(highest[h] * scale, top[h]);
      kept[h] = Share::share(top[h] - raised), top[h] = raised, total[h] *= kept[h];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) total[i / 2 % 2] += scores[i] = Share::share(scores[i] * scale - top[i / 2 % 2]);
  }

  template <int N> OW_FN void rescale(float (&sums)[N]) const {
    if constexpr (Op::SOFTMAX)
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] *= kept[i / 2 % 2];
  }

  // Until now, each of a row's four lanes has counted only its own keys.
  OW_FN void share_totals() {
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i % 2] += shuffle(total[i % 2], lane_index() ^ (1 + i / 2));
  }
};
