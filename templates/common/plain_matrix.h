template <class T> OW_FN Pack<T, 4> shuffle_four(Pack<T, 4> pack, int lane) {
{% if target.emulates_warps %}
  return shuffle(pack, lane);
{% else %}
  struct Words { u32 at[sizeof(T)]; } words = __builtin_bit_cast(Words, pack);
#pragma unroll
  for (u32& word : words.at) word = shuffle(word, lane);
  return __builtin_bit_cast(Pack<T, 4>, words);
{% endif %}
}

// A warp adds a 16 x 16 by 16 x 8 product to its sums. With g = lane / 4 and c = lane % 4, a lane gives four depths,
// the same for equal c, of rows g and g + 8 and of column g. It holds rows g and g + 8 of columns 2c and 2c + 1.
template <class T>
OW_FN void plain_matrix_step(float (&sums)[4], const Pack<T, 4>& top, const Pack<T, 4>& bottom, const Pack<T, 4>& column) {
  const int lane = lane_index();
#pragma unroll 1
  for (int c = 0; c < 4; ++c) {
    const Pack<float, 4> a = widen(shuffle_four(top, lane / 4 * 4 + c)), b = widen(shuffle_four(bottom, lane / 4 * 4 + c));
    const Pack<float, 4> even = widen(shuffle_four(column, lane % 4 * 8 + c)), odd = widen(shuffle_four(column, lane % 4 * 8 + 4 + c));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[0] += a[i] * even[i], sums[1] += a[i] * odd[i], sums[2] += b[i] * even[i], sums[3] += b[i] * odd[i];
  }
}

// Four sums of a matrix step. Whole numbers are exact in f32 only for Op::EXACT_DEPTH terms, so `settle` moves them on.
template <class Total> struct StepSums {
  float recent[4];
  OW_FN void settle() {}
  OW_FN float operator[](int i) const { return recent[i]; }
};
template <> struct StepSums<int> {
  float recent[4];
  int settled[4];
  OW_FN void settle() {
#pragma unroll
    for (int i = 0; i < 4; ++i) settled[i] += int(recent[i]), recent[i] = 0;
  }
  OW_FN int operator[](int i) const { return settled[i]; }
};
