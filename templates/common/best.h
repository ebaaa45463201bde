// The highest standings that a block has seen. Those above a floor gather in a list, and a full list is cut to the
// wanted ones, which raises the floor. No two are equal, so the order in which they arrive does not show.
template <int TEAM, int CAPACITY> struct Best {
  struct Shared { i64 list[CAPACITY]; int count; };
  static constexpr int MOST = CAPACITY / 2, MOST_COUNTED = TEAM < 128 ? TEAM : 128;
  Shared& shared;
  i64 ceiling = 0x7fffffffffffffffll, floor = NO_STANDING;
  int wanted = 0, count = 0;
  bool is_first = true;

  // For the next `ranks` below those that it has given, or MOST of them.
  template <class Team> OW_FN void start(Team& team, int ranks) {
    if (wanted) ceiling = maximum((*this)[wanted - 1], NO_STANDING + 1) - 1;
    wanted = minimum(ranks, MOST), floor = NO_STANDING, count = 0, is_first = true;
    team.sync();
    if (team.member == 0) shared.count = 0;
    team.sync();
  }
  template <class Team, int V, int TURNS> OW_FN void add(Team& team, Pack<i64, V> (&standings)[TURNS], bool has_ceiling) {
    i64 top = NO_STANDING + 1 + team.member;  // below every standing, and unlike any other member's
#pragma unroll
    for (int i = 0; i < TURNS * V; ++i) {
      if (has_ceiling && standings[i / V][i % V] > ceiling) standings[i / V].set(i % V, NO_STANDING);
      if (is_first) top = maximum(top, standings[i / V][i % V]);
    }
    // So many members each have one at or above this floor, and few others reach it.
    if (is_first && wanted <= TEAM && TEAM > 1) {
      shared.list[team.member] = top;
      sort(team, TEAM);
      floor = shared.list[wanted - 1] - 1;
      team.sync();
    }
    is_first = false;
    for (bool is_full = true; is_full;) {
#pragma unroll
      for (int i = 0; i < TURNS * V; ++i) {
        if (standings[i / V][i % V] <= floor) continue;
        const int at = atomic_next(&shared.count);
        if (at < CAPACITY) shared.list[at] = standings[i / V][i % V], standings[i / V].set(i % V, NO_STANDING);
      }
      team.sync();
      count = shared.count, is_full = count > CAPACITY;
      team.sync();
      if (!is_full) break;
      count = CAPACITY;
      cut(team, wanted + (CAPACITY - wanted) / 16);
    }
  }
  template <class Team> OW_FN void finish(Team& team) {
    if (count > MOST_COUNTED && count > wanted + wanted / 4) cut(team, wanted < MOST_COUNTED ? MOST_COUNTED : wanted);
    sort(team, count);
  }
  OW_FN i64 operator[](int rank) const { return rank < count ? shared.list[rank] : NO_STANDING; }

  // Raises the floor by bisection, until from `wanted` to `most` of the list are above it, and keeps those.
  template <class Team> OW_FN void cut(Team& team, int most) {
    i64 own[CAPACITY / TEAM];
    Pack<i64, 1> top;
    top.set(0, NO_STANDING);
#pragma unroll (TEAM > 1 ? CAPACITY : 1)
    for (int i = 0; i < CAPACITY / TEAM; ++i) {
      own[i] = i * TEAM + team.member < count ? shared.list[i * TEAM + team.member] : NO_STANDING;
      top.set(0, maximum(top[0], own[i]));
    }
    team.sync();
    if (team.member == 0) shared.count = 0;
    for (i64 high = team.template reduce<Max>(top); count > most;) {
      const i64 middle = (floor >> 1) + (high >> 1) + (floor & high & 1);
      Pack<int, 1> above{};
#pragma unroll (TEAM > 1 ? CAPACITY : 1)
      for (int i = 0; i < CAPACITY / TEAM; ++i) above.set(0, above[0] + (own[i] > middle));
      const int all = team.template reduce<Sum>(above);
      if (all >= wanted) floor = middle, count = all;
      else high = middle;
    }
    team.sync();
#pragma unroll (TEAM > 1 ? CAPACITY : 1)
    for (int i = 0; i < CAPACITY / TEAM; ++i)
      if (own[i] > floor) shared.list[atomic_next(&shared.count)] = own[i];
    team.sync();
  }

  // The first `length` of the list, the highest first: by counting those above each, or by a bitonic network.
  template <class Team> OW_FN void sort(Team& team, int length) {
    i64* const list = shared.list;
    team.sync();
    if (length <= MOST_COUNTED) {
      const i64 own = team.member < length ? list[team.member] : 0;
      int rank = 0;
#pragma unroll 8
      for (int other = 0; other < (team.member < length ? length : 0); ++other) rank += list[other] > own;
      team.sync();
      if (team.member < length) list[rank] = own;
      team.sync();
      return;
    }
    // Each merge starts by mirroring its halves, so all comparisons go one way, and those past the end are skipped.
    for (int half = 1; half < length; half *= 2)
      for (int step = half; step; step /= 2) {
        for (int pair = team.member; pair < length; pair += TEAM) {
          const int low = 2 * pair - (pair & step - 1), high = low ^ (step == half ? 2 * step - 1 : step);
          if (low >= length) break;
          if (high >= length) continue;
          const i64 a = list[low], b = list[high];
          if (a < b) list[low] = b, list[high] = a;
        }
        team.sync();
      }
  }
};

// Of a row that a team holds in registers: the highest standing, which it takes out.
template <class Team, int V, int TURNS> OW_FN i64 take_best(Team& team, Pack<i64, V> (&standings)[TURNS]) {
  Pack<i64, 1> own;
  own.set(0, standings[0][0]);
#pragma unroll
  for (int i = 1; i < TURNS * V; ++i) own.set(0, maximum(own[0], standings[i / V][i % V]));
  const i64 best = team.template reduce<Max>(own);
#pragma unroll
  for (int i = 0; i < TURNS * V; ++i)
    if (place_of(standings[i / V][i % V]) == place_of(best)) standings[i / V].set(i % V, NO_STANDING);
  return best;
}
