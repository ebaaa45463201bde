// Arithmetic as a spec means it: Python's division, integers that wrap, and NaN that spreads.
template <class T> using Wrapping = typename Choose<is_same<T, i64>, u64, T>::type;
template <class T> OW_FN T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> OW_FN T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> OW_FN T absolute(T a) {
  if constexpr (is_same<T, i64>) return u64(a) * (a >> 63 | 1);  // ptxas takes abs.s64 to be never negative
  else if constexpr (is_same<T, float>) return float_of_bits(bits_of_float(a) & 0x7fffffff);
  else return a <= 0 ? 0 - a : a;
}
template <class T> OW_FN T ceil_div(T a, int b) { return (a + b - 1) / b; }
template <class T> OW_FN T floor_div(T a, T b) { return b == 0 || b == -1 ? Wrapping<T>(a) * b : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
template <class T> OW_FN T floor_mod(T a, T b) { return b == 0 ? 0 : Wrapping<T>(a) - Wrapping<T>(floor_div(a, b)) * b; }
template <class T> OW_FN T saturate(float x) {
  constexpr T MOST = T(~0ull >> (64 - 8 * sizeof(T) + !is_same<T, u8>)), LEAST = T(~MOST);
  return x != x ? 0 : x >= float(MOST) ? MOST : x <= float(LEAST) ? LEAST : T(x);
}
OW_FN i64 whole_power(u64 base, i64 exponent) {
  u64 power = 1;
  for (; exponent > 0; exponent >>= 1, base *= base) power *= exponent & 1 ? base : 1;
  return power;
}
OW_FN int lowest_bit(u32 bits) { return popcount(~bits & (bits - 1)); }
struct Sum { template <class T> OW_FN static T combine(T a, T b) { return Wrapping<T>(a) + b; } };
struct Max { template <class T> OW_FN static T combine(T a, T b) { return maximum(a, b); } };
struct Min { template <class T> OW_FN static T combine(T a, T b) { return minimum(a, b); } };
{% if target.dialect == "cuda" %}
template <> OW_FN float Max::combine(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
template <> OW_FN float Min::combine(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
{% endif %}

// Vectors that may be partly or wholly out of range: only lanes in [first, last) touch memory, and the rest read 0.
template <int V, int ALIGN, class T> OW_FN Pack<T, V> load_if(bool live, const T* from) {
  Pack<T, V> pack{};
  if (live) pack = load<V, ALIGN>(from);
  return pack;
}
// For a product's operand: the kernel does not write it, and its neighbours are about to be read too. What is
// read ONCE leaves the L1 to the other operand.
template <int V, int ALIGN, bool ONCE = false, class T> OW_FN Pack<T, V> stream_if(bool live, const T* from) {
{% if target.dialect == "cuda" %}
  if constexpr (ALIGN == V && (V * sizeof(T) == 8 || V * sizeof(T) == 16) && !is_same<T, float> && !is_same<T, i64>) return load_with_its_line<V, ONCE>(live, from);
  else
{% endif %}
  return load_if<V, ALIGN>(live, from);
}
template <int V, class T> OW_FN Pack<T, V> load_strided(const T* from, i64 stride, int first, int last) {
{% if target.is_cpu %}
  alignas(V * sizeof(T)) T lanes[V] = {};
#pragma nounroll  // unrolled at every load, this would be most of the driver's build time
  for (int i = maximum(first, 0); i < minimum(last, V); ++i) lanes[i] = from[i * stride];
  return load<V, V>(lanes);
{% else %}
  if constexpr (V == 1) return load_if<1, 1>(first <= 0 && last > 0, from);
  Pack<T, V> pack{};
#pragma unroll
  for (int i = 0; i < V; ++i) pack.set(i, first <= i && i < last ? from[i * stride] : T());
  return pack;
{% endif %}
}
template <int V, int ALIGN, class T> OW_FN Pack<T, V> load_part(const T* from, int first, int last) {
  // A branch would make a GPU wait for each narrow load before it starts the next.
  if (ALIGN * sizeof(T) >= {{ 1 if target.is_cpu else 4 }} && first <= 0 && last >= V) return load<V, ALIGN>(from);
  return load_strided<V>(from, 1, first, last);
}
// For an address that is aligned or not as the data decide.
template <int V, int ALIGN, class T> OW_FN Pack<T, V> load_any(const T* from, int first, int last) {
  if (reinterpret_cast<i64>(from) % (ALIGN * sizeof(T)) == 0 && first <= 0 && last >= V) return load<V, ALIGN>(from);
  return load_strided<V>(from, 1, first, last);
}
// Eight 16-bit elements at any address, from the two aligned vectors that cover them. Those may hold other elements
// of the tensor, which spans [begin, end), but nothing beyond it. Lanes outside [first, last) read anything.
template <class T> struct Unaligned {
  Pack<T, 8> low, high;
  int skew;
  OW_FN Pack<T, 8> pack() const { return shifted(low, high, skew); }
};
template <class T> OW_FN Unaligned<T> load_unaligned(const T* from, int first, int last, const T* begin, const T* end) {
  const int skew = reinterpret_cast<i64>(from) >> 1 & 7;
  const T* const aligned = from - skew;
  if (last > 0 && (aligned < begin || aligned + 16 > end)) return {load_strided<8>(from, 1, first, last), {}, 0};
  return {load_if<8, 8>(last > 0, aligned), load_if<8, 8>(skew > 0 && skew + last > 8, aligned + 8), skew};
}
template <class T, int V> OW_FN void store_strided(T* to, i64 stride, const Pack<T, V>& pack, int first, int last) {
#pragma unroll
  for (int i = 0; i < V; ++i)
    if (first <= i && i < last) to[i * stride] = pack[i];
}
template <int ALIGN, class T, int V> OW_FN void store_part(T* to, const Pack<T, V>& pack, int first, int last) {
  if (first <= 0 && last >= V) store<ALIGN>(to, pack);
  else store_strided(to, 1, pack, first, last);
}
template <int ALIGN, class T, int V> OW_FN void store_any(T* to, const Pack<T, V>& pack, int first, int last) {
  if (reinterpret_cast<i64>(to) % (ALIGN * sizeof(T)) == 0) store_part<ALIGN>(to, pack, first, last);
  else store_strided(to, 1, pack, first, last);
}
template <int V, class T> OW_FN int skew(const T* address) { return reinterpret_cast<u64>(address) / sizeof(T) % V; }
// Of N vectors laid end to end, every Nth lane from OFFSET on; and one of the N vectors that such lanes came from.
template <int OFFSET, class T, int V, int N> OW_FN Pack<T, V> every(const Pack<T, V> (&pieces)[N]) {
  Pack<T, V> pack{};
#pragma unroll
  for (int i = 0; i < V; ++i) pack.set(i, pieces[(N * i + OFFSET) / V][(N * i + OFFSET) % V]);
  return pack;
}
template <int PIECE, class T, int V, int N> OW_FN Pack<T, V> woven(const Pack<T, V> (&parts)[N]) {
  Pack<T, V> pack{};
#pragma unroll
  for (int i = 0; i < V; ++i) pack.set(i, parts[(PIECE * V + i) % N][(PIECE * V + i) / N]);
  return pack;
}
