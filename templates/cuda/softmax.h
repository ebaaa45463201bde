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
// Shows the compiler that all lanes have this value, so that a loop on it may use uniform registers.
OW_FN int uniform(int value) { return shuffle(value, 0); }
{% endraw %}
