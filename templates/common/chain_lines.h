// decode.h defines it, where a program has codes.
template <class T, class Code, int V> OW_FN Pack<T, V> decoded(const Pack<Code, V>& bytes);

// A warp's copy of LINES lines to shared memory. One lane finds where a line starts, which may take a load of its own.
template <class T, int LINES> struct ChainLines {
  static constexpr int VECTOR = 16 / sizeof(T);
  const T* starts[(LINES + 31) / 32];  // null for a line of zeros

  template <class Find> OW_FN void find(Find start_of) {
#pragma unroll
    for (int first = 0; first < LINES; first += 32) starts[first / 32] = start_of(minimum(first + lane_index(), LINES - 1));
  }

  // Each has LENGTH elements and then zeros, and goes to the slab's lines from `first` on. A slab's swizzle repeats after
  // 8 lines and after 128 bytes of a line, so most addresses are a constant away from another.
  template <int LENGTH, int PADDED, bool ONCE, bool UNROLLS, class Slab> OW_FN void copy_to(Slab& slab, int first) const {
    constexpr int TEAM = LINES < 4 ? 32 / LINES : PADDED <= 4 * VECTOR && LINES % 8 == 0 ? 4 : 8, AT_ONCE = 32 / TEAM;
    const u32 own_line = u32(lane_index()) / TEAM, own_place = u32(lane_index()) % TEAM * VECTOR;
    auto copy_eight = [&](const T* own_start, int eight) {
#pragma unroll
      for (int line = 0; line < minimum(LINES, 8); line += AT_ONCE) {
        const T* const start = reinterpret_cast<const T*>(shuffle(reinterpret_cast<i64>(own_start), eight % 32 + line + own_line));
        T* const to = slab.at(first + line + own_line, own_place) + eight * Slab::PITCH;
#pragma unroll
        for (int place = 0; place < PADDED; place += TEAM * VECTOR) {
          const int count = place + TEAM * VECTOR <= LENGTH ? VECTOR : LENGTH - place - int(own_place);
          if (place + TEAM * VECTOR <= PADDED || place + own_place < PADDED)
            copy_async<ONCE>(to + place / (8 * VECTOR) * Slab::ROUND_PITCH, Source<T>{start + own_place + place, start ? count : 0});
        }
      }
    };
#pragma unroll
    for (int base = 0; base < LINES; base += 32)
#pragma unroll (UNROLLS && {{ target.has_tensor_cores | lower }} ? 4 : 1)
      for (int eight = base; eight < minimum(LINES, base + 32); eight += 8) copy_eight(starts[base / 32], eight);
  }
};
