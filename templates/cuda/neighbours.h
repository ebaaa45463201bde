// The threads that hold neighbouring vectors of one row in an epilogue. Those of other rows may be elsewhere.
struct Neighbours {
  template <class How, int COUNT, class T, int V> OW_FN T reduce(const Pack<T, V>& lanes) const {
    const u32 members = ~0u >> (32 - COUNT) << (lane_index() & -COUNT);
    T total = lanes[0];
#pragma unroll
    for (int i = 1; i < V; ++i) total = How::combine(total, lanes[i]);
#pragma unroll
    for (int step = COUNT / 2; step; step /= 2) total = How::combine(total, __shfl_xor_sync(members, total, step));
    return total;
  }
};
