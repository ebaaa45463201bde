// `chain` on sm_90a. A block stays for many turns. One warp has the copy engine bring slabs of keys, three bring the left
// operand, and two warpgroups take 64 rows each. A warpgroup weighs a slab while the tensor cores add the one before it.
template <class Op, class Config> struct ChainWarpgroups {
  using T = typename Op::Operand;
  using Walk = ChainTiles<Op, Config>;
  using Share = ChainShare<Op>;
  using Rows = ChainRows<Op, Config>;
  using Turn = typename Walk::Turn;
  static constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS, STAGES = Config::STAGES, LEFT_STAGES = Config::LEFT_STAGES;
  static constexpr int DEPTH_PANELS = (Op::DEPTH + 63) / 64, COLUMN_PANELS = (Op::COLUMNS + 63) / 64, COLUMNS = 64 * COLUMN_PANELS;
  static constexpr int MULTIPLIERS = 256, LEFT_LOADERS = 96, OWN_VECTORS = (Op::COLUMNS + 31) / 32 * 2;

  template <int LINES, int PANELS, int COUNT> struct Buffers { alignas(1024) T lines[COUNT][PANELS][LINES][64]; };
  // One lane speaks for its warp where only the tensor cores have read.
  template <int COUNT, bool BY_EACH_LANE = false> struct Signals {
    Signal full[COUNT], empty[COUNT];
    OW_FN void start(int writers) {
      for (int i = 0; i < COUNT; ++i) full[i].start(writers), empty[i].start(MULTIPLIERS / (BY_EACH_LANE ? 1 : 32));
    }
    // Each takes the number of a use, counted from the block's start.
    OW_FN Signal& claim(u32 use) {
      empty[use % COUNT].wait(use / COUNT % 2 ^ 1);
      return full[use % COUNT];
    }
    OW_FN void wait(u32 use) { full[use % COUNT].wait(use / COUNT % 2); }
    OW_FN void release(u32 use) {
      if (BY_EACH_LANE || lane_index() == 0) empty[use % COUNT].arrive();
    }
  };
  struct Shared {
    Buffers<ROWS, DEPTH_PANELS, LEFT_STAGES> lefts;
    Buffers<KEYS, DEPTH_PANELS, STAGES> rights;
    Buffers<KEYS, COLUMN_PANELS, STAGES> values;
    Signals<LEFT_STAGES, true> left;
    Signals<STAGES> right, value;
    Signal landed;
    Turn turns[LEFT_STAGES];  // the left operand's loaders pass each on, which spares the multipliers its divisions and loads
  };

  OW_FN static void run(const Args& args, const ChainMaps& maps, Shared& shared) {
    const int warp = shuffle(warp_index(), 0);  // the shuffle shows that roles are uniform
    if (thread_index() == MULTIPLIERS) {
      prefetch_map(maps.right), prefetch_map(maps.value);
      shared.left.start(LEFT_LOADERS), shared.right.start(1), shared.value.start(1), shared.landed.start(1);
    }
    barrier();
    u32 turns = 0, slabs = 0;
    if (warp < MULTIPLIERS / 32) {
      take_registers<232>();
      if (warp / 4 == 1) pass_tensor_cores(1);
      for (;; ++turns) {
        shared.left.wait(turns);
        Turn turn = shared.turns[turns % LEFT_STAGES];
        if (turn.slabs = uniform(turn.slabs); turn.slabs < 0) break;
        multiply(args, shared, turn, warp, turns, slabs), slabs += turn.slabs;
      }
      if (warp / 4 == 0) take_tensor_cores(0);  // nothing may be left at a barrier
    } else {
      yield_registers<40>();
      u32 landings = 0;
      if (warp == MULTIPLIERS / 32)
        Walk::for_each(args, [&](const Turn& turn) { copy_slabs(args, maps, shared, turn, slabs, landings), slabs += turn.slabs; });
      else {
        Walk::for_each(args, [&](const Turn& turn) { load_left(args, shared, turn, turns++); });
        Signal& last = shared.left.claim(turns);
        if (thread_index() == MULTIPLIERS + 32) shared.turns[turns % LEFT_STAGES].slabs = -1;
        last.arrive();
      }
    }
  }

  // The warpgroups start their products in turns, so that one weighs while the other's run.
  OW_FN static void take_tensor_cores(int group) {
    if constexpr (Config::ALTERNATES) barrier_among<MULTIPLIERS>(1 + group);
  }
  OW_FN static void pass_tensor_cores(int group) {
{% raw %}
    if constexpr (Config::ALTERNATES) asm volatile("bar.arrive %0, %1;" :: "r"(2 - group), "n"(MULTIPLIERS) : "memory");
{% endraw %}
  }

  OW_FN static void load_left(const Args& args, Shared& shared, const Turn& turn, u32 use) {
    constexpr u32 VECTORS = (Op::DEPTH + 15) / 16 * 2;
    Signal& full = shared.left.claim(use);
    if (thread_index() == MULTIPLIERS + 32) shared.turns[use % LEFT_STAGES] = turn;
#pragma unroll 1
    for (u32 at = thread_index() - MULTIPLIERS - 32; turn.slabs && at < ROWS * VECTORS; at += LEFT_LOADERS) {
      const u32 i = at / VECTORS, place = at % VECTORS * 8;
      T* const to = &shared.lefts.lines[use % LEFT_STAGES][place / 64][i][place % 64 ^ i % 8 * 8];
      if constexpr (Op::LEFT_COPIES) copy_async(to, Op::left_source(args, turn.tile, Walk::row(args, turn, i), place));
      else store<8>(to, Op::left(args, turn.tile, Walk::row(args, turn, i), place));
    }
    commit_copies(), wait_for_copies<0>();
    publish_to_async_units(), full.arrive();
  }

  // Keys run one slab ahead of values, as they are used.
  OW_FN static void copy_slabs(const Args& args, const ChainMaps& maps, Shared& shared, const Turn& turn, u32 before, u32& landings) {
    constexpr int BOXES = KEYS / Config::BOX_LINES;  // several where keys lie in pages, and then each has a lane
    const int own_line = BOXES > 1 ? lane_index() * Config::BOX_LINES : 0;
    auto copy = [=](auto& panels, const TensorMap& map, auto corner, Signal& signal) {
      warp_barrier();  // all lanes have seen the stage empty before it can fill and empty again
      if (lane_index() == 0) signal.arrive_expecting(sizeof(panels));
      if constexpr (BOXES > 1) warp_barrier();
      if (lane_index() >= BOXES) return;
#pragma unroll
      for (auto& panel : panels) copy_box<false>(panel[own_line], map, corner, signal, cache_policy<false>()), corner.at[0] += 64;
    };
#pragma unroll 1
    for (int slab = 0; slab <= turn.slabs; ++slab) {
      const u32 use = before + slab;
      if (slab < turn.slabs) {
        const auto corner = Op::right_corner(args, turn.tile, turn.key(slab) + own_line, 0);  // a page's number comes during the wait
        copy(shared.rights.lines[use % STAGES], maps.right, corner, shared.right.claim(use));
      }
      warp_barrier();
      if (slab == 0) continue;
      auto& panels = shared.values.lines[(use - 1) % STAGES];
      const auto corner = Op::value_corner(args, turn.tile, turn.key(slab - 1) + own_line, 0);
      Signal& full = shared.value.claim(use - 1);
      const int unused = Config::START_STEP > 1 ? turn.any.first - turn.key(slab - 1) : 0, used = turn.any.last - turn.key(slab - 1);
      const bool is_whole = Op::MAY_LEAVE_GAPS ? turn.needs_no_mask(slab - 1) : unused <= 0 && used >= KEYS;
      copy(panels, maps.value, corner, is_whole ? full : shared.landed);
      warp_barrier();
      if (is_whole) continue;
      // Outside the keys in use a tensor may hold NaN, which a weight of 0 would not hide.
      shared.landed.wait(landings++ % 2);
      auto clear = [&](int first, int last) {
#pragma unroll 1
        for (int line = first + lane_index() / 8; line < last; line += 4)
#pragma unroll
          for (auto& panel : panels) store<8>(&panel[line][lane_index() % 8 * 8], Pack<T, 8>{});
      };
      clear(0, unused), clear(used, KEYS);
      if constexpr (Op::MAY_LEAVE_GAPS)
#pragma unroll 1
        for (int line = maximum(unused, 0) + lane_index(); line < minimum(used, KEYS); line += 32)
          if (!Walk::uses(args, turn, turn.key(slab - 1) + line))
#pragma unroll 1
            for (int at = 0; at < COLUMNS; at += 8) store<8>(&panels[at / 64][line][at % 64], Pack<T, 8>{});
      publish_to_async_units(), warp_barrier();
      if (lane_index() == 0) full.arrive();
    }
  }

  OW_FN static void multiply(const Args& args, Shared& shared, const Turn& turn, int warp, u32 left_use, u32 before) {
    const int group = warp / 4, own_row = warp * 16 + lane_index() / 4;
    Rows rows(args, turn, own_row);
    float sums[COLUMNS / 2] = {}, dots[KEYS / 2];
    u32 weights[KEYS / 16][4];
    const u32 left = shared_address(shared.lefts.lines[left_use % LEFT_STAGES][0][64 * group]);

    auto start_dots = [&](u32 use) {
      const u32 right = shared_address(shared.rights.lines[use % STAGES]);
      begin_products();
#pragma unroll
      for (int k = 0; k < Op::DEPTH; k += 16)
        narrow_step(dots, swizzled_lines(left, k / 64 * ROWS * 64 + k % 64), swizzled_lines(right, k / 64 * KEYS * 64 + k % 64), k > 0, T());
      commit_products();
    };
    auto start_values = [&](u32 use) {
      const u32 values = shared_address(shared.values.lines[use % STAGES]);
      constexpr i64 NEXT_PANEL = i64(KEYS * 128 / 16 - 1) << 16;  // in the descriptor's leading offset, which holds 1
      shared.value.wait(use);
      pin(sums), pin(weights), begin_products();
#pragma unroll
      for (int step = 0; step < KEYS / 16; ++step) transposed_step(sums, weights[step], swizzled_lines(values, step * 16 * 64) + NEXT_PANEL, 1, T());
      commit_products();
    };
    auto weigh = [&](int slab) {
      pin(dots), shared.right.release(before + slab);
      rows.weigh(args, turn, slab, 0, dots);
      // ptxas moves a wait for products up as far as a branch, and this wait is one.
      pin(dots);
      if (slab + 1 < turn.slabs) shared.right.wait(before + slab + 1);
    };
    auto round_weights = [&] {
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) weights[i / 4][i % 4] = narrow_pair<T>(dots[2 * i], dots[2 * i + 1]);
    };

    if (turn.slabs) {
      shared.right.wait(before);
      start_dots(before), wait_for_products<0>();
      weigh(0), round_weights();
#pragma unroll 1
      for (int slab = 1; slab < turn.slabs; ++slab) {
        take_tensor_cores(group);
        start_dots(before + slab), start_values(before + slab - 1);
        pass_tensor_cores(group);
        wait_for_products<1>();
        weigh(slab);
        wait_for_products<0>(), pin(sums);
        shared.value.release(before + slab - 1);
        round_weights(), rows.rescale(sums);
      }
      shared.left.release(left_use);
      start_values(before + turn.slabs - 1), wait_for_products<0>(), pin(sums);
      shared.value.release(before + turn.slabs - 1);
    } else shared.left.release(left_use);
    rows.share_totals(), gather_vectors(sums);
    if (Op::parts(args) > 1)
      for_each_share(rows, sums, [&](int h, int place, const Share& share) { share.write(Walk::record(args, turn, own_row + 8 * h), place); });
    else for_each_share(rows, sums, [&](int h, int place, Share share) { share.finish(args, turn.tile, rows.row[h], place); });
  }

  // Where `sums` has element i of a vector of 8. Vector 2 r + h is row h's, among the columns from 32 r.
  OW_FN static int element(int vector, int i) { return vector / 2 * 16 + i / 2 * 4 + vector % 2 * 2 + i % 2; }

  // A row's four lanes swap pairs of columns, until each has whole vectors.
  OW_FN static void gather_vectors(float (&sums)[COLUMNS / 2]) {
#pragma unroll
    for (int at = 0; at < 8 * OWN_VECTORS; ++at) {
      const int step = 1 + at / (4 * OWN_VECTORS), vector = at / 4 % OWN_VECTORS, first = at % 4 / 2 * (4 / step) + at % 2;
      float &low = sums[element(vector, first)], &high = sums[element(vector, first + 2 * step)];
      const bool sends_low = lane_index() & step;
      const float swapped = shuffle(sends_low ? low : high, lane_index() ^ step);
      low = sends_low ? swapped : low, high = sends_low ? high : swapped;
    }
  }

  template <class Body> OW_FN static void for_each_share(const Rows& rows, const float (&sums)[COLUMNS / 2], Body body) {
#pragma unroll
    for (int h = 0; h < 2; ++h)
      if (rows.row[h].live)
#pragma unroll
        for (int vector = h; vector < OWN_VECTORS; vector += 2) {
          Share share{rows.top[h], rows.total[h]};
#pragma unroll
          for (int i = 0; i < 8; ++i) share.sums.set(i, sums[element(vector, i)]);
          if (const int place = vector / 2 * 32 + lane_index() % 4 * 8; place < Op::COLUMNS) body(h, place, share);
        }
  }
};
