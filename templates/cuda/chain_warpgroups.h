// `chain` on sm_90a. A block stays for many turns, and each of its warpgroups takes 64 rows. With OVERLAPS, a warpgroup
// weighs a slab while the tensor cores add the one before it. Otherwise they have only the other warpgroups' work then.
template <class Op, class Config> struct ChainWarpgroups {
  using Feed = ChainFeed<Op, Config>;
  using Products = ChainProducts<Op, Config, Config::OWN_COLUMNS>;
  using Turn = typename Feed::Turn;
  static constexpr int GROUPS = Config::ROWS / 64, STAGES = Config::STAGES;
  struct Shared { typename Feed::Buffers buffers; typename Feed::Notes notes; };

  OW_FN static void run(const Args& args, const ChainMaps& maps, Shared& shared) {
    Feed feed{shared.buffers, shared.notes};
    feed.run(
        args, maps, 4 * GROUPS,
        [](int warp) { if (warp / 4 == GROUPS - 1) pass_tensor_cores(GROUPS - 1); },
        [&](int warp, const Turn& turn, u32 use, u32 before) { multiply(args, feed, turn, warp, use, before); },
        [](int warp) { if (warp / 4 == 0) take_tensor_cores(0); });  // nothing may be left at a barrier
  }

  // The warpgroups start their products in turns, so that one weighs while another's run.
  OW_FN static void take_tensor_cores(int group) {
    if constexpr (Config::ALTERNATES) barrier_among<256>(1 + group);
  }
  OW_FN static void pass_tensor_cores(int group) {
{% raw %}
    if constexpr (Config::ALTERNATES) asm volatile("bar.arrive %0, 256;" :: "r"(group == GROUPS - 1 ? 1 : 2 + group) : "memory");
{% endraw %}
  }

  OW_FN static void multiply(const Args& args, Feed& feed, const Turn& turn, int warp, u32 left_use, u32 before) {
    const int group = warp / 4, own_row = warp * 16 + lane_index() / 4;
    auto& notes = feed.notes;
    typename Products::Rows rows(args, turn, own_row);
    const u32 left = feed.await_left(args, turn, left_use, warp, rows);
    typename Products::Sums sums = {};
    typename Products::Dots dots, second_dots;
    typename Products::Weights weights, next_weights;

    auto start_dots = [&](u32 use) {
      Products::start_dots(dots, left, shared_address(&feed.buffers.slabs.rights[use % STAGES]));
      if constexpr (Op::HAS_SECOND) {
        const u32 second = left + Feed::DEPTH_PANELS * Config::ROWS * 128;
        feed.await(notes.value, use);
        Products::template start_dots<Op::COLUMNS>(second_dots, second, shared_address(&feed.buffers.slabs.values[use % STAGES]));
      }
    };
    auto start_values = [&](u32 use) {
      if constexpr (!Op::HAS_SECOND) feed.await(notes.value, use);
      Products::start_values(sums, weights, shared_address(&feed.buffers.slabs.values[use % STAGES]));
    };
    auto look_at = [&](int slab) { rows.look_at(args, turn, slab, 0), feed.await_keys(before + slab, rows); };
    auto score = [&](int slab) {
      if constexpr (Op::HAS_SECOND) pin(second_dots);
      pin(dots), notes.right.release_as_warp(before + slab);
      rows.score(args, turn, slab, dots, second_dots), feed.release_keys(before + slab);
    };
    auto round = [&](int slab, auto& to) { rows.scale_values(args, turn, slab, dots), Products::round(dots, to); };
    // ptxas moves a wait for products up as far as a branch, and this wait is one.
    auto await_next = [&](int slab) { if (slab + 1 < turn.slabs) feed.await(notes.right, before + slab + 1); };
    auto end_values = [&](u32 use) { wait_for_products<0>(), pin(sums), notes.value.release_as_warp(use); };

    if (!turn.slabs) feed.release_left(left_use);
    else if constexpr (!Config::OVERLAPS)
#pragma unroll 1
      for (int slab = 0; slab < turn.slabs; ++slab) {
        feed.await(notes.right, before + slab);
        take_tensor_cores(group), start_dots(before + slab), pass_tensor_cores(group);
        look_at(slab), wait_for_products<0>();
        if (slab + 1 == turn.slabs) feed.release_left(left_use);
        score(slab);
        if (rows.weigh(dots)) rows.rescale(sums);
        round(slab, weights), start_values(before + slab), end_values(before + slab);
      }
    else {
      feed.await(notes.right, before);
      start_dots(before), look_at(0), wait_for_products<0>();
      score(0), rows.weigh(dots), await_next(0), round(0, weights);
#pragma unroll 1
      for (int slab = 1; slab < turn.slabs; ++slab) {
        take_tensor_cores(group);
        start_dots(before + slab), start_values(before + slab - 1);
        pass_tensor_cores(group);
        look_at(slab), wait_for_products<1>();
        score(slab);
        bool rescales = false;
        if constexpr (Config::GUESSES_TOP) {
          auto put = [&](int i, float one, float next) { next_weights[i / 8][i / 2 % 4] = narrow_pair<typename Op::Operand>(one, next); };
          if (!rows.tries_to_weigh(dots, put)) pin(dots), rescales = rows.weigh(dots), round(slab, next_weights);
          pin(next_weights), await_next(slab), end_values(before + slab - 1);
#pragma unroll
          for (int i = 0; i < Config::KEYS / 4; ++i) weights[i / 4][i % 4] = copied(next_weights[i / 4][i % 4]);
        } else {
          rescales = rows.weigh(dots);
          pin(dots), await_next(slab), end_values(before + slab - 1);
          round(slab, weights);
        }
        if (rescales) rows.rescale(sums);
      }
      feed.release_left(left_use);
      start_values(before + turn.slabs - 1), end_values(before + turn.slabs - 1);
    }
    rows.share_totals();
    Products::deliver(args, turn, rows, own_row, 0, sums);
  }
};
