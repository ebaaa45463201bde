// Plain forms of the matrix primitives, with the register layouts of CUDA's.
template <class T>
OW_FN void matrix_step(float (&sums)[4], const Pack<T, 4>& top, const Pack<T, 4>& bottom, const Pack<T, 4>& column) {
  plain_matrix_step(sums, top, bottom, column);
}

// Four 8 x 8 matrices from local memory. Lane 8j + i gives the offset of row i of matrix j; pair j of the result is
// that matrix's row lane / 4, columns 2 (lane % 4) and the next, or the same of its transpose.
template <bool TRANSPOSED, class T> OW_FN Pack<T, 8> load_fragments(const T* shared, int offset) {
  const int row = lane_index() / 4, column = lane_index() % 4 * 2;
  Pack<T, 8> pack{};
#pragma nounroll
  for (int i = 0; i < 8; ++i) {
    const int start = shuffle(offset, i / 2 * 8 + (TRANSPOSED ? column + i % 2 : row));
    pack.set(i, shared[start + (TRANSPOSED ? row : column + i % 2)]);
  }
  return pack;
}

// The low or the high byte of each element.
template <class Code, int BYTE> OW_FN Pack<Code, 8> byte_of_each(const Pack<f16, 8>& pack) { return {convert<u8, 8>(pack.lanes >> u16(8 * BYTE))}; }

// Copies 16 aligned bytes into local memory, with zeros past the source's count.
template <bool ONCE = false, class T> OW_FN void copy_async(T* shared, Source<T> from) {
  constexpr int V = 16 / sizeof(T);
  store<V>(shared, load_part<V, V>(from.at, 0, from.count));
}
OW_FN void commit_copies() {}
template <int PENDING> OW_FN void wait_for_copies() {}
