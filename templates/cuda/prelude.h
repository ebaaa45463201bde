#define OW_FN __device__ __forceinline__

// Threads. A warp is 32 of them.
OW_FN int thread_index() { return threadIdx.x; }
OW_FN int lane_index() { return threadIdx.x % 32; }
OW_FN int warp_index() { return threadIdx.x / 32; }
OW_FN int block_index() { return blockIdx.x; }
OW_FN int block_count() { return gridDim.x; }
OW_FN void barrier() { __syncthreads(); }
OW_FN void warp_barrier() { __syncwarp(); }
template <class T> OW_FN T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }
OW_FN u32 lanes_where(bool vote) { return __ballot_sync(~0u, vote); }
OW_FN u32 lanes_with(int value) { return __match_any_sync(~0u, value); }
OW_FN int popcount(u32 bits) { return __popc(bits); }

// Hints for the L2. The first does nothing for null; the second is for a whole warp, and says whether it could.
OW_FN void prefetch_address(const void* global) {
  asm volatile("{.reg .pred p; setp.ne.u64 p, %0, 0; @p prefetch.global.L2 [%0];}" :: "l"(global));
}
template <class T> OW_FN bool prefetch_piece(const T* global, int count) {
#if __CUDA_ARCH__ >= 900
  const u32 bytes = count * sizeof(T);
  if ((reinterpret_cast<i64>(global) | bytes) % 16) return false;
  if (lane_index() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(global), "r"(bytes));
  return true;
#else
  return false;
#endif
}

// From sm_90 a kernel may start before the one ahead of it ends. It waits before it touches what that one writes,
// and only then lets the next start, unless that one begins with frozen tensors alone.
OW_FN void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
OW_FN void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Single values.
OW_FN float float_of_bits(u32 bits) { return __uint_as_float(bits); }
OW_FN u32 bits_of_float(float x) { return __float_as_uint(x); }
OW_FN float widen(bf16 x) { return __uint_as_float(u32(x) << 16); }
OW_FN float widen(f16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(u16(x))); return y; }
OW_FN float widen(float x) { return x; }
template <class T> OW_FN u32 narrow_pair(float low, float high) {
  u32 pair;
  if constexpr (is_same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <class T> OW_FN T narrow(float x) {
  if constexpr (is_same<T, float>) return x;
  else return T(u16(narrow_pair<T>(x, 0.f)));
}
// Within two ulps, and without a branch. Quotients by one divisor share its reciprocal.
OW_FN float quick_quotient(float a, float b) {
  const float scale = fabsf(b) > 8.5e37f ? 0.25f : fabsf(b) < 1.2e-38f ? 16777216.f : 1.f;
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b * scale));
  return __fmul_rn(__fmul_rn(a, scale), inverse);
}
// The exact remainder corrects the product, so above 2^-100 it rounds as `/` does. No load could move ahead of that one's branch.
OW_FN float constant_quotient(float a, float b) {
  const float inverse = 1 / b, near = __fmul_rn(a, inverse), rest = __fmaf_rn(-near, b, a), nearest = __fmaf_rn(rest, inverse, near);
  float result;  // zeros and infinities stay as they are
  asm("{.reg .pred p; setp.gt.f32 p, %3, 0f00000000; setp.num.and.f32 p, %1, %1, p; selp.f32 %0, %1, %2, p;}"
      : "=f"(result) : "f"(nearest), "f"(near), "f"(fabsf(rest)));
  return result;
}
OW_FN void atomic_sum(int* to, int term) { atomicAdd(to, term); }
OW_FN void atomic_sum(i64* to, i64 term) { atomicAdd(reinterpret_cast<u64*>(to), u64(term)); }
OW_FN int atomic_next(int* count) { return atomicAdd(count, 1); }
template <class T> OW_FN void atomic_max(T* to, T term) { atomicMax(to, term); }
namespace math {
OW_FN float exp(float x) { return expf(x); }
OW_FN float exp2(float x) { return exp2f(x); }
OW_FN float expm1(float x) { return expm1f(x); }
OW_FN float log(float x) { return logf(x); }
OW_FN float log2(float x) { return log2f(x); }
OW_FN float log1p(float x) { return log1pf(x); }
OW_FN float pow(float x, float y) { return powf(x, y); }
OW_FN float sqrt(float x) { return sqrtf(x); }
OW_FN float rsqrt(float x) { return rsqrtf(x); }
OW_FN float tanh(float x) { return tanhf(x); }
OW_FN float erf(float x) { return erff(x); }
OW_FN float sin(float x) { return sinf(x); }
OW_FN float cos(float x) { return cosf(x); }
OW_FN float floor(float x) { return floorf(x); }
OW_FN float rint(float x) { return rintf(x); }
}  // namespace math

// V values in registers. Short ones stay several to a word, as loads and tensor cores have them.
template <class T, int V> struct Pack {
  static constexpr int PER_WORD = sizeof(T) < 4 ? 4 / sizeof(T) : 1, WORDS = (V + PER_WORD - 1) / PER_WORD;
  using Word = typename Choose<(PER_WORD > 1), u32, T>::type;
  Word words[WORDS];
  OW_FN T operator[](int i) const {
    if constexpr (PER_WORD == 4) return T(u8(words[i / 4] >> i % 4 * 8));
    else if constexpr (PER_WORD == 2) return T(u16(words[i / 2] >> i % 2 * 16));
    else return words[i];
  }
  OW_FN void set(int i, T value) {
    if constexpr (PER_WORD > 1 && V == 1) words[0] = u32(value);  // an instruction here would wait for the load
    else if constexpr (PER_WORD == 4) words[i / 4] = __byte_perm(words[i / 4], u32(value), 0x3210 + (4 - i % 4 << i % 4 * 4));
    else if constexpr (PER_WORD == 2) words[i / 2] = __byte_perm(words[i / 2], u32(value), i % 2 ? 0x5410 : 0x3254);
    else words[i] = value;
  }
};
template <class Word, int WORDS> struct alignas(sizeof(Word) * WORDS) Piece { Word words[WORDS]; };

