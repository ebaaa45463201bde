{% raw -%}
// Narrow types in packs. Two codes go to the halves of a register, and are decoded there together.
template <class T, int V> OW_FN Pack<T, V> splat(float x) {
  Pack<T, V> pack;
#pragma unroll
  for (int i = 0; i < Pack<T, V>::WORDS; ++i) {
    if constexpr (is_same<T, float>) pack.words[i] = x;
    else pack.words[i] = narrow_pair<T>(x, x);
  }
  return pack;
}
// sm_80 has no other arithmetic on pairs of bf16 than this.
template <class T> OW_FN u32 multiply_add(u32 a, u32 b, u32 c) {
  if constexpr (is_same<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
template <class T> constexpr u32 ONES = is_same<T, bf16> ? 0x3f803f80 : 0x3c003c00;
#define OW_OPERATOR(SIGN, ON_PAIRS) \
  template <class T, int V> OW_FN Pack<T, V> operator SIGN(Pack<T, V> left, const Pack<T, V>& right) { \
    _Pragma("unroll") for (int i = 0; i < Pack<T, V>::WORDS; ++i) { \
      const auto a = left.words[i], b = right.words[i]; \
      if constexpr (is_same<T, float>) left.words[i] = a SIGN b; \
      else left.words[i] = ON_PAIRS; \
    } \
    return left; \
  }
OW_OPERATOR(+, multiply_add<T>(b, ONES<T>, a))
OW_OPERATOR(-, multiply_add<T>(b, ONES<T> | 0x80008000, a))
OW_OPERATOR(*, multiply_add<T>(a, b, 0x80008000))
#undef OW_OPERATOR
// As `splat(widen(x))`, without the way through f32.
template <class T, int V, class Stored> OW_FN Pack<T, V> splat_stored(Stored x) {
  constexpr bool IS_POWER = is_same<Stored, e8m0> && is_same<T, bf16>;
  if constexpr (IS_POWER || (is_same<Stored, T> && sizeof(T) == 2)) {
    u32 pair = IS_POWER ? max(u32(x) * 0x00800080, 0x00400040) : __byte_perm(u32(x), 0, 0x1010);
    if constexpr (IS_POWER) pair = multiply_add<T>(pair, 0, pair);  // the last code would be infinity, and is NaN
    Pack<T, V> pack;
#pragma unroll
    for (u32& word : pack.words) word = pair;
    return pack;
  } else return splat<T, V>(widen(x));
}
template <int V> OW_FN Pack<float, V> multiply_add(Pack<float, V> pack, float factor, float term) {
#pragma unroll
  for (int i = 0; i < V; ++i) pack.words[i] = fmaf(pack.words[i], factor, term);
  return pack;
}

// Each code is at the foot of a half, below anything.
template <class Code, int V> struct Codes { u32 pairs[(V + 1) / 2]; };

// Whether a word's elements 2i and 2i + 1 always lie 16 bits apart, so that one shift serves both.
template <class Format, int COUNT> OW_FN constexpr bool lies_in_pairs() {
  for (int i = 0; i < COUNT; i += 2)
    if (Format::shift(i + 1) != Format::shift(i) + 16) return false;
  return true;
}
// V elements from `words`, starting at element `first` of the first.
template <class Format, int V, class Word, int W> OW_FN auto fields(const Pack<Word, W>& words, int first) {
  constexpr int WIDTH = 8 * sizeof(Word), COUNT = WIDTH / BITS<typename Format::Code>;
  Codes<typename Format::Code, V> codes;
#pragma unroll
  for (int i = 0; i < V; i += 2) {
    const int start = i / COUNT * WIDTH, low = start % 32 + Format::shift(first + i % COUNT);
    const u32 bits = words.words[start / 32];
    if constexpr (V == 1 || lies_in_pairs<Format, COUNT>()) codes.pairs[i / 2] = bits >> low;
    else {
      const int high = start % 32 + Format::shift(first + i % COUNT + 1);
      codes.pairs[i / 2] = __byte_perm(bits >> low % 8, bits >> high % 8, low / 8 | (4 + high / 8) << 8);
    }
  }
  return codes;
}
// Element `index` of each word.
template <class Format, class Word, int V> OW_FN auto field_of_each(const Pack<Word, V>& words, int index) {
  Codes<typename Format::Code, V> codes;
  auto shifted = [&](int word) { return u32(words.words[word]) >> Format::shift(index); };
#pragma unroll
  for (int i = 0; i < V; i += 2) {
    if constexpr (sizeof(Word) == 1) codes.pairs[i / 2] = __byte_perm(shifted(i / 4), 0, i % 4 ? 0x4342 : 0x4140);
    else codes.pairs[i / 2] = __byte_perm(shifted(i), shifted(V > 1 ? i + 1 : i), 0x5410);
  }
  return codes;
}
template <class Code, int V> OW_FN Codes<Code, V> codes_of(const Pack<Code, V>& bytes) {
  return field_of_each<Packing<Code, 0>>(bytes, 0);
}
// (bits & mask) ^ flipped. The compiler would take two instructions, since one holds only one constant.
OW_FN u32 mask_and_flip(u32 bits, u32 mask, u32 flipped) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flipped));
  return bits;
}

