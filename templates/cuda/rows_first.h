// FP8 products with a scale for each row and block. Here the rows take the tensor cores' side of 64, so a thread's sums
// lie in two rows and need two scales, where `NarrowProducts` needs one for every other sum. A warpgroup takes CHUNKS
// of 64 rows by 128 columns. Lane l of warp w holds, as sums[4j + 2h + e], row 16w + l / 4 + 8h by column 8j + 2 (l % 4) + e.
// A twin's columns count as following the main product's.
template <class Op, class Config> struct RowsFirst {
  using T = typename Op::Operand;
  using Slabs = Ring<Op, Config>;
  using Finish = Epilogues<Op, Config>;
  using Tile = typename Op::Tile;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Slabs::COLUMNS, BLOCK = Slabs::BLOCK, WIDE = Finish::ALL / 128;
  static constexpr int CHUNKS = ROWS / 64 * WIDE / Config::WARPGROUPS;
  using Sums = float[CHUNKS][64];

  OW_FN static int first_row(int warp, int chunk) { return u32(warp / 4 * CHUNKS + chunk) / WIDE * 64; }
  OW_FN static int first_column(int warp, int chunk) { return (CHUNKS % WIDE ? u32(warp / 4 * CHUNKS + chunk) : chunk) % WIDE * 128; }
  OW_FN static int own_row(int warp, int chunk) { return first_row(warp, chunk) + warp % 4 * 16 + lane_index() / 4; }

  OW_FN static void multiply(const Args& args, Slabs& ring, const Tile& tile, int base, int warp, Sums& sums) {
    constexpr bool PAIRED = Config::PAIRED;
    ColumnScales<Op, Op, (PAIRED ? 1 : CHUNKS < WIDE ? CHUNKS : WIDE), 128> column_scales{base + first_column(warp, 0)};
    ColumnScales<Op, typename Slabs::Twin, 1, 128> twin_scales{base};
    pin(sums);
    ring.for_each_slab(tile, [&](typename Slabs::Stage& stage, int slab_depth) {
      if constexpr (Op::COLUMN_SCALES) column_scales.fetch(args, tile, slab_depth / BLOCK);
      if constexpr (Op::COLUMN_SCALES && PAIRED) twin_scales.fetch(args, tile, slab_depth / BLOCK);
      const u32 right = uniform_address(&stage.right), left = right + bytes_between(&stage, &stage.left);
      ring.signals.full[ring.current].wait(ring.parity);
      if constexpr (Config::LEFT_ASYNC) publish_to_async_units();
#pragma unroll
      for (int i = 0; i < Slabs::BLOCKS * CHUNKS; ++i) {
        const int block = i / CHUNKS, chunk = i % CHUNKS;
        float recent[64];
        begin_products();
#pragma unroll
        for (int k = block * BLOCK; k < (block + 1) * BLOCK; k += 32)
          narrow_step(recent, swizzled_lines(left + first_row(warp, chunk) * 128, k / 128 * ROWS * 64 + k % 128 / 2),
                      swizzled_lines(right + (PAIRED ? chunk * sizeof(stage.right) : first_column(warp, chunk) * 128), k / 128 * COLUMNS * 64 + k % 128 / 2), k > block * BLOCK, T());
        commit_products();
        const int number = slab_depth / BLOCK + block;
        const float by_column = (PAIRED && chunk ? twin_scales.of(args, tile, 0, number) : column_scales.of(args, tile, chunk % WIDE, number))[0];
        float scales[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) scales[half] = stage.row_scales[block][own_row(warp, chunk) + 8 * half] * by_column;
        pin(scales);
        wait_for_products<0>();
        if (i == Slabs::BLOCKS * CHUNKS - 1) ring.release(ring.current);
        pin(recent);
#pragma unroll
        for (int j = 0; j < 64; ++j) sums[chunk][j] += recent[j] * scales[j % 4 / 2];
      }
    });
  }

  // As `Epilogues::stage`.
  template <class Shared> OW_FN static void stage(const Args& args, Shared& shared, const Tile& tile, int base, int warp, const Sums& sums) {
    const int lane = lane_index();
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS - Config::PAIRED; ++chunk) {
      const typename Op::Row rows[2] = {shared.rows[own_row(warp, chunk)], shared.rows[own_row(warp, chunk) + 8]};
      const auto& line = shared.staging[first_column(warp, chunk) / 64][first_row(warp, chunk) + warp % 4 * 16 + lane % 16];
#pragma unroll
      for (int first = 0; first < 128; first += 16) {
        Pack<float, 8> values;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int column = base + first_column(warp, chunk) + first + i / 4 * 8 + lane % 4 * 2 + i % 2;
          const auto raw = Op::fetch_out(args, tile, {}, column);
          const float twin = Config::PAIRED ? sums[CHUNKS - 1][first / 2 + i] : 0.f;
          values.set(i, Op::value(args, tile, rows[i % 4 / 2], column, {sums[chunk][first / 2 + i]}, {twin}, raw)[0]);
        }
        const int place = first / 64 * ROWS * 64 + (first % 64 / 8 + lane / 16 ^ lane % 8) * 8;
        store_matrices(shared_address(line + place), narrow<typename Op::Out>(values));
      }
    }
    publish_to_async_units();
  }

  // As `Epilogues::leave_partials`.
  OW_FN static void leave_partials(typename Finish::Partials& partials, int warp, const Sums& sums) {
    barrier_among<128 * Config::WARPGROUPS>(2);
#pragma unroll
    for (int i = 0; i < CHUNKS * 32; ++i) {
      const int chunk = i / 32, at = i % 32 * 2, column = first_column(warp, chunk) + at / 4 * 8 + lane_index() % 4 * 2;
      store<2>(&partials[own_row(warp, chunk) + at % 4 * 4][column], Pack<float, 2>{sums[chunk][at], sums[chunk][at + 1]});
    }
  }
};
