{% raw -%}
// sm_90a's asynchronous units: barriers in shared memory, the tensor copy engine, and warpgroup products.
OW_FN u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
// The shuffle shows the compiler that all lanes agree, so that it keeps descriptors in uniform registers.
OW_FN u32 uniform_address(const void* pointer) { return shuffle(shared_address(pointer), 0); }
OW_FN u32 bytes_between(const void* from, const void* to) { return static_cast<const char*>(to) - static_cast<const char*>(from); }
OW_FN u32 address_in_block(const void* pointer, int block) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(block));
  return address;
}
template <int THREADS> OW_FN void barrier_among(int name) { asm volatile("bar.sync %0, %1;" :: "r"(name), "n"(THREADS) : "memory"); }
// A whole warpgroup changes its threads' registers to COUNT, within those that the block started with.
template <int COUNT> OW_FN void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT> OW_FN void yield_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }
// Orders shared memory alone, which spares a fence over the whole GPU.
OW_FN void cluster_barrier() {
  __syncwarp();
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;\n\tbarrier.cluster.arrive.relaxed.aligned;\n\t"
               "barrier.cluster.wait.aligned;" ::: "memory");
}
template <class T> OW_FN Pack<T, 4> load_from_block(const T* shared, int block) {
  Pack<T, 4> pack;
  u32* const bits = reinterpret_cast<u32*>(pack.words);
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3]) : "r"(address_in_block(shared, block)) : "memory");
  return pack;
}
// After ordinary accesses to shared memory that the asynchronous units touch next.
OW_FN void publish_to_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A phase ends when all arrivals, and all expected bytes, have come.
struct Signal {
  i64 word;
  OW_FN void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n\tfence.mbarrier_init.release.cluster;"
                 :: "r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  OW_FN void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory"); }
  OW_FN void arrive_in(int block) { asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(address_in_block(this, block)) : "memory"); }
  // Once this thread's cp.async copies so far have landed.
  OW_FN void arrive_after_copies() { asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(this)) : "memory"); }
  OW_FN void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(shared_address(this)), "r"(bytes) : "memory");
  }
  OW_FN void wait(u32 parity) {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
                 :: "r"(shared_address(this)), "r"(parity) : "memory");
  }
};

template <int AXES> struct Corner { int at[AXES]; };
OW_FN void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }
template <bool READ_ONCE> OW_FN i64 cache_policy() {
  i64 policy;
  if constexpr (READ_ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}
// Starts a copy of a box, to this block or to the same place in each of `blocks`, and counts its bytes on `signal`.
template <bool MULTICAST, int AXES>
OW_FN void copy_box(void* shared, const TensorMap& map, Corner<AXES> corner, Signal& signal, i64 policy, u16 blocks = 0) {
  auto at = [&](int axis) { return corner.at[axis < AXES ? axis : 0]; };
#define OW_COPY(AXES, AT, HOW, TO) \
  asm volatile("cp.async.bulk.tensor." #AXES "d.shared::cluster.global.mbarrier::complete_tx::bytes" HOW ".L2::cache_hint" \
               " [%0], [%1, {" AT "}], [%2], " TO "%3;" \
               :: "r"(shared_address(shared)), "l"(&map), "r"(shared_address(&signal)), "l"(policy), "h"(blocks), \
                  "r"(at(0)), "r"(at(1)), "r"(at(2)), "r"(at(3)), "r"(at(4)) : "memory")
#define OW_COPY_IF(COUNT, AT) \
  if constexpr (AXES == COUNT && MULTICAST) OW_COPY(COUNT, AT, ".multicast::cluster", "%4, "); \
  else if constexpr (AXES == COUNT) OW_COPY(COUNT, AT, "", "")
  OW_COPY_IF(2, "%5, %6");
  OW_COPY_IF(3, "%5, %6, %7");
  OW_COPY_IF(4, "%5, %6, %7, %8");
  OW_COPY_IF(5, "%5, %6, %7, %8, %9");
#undef OW_COPY_IF
#undef OW_COPY
}
template <int AXES> OW_FN void store_box(const void* shared, const TensorMap& map, Corner<AXES> corner) {
  auto at = [&](int axis) { return corner.at[axis < AXES ? axis : 0]; };
#define OW_STORE_IF(COUNT, AT) \
  if constexpr (AXES == COUNT) \
    asm volatile("cp.async.bulk.tensor." #COUNT "d.global.shared::cta.bulk_group [%0, {" AT "}], [%1];" \
                 :: "l"(&map), "r"(shared_address(shared)), "r"(at(0)), "r"(at(1)), "r"(at(2)), "r"(at(3)), "r"(at(4)) : "memory")
  OW_STORE_IF(2, "%2, %3");
  OW_STORE_IF(3, "%2, %3, %4");
  OW_STORE_IF(4, "%2, %3, %4, %5");
  OW_STORE_IF(5, "%2, %3, %4, %5, %6");
#undef OW_STORE_IF
}
OW_FN void wait_until_boxes_are_read() { asm volatile("cp.async.bulk.commit_group;\n\tcp.async.bulk.wait_group.read 0;" ::: "memory"); }
// Four 8 x 8 matrices in shared memory. Lane 8j + i gives the address of row i of matrix j; pair j of the pack is that
// matrix's column lane / 4, rows 2 (lane % 4) and the next.
template <class T> OW_FN Pack<T, 8> load_transposed(u32 address) {
  Pack<T, 8> pack;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3]) : "r"(address) : "memory");
  return pack;
}
template <class T> OW_FN void store_transposed(u32 address, const Pack<T, 8>& pack) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(address), "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]) : "memory");
}
// The same, where pair j is row lane / 4, columns 2 (lane % 4) and the next.
template <class T> OW_FN void store_matrices(u32 address, const Pack<T, 8>& pack) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(address), "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]) : "memory");
}

