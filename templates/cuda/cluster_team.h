{% raw -%}
// The warps of a cluster. Each sends its total to every block, which counts the bytes on an mbarrier. A warp sends
// again only once it has heard from all, so two buffers are enough.
template <int WARPS, int BLOCKS> struct ClusterTeam {
  static constexpr int SLOTS = WARPS * BLOCKS;
  struct Shared { i64 slots[2][SLOTS], arrivals[2]; };
  Shared& shared;
  u32 round = 0;
  bool has_met = false;

  OW_FN static u32 address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
  OW_FN explicit ClusterTeam(Shared& memory) : shared(memory) {
    if (thread_index() < 2)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n\tfence.mbarrier_init.release.cluster;"
                   :: "r"(address(&shared.arrivals[thread_index()])) : "memory");
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
  // Until every block's mbarriers are ready. That is put off, so that a row's loads start first.
  OW_FN void meet() {
    if (!has_met) asm volatile("barrier.cluster.wait;" ::: "memory");
    has_met = true;
  }
  OW_FN void sync() {
    meet();
    asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
  }

  template <class How, class T> OW_FN T among_warps(T total) {
    i64* const slots = shared.slots[round % 2];
    const u32 arrivals = address(&shared.arrivals[round % 2]), slot = u32(block_index()) % BLOCKS * WARPS + warp_index();
    meet();
    i64 bits;
    if constexpr (is_same<T, float>) bits = bits_of_float(total);
    else bits = total;
    if (thread_index() == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(arrivals), "n"(8 * SLOTS) : "memory");
    if (lane_index() < BLOCKS)
      asm volatile("{.reg .u32 to, count; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 count, %1, %2;\n\t"
                   "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %3, [count];}"
                   :: "r"(address(slots + slot)), "r"(arrivals), "r"(lane_index()), "l"(bits) : "memory");
    for (u32 done = 0; !done;)
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(done) : "r"(arrivals), "r"(round / 2 % 2) : "memory");
    ++round;
    auto read = [&](int at) -> T {
      if constexpr (is_same<T, float>) return float_of_bits(slots[at]);
      else return slots[at];
    };
    total = read(lane_index() % SLOTS);
#pragma unroll
    for (int first = 32; first < SLOTS; first += 32) total = How::combine(total, read(first + lane_index()));
    return among_neighbours<How, (SLOTS < 32 ? SLOTS : 32)>(total);
  }
};
{% endraw %}
