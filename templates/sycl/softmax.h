template <class Floats> OW_FN Floats power_of_two(Floats x) { return __builtin_elementwise_exp2(x); }
// Unlike `maximum`, it may drop a NaN.
template <class Floats> OW_FN Floats larger(Floats a, Floats b) { return a > b ? a : b; }
OW_FN float reciprocal(float x) { return 1 / x; }
OW_FN int warp_minimum(int value) {
#pragma nounroll
  for (int step = 16; step; step /= 2) value = minimum(value, shuffle(value, lane_index() ^ step));
  return value;
}
OW_FN int uniform(int value) { return value; }
