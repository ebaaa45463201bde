// Shares lots evenly among blocks, each of which works this out for itself. Lots that are alone with their keys, or too
// heavy for one block, are poured: they lie end to end on a line, which is cut into equal pieces. The others are dealt
// whole, the heavy ones first, so that those which share keys start together and find them in the L2.
// A ticket is one member of a piece or of a dealt lot. A block starts with its own number, and then draws.
template <class Op, class Config> struct ChainPieces {
  using Lots = ChainLots<Op, Config>;
  using Job = typename Lots::Walk::Job;
  enum Kind { NONE, POURED, HEAVY, LIGHT };
  static constexpr u32 UNCUT = Lots::TURN + Config::FEWEST_SLABS;  // the most weight that is not worth a cut
  u32 share, dealt;  // a block's part of all weight, and the count of dealt lots
  u32 length, pieces;  // of the line
  u32 ticket, from, to;  // `from` moves through the ticket's piece
  u32 lot, passed;  // where a search goes on, and the weight or the dealt lots ahead of that
  bool is_used;  // the ticket

  OW_FN Kind kind(typename Lots::Lot one) const {
    if (one.weight == 0) return NONE;
    if (one.is_alone || (one.weight > UNCUT && one.weight > share - share / 4)) return POURED;
    return one.weight > share / 8 ? HEAVY : LIGHT;
  }

  template <class Body> OW_FN static void for_own_lots(const Args& args, Body body) {
#pragma unroll {{ 4 if target.has_tensor_cores else 1 }}
    for (u32 first = 0; first < Lots::count(args); first += 32) body(Lots::lot(args, first + lane_index()));
  }

  OW_FN void start(const Args& args, bool is_first) {
    const u32 most = Op::pourers(args) / Lots::members(args);
    u32 poured = 0, heaviest = 0;
    share = dealt = length = 0;
    wait_for_previous_kernel();
    if constexpr (Op::SEGMENTED) {
      for_own_lots(args, [&](auto one) { share += one.weight; });
      share = warp_sum(share) / most;
    }
    for_own_lots(args, [&](auto one) {
      if (kind(one) == POURED) ++poured, length += one.weight, heaviest = maximum(heaviest, one.weight);
      else dealt += one.weight > 0;
    });
    poured = warp_sum(poured), length = warp_sum(length), heaviest = -warp_minimum(-heaviest);
    dealt = Op::SEGMENTED ? warp_sum(dealt) : 0;
    pieces = minimum(most, maximum(poured, length / Config::FEWEST_SLABS));
    if (poured && length == u64(poured) * heaviest) {  // a few pieces fewer may spare equal lots most cuts
      const u32 fewer = poured <= pieces ? pieces / poured * poured : poured / ceil_div(poured, pieces);
      if (fewer >= pieces - pieces / 16) pieces = fewer;
    }
    take(args, block_index(), is_first);
    lot = passed = 0;
  }

  OW_FN void take(const Args& args, u32 number, bool is_first) {
    ticket = number, from = to = 0, is_used = ticket < u32(Op::pourers(args));
    if (!is_used) return;
    if (is_first) Lots::entries(args)[2 * ticket].rows = Lots::entries(args)[2 * ticket + 1].rows = 0;
    auto start_of = [&](u32 piece) { return piece * (length / pieces) + ceil_div(piece * (length % pieces), pieces); };
    if (const u32 piece = ticket / Lots::members(args); piece < pieces) from = start_of(piece), to = start_of(piece + 1);
  }

  template <class Draw> OW_FN bool next(const Args& args, Job& job, bool is_first, Draw draw) {
    const u32 pourers = Op::pourers(args);
#pragma unroll 1
    while (from >= to && is_used) {
      if (ticket < pourers) lot = passed = 0;
      take(args, block_count() + (dealt ? draw(Lots::counter(args)) : ticket), is_first);
    }
    const bool pours = from < to;
    if (!pours && (ticket - pourers) / Lots::members(args) >= dealt) return false;
    u32 weight = 0;
    const u32 found = pours || !Op::SEGMENTED ? find_poured(args, weight) : find_dealt(args, (ticket - pourers) / Lots::members(args));
    job = Lots::job(args, found, ticket % Lots::members(args));
    is_used = true;
    if (pours) cut(args, job, weight, is_first);
    return true;
  }

  // The lot that `from` lies in. `passed` is then its position.
  OW_FN u32 find_poured(const Args& args, u32& weight) {
#pragma unroll 1
    for (;; lot += 32) {
      const auto one = Lots::lot(args, lot + lane_index());
      const u32 own = kind(one) == POURED ? one.weight : 0;
      if (const u32 all = warp_sum(own); passed + all <= from) {
        passed += all;
        continue;
      }
      u32 end = own;
#pragma unroll {{ 5 if target.has_tensor_cores else 1 }}
      for (int step = 1; step < 32; step *= 2) {
        const u32 before = shuffle(end, maximum(lane_index() - step, 0));
        end += lane_index() >= step ? before : 0;
      }
      const int lane = lowest_bit(lanes_where(passed + end > from));
      weight = shuffle(own, lane), passed += shuffle(end, lane) - weight;
      return lot += lane;
    }
  }

  // Leaves the job those of its lot's keys that lie in the piece, and moves on. A light lot goes where it begins.
  OW_FN void cut(const Args& args, Job& job, u32 weight, bool is_first) {
    const u32 position = passed, end = position + weight;
    const bool begins = from == position;
    if (weight <= UNCUT) job.rows.last = begins ? job.rows.last : job.rows.first;
    else if (!begins || to < end) {
      const u32 keys = position + Lots::TURN, entry = 2 * ticket + begins;
      job.from = maximum(from, keys) - keys, job.to = maximum(minimum(to, end), keys) - keys, job.of = end - keys;
      job.record = Lots::record(args, entry);
      const int rows = minimum(Lots::Walk::ROWS, job.rows.last - job.rows.first);
      if (is_first) Lots::entries(args)[entry] = {job.batch, job.rows.segment, job.rows.first, rows, position, weight, length, pieces};
    }
    from = passed = end, ++lot;
  }

  // It goes through the lots twice, backwards: later rows tend to have more keys. Tickets only grow.
  OW_FN u32 find_dealt(const Args& args, u32 rank) {
    const u32 count = Lots::count(args);
    auto number = [&](u32 at) { return (at < count ? count : 2 * count) - 1 - at; };
#pragma unroll 1
    for (;; lot += 32) {
      const u32 at = lot + lane_index();
      const u32 lanes = lanes_where(kind(Lots::lot(args, number(at))) == (at < count ? HEAVY : LIGHT));
      if (rank < passed + popcount(lanes))
        return number(lot + lowest_bit(lanes_where(passed + popcount(lanes << (31 - lane_index())) > rank)));
      passed += popcount(lanes);
    }
  }
};
