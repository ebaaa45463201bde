// A thread's largest score so far, and its sum of exp(score - that).
struct OnlineSum {
  float top = nothing(), total = 0;

  OW_FN static float nothing() { return float_of_bits(0xff800000u); }  // -inf
  OW_FN static float share(float gap) { return power_of_two(gap * 1.44269504f); }
  OW_FN float shift() const { return Max::combine(top, -3.40282347e38f); }  // which gives scores of -inf no share and no NaN
  OW_FN float total_at(float other_shift) const { return total * share(shift() - other_shift); }

  template <int V, int TURNS> OW_FN void add(const Pack<float, V> (&scores)[TURNS]) {
    const OnlineSum before = *this;
#pragma unroll
    for (int i = 0; i < TURNS * V; ++i) top = Max::combine(top, scores[i / V][i % V]);
    total = before.total_at(shift());
#pragma unroll
    for (int i = 0; i < TURNS * V; ++i) total += share(scores[i / V][i % V] - shift());
  }
};
