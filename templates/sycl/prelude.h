#define OW_FN inline __attribute__((always_inline))
namespace syclex = sycl::ext::oneapi::experimental;

// Work-items.
OW_FN auto this_item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }
OW_FN int thread_index() { return this_item().get_local_id(0); }
OW_FN int block_index() { return this_item().get_group(0); }
OW_FN int block_count() { return this_item().get_group_range(0); }
{% if not target.is_cpu %}
OW_FN void barrier() { sycl::group_barrier(this_item().get_group()); }
{% endif %}
OW_FN int popcount(u32 bits) { return __builtin_popcount(bits); }
OW_FN void prefetch_address(const void*) {}
OW_FN bool prefetch_piece(const void*, int) { return false; }

{% include "sycl/warps.h" %}

// An in-order queue runs kernels one after another.
OW_FN void wait_for_previous_kernel() {}

// V values in a vector register. SPIR-V has no vectors of one.
template <class T, int V> struct Lanes { using type = T __attribute__((ext_vector_type(V))); };
template <class T> struct Lanes<T, 1> { using type = T; };
template <class T, int V> using Vector = typename Lanes<T, V>::type;
template <class To, int V, class From> OW_FN Vector<To, V> convert(From lanes) {
  if constexpr (V == 1) return To(lanes);
  else return __builtin_convertvector(lanes, Vector<To, V>);
}
template <class T, int V> struct Pack {
  using Bits = typename Choose<sizeof(T) == 1, u8, typename Choose<sizeof(T) == 2, u16, T>::type>::type;
  Vector<Bits, V> lanes;
  OW_FN T operator[](int i) const {
    if constexpr (V == 1) return T(lanes);
    else return T(lanes[i]);
  }
  OW_FN void set(int i, T value) {
    if constexpr (V == 1) lanes = Bits(value);
    else lanes[i] = Bits(value);
  }
};

// The address is a multiple of ALIGN elements.
template <int V, int ALIGN, class T> OW_FN Pack<T, V> load(const T* from) {
{% if target.is_cpu %}
  if constexpr (V == 2 && is_same<T, int>) return {{ "{{" }}from[0], from[1]}};  // so that each word is broadcast from memory
{% endif %}
  typedef decltype(Pack<T, V>::lanes) Stored __attribute__((aligned(ALIGN * sizeof(T)), may_alias));
  return {*reinterpret_cast<const Stored*>(from)};
}
template <int ALIGN, class T, int V> OW_FN void store(T* to, const Pack<T, V>& pack) {
  typedef decltype(pack.lanes) Stored __attribute__((aligned(ALIGN * sizeof(T)), may_alias));
  *reinterpret_cast<Stored*>(to) = pack.lanes;
}
template <class T, int V> OW_FN Pack<float, V> widen(const Pack<T, V>& pack) {
  if constexpr (is_same<T, bf16>) return {__builtin_bit_cast(Vector<float, V>, convert<u32, V>(pack.lanes) << 16)};
  else if constexpr (is_same<T, f16>) return {convert<float, V>(__builtin_bit_cast(Vector<_Float16, V>, pack.lanes))};
  else return pack;
}
template <class T, int V> OW_FN Pack<T, V> narrow(const Pack<float, V>& wide) {
  if constexpr (is_same<T, bf16>) {
    const auto bits = __builtin_bit_cast(Vector<u32, V>, wide.lanes);
    const Vector<u32, V> nearest_even = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16, nan = 0x7fffu;
    return {convert<u16, V>((bits & 0x7fffffffu) > 0x7f800000u ? nan : nearest_even)};
  } else if constexpr (is_same<T, f16>) return {__builtin_bit_cast(Vector<u16, V>, convert<_Float16, V>(wide.lanes))};
  else return wide;
}
// Zeros in every lane from `count` on.
template <class T, int V> OW_FN Pack<T, V> keep(Pack<T, V> pack, int count) {
  using Bits = typename Pack<T, V>::Bits;
  Pack<int, V> lane{};
#pragma unroll
  for (int i = 0; i < V; ++i) lane.set(i, i);
  if constexpr (V == 1) return count > 0 ? pack : Pack<T, V>{};
  else return {convert<typename Choose<sizeof(T) == 2, short, int>::type,
      V>(lane.lanes < count) ? pack.lanes : Vector<Bits, V>{}};
}
// Eight 16-bit lanes of `low` followed by `high`, from lane `first` on.
template <class T> OW_FN Pack<T, 8> shifted(const Pack<T, 8>& low, const Pack<T, 8>& high, int first) {
  Pack<T, 8> pack{};
#pragma unroll
  for (int i = 0; i < 8; ++i) pack.set(i, first + i < 8 ? low[(first + i) % 8] : high[(first + i) % 8]);
  return pack;
}
// Lanes 2I, 2I + 1, 2J and 2J + 1.
template <int I, int J, class T, int V> OW_FN Pack<T, 4> pairs(const Pack<T, V>& pack) {
  return {__builtin_shufflevector(pack.lanes, pack.lanes, 2 * I, 2 * I + 1, 2 * J, 2 * J + 1)};
}

// Single values.
OW_FN float float_of_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
OW_FN u32 bits_of_float(float x) { return __builtin_bit_cast(u32, x); }
OW_FN float widen(bf16 x) { return widen(Pack<bf16, 1>{u16(x)})[0]; }
OW_FN float widen(f16 x) { return widen(Pack<f16, 1>{u16(x)})[0]; }
OW_FN float widen(float x) { return x; }
template <class T> OW_FN T narrow(float x) { return narrow<T>(Pack<float, 1>{x})[0]; }
OW_FN float quick_quotient(float a, float b) { return a / b; }
OW_FN float constant_quotient(float a, float b) { return a / b; }
template <class T> OW_FN void atomic_sum(T* to, T term) { __atomic_fetch_add(to, term, __ATOMIC_RELAXED); }
{% if target.is_cpu %}
OW_FN int atomic_next(int* count) { return (*count)++; }  // only a block's threads share a count
{% else %}
OW_FN int atomic_next(int* count) { return __atomic_fetch_add(count, 1, __ATOMIC_RELAXED); }
{% endif %}
template <class T> OW_FN void atomic_max(T* to, T term) { __atomic_fetch_max(to, term, __ATOMIC_RELAXED); }
{% if uses_math %}
namespace math = sycl;
{% endif %}