// Whole numbers plus `shift`. In the mantissa of the float whose step is 1, a code needs no conversion.
template <class T, class Code, int V> OW_FN Pack<T, V> decoded(const Codes<Code, V>& codes, float shift) {
  Pack<T, V> pack;
  if constexpr (is_same<T, float>) {
#pragma unroll
    for (int i = 0; i < V; ++i) pack.words[i] = value_of<Code>(codes.pairs[i / 2] >> i % 2 * 16) + shift;
    return pack;
  } else {
    constexpr u32 CARRIER = is_same<T, bf16> ? 0x4300 : 0x6400, MASK = (1 << BITS<Code>) - 1;
    static_assert(BITS<Code> < 8 || is_same<T, f16>, "a byte does not fit the mantissa of a bf16");
#pragma unroll
    for (int i = 0; i < V; i += 2) pack.words[i / 2] = mask_and_flip(codes.pairs[i / 2], MASK * 0x10001, (CARRIER | SIGN_BIT<Code>) * 0x10001);
    return pack - splat<T, V>((is_same<T, bf16> ? 128 : 1024) + SIGN_BIT<Code> - shift);
  }
}
template <class T, class Code, int V> OW_FN Pack<T, V> decoded(const Codes<Code, V>& codes) {
  auto each_pair = [&](auto bits_of) {
    Pack<typename Choose<is_same<T, float>, f16, T>::type, V> pack;
#pragma unroll
    for (int i = 0; i < V; i += 2) pack.words[i / 2] = bits_of(codes.pairs[i / 2]);
    return pack;
  };
  if constexpr (IS_WHOLE<Code> && BITS<Code> == 8 && is_same<T, bf16>) {  // the top bit goes to the exponent of a second term
    constexpr bool SIGNED = SIGN_BIT<Code> > 0;
    return each_pair([](u32 pair) { return mask_and_flip(pair, 0x007f007f, 0x43004300); }) -
           each_pair([](u32 pair) { return SIGNED ? mask_and_flip(pair, 0x00800080, 0x43004300) : (~pair >> 7 & 0x10001) * 0x4300; });
  } else if constexpr (IS_WHOLE<Code>) return decoded<T>(codes, -0.f);
  else if constexpr (is_same<Code, e8m0>) {
    Pack<float, V> pack;
#pragma unroll
    for (int i = 0; i < V; ++i) pack.words[i] = value_of<Code>(codes.pairs[i / 2] >> i % 2 * 16);
    return narrow<T>(pack);
  } else if constexpr (is_same<Code, e2m1> && is_same<T, bf16>) {
    Pack<T, V> pack;
#pragma unroll
    for (int i = 0; i < (V + 1) / 2; ++i) {
      const int lift = i % 2 * 4;  // it undoes the shift that brought out a byte's high code
      u32 twice;  // the compiler would put that shift back, if it saw this product
      asm("mul.lo.u32 %0, %1, %2;" : "=r"(twice) : "r"(codes.pairs[i] << lift & 0x000f000f << lift), "r"(0x1040 >> lift));
      pack.words[i] = twice & 0x81c081c0;
    }
    return pack * splat<T, V>(0x1p126f);
  } else if constexpr (!is_same<T, f16>) return narrow<T>(widen(decoded<f16>(codes)));
  else {
    const auto pack = each_pair([](u32 pair) { return half_bits<Code>(pair, 0x10001); });
    return HALF_SCALE<Code> == 1 ? pack : pack * splat<T, V>(HALF_SCALE<Code>);
  }
}
template <class T, class Code, int V> OW_FN Pack<T, V> decoded(const Pack<Code, V>& bytes) {
#if __CUDA_ARCH__ >= 890
  if constexpr (is_same<Code, e4m3>) {
    Pack<f16, V> pack;
#pragma unroll
    for (int i = 0; i < V; i += 2) {
      u16 halves[2];  // the conversion can pick either half, and would not after a shift
      asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes.words[i / 4]));
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pack.words[i / 2]) : "h"(halves[i / 2 % 2]));
    }
    if constexpr (is_same<T, f16>) return pack;
    else return narrow<T>(widen(pack));
  } else
#endif
  return decoded<T>(codes_of(bytes));
}
{% endraw %}
