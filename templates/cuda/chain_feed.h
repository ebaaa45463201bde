template <class Op, class Config> struct ChainBoxCopier;
template <class Op, class Config> struct ChainLineCopier;

// The warps that feed a chain's warpgroups. The scout finds the block's turns, loaders bring the left operands and what
// the scores load for each key, and copiers bring slabs of keys and values.
template <class Op, class Config> struct ChainFeed {
  using T = typename Op::Operand;
  using Walk = ChainTiles<Op, Config>;
  using Turn = typename Walk::Turn;
  static constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS, STAGES = Config::STAGES, LEFT_STAGES = Config::LEFT_STAGES;
  static constexpr int DEPTH = (Op::DEPTH + 15) / 16 * 16, DEPTH_PANELS = (DEPTH + 63) / 64, COLUMNS = Config::COLUMNS;
  static constexpr int SECOND_DEPTH = Op::HAS_SECOND * (Op::COLUMNS + 15) / 16 * 16, SECOND_PANELS = (SECOND_DEPTH + 63) / 64;
  static constexpr int KEY_STAGES = Config::KEY_STAGES, LAG = !Op::HAS_SECOND;  // the slabs by which values follow their keys
  static constexpr bool SHARES = Config::VALUES_ARE_KEYS, BOXED = Config::BOX_LINES > 0, DECODES = sizeof(typename Op::StoredRight) == 1;
  using Copier = typename Choose<BOXED, ChainBoxCopier<Op, Config>, ChainLineCopier<Op, Config>>::type;
  static constexpr int MULTIPLIERS = Config::THREADS - (BOXED ? 128 : 256), SCOUT = MULTIPLIERS / 32;
  // A warp takes about as long to start a slab's many small boxes as the slab lasts, so keys and values then have one each.
  static constexpr bool COPIES_APART = BOXED && !SHARES && KEYS >= 4 * Config::BOX_LINES;
  static constexpr int LOADERS = COPIES_APART ? 1 : 2;
  static constexpr int LEAD = 256 / KEYS;  // the slabs that a turn has yet to copy when the next ticket is drawn

  template <int LINES, int PANELS> struct Buffer {
    static constexpr int PITCH = 64, ROUND_PITCH = LINES * 64;
    alignas(1024) T lines[PANELS][LINES][64];
    OW_FN T* at(u32 line, u32 place) { return &lines[place / 64][line][place % 64 ^ line % 8 * 8]; }
  };
  template <int COUNT> struct Signals {
    Signal full[COUNT], empty[COUNT];
    OW_FN void start(int writers, int readers) {
      for (int i = 0; i < COUNT; ++i) full[i].start(writers), empty[i].start(readers);
    }
    // Each takes the number of a use, counted from the block's start.
    OW_FN Signal& claim(u32 use) {
      empty[use % COUNT].wait(use / COUNT % 2 ^ 1);
      return full[use % COUNT];
    }
    OW_FN void wait(u32 use) { full[use % COUNT].wait(use / COUNT % 2); }
    OW_FN void release(u32 use) { empty[use % COUNT].arrive(); }
    // One lane speaks for its warp where only the tensor cores have read.
    OW_FN void release_as_warp(u32 use) {
      if (lane_index() == 0) release(use);
    }
  };
  using Rights = Buffer<KEYS, DEPTH_PANELS>;
  struct Apart { Rights rights[STAGES]; Buffer<KEYS, COLUMNS / 64> values[STAGES]; };
  union Together { Rights rights[STAGES], values[STAGES]; };
  using Lefts = Buffer<ROWS, DEPTH_PANELS + SECOND_PANELS>;  // the second operand's panels follow the left one's
  struct Operands { Lefts lefts[LEFT_STAGES]; typename Choose<SHARES, Together, Apart>::type slabs; };
  template <class Of> struct WithCodes : Operands { typename Of::Waiting waiting[2]; };
  using Buffers = typename Choose<DECODES, WithCodes<Copier>, Operands>::type;
  struct TurnNotes {
    Signals<2> turn;
    Signals<LEFT_STAGES> left;
    Signals<STAGES> right, value;  // values that are keys have the latter alone
    Signal landed;
    Turn turns[2];
  };
  struct KeyNotes : TurnNotes { Signals<KEY_STAGES + !KEY_STAGES> key; ChainKeyPair<Op> pairs[KEY_STAGES + !KEY_STAGES][KEYS / 2]; };
  using Notes = typename Choose<KEY_STAGES == 0, TurnNotes, KeyNotes>::type;
  Buffers& buffers;
  Notes& notes;

  // The whole block calls this. Multiplying warps get multiply(warp, turn, its number, the count of slabs before it)
  // between start(warp) and end(warp). Of them, `dotters` read the left and right operands.
  template <class Start, class Multiply, class End> OW_FN void run(const Args& args, const ChainMaps& maps, int dotters, Start start, Multiply multiply, End end) {
    const int warp = shuffle(warp_index(), 0);  // the shuffle shows that roles are uniform
    if (thread_index() == MULTIPLIERS) {
      if constexpr (BOXED) prefetch_map(maps.right), prefetch_map(maps.value);
      notes.turn.start(1, Config::THREADS - (BOXED ? 32 : 64)), notes.left.start(32 * LOADERS, dotters), notes.landed.start(1);
      notes.right.start(Copier::WRITERS, dotters), notes.value.start(Copier::WRITERS, MULTIPLIERS / 32);
      if constexpr (KEY_STAGES > 0) notes.key.start(32, 32 * dotters);
    }
    barrier();
    if (warp < SCOUT) {
      take_registers<Config::REGISTERS>();
      start(warp);
      for_each([&](const Turn& turn, u32 use, u32 before) { notes.turn.release(use), multiply(warp, turn, use, before); });
      end(warp);
    } else if (BOXED || warp < SCOUT + 4) {
      yield_registers<Config::FEEDING_REGISTERS>();
      if (warp == SCOUT) scout(args);
      else if (warp <= SCOUT + LOADERS) for_each([&](const Turn& turn, u32 use, u32 before) { notes.turn.release(use), load(args, turn, use, before, warp - SCOUT - 1); });
      else if constexpr (BOXED) copy_slabs(args, maps, !COPIES_APART || warp == SCOUT + 2, warp == SCOUT + 3);
    } else if constexpr (!BOXED) yield_registers<Config::COPYING_REGISTERS>(), copy_slabs(args, maps, true, true);
  }

  // Keys and values come in the order in which they are used.
  OW_FN void copy_slabs(const Args& args, const ChainMaps& maps, bool takes_rights, bool takes_values) {
    Copier copier;
    for_each([&](const Turn& turn, u32 use, u32 before) {
#pragma unroll 1
      for (int slab = 0; slab <= turn.slabs; ++slab) {
        if (slab == maximum(turn.slabs - LEAD, 0)) notes.turn.release(use);
        if constexpr (BOXED) copier.step(args, maps, *this, turn, slab, before + slab, takes_rights, takes_values);
        else copier.step(args, *this, turn, slab, before + slab);
      }
    });
  }

  // After a long turn it draws as late as the next turn's loads allow, so that tickets go to the blocks that are free first.
  OW_FN void scout(const Args& args) {
    u32 turns = 0;
    bool is_long = false;
    auto draw = [&](int* counter) {
      if (is_long) notes.turn.claim(turns + 1);
      return shuffle(lane_index() ? 0 : atomic_next(counter), 0);
    };
    auto pass_on = [&](const Turn& turn) {
      Signal& full = notes.turn.claim(turns);
      warp_barrier();
      if (lane_index() == 0) notes.turns[turns % 2] = turn, full.arrive();
      ++turns, is_long = turn.slabs > LEAD;
    };
    for_each_turn<Op, Config>(args, lane_index() == 0, draw, pass_on);
    Turn end{};
    end.slabs = -1, pass_on(end);
  }
  // The body releases the turn.
  template <class Body> OW_FN void for_each(Body body) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (u32 use = 0, before = 0;; ++use) {
      notes.turn.wait(use);
      Turn turn = notes.turns[use % 2];
      if (turn.slabs = uniform(turn.slabs); turn.slabs < 0) break;
      body(turn, use, before), before += turn.slabs;
    }
  }

  // The loaders take the slabs' keys in turns, so that each has two slabs' time for its loads.
  OW_FN void load(const Args& args, const Turn& turn, u32 use, u32 before, int loader) {
    if constexpr (KEY_STAGES > 0) {
      int slab = (loader - before) % LOADERS;
      if (slab < turn.slabs) load_keys(args, turn, slab, before + slab);
      load_lefts(args, turn, use, loader);
#pragma unroll 1
      while ((slab += LOADERS) < turn.slabs) load_keys(args, turn, slab, before + slab);
    } else load_lefts(args, turn, use, loader);
  }

  OW_FN void load_keys(const Args& args, const Turn& turn, int slab, u32 use) {
    const int first = turn.key(slab) + lane_index();
    typename Op::Key own[KEYS / 32];
#pragma unroll
    for (int i = 0; i < KEYS; i += 32) own[i / 32] = Op::key(args, turn.tile_at(slab), first + i, turn.spans(first + i));
    Signal& full = notes.key.claim(use);
#pragma unroll
    for (int i = 0; i < KEYS; i += 32) notes.pairs[use % KEY_STAGES][(i + lane_index()) / 2].of[lane_index() % 2] = own[i / 32];
    full.arrive();
  }

  OW_FN static constexpr bool copies_lefts() {
    if constexpr (Op::HAS_SECOND) return Op::LEFT_COPIES && Op::SECOND_COPIES;
    else return Op::LEFT_COPIES;
  }

  // Of an operand that must be computed, they only bring the sources into the L2. They lack the registers to keep enough
  // loads in flight, so the multipliers compute it.
  OW_FN void load_lefts(const Args& args, const Turn& turn, u32 use, int loader) {
    constexpr int OWN = ROWS / LOADERS;
    auto row = [&](int i) { return Walk::row(args, turn, loader * OWN + i); };
    if constexpr (copies_lefts()) {
      auto& buffer = buffers.lefts[use % LEFT_STAGES];
      ChainLines<T, OWN> lines;
      lines.find([&](int i) { return Op::left_line(args, turn.tile, row(i)); });
      Signal& full = notes.left.claim(use);
      if (turn.slabs) lines.template copy_to<Op::DEPTH, DEPTH, false, false>(buffer, loader * OWN);
      if constexpr (Op::HAS_SECOND) {
        auto& second = reinterpret_cast<Buffer<ROWS, SECOND_PANELS>&>(buffer.lines[DEPTH_PANELS]);
        lines.find([&](int i) { return Op::second_line(args, turn.tile, row(i)); });
        if (turn.slabs) lines.template copy_to<Op::COLUMNS, SECOND_DEPTH, false, false>(second, loader * OWN);
      }
      commit_copies(), wait_for_copies<0>();
      publish_to_async_units(), full.arrive();
    } else if constexpr (!Op::LEFT_COPIES)
#pragma unroll 1
      for (int i = lane_index(); turn.slabs && i < OWN; i += 32) {
        const auto own = row(i);
#pragma unroll 1
        for (int place = 0; place < Op::DEPTH; place += 32) Op::prefetch_left(args, turn.tile, own, place);
      }
  }

  // For a warpgroup whose lanes have these rows. Gives the address of its first.
  template <class Rows> OW_FN u32 await_left(const Args& args, const Turn& turn, u32 use, int warp, const Rows& rows) {
    auto& buffer = buffers.lefts[use % LEFT_STAGES];
    if constexpr (copies_lefts()) notes.left.wait(use);
    else {
      if constexpr (LEFT_STAGES == 1) barrier_among<128>(8 + warp / 4);  // with two, the last turn's barrier serves
      compute<DEPTH_PANELS>(turn, buffer, warp, 0, [&](int h, int place) { return Op::left(args, turn.tile, rows.row[h], place); });
      if constexpr (Op::HAS_SECOND)
        compute<SECOND_PANELS>(turn, buffer, warp, 64 * DEPTH_PANELS, [&](int h, int place) { return Op::second(args, turn.tile, rows.row[h], place); });
      publish_to_async_units(), barrier_among<128>(8 + warp / 4);
    }
    return shared_address(buffer.lines[0][warp / 4 * 64]);
  }
  template <int PANELS, class Operand> OW_FN static void compute(const Turn& turn, Lefts& buffer, int warp, int offset, Operand operand) {
    constexpr int RUNS = PANELS % 2 ? 2 : 4;  // of 32 depths, whose loads are in flight together
#pragma unroll 1
    for (int first = 0; turn.slabs && first < 64 * PANELS; first += 32 * RUNS) {
      auto place = [&](int i) { return first + i / 2 * 32 + lane_index() % 4 * 8; };
      Pack<T, 8> own[2 * RUNS];
#pragma unroll
      for (int i = 0; i < 2 * RUNS; ++i) own[i] = operand(i % 2, place(i));
#pragma unroll
      for (int i = 0; i < 2 * RUNS; ++i) store<8>(buffer.at(warp * 16 + i % 2 * 8 + lane_index() / 4, offset + place(i)), own[i]);
    }
  }
  OW_FN void release_left(u32 use) {
    if constexpr (copies_lefts()) notes.left.release_as_warp(use);
  }
  template <class Rows> OW_FN void await_keys(u32 use, Rows& rows) {
    if constexpr (KEY_STAGES > 0) notes.key.wait(use), rows.staged = notes.pairs[use % KEY_STAGES];
  }
  OW_FN void release_keys(u32 use) {
    if constexpr (KEY_STAGES > 0) notes.key.release(use);
  }
  OW_FN void await(Signals<STAGES>& signals, u32 use) {
    signals.wait(use);
    if constexpr (!BOXED && !DECODES) publish_to_async_units();
  }
};
