// Three ways from a warpgroup product's sums to the output. A thread holds 2 columns of many rows, so each transposes.
// `shared` has what they need beside their own memory: the side sum and, with one, each row's `Op::Row`.
template <class Op, class Config> struct Epilogues {
  using Walk = WalkOf<Op, Config>;
  using Slabs = Ring<Op, Config>;
  using Rows = typename Walk::Rows;
  using Tile = typename Op::Tile;
  static constexpr int ROWS = Config::ROWS, COLUMNS = Slabs::COLUMNS, PARTS = Slabs::PARTS, OWN = COLUMNS / PARTS;
  static constexpr bool PAIRED = Config::PAIRED, TWIN_PANELS = Config::TWIN_PANELS, SWAPS = PAIRED && !TWIN_PANELS;
  static constexpr int ALL = COLUMNS * (1 + PAIRED);  // with a twin's, which follow
  static constexpr int WARPGROUPS = Config::WARPGROUPS, PANELS = ALL / 64 / WARPGROUPS, STRIP = Config::STRIP;
  static constexpr int HELPERS = Config::THREADS - 128 * WARPGROUPS - Slabs::LOADERS - 32 * Op::KEYED;
  static constexpr bool STAGED = Config::STAGED, KEEPS_ROWS = Op::HAS_SIDE || STAGED;
  using Side = SideOf<Op, Config, OWN, HELPERS / 32, 1>;
  using Total = typename Op::Total;
  using Sums = Total[PANELS][ROWS / 2];
  using Out = typename Op::Out;
  using Staging = Out[STAGED ? COLUMNS / 64 : 1][STAGED ? ROWS : 1][64];
  using Strips = Total[STRIP ? WARPGROUPS : 1][STRIP ? STRIP : 1][64 + 4];
  using Partials = Total[PARTS > 1 ? ROWS : 1][ALL + 4];

  template <class Shared>
  OW_FN static typename Op::Row row(const Args& args, const Shared& shared, const Rows& rows, const Tile& tile, int i) {
    if constexpr (KEEPS_ROWS) return shared.rows[i];
    else return Walk::row(args, tile, rows, i);
  }

  // Each warpgroup takes half of the rows. It then has the main product's sums of those first, and the twin's second.
  OW_FN static void swap_halves(Staging& staging, Sums& sums) {
    constexpr int HALF = ROWS / 4, VECTORS = PANELS * HALF / 8;  // of a thread, in each of the two rounds that fit
    auto& mail = reinterpret_cast<Total(&)[VECTORS][256][4]>(staging);
    const bool is_twin = thread_index() >= 128;
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      auto low = [&](int vector, int i) -> Total& { return sums[(round * VECTORS + vector) * 4 / HALF][(round * VECTORS + vector) * 4 % HALF + i]; };
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        Pack<Total, 4> sent;
#pragma unroll
        for (int i = 0; i < 4; ++i) sent.set(i, is_twin ? Total(low(vector, i)) : Total(low(vector, i + HALF)));
        store<4>(mail[vector][thread_index()], sent);
      }
      barrier_among<256>(2);
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        const auto got = load<4, 4>(mail[vector][thread_index() ^ 128]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          low(vector, i) = is_twin ? got[i] : Total(low(vector, i));
          low(vector, i + HALF) = is_twin ? Total(low(vector, i + HALF)) : got[i];
        }
      }
      barrier_among<256>(2);
    }
  }

  // 1. Where the epilogue loads nothing per element, it runs on the sums as they lie. Its results take the side sum's
  // place, and are stored while the next tile is multiplied.
  template <class Shared>
  OW_FN static void stage(const Args& args, Shared& shared, const Tile& tile, int base, int count, const Sums& sums, bool reads_side) {
    constexpr int OWN_ROWS = ROWS / (1 + SWAPS), OWN_PANELS = PANELS - TWIN_PANELS;
    const int lane = lane_index(), warp = thread_index() % 128 / 32, first_row = SWAPS ? thread_index() / 128 * OWN_ROWS : 0;
    const int own_line = (lane / 16 * 8 + lane % 8) * 64 + (2 * warp + lane / 8 % 2 ^ lane % 8) * 8;
#pragma unroll
    for (int panel = 0; panel < OWN_PANELS; ++panel) {
      const int number = SWAPS ? panel : thread_index() / 128 * OWN_PANELS + panel, column = base + number * 64 + warp * 16 + lane / 4;
      const typename Op::OutRaw raw[2] = {Op::fetch_out(args, tile, {}, column), Op::fetch_out(args, tile, {}, column + 8)};
      const u32 lines = shared_address(&shared.staging[number][first_row][0] + own_line);
      struct Step { Pack<Out, 8> side; typename Op::Row row[4]; };  // of 16 rows
      auto fetch = [&](int first) {
        Step step{};
        if (reads_side) step.side = load_transposed<Out>(lines + 128 * first);
#pragma unroll
        for (int i = 0; i < 4; ++i) step.row[i] = shared.rows[first_row + first + i / 2 * 8 + lane % 4 * 2 + i % 2];
        return step;
      };
      Step next = fetch(0);
#pragma unroll
      for (int first = 0; first < OWN_ROWS; first += 16) {
        if (Op::KEYED && first_row + first >= count) break;
        const Step step = next;
        if (first + 16 < OWN_ROWS) next = fetch(first + 16);
        Pack<float, 8> values;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int half = i % 4 / 2;
          const float second = PAIRED ? float(sums[panel + TWIN_PANELS][SWAPS * ROWS / 4 + first / 2 + i]) : widen(step.side[i]);
          values.set(i, Op::value(args, tile, step.row[i / 4 * 2 + i % 2], column + 8 * half, {sums[panel][first / 2 + i]},
                                  {second}, raw[half])[0]);
        }
        store_transposed(lines + 128 * first, narrow<Out>(values));
      }
    }
    publish_to_async_units();
  }

  OW_FN static void store_staged(const Args& args, const TensorMap& map, const Staging& staging, const Rows& rows,
                                 const Tile& tile, int base) {
#pragma unroll
    for (int panel = 0; panel < COLUMNS / 64; ++panel)
      if (const int column = base + 64 * panel; tile.first <= column && column < tile.last)
        store_box(staging[panel], map, Op::out_corner(args, tile, rows.first, column));
    wait_until_boxes_are_read();
  }

  // For one warp, where the rows lie apart.
  template <class Shared> OW_FN static void scatter_staged(const Args& args, const Shared& shared, const Tile& tile, int base, int count) {
    constexpr int VECTORS = COLUMNS / 8, AT_ONCE = 32 / VECTORS, BATCH = 8 / AT_ONCE;
    const u32 vector = u32(lane_index()) % VECTORS, line = u32(lane_index()) / VECTORS;
    const int column = base + 8 * vector;
    if (column < tile.first || column >= tile.last) return;
#pragma unroll 1
    for (int first = 0; first < count; first += 8) {
      Pack<Out, 8> values[BATCH];
      typename Op::Row own[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u32 at = i * AT_ONCE + line;
        own[i] = shared.rows[first + at], values[i] = load<8, 8>(&shared.staging[vector / 8][first + at][(vector % 8 ^ at) * 8]);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (own[i].live) store<8>(Op::out_address(args, tile, own[i], column), values[i]);
    }
  }

  // Rows [first, first + COUNT) of a panel's sums go to `to`, a row at a time.
  template <int COUNT, int PITCH> OW_FN static void transpose(const Total (&sums)[ROWS / 2], int first, Total* to) {
    to += lane_index() % 4 * 2 * PITCH + thread_index() % 128 / 32 * 16 + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) to[(i / 4 * 8 + i % 2) * PITCH + i % 4 / 2 * 8] = sums[first / 2 + i];
  }

  // sums(0) gives a vector of the main product, and sums(1) the twin's.
  template <class Shared, class Sum>
  OW_FN static void finish(const Args& args, const Shared& shared, const Tile& tile, const typename Op::Row& own, int base, int offset,
                           const typename Op::OutRaw& raw, int i, Sum sums) {
    if constexpr (PAIRED) Op::finish(args, tile, own, base + offset, sums(0), sums(1), raw);
    else Side::finish(args, tile, own, base + offset, sums(0), raw, shared.side, i, offset);
  }

  // 2. Any epilogue: a warpgroup turns STRIP rows at a time into vectors. A pair of them shares both strips.
  template <class Shared>
  OW_FN static void finish_in_strips(const Args& args, Shared& shared, const Rows& rows, const Tile& tile, int base, const Sums& sums) {
    constexpr int SHARING = PAIRED ? 256 : 128, LINES = SHARING / 8, TURNS = (STRIP + LINES - 1) / LINES, STRIPS = ROWS / STRIP;
    const int warpgroup = thread_index() / 128, line = thread_index() % SHARING / 8, place = thread_index() % 8 * 8;
    const int team = PAIRED || WARPGROUPS == 1 ? 0 : warpgroup;
    auto& strip = shared.strips[warpgroup];
    auto offset = [&](int step) { return (team * PANELS + step / STRIPS) * 64 + place; };
    auto index = [&](int step, int turn) { return step % STRIPS * STRIP + (LINES * turn + line) % STRIP; };
    typename Op::Row own[2][TURNS];
    typename Op::OutRaw raw[2][TURNS];
    auto fetch = [&](int step) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        own[step % 2][turn] = row(args, shared, rows, tile, index(step, turn));
        raw[step % 2][turn] = Op::fetch_out(args, tile, own[step % 2][turn], base + offset(step));
      }
    };
    fetch(0);
