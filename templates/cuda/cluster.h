{% raw -%}
// From sm_90: the blocks of a cluster send each other sums, straight into shared memory. A round is `open`, `send`,
// `receive` and `close`. Bytes are counted on the receiver's mbarrier, which spares a fence over the whole GPU.
struct Exchange {
  u32 mbarrier, phase;

  OW_FN static u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }
  OW_FN explicit Exchange(i64& word) : mbarrier(address(&word)), phase(0) {
    if (thread_index() == 0)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n\tfence.mbarrier_init.release.cluster;" :: "r"(mbarrier) : "memory");
    close();
  }
  // Waits until every block has closed the last round.
  OW_FN void open() const { asm volatile("barrier.cluster.wait;" ::: "memory"); }
  template <class T> OW_FN void send(T* shared, int block, const Pack<T, 4>& values) const {
    const u32* const bits = reinterpret_cast<const u32*>(values.words);
    asm volatile("{.reg .u32 to, count; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 count, %1, %2;\n\t"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [count];}"
                 :: "r"(address(shared)), "r"(mbarrier), "r"(block), "r"(bits[0]), "r"(bits[1]), "r"(bits[2]), "r"(bits[3])
                 : "memory");
  }
  OW_FN void receive(int bytes) {
    if (thread_index() == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(mbarrier), "r"(bytes) : "memory");
    for (u32 done = 0; !done;)
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(done) : "r"(mbarrier), "r"(phase) : "memory");
    phase ^= 1;
  }
  OW_FN void close() const { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
};
{% endraw %}
