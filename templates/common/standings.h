// A score and its position in one integer, which is larger for a better one. See opweave/ir/standings.py.
constexpr i64 NO_STANDING = -0x7fffffffffffffffll - 1;
OW_FN i64 standing(int score, int position) { return u64(score) << 32 | u32(~position); }
OW_FN i64 standing(float score, int position) {
  const int bits = bits_of_float(score), size = bits & 0x7fffffff;
  return standing(size > 0x7f800000 ? 0x7fffffff : bits < 0 ? -size : size, position);
}
OW_FN int place_of(i64 standing) { return ~int(standing); }

// Of scores at consecutive positions. Only the best becomes an integer, which halves the instructions.
template <int V> OW_FN i64 best_of(const Pack<float, V>& scores, int first) {
  float top = scores[0];
#pragma unroll
  for (int i = 1; i < V; ++i) top = Max::combine(top, scores[i]);
  int lane = V - 1;
#pragma unroll
  for (int i = V - 2; i >= 0; --i) lane = scores[i] == top || scores[i] != scores[i] ? i : lane;
  return standing(top, first + lane);
}
