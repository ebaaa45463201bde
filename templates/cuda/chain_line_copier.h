// Four more warps bring the slabs that the copy engine cannot, each a quarter of their lines. Codes wait as they are
// stored, two steps ahead, and the same warp decodes them into the ring.
template <class Op, class Config> struct ChainLineCopier {
  using T = typename Op::Operand;
  using Stored = typename Op::StoredRight;
  using Walk = ChainTiles<Op, Config>;
  using Turn = typename Walk::Turn;
  static constexpr int KEYS = Config::KEYS, STAGES = Config::STAGES, LINES = KEYS / 4, WRITERS = 128, LAG = !Op::HAS_SECOND;
  static constexpr bool SHARES = Config::VALUES_ARE_KEYS, DECODES = sizeof(Stored) == 1;
  static constexpr int DEPTH = (Op::DEPTH + 63) / 64 * 64, COLUMNS = SHARES ? DEPTH : Config::COLUMNS, VALUES = SHARES ? Op::DEPTH : Op::COLUMNS;

  template <int LENGTH> struct Codes {
    static constexpr int PITCH = (LENGTH + 127) / 128 * 128, ROUND_PITCH = 128;
    alignas(16) Stored lines[KEYS * PITCH];
    OW_FN Stored* at(u32 line, u32 place) { return lines + line * PITCH + (place ^ line % 2 * 64); }
  };
  struct Apart { Codes<DEPTH> rights; Codes<COLUMNS> values; };
  union Together { Codes<DEPTH> rights, values; };
  using Waiting = typename Choose<SHARES, Together, Apart>::type;

  OW_FN static int first_line() { return warp_index() % 4 * LINES; }
  OW_FN static bool has_rights(const Turn& turn, int slab) { return !SHARES && slab < turn.slabs; }
  OW_FN static bool has_values(const Turn& turn, int slab) { return LAG <= slab && slab < turn.slabs + LAG; }
  OW_FN static auto rights(const Args& args, const Turn& turn, int slab) {
    ChainLines<Stored, LINES> lines;
    const int first = turn.key(slab) + first_line();
    lines.find([&](int i) { return Op::right_line(args, turn.tile_at(slab), first + i, has_rights(turn, slab) && turn.spans(first + i)); });
    return lines;
  }
  OW_FN static auto values(const Args& args, const Turn& turn, int slab) {
    ChainLines<Stored, LINES> lines;
    const int first = turn.key(slab - LAG) + first_line();
    lines.find([&](int i) { return Op::value_line(args, turn.tile_at(slab - LAG), first + i, has_values(turn, slab) && Walk::uses(args, turn, first + i)); });
    return lines;
  }

  // Brings the keys of that slab and the values of the one that lags, where the turn has them.
  template <class Feed> OW_FN void step(const Args& args, Feed& feed, const Turn& turn, int slab, u32 use) {
    auto& to_rights = feed.buffers.slabs.rights[use % STAGES];
    auto& to_values = feed.buffers.slabs.values[(use - LAG) % STAGES];
    if constexpr (DECODES) {
      Waiting* const waiting = feed.buffers.waiting;
#pragma unroll 1
      for (int ahead = slab ? slab + 1 : 0; ahead <= slab + 1; ++ahead) fetch(args, turn, ahead, waiting[ahead % 2]);
      wait_for_copies<1>(), warp_barrier();
      if (has_rights(turn, slab)) decode<DEPTH>(waiting[slab % 2].rights, to_rights, feed.notes.right.claim(use));
      if (has_values(turn, slab)) decode<COLUMNS>(waiting[slab % 2].values, to_values, feed.notes.value.claim(use - LAG));
      warp_barrier();
    } else {
      const auto own_rights = rights(args, turn, slab), own_values = values(args, turn, slab);
      if (has_rights(turn, slab)) copy<Op::DEPTH, DEPTH>(own_rights, to_rights, feed.notes.right.claim(use));
      if (has_values(turn, slab)) copy<VALUES, COLUMNS>(own_values, to_values, feed.notes.value.claim(use - LAG));
    }
  }

  template <int LENGTH, int PADDED, class Lines, class Slab> OW_FN static void copy(const Lines& lines, Slab& slab, Signal& full) {
    lines.template copy_to<LENGTH, PADDED, false, false>(slab, first_line());
    full.arrive_after_copies();
  }

  OW_FN static void fetch(const Args& args, const Turn& turn, int slab, Waiting& waiting) {
    const auto own_rights = rights(args, turn, slab), own_values = values(args, turn, slab);
    if (has_rights(turn, slab)) own_rights.template copy_to<Op::DEPTH, DEPTH, false, false>(waiting.rights, first_line());
    if (has_values(turn, slab)) own_values.template copy_to<VALUES, COLUMNS, false, false>(waiting.values, first_line());
    commit_copies();
  }

  template <int LENGTH, class From, class Slab> OW_FN static void decode(From& codes, Slab& slab, Signal& full) {
    constexpr int PANELS = LENGTH / 64, TOGETHER = PANELS % 3 == 0 ? 3 : 2 - PANELS % 2;
    const u32 line = first_line() + u32(lane_index()) / 8, place = u32(lane_index()) % 8 * 8;
#pragma unroll 1
    for (int eight = 0; eight < LINES; eight += 8)
#pragma unroll
      for (int first = 0; first < PANELS; first += TOGETHER) {
        Pack<Stored, 8> own[2 * TOGETHER];
#pragma unroll
        for (int i = 0; i < 2 * TOGETHER; ++i) own[i] = load<8, 8>(codes.at(line, place + (first + i / 2) * 64) + (eight + i % 2 * 4) * From::PITCH);
#pragma unroll
        for (int i = 0; i < 2 * TOGETHER; ++i)
          store<8>(slab.at(line + i % 2 * 4, place) + eight * Slab::PITCH + (first + i / 2) * Slab::ROUND_PITCH, decoded<T>(own[i]));
      }
    publish_to_async_units(), full.arrive();
  }
};