// Describes lines of 128 bytes in which 16-byte vector v of line i lies at v ^ (i % 8), from a multiple of 1024 bytes.
// Where the lines are depths, a panel of the next 64 elements starts PANEL_BYTES on.
template <int PANEL_BYTES = 16> OW_FN i64 swizzled_lines(u32 address, int elements_on) {
  return i64(64 | 1u << 30) << 32 | ((address >> 4 & 0x3fff | PANEL_BYTES / 16 << 16) + elements_on / 8);
}
OW_FN void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OW_FN void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> OW_FN void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }
// The compiler does not know when products end, so it must not move a use of their sums across this.
OW_FN void pin(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }
OW_FN void pin(int& sum) { asm volatile("" : "+r"(sum) :: "memory"); }
OW_FN void pin(u32& operand) { asm volatile("" : "+r"(operand)); }
template <class T, int N> OW_FN void pin(T (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(sums[i]);
}
template <int COUNT, class T, int N> OW_FN auto& first_of(T (&sums)[N]) { return reinterpret_cast<T(&)[COUNT]>(sums); }
{% endraw %}

// Four warps add a 64 x 16 by 16 x N product to their sums. Lane l of warp w holds, as sums[4j + 2h + e], line
// 16w + l / 4 + 8h of `tall` by line 8j + 2 (l % 4) + e of `wide`. The lines of a TRANSPOSED one are its depths.
{% for rows in warpgroup_rows %}
{% set count = rows // 2 %}
template <class T, bool TALL_TRANSPOSED, bool WIDE_TRANSPOSED = false> OW_FN void warpgroup_step(float (&sums)[{{ count }}], i64 tall, i64 wide) {
#define OW_WGMMA(TYPE) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n{{ rows }}k16.f32." TYPE "." TYPE " {" \
{% for line in range(count) | batch(16) %}
               "%{{ line | join(", %") }}{{ ", " if not loop.last }}" \
{% endfor %}
               "}, %{{ count }}, %{{ count + 1 }}, 1, 1, 1, %{{ count + 2 }}, %{{ count + 3 }};" \
{% for line in range(count) | batch(8) %}
               {{ ":" if loop.first else " " }} "+f"(sums[{{ line | join(']), "+f"(sums[') }}]){{ "," if not loop.last }} \
{% endfor %}
               : "l"(tall), "l"(wide), "n"(int(TALL_TRANSPOSED)), "n"(int(WIDE_TRANSPOSED)))
  if constexpr (is_same<T, bf16>) OW_WGMMA("bf16");
  else OW_WGMMA("f16");
#undef OW_WGMMA
}
{% endfor %}
