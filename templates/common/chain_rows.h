template <class Op> struct alignas(sizeof(typename Op::Key) % 8 ? 8 : 16) ChainKeyPair { typename Op::Key of[2]; };

// The two rows that a lane has in a tensor core's results, with their running softmax. Element 4j + 2h + e of such
// results is row h's, at key or column 8j + 2 (lane % 4) + e. A warp has OWN keys of each slab. With STAGED, what the
// scores load for those waits in shared memory.
template <class Op, class Config, int OWN, bool STAGED = false> struct ChainRows {
  using Walk = ChainTiles<Op, Config>;
  using Share = ChainShare<Op>;
  // Any top near the largest score gives the same softmax. One that may lag seldom moves, and the sums stay as they are.
  static constexpr float LAG = !Op::TOP_MAY_LAG ? 0 : Op::ONLY_SCALES ? 8 : 5, MOST_WEIGHTS = 1024;
  static constexpr int N = OWN / 2;
  typename Op::Row row[2];
  typename Op::Key keys[(OWN + 31) / 32];
  const ChainKeyPair<Op>* staged;
  int first_key;
  float top[2] = {LOWEST, LOWEST}, total[2] = {}, kept[2] = {1, 1};  // `kept` of the sums, when the top last moved
  float scale = 1;
  bool negates = false;

  OW_FN ChainRows(const Args& args, const typename Walk::Turn& turn, int first)
      : row{Walk::row(args, turn, first), Walk::row(args, turn, first + 8)} {
    if constexpr (Op::ONLY_SCALES) scale = Share::scale_of(Op::factor(args, turn.tile)), negates = Op::factor(args, turn.tile) < 0;
  }

  // Starts the loads for a slab's keys from `offset` on.
  OW_FN void look_at(const Args& args, const typename Walk::Turn& turn, int slab, int offset) {
    const int first = turn.key(slab) + offset;
    first_key = first + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < (STAGED ? 0 : OWN); i += 32) keys[i / 32] = Op::key(args, turn.tile_at(slab), first + i + lane_index(), i + lane_index() < OWN && turn.spans(first + i + lane_index()));
  }
  OW_FN static int step(int i) { return i / 4 * 8 + i % 2; }
  // Calls body(i, what was loaded for its key) for each element.
  template <class Body> OW_FN void for_each(Body body) const {
    if constexpr (STAGED)
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        const auto pair = staged[i + lane_index() % 4];
        body(i, pair.of[0]), body(i + 1, pair.of[1]), body(i + 2, pair.of[0]), body(i + 3, pair.of[1]);
      }
    else
#pragma unroll
      for (int j = 0; j < N / 2; ++j) {
        const int i = j / 2 * 4 + j % 2;
        const auto loaded = Op::key_of_lane(keys[step(i) / 32], step(i) % 32 + lane_index() % 4 * 2);
        body(i, loaded), body(i + 2, loaded);
      }
  }
  OW_FN bool has(int i) const { return row[i / 2 % 2].first - first_key <= step(i) && step(i) < row[i / 2 % 2].last - first_key; }

  // Turns dots into scores, which still lack `scale`.
  OW_FN void score(const Args& args, const typename Walk::Turn& turn, int slab, float (&dots)[N], const float (&second_dots)[N]) const {
    const bool needs_no_mask = turn.needs_no_mask(slab);
    if constexpr (Op::ONLY_SCALES) {
      if (negates || !needs_no_mask)
#pragma unroll
        for (int i = 0; i < N; ++i) dots[i] = has(i) ? dots[i] * (negates ? -1.f : 1.f) : no_score();
    } else {
      const auto tile = turn.tile_at(slab);
      auto score_all = [&](bool is_whole) {
        for_each([&](int i, const auto& loaded) {
          const bool live = is_whole || has(i);
          const float score = chain_score<Op>(args, tile, row[i / 2 % 2], loaded, first_key + step(i), live, dots[i], second_dots[i]);
          dots[i] = live ? score : Op::SOFTMAX ? no_score() : 0.f;
        });
      };
      if constexpr (Op::SOFTMAX || !{{ target.has_tensor_cores | lower }}) score_all(needs_no_mask);
      else if (needs_no_mask) score_all(true);
      else score_all(false);
    }
  }

  OW_FN void scale_values(const Args& args, const typename Walk::Turn& turn, int slab, float (&weights)[N]) const {
    if constexpr (Op::SCALES_VALUES)
      for_each([&](int i, const auto& loaded) { weights[i] = has(i) ? weights[i] * Op::value_scale(args, turn.tile_at(slab), loaded, first_key + step(i), has(i)) : 0.f; });
  }

  // Turns scores into weights, and says whether the warp must `rescale` its sums.
  OW_FN bool weigh(float (&scores)[N]) {
    if constexpr (Op::SUMS_SCORES) {
#pragma unroll
      for (int i = 0; i < N; ++i) total[i / 2 % 2] += scores[i];
      return false;
    } else if constexpr (!Op::SOFTMAX) return total[0] = total[1] = 1, false;
    float highest[2] = {no_score(), no_score()};
#pragma unroll
    for (int i = 0; i < N; ++i) highest[i / 2 % 2] = larger(highest[i / 2 % 2], scores[i]);
    auto is_passed = [&](int h) { return highest[h] * scale > top[h] + LAG; };
    const bool moves = some_lane_may(is_passed(0) || is_passed(1));
    if (moves)
#pragma unroll
      for (int h = 0; h < 2; ++h) {
#pragma unroll
        for (int other = 1; other < 4; other *= 2) highest[h] = larger(highest[h], shuffle(highest[h], lane_index() ^ other));
        const float raised = is_passed(h) ? highest[h] * scale : top[h];
        kept[h] = Share::share(top[h] - raised), top[h] = raised, total[h] *= kept[h];
      }
#pragma unroll
    for (int i = 0; i < N; ++i) total[i / 2 % 2] += scores[i] = weight(scores[i], i / 2 % 2);
    return moves;
  }
  OW_FN float weight(float score, int h) const { return Share::share(score * scale - top[h]); }

  // Weighs by the tops as they are, without a look for the largest score, and calls put(i, weight i, the next). If some
  // weight of the warp comes out too large, it has counted none of them, and says so.
  template <class Put> OW_FN bool tries_to_weigh(const float (&scores)[N], Put put) {
    float added[2] = {};
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float one = weight(scores[i], i / 2 % 2), next = weight(scores[i + 1], i / 2 % 2);
      added[i / 2 % 2] += one + next, put(i, one, next);
    }
    if (some_lane_may(!(added[0] + added[1] <= MOST_WEIGHTS))) return false;
    return total[0] += added[0], total[1] += added[1], true;
  }

  template <int COUNT> OW_FN void rescale(float (&sums)[COUNT]) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] *= kept[i / 2 % 2];
  }

  // Until now, each of a row's four lanes has counted only its own keys.
  OW_FN void share_totals() {
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i % 2] += shuffle(total[i % 2], lane_index() ^ (1 + i / 2));
  }
};
