constexpr float LOG2_E = 1.44269504f, LOWEST = -3.40282347e38f;
OW_FN float no_score() { return float_of_bits(0xff800000u); }  // -inf

// A row's largest score, or where TOP_MAY_LAG one a little below it, and its sum of exp(score - top).
struct Statistics { float top, total; };

// What some of a row's keys give for one vector of its columns. Under a softmax, a key weighs share(score - top).
template <class Op> struct ChainShare {
  static constexpr int WIDTH = Op::WIDTH, VECTORS = (Op::COLUMNS + WIDTH - 1) / WIDTH;
  float top = LOWEST, total = 0;  // with a total of 0, the sums may hold anything
  Pack<float, WIDTH> sums{};

  // Scores that only scale their dots are kept as powers of two. Others may be too low to be scaled without overflow.
  template <class Floats> OW_FN static Floats share(Floats gap) { return power_of_two(Op::ONLY_SCALES ? gap : gap * LOG2_E); }
  // From a dot, with the factor's sign, to its score. It is never 0, so that a masked dot stays masked.
  OW_FN static float scale_of(float factor) { return maximum(absolute(factor) * LOG2_E, 1e-30f); }

  OW_FN void absorb(const ChainShare& other) {
    float own = 1, others = 1;
    if constexpr (Op::SOFTMAX) {
      const float highest = larger(top, other.top);
      own = share(top - highest), others = share(other.top - highest), top = highest;
    }
    total = total * own + other.total * others;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sums.set(i, sums[i] * own + (other.total == 0 ? 0.f : other.sums[i]) * others);
  }

  // Once it covers all of the row's keys.
  OW_FN void finish(const Args& args, const typename Op::Tile& tile, const typename Op::Row& row, int place) {
    if constexpr (Op::SOFTMAX) {
      float factor = reciprocal(total);
      if constexpr (Op::HAS_SINK) {
        const float sink = Op::sink(args, tile, row) * (Op::ONLY_SCALES ? LOG2_E : 1.f), highest = larger(top, sink);
        factor = share(top - highest) / (total * share(top - highest) + share(sink - highest));
      }
      if (total == 0) factor = 0;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sums.set(i, sums[i] * factor);
    }
    Op::finish(args, tile, row, place, sums, statistics(args, tile));
  }
  OW_FN Statistics statistics(const Args& args, const typename Op::Tile& tile) const {
    if (total == 0) return {no_score(), 0};
    Statistics own{top, total};
    if constexpr (Op::ONLY_SCALES) {
      // The total makes up for what this division rounds.
      const float scale = scale_of(Op::factor(args, tile)), dot = top / scale;
      own = {dot * absolute(Op::factor(args, tile)), total * share(top - dot * scale)};
    }
    return {total == total || top == -no_score() ? own.top : total, own.total};  // `larger` drops a NaN
  }

  // A record in scratch has the sums of one part of a row, then its top and its total.
  static constexpr int PADDED = VECTORS * WIDTH;
  OW_FN static float* record(const Args& args, int number) { return Op::partials(args) + i64(number) * (PADDED + 8); }
  OW_FN void write(const Args& args, int number, int place) const {
    float* const to = record(args, number);
    store<4>(to + place, sums);
    if (place == 0) to[PADDED] = top, to[PADDED + 1] = total;
  }
  OW_FN static ChainShare read(const Args& args, int number, int place) {
    const float* const from = record(args, number);
    return {from[PADDED], from[PADDED + 1], load<WIDTH, 4>(from + place)};
  }
};
