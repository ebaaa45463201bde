// A table of up to 16 floats that lies across a warp. Each lane has the `entry` for the code in the lowest bits of its
// own index. All lanes call this together.
template <class Code, int V> OW_FN Pack<float, V> looked_up(float entry, const Codes<Code, V>& codes) {
  Pack<float, V> pack{};
#pragma unroll
  for (int i = 0; i < V; ++i) pack.set(i, shuffle(entry, codes.lanes[i] % 32));
  return pack;
}
