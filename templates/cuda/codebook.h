// A table of up to 16 floats that lies across a warp. Each lane has the `entry` for the code in the lowest bits of its
// own index, so the bits above a code do no harm. All lanes call this together.
template <class Code, int V> OW_FN Pack<float, V> looked_up(float entry, const Codes<Code, V>& codes) {
  Pack<float, V> pack;
#pragma unroll
  for (int i = 0; i < V; ++i) pack.words[i] = shuffle(entry, codes.pairs[i / 2] >> i % 2 * 16);
  return pack;
}
