{% if target.emulates_warps %}
// Intel's CPU driver gives all work-items the same value of a negation that lives across a barrier, and a fused
// a * b - c has one.
#pragma clang fp contract(off)
{% endif %}
template <class Floats> OW_FN Floats power_of_two(Floats x) { return __builtin_elementwise_exp2(x); }
// Unlike `maximum`, it may drop a NaN.
template <class Floats> OW_FN Floats larger(Floats a, Floats b) { return a > b ? a : b; }
OW_FN float reciprocal(float x) { return 1 / x; }
{% if target.is_cpu or target.emulates_warps %}
OW_FN int uniform(int value) { return value; }
{% else %}
// Shows the compiler that all lanes have this value, so that it takes one word and not one for each lane.
OW_FN int uniform(int value) { return sycl::group_broadcast(this_item().get_sub_group(), value); }
{% endif %}
OW_FN int warp_minimum(int value) {
#pragma nounroll
  for (int step = 16; step; step /= 2) value = minimum(value, shuffle(value, lane_index() ^ step));
  return uniform(value);
}
OW_FN u32 warp_sum(u32 value) {
#pragma nounroll
  for (int step = 16; step; step /= 2) value += shuffle(value, lane_index() ^ step);
  return uniform(value);
}
OW_FN bool some_lane_may(bool) { return true; }  // emulated warps must all make the same calls
template <class T> OW_FN T copied(T value) { return value; }