#pragma unroll
    for (int step = 0; step < PANELS * STRIPS; ++step) {
      if (step + 1 < PANELS * STRIPS) fetch(step + 1);
      if (Op::KEYED && step % STRIPS * STRIP >= rows.count) continue;
      barrier_among<SHARING>(2 + team);
      transpose<STRIP, 64 + 4>(sums[step / STRIPS], step % STRIPS * STRIP, strip[0]);
      barrier_among<SHARING>(2 + team);
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn)
        if (line < STRIP)
          finish(args, shared, tile, own[step % 2][turn], base, offset(step), raw[step % 2][turn], index(step, turn),
                 [&](int product) { return load<8, 4>(&shared.strips[team + product][LINES * turn + line][place]); });
    }
  }

  // 3. Where PARTS blocks of a cluster share the depth, each finishes its OWN columns, adding the parts in order.
  OW_FN static void leave_partials(Partials& partials, const Sums& sums) {
    barrier_among<128 * WARPGROUPS>(2);  // they take the ring's memory
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      transpose<ROWS, ALL + 4>(sums[panel], 0, &partials[0][(thread_index() / 128 * PANELS + panel) * 64]);
  }

  template <class Shared>
  OW_FN static void finish_parts(const Args& args, Shared& shared, const Rows& rows, const Tile& tile, int own_base) {
    cluster_barrier();
    const int vectors = minimum(rows.count, Op::rows(args) - rows.first) * (OWN / 8), first_block = Walk::rank() - Slabs::part();
#pragma unroll 2
    for (int vector = thread_index(); vector < vectors; vector += Config::THREADS) {
      const int i = u32(vector) / (OWN / 8), offset = u32(vector) % (OWN / 8) * 8;
      const typename Op::Row own = row(args, shared, rows, tile, i);
      const typename Op::OutRaw raw = Op::fetch_out(args, tile, own, own_base + offset);
      finish(args, shared, tile, own, own_base, offset, raw, i, [&](int product) {
        Pack<Total, 8> sum{};
#pragma unroll
        for (int piece = 0; piece < 2 * PARTS; ++piece) {
          const int column = product * COLUMNS + Slabs::part() * OWN + offset + piece % 2 * 4;
          const auto four = load_from_block(&shared.partials[i][column], first_block + piece / 2);
#pragma unroll
          for (int j = 0; j < 4; ++j) sum.set(piece % 2 * 4 + j, sum[piece % 2 * 4 + j] + four[j]);
        }
        return sum;
      });
    }
    publish_to_async_units();
    cluster_barrier();
  }
};
