// A warp adds a 16 x 16 by 16 x 8 product to its sums. With g = lane / 4 and c = lane % 4, a lane gives four depths,
// the same for equal c, of rows g and g + 8 and of column g. It holds rows g and g + 8 of columns 2c and 2c + 1.
template <class T>
OW_FN void plain_matrix_step(float (&sums)[4], const Pack<T, 4>& top, const Pack<T, 4>& bottom, const Pack<T, 4>& column) {
  const int lane = thread_index() % 32;
  const Pack<float, 4> upper = widen(top), lower = widen(bottom), right = widen(column);
#pragma unroll 1
  for (int c = 0; c < 4; ++c)
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float a = shuffle(upper[i], lane / 4 * 4 + c), b = shuffle(lower[i], lane / 4 * 4 + c);
      const float even = shuffle(right[i], lane % 4 * 8 + c), odd = shuffle(right[i], lane % 4 * 8 + 4 + c);
      sums[0] += a * even, sums[1] += a * odd, sums[2] += b * even, sums[3] += b * odd;
    }
}
