{% raw -%}
OW_FN float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
OW_FN float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Unlike `maximum`, it may drop a NaN, and takes one instruction.
OW_FN float larger(float a, float b) { return fmaxf(a, b); }
OW_FN int warp_minimum(int value) { return __reduce_min_sync(~0u, value); }
OW_FN u32 warp_sum(u32 value) { return __reduce_add_sync(~0u, value); }
// It is false only if no lane votes true, so that a warp may skip work together.
OW_FN bool some_lane_may(bool vote) { return __any_sync(~0u, vote); }
// A copy that ptxas cannot see through, so it may lie where a product wants it. A thread's z is 0.
OW_FN u32 copied(u32 word) { return word + threadIdx.z; }
template <class T, int V> OW_FN Pack<T, V> copied(Pack<T, V> pack) {
  if constexpr (sizeof(T) == 2)
#pragma unroll
    for (u32& word : pack.words) word = copied(word);
  return pack;
}
// Shows the compiler that all lanes have this value, so that a loop on it may use uniform registers.
OW_FN int uniform(int value) { return shuffle(value, 0); }
{% endraw %}
