// `chain` on sm_90a, where one warpgroup's registers cannot hold a row's sums. Two take the same 64 rows and half of the
// columns each. The first also weighs the keys, and passes the weights on through shared memory, thread to thread.
template <class Op, class Config> struct ChainWide {
  using Feed = ChainFeed<Op, Config>;
  static constexpr int KEYS = Config::KEYS, STAGES = Config::STAGES, HALF = Config::OWN_COLUMNS;
  using Products = ChainProducts<Op, Config, HALF>;
  using Rows = typename Products::Rows;
  using Turn = typename Feed::Turn;
  struct Pair { alignas(8) float of[2]; };
  // A slab's weights and `kept`, or at a turn's end the tops and the totals.
  struct Mail { alignas(16) u32 words[KEYS / 16][128][4]; Pair pairs[128]; typename Feed::template Signals<1> signals; };
  struct Shared { typename Feed::Buffers buffers; Mail mail; typename Feed::Notes notes; };

  OW_FN static void run(const Args& args, const ChainMaps& maps, Shared& shared) {
    Feed feed{shared.buffers, shared.notes};
    if (thread_index() == 0) shared.mail.signals.start(128, 128);
    auto multiply = [&](int warp, const Turn& turn, u32 use, u32 before) {
      const int own_row = warp % 4 * 16 + lane_index() / 4;
      Rows rows(args, turn, own_row);
      typename Products::Sums sums = {};
      if (warp < 4) lead(args, feed, shared.mail, turn, warp, use, before, rows, sums);
      else follow(feed, shared.mail, turn, use, before, rows, sums);
      Products::deliver(args, turn, rows, own_row, warp / 4 * HALF, sums);
    };
    feed.run(args, maps, 4, [](int) {}, multiply, [](int) {});
  }

  OW_FN static void add_values(Feed& feed, u32 use, int half, typename Products::Weights& weights, typename Products::Sums& sums) {
    feed.await(feed.notes.value, use);
    Products::start_values(sums, weights, shared_address(feed.buffers.slabs.values[use % STAGES].lines[half * HALF / 64]));
    wait_for_products<0>(), pin(sums), feed.notes.value.release_as_warp(use);
  }

  OW_FN static void lead(const Args& args, Feed& feed, Mail& mail, const Turn& turn, int warp, u32 turn_use, u32 before, Rows& rows, typename Products::Sums& sums) {
    const u32 left = feed.await_left(args, turn, turn_use, warp, rows), own = thread_index();
    if (!turn.slabs) feed.release_left(turn_use);
#pragma unroll 1
    for (int slab = 0; slab < turn.slabs; ++slab) {
      const u32 use = before + slab;
      typename Products::Dots dots;
      typename Products::Weights weights;
      feed.await(Feed::SHARES ? feed.notes.value : feed.notes.right, use);
      Products::start_dots(dots, left, shared_address(&feed.buffers.slabs.rights[use % STAGES]));
      rows.look_at(args, turn, slab, 0);
      Signal& full = mail.signals.claim(turn_use + use);
      wait_for_products<0>(), pin(dots);
      if constexpr (!Feed::SHARES) feed.notes.right.release_as_warp(use);
      if (slab + 1 == turn.slabs) feed.release_left(turn_use);
      rows.score(args, turn, slab, dots, dots);
      const bool rescales = rows.weigh(dots);
      rows.scale_values(args, turn, slab, dots), Products::round(dots, weights);
#pragma unroll
      for (int step = 0; step < KEYS / 16; ++step) store<4>(mail.words[step][own], load<4, 1>(weights[step]));
      mail.pairs[own] = {rescales ? rows.kept[0] : 1, rescales ? rows.kept[1] : 1};
      full.arrive();
      if (rescales) rows.rescale(sums);
      add_values(feed, use, 0, weights, sums);
    }
    rows.share_totals();
    Signal& full = mail.signals.claim(turn_use + before + turn.slabs);
    mail.words[0][own][0] = bits_of_float(rows.top[0]), mail.words[0][own][1] = bits_of_float(rows.top[1]);
    mail.pairs[own] = {rows.total[0], rows.total[1]};
    full.arrive();
  }

  OW_FN static void follow(Feed& feed, Mail& mail, const Turn& turn, u32 turn_use, u32 before, Rows& rows, typename Products::Sums& sums) {
    const u32 own = thread_index() - 128;
#pragma unroll 1
    for (u32 use = before; use < before + turn.slabs; ++use) {
      typename Products::Weights weights;
      mail.signals.wait(turn_use + use);
#pragma unroll
      for (int step = 0; step < KEYS / 16; ++step) store<1>(weights[step], load<4, 4>(mail.words[step][own]));
      const Pair kept = mail.pairs[own];
      mail.signals.release(turn_use + use);
      rows.kept[0] = kept.of[0], rows.kept[1] = kept.of[1];
      if (some_lane_may(kept.of[0] != 1 || kept.of[1] != 1)) rows.rescale(sums);
      add_values(feed, use, 1, weights, sums);
    }
    mail.signals.wait(turn_use + before + turn.slabs);
#pragma unroll
    for (int h = 0; h < 2; ++h) rows.top[h] = float_of_bits(mail.words[0][own][h]), rows.total[h] = mail.pairs[own].of[h];
    mail.signals.release(turn_use + before + turn.slabs);
  }
};
