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
      sort(team, CAPACITY);
      floor = shared.list[wanted - 1];
      if (team.member == 0) shared.count = wanted;
      team.sync();
    }
  }
  template <class Team> OW_FN void finish(Team& team) { sort(team, count); }
  OW_FN i64 operator[](int rank) const { return rank < count ? shared.list[rank] : NO_STANDING; }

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
