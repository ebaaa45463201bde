{% raw -%}
// The matrix step on tensor cores; `plain_matrix_step` says what it computes.
template <class T>
OW_FN void matrix_step(float (&sums)[4], const Pack<T, 4>& top, const Pack<T, 4>& bottom, const Pack<T, 4>& column) {
#define OW_MMA(TYPE) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(top.words[0]), "r"(bottom.words[0]), "r"(top.words[1]), "r"(bottom.words[1]), \
        "r"(column.words[0]), "r"(column.words[1]))
  if constexpr (is_same<T, bf16>) OW_MMA("bf16");
  else if constexpr (is_same<T, f16>) OW_MMA("f16");
  else plain_matrix_step(sums, top, bottom, column);  // tensor cores would round float to TF32
#undef OW_MMA
}

// Four 8 x 8 matrices from shared memory. Lane 8j + i gives the offset of row i of matrix j; pair j of the result is
// that matrix's row lane / 4, columns 2 (lane % 4) and the next, or the same of its transpose.
template <bool TRANSPOSED, class T> OW_FN Pack<T, 8> load_fragments(const T* shared, int offset) {
  Pack<T, 8> pack;
#define OW_LDMATRIX(MODE) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3]) \
               : "r"(u32(__cvta_generic_to_shared(shared + offset))) : "memory")
  if constexpr (TRANSPOSED) OW_LDMATRIX(".trans");
  else OW_LDMATRIX("");
#undef OW_LDMATRIX
  return pack;
}

// The low or the high byte of each element.
template <class Code, int BYTE> OW_FN Pack<Code, 8> byte_of_each(const Pack<f16, 8>& pack) {
  constexpr u32 CHOICE = BYTE ? 0x7531 : 0x6420;
  return {__byte_perm(pack.words[0], pack.words[1], CHOICE), __byte_perm(pack.words[2], pack.words[3], CHOICE)};
}

// Starts a copy of 16 aligned bytes into shared memory, with zeros past the source's count. The L2 drops first what
// is read ONCE.
template <bool ONCE = false, class T> OW_FN void copy_async(T* shared, Source<T> from) {
  const u32 to = __cvta_generic_to_shared(shared), bytes = sizeof(T) * max(0, min(from.count, int(16 / sizeof(T))));
  // With a policy, ptxas 13.0 makes an illegal instruction of an address that is a sum with a uniform register.
  // A thread's z, which is 0, keeps the address from being a sum.
  if constexpr (ONCE)
    asm volatile("{.reg .b64 policy; .reg .b32 to; createpolicy.fractional.L2::evict_first.b64 policy; mov.u32 to, %%tid.z; xor.b32 to, to, %0;\n\t"
                 "cp.async.cg.shared.global.L2::cache_hint.L2::128B [to], [%1], 16, %2, policy;}" :: "r"(to), "l"(from.at), "r"(bytes) : "memory");
  else asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(to), "l"(from.at), "r"(bytes) : "memory");
}
OW_FN void copy_or_zero(u32 shared, const void* from, bool copies) {
  asm volatile("{.reg .pred zeros; setp.eq.u32 zeros, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros;}"
               :: "r"(shared), "l"(from), "r"(u32(copies)) : "memory");
}
OW_FN void copy_word(float* shared, Source<float> from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" :: "r"(u32(__cvta_generic_to_shared(shared))), "l"(from.at), "r"(4 * from.count) : "memory");
}
OW_FN void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> OW_FN void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
{% endraw %}