// The address is a multiple of ALIGN elements.
template <int V, int ALIGN, class T> OW_FN Pack<T, V> load(const T* from) {
  using P = Pack<T, V>;
  constexpr int WORDS = ALIGN / P::PER_WORD;
  P pack{};
  if constexpr (sizeof(T) == 1 && V == 2 && ALIGN == 2) pack.words[0] = *reinterpret_cast<const u16*>(from);
  else if constexpr (WORDS == 0) {
#pragma unroll
    for (int i = 0; i < V; ++i) pack.set(i, from[i]);
  } else {
#pragma unroll
    for (int i = 0; i < P::WORDS; i += WORDS) {
      const auto piece = *reinterpret_cast<const Piece<typename P::Word, WORDS>*>(from + i * P::PER_WORD);
#pragma unroll
      for (int j = 0; j < WORDS; ++j) pack.words[i + j] = piece.words[j];
    }
  }
  return pack;
}
// 8 or 16 bytes. Without the hint, the L2 may fetch a line from memory in several pieces.
template <int V, bool ONCE, class T> OW_FN Pack<T, V> load_with_its_line(bool live, const T* from) {
  Pack<T, V> pack{};
  auto* const word = pack.words;
  if (!live) return pack;
{% raw %}
#define OW_LOAD(HINT) \
  if constexpr (V * sizeof(T) == 8) asm volatile("ld.global" HINT ".L2::128B.v2.b32 {%0, %1}, [%2];" : "=r"(word[0]), "=r"(word[1]) : "l"(from)); \
  else asm volatile("ld.global" HINT ".L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3]) : "l"(from))
  if constexpr (ONCE) { OW_LOAD(".L1::no_allocate"); }
  else { OW_LOAD(""); }
#undef OW_LOAD
{% endraw %}
  return pack;
}
template <int ALIGN, class T, int V> OW_FN void store(T* to, const Pack<T, V>& pack) {
  using P = Pack<T, V>;
  constexpr int WORDS = ALIGN / P::PER_WORD;
  if constexpr (WORDS == 0) {
#pragma unroll
    for (int i = 0; i < V; ++i) to[i] = pack[i];
  } else {
#pragma unroll
    for (int i = 0; i < P::WORDS; i += WORDS) {
      Piece<typename P::Word, WORDS> piece;
#pragma unroll
      for (int j = 0; j < WORDS; ++j) piece.words[j] = pack.words[i + j];
      *reinterpret_cast<decltype(piece)*>(to + i * P::PER_WORD) = piece;
    }
  }
}
template <class T, int V> OW_FN Pack<float, V> widen(const Pack<T, V>& pack) {
  Pack<float, V> wide;
#pragma unroll
  for (int i = 0; i < V; ++i) wide.words[i] = widen(pack[i]);
  return wide;
}
template <class T, int V> OW_FN Pack<T, V> narrow(const Pack<float, V>& wide) {
  if constexpr (is_same<T, float>) return wide;
  else {
    Pack<T, V> pack;
#pragma unroll
    for (int i = 0; i < V; i += 2) pack.words[i / 2] = narrow_pair<T>(wide[i], wide[i + 1 < V ? i + 1 : i]);
    return pack;
  }
}
// Zeros in every lane from `count` on.
template <class T, int V> OW_FN Pack<T, V> keep(Pack<T, V> pack, int count) {
#pragma unroll
  for (int i = 0; i < V; i += Pack<T, V>::PER_WORD) {
    auto& word = pack.words[i / Pack<T, V>::PER_WORD];
    if constexpr (sizeof(T) == 1) word &= i + 3 < count ? ~0u : i < count ? (1u << 8 * (count - i)) - 1 : 0u;
    else if constexpr (sizeof(T) == 2) word &= i + 1 < count ? ~0u : i < count ? 0xffffu : 0u;
    else word = i < count ? word : T();
  }
  return pack;
}
// Eight 16-bit lanes of `low` followed by `high`, from lane `first` on.
template <class T> OW_FN Pack<T, 8> shifted(const Pack<T, 8>& low, const Pack<T, 8>& high, int first) {
  u32 words[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = low.words[i], words[i + 4] = high.words[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = first & 4 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = first & 2 ? words[i + 1] : words[i];
  Pack<T, 8> pack;
#pragma unroll
  for (int i = 0; i < 4; ++i) pack.words[i] = __funnelshift_r(words[i], words[i + 1], first * 16);
  return pack;
}
// Lanes 2I, 2I + 1, 2J and 2J + 1.
template <int I, int J, class T, int V> OW_FN Pack<T, 4> pairs(const Pack<T, V>& pack) {
  if constexpr (sizeof(T) == 2) return {pack.words[I], pack.words[J]};
  else return {pack[2 * I], pack[2 * I + 1], pack[2 * J], pack[2 * J + 1]};
}
