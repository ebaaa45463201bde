// The narrow types, one value at a time. Bits above a code's own may be anything.
template <class Code> constexpr int BITS = is_same<Code, u2> ? 2 : is_same<Code, u4> || is_same<Code, i4> || is_same<Code, e2m1> ? 4 : 8;
template <class Code> constexpr bool IS_WHOLE = !(is_same<Code, e4m3> || is_same<Code, e5m2> || is_same<Code, e2m1> || is_same<Code, e8m0>);
template <class Code> constexpr u32 SIGN_BIT = is_same<Code, i8> || is_same<Code, i4> ? 1 << (BITS<Code> - 1) : 0;

// A small float's fields, moved to where an f16 has them. That f16 is the value over HALF_SCALE. `ones` has a 1 at the
// foot of each code in `bits`.
template <class Code> constexpr float HALF_SCALE = is_same<Code, e2m1> ? 16384 : is_same<Code, e4m3> ? 256 : 1;
template <class Code, class Bits> OW_FN Bits half_bits(Bits bits, u32 ones = 1) {
  if constexpr (is_same<Code, e5m2>) return bits << 8 & 0xff00 * ones;
  else if constexpr (is_same<Code, e2m1>) return (bits << 9 & 0x0e00 * ones) | (bits << 12 & 0x8000 * ones);
  else {
    const Bits size = bits & 0x7f * ones, is_nan = (size + ones) & 0x80 * ones;
    return (size | is_nan) << 7 | (bits << 8 & 0x8000 * ones);
  }
}
// E8M0 as a float's bits. Its ends, 2^-127 and NaN, both have the first bit of the mantissa.
template <class Bits> OW_FN Bits power_bits(Bits bits) { return (bits & 255u) << 23 | ((((bits + 1u) & 255u) - 2u) & 256u) << 14; }

template <class Code> OW_FN auto value_of(u32 bits) {
  if constexpr (IS_WHOLE<Code>) return int((bits & ((1u << BITS<Code>) - 1)) ^ SIGN_BIT<Code>) - int(SIGN_BIT<Code>);
  else if constexpr (is_same<Code, e8m0>) return float_of_bits(power_bits(bits));
  else return widen(f16(half_bits<Code>(bits))) * HALF_SCALE<Code>;
}
OW_FN float widen(e4m3 x) { return value_of<e4m3>(u32(x)); }
OW_FN float widen(e5m2 x) { return value_of<e5m2>(u32(x)); }
OW_FN float widen(e2m1 x) { return value_of<e2m1>(u32(x)); }
OW_FN float widen(e8m0 x) { return value_of<e8m0>(u32(x)); }

// To the nearest, ties to even, and never past the largest. E8M0 takes the exponent.
template <class Code> OW_FN Code encoded(float x) {
  const u32 size = bits_of_float(x) & 0x7fffffff;
  if constexpr (is_same<Code, e8m0>) return Code(size >> 23);
  else {
    constexpr u32 MANTISSA = is_same<Code, e4m3> ? 3 : is_same<Code, e5m2> ? 2 : 1, DROPPED = 23 - MANTISSA;
    constexpr u32 BIAS = (1 << (BITS<Code> - 2 - MANTISSA)) - 1, LARGEST = is_same<Code, e4m3> ? 0x7e : is_same<Code, e5m2> ? 0x7b : 7;
    // A float this large has the subnormals' step, so adding it rounds to one.
    constexpr u32 CARRIER = (128 - BIAS + DROPPED) << 23;
    const u32 subnormal = bits_of_float(float_of_bits(size) + float_of_bits(CARRIER)) - CARRIER;
    const u32 normal = (size - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED;
    const u32 code = minimum(size < (128 - BIAS) << 23 ? subnormal : normal, LARGEST) | bits_of_float(x) >> 31 << (BITS<Code> - 1);
    return Code(size <= 0x7f800000 ? code : is_same<Code, e2m1> ? 0 : 0x7f);
  }
}
template <class Code, int V> OW_FN Pack<Code, V> encoded(const Pack<float, V>& values) {
  Pack<Code, V> pack{};
{% if target.dialect == "cuda" %}
#if __CUDA_ARCH__ >= 890
  if constexpr (V > 1 && (is_same<Code, e4m3> || is_same<Code, e5m2>)) {
#pragma unroll
    for (int i = 0; i < V; i += 2) {
      u16 pair;
      if constexpr (is_same<Code, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(values[i + 1]), "f"(values[i]));
      else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(values[i + 1]), "f"(values[i]));
      pack.words[i / 4] |= u32(pair) << i % 4 * 8;
    }
  } else
#endif
{% endif %}
#pragma unroll
  for (int i = 0; i < V; ++i) pack.set(i, encoded<Code>(values[i]));
  return pack;
}

// Element i of a word lies in the field whose number is hexadecimal digit i of ORDER, both counted from the lowest.
template <class Element, unsigned long long ORDER> struct Packing {
  using Code = Element;
  OW_FN static constexpr int shift(int i) { return BITS<Code> * int(ORDER >> 4 * i & 15); }
  OW_FN static auto field(u32 word, int i) { return value_of<Code>(word >> shift(i)); }
};
