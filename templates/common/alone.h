// A team of one thread, for a reduction that it takes in vectors.
struct Alone {
  static constexpr int member = 0;
  template <class How, class T, int V> OW_FN T reduce(const Pack<T, V>& lanes) const {
    T total = lanes[0];
#pragma unroll
    for (int i = 1; i < V; ++i) total = How::combine(total, lanes[i]);
    return total;
  }
};
