// One operand's slab in shared memory: a line of LENGTH elements for each key. As the right operand, 2 or 4 neighbouring
// keys are read at once, and as values 8. Neither may meet in a bank.
template <class Stored, int KEYS, int LENGTH, bool IS_RIGHT, bool IS_VALUE> struct ChainSlab {
  static constexpr int VECTOR = sizeof(Stored) == 1 ? 16 : 8, ROUND = 8 * VECTOR;  // the elements of one copy, and of all banks
  static constexpr bool SWIZZLES = sizeof(Stored) == 1 || (sizeof(Stored) == 2 && IS_RIGHT && IS_VALUE);
  static constexpr int PITCH = SWIZZLES ? (LENGTH + ROUND - 1) / ROUND * ROUND : LENGTH + 8 * IS_VALUE, ROUND_PITCH = ROUND;
  alignas(16) Stored lines[KEYS * PITCH];

  OW_FN static int offset(int key, int place) {
    constexpr u32 TOGETHER = 4 / sizeof(Stored), APART = 8 / TOGETHER;
    if constexpr (SWIZZLES) return key * PITCH + (place ^ (key % TOGETHER * APART + key / TOGETHER % APART) * VECTOR);
    else return key * PITCH + (IS_VALUE || LENGTH % 64 ? place : place ^ key % 2 * 32);
  }
  OW_FN Stored* at(int key, int place) { return lines + offset(key, place); }

  // Calls body(key, place) for this thread's vectors.
  template <int THREADS, class Body> OW_FN static void for_own_vectors(Body body) {
    constexpr u32 EACH = LENGTH / VECTOR, VECTORS = KEYS * EACH;
#pragma unroll {{ 8 if target.has_tensor_cores else 1 }}
    for (u32 first = 0; first < VECTORS; first += THREADS)
      if (const u32 at = first + thread_index(); VECTORS % THREADS == 0 || at < VECTORS) body(at / EACH, at % EACH * VECTOR);
  }

  // Eight consecutive elements of a key.
  template <class T> OW_FN Pack<T, 8> run(int key, int place) {
    if constexpr (sizeof(Stored) == 1) return decoded<T>(load<8, 8>(at(key, place)));
    else return load<8, 16 / sizeof(T)>(at(key, place));
  }

  // Calls body(block, pack) for 16 keys and BREADTH columns from there. A pack is the right operand of two matrix steps,
  // whose sums are that block of 8 columns and the next.
  static constexpr int BREADTH = 2 * VECTOR;
  template <class T, class Body> OW_FN void for_fragments(int key, int place, Body body) const {
    const int lane = lane_index(), own = offset(key + lane % 16, place + lane / 16 * VECTOR);
    if constexpr (sizeof(Stored) == 1) {  // as 16-bit elements, each of which holds two columns
      const auto both = load_fragments<true>(reinterpret_cast<const f16*>(lines), u32(own) / 2);
      body(0, decoded<T>(byte_of_each<Stored, 0>(both))), body(2, decoded<T>(byte_of_each<Stored, 1>(both)));
    } else if constexpr (sizeof(Stored) == 2) body(0, load_fragments<true>(lines, own));
    else {
      Pack<T, 8> values{};
#pragma unroll
      for (int i = 0; i < 8; ++i) values.set(i, lines[offset(key + i % 4 / 2 * 8 + lane % 4 * 2 + i % 2, place + i / 4 * 8 + lane / 4)]);
      body(0, values);
    }
  }
  // The column that is number n in a block of those sums.
  OW_FN static int column(int block, int n) {
    return sizeof(Stored) == 1 ? block / 4 * 32 + block % 2 * 16 + 2 * n + block / 2 % 2 : 8 * block + n;
  }
};
