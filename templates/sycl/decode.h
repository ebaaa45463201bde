// Narrow types in packs. Each code has a lane of 32 bits, and is decoded to a float there.
template <class T, int V> OW_FN Pack<T, V> splat(float x) { return narrow<T>(Pack<float, V>{Vector<float, V>(x)}); }
template <class T, int V, class Stored> OW_FN Pack<T, V> splat_stored(Stored x) { return splat<T, V>(widen(x)); }
#define OW_OPERATOR(SIGN) \
  template <class T, int V> OW_FN Pack<T, V> operator SIGN(const Pack<T, V>& left, const Pack<T, V>& right) { \
    return narrow<T>(Pack<float, V>{widen(left).lanes SIGN widen(right).lanes}); \
  }
OW_OPERATOR(+)
OW_OPERATOR(-)
OW_OPERATOR(*)
#undef OW_OPERATOR
template <int V> OW_FN Pack<float, V> multiply_add(const Pack<float, V>& pack, float factor, float term) { return {pack.lanes * factor + term}; }

// Each code is at the foot of its lane, below anything.
template <class Code, int V> struct Codes { Vector<u32, V> lanes; };

// V elements from `words`, starting at element `first` of the first.
template <class Format, int V, class Word, int W> OW_FN auto fields(const Pack<Word, W>& words, int first) {
  constexpr int COUNT = 8 * sizeof(Word) / BITS<typename Format::Code>;
  Pack<u32, V> repeated{}, shifts{};
#pragma unroll
  for (int i = 0; i < V; ++i) repeated.set(i, words[i / COUNT]), shifts.set(i, Format::shift(first + i % COUNT));
  return Codes<typename Format::Code, V>{repeated.lanes >> shifts.lanes};
}
// Element `index` of each word.
template <class Format, class Word, int V> OW_FN auto field_of_each(const Pack<Word, V>& words, int index) {
  return Codes<typename Format::Code, V>{convert<u32, V>(words.lanes) >> u32(Format::shift(index))};
}
template <class Code, int V> OW_FN Codes<Code, V> codes_of(const Pack<Code, V>& bytes) { return {convert<u32, V>(bytes.lanes)}; }

// Whole numbers plus `shift`.
template <class T, class Code, int V> OW_FN Pack<T, V> decoded(const Codes<Code, V>& codes, float shift) {
  const auto from_least = convert<int, V>((codes.lanes & ((1u << BITS<Code>) - 1)) ^ SIGN_BIT<Code>);
  return narrow<T>(Pack<float, V>{convert<float, V>(from_least) + (shift - SIGN_BIT<Code>)});
}
template <class T, class Code, int V> OW_FN Pack<T, V> decoded(const Codes<Code, V>& codes) {
  if constexpr (IS_WHOLE<Code>) return decoded<T>(codes, -0.f);
  else if constexpr (is_same<Code, e8m0>) return narrow<T>(Pack<float, V>{__builtin_bit_cast(Vector<float, V>, power_bits(codes.lanes))});
  else return narrow<T>(Pack<float, V>{widen(Pack<f16, V>{convert<u16, V>(half_bits<Code>(codes.lanes))}).lanes * HALF_SCALE<Code>});
}
template <class T, class Code, int V> OW_FN Pack<T, V> decoded(const Pack<Code, V>& bytes) { return decoded<T>(codes_of(bytes)); }
