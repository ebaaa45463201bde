// `gather` for a CPU: a work-item takes a run of points, and keeps TURNS vectors of each one's sums in registers.
template <class Op, class Config> struct GatherCpu {
  static constexpr int TURNS = Config::TURNS;
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    const i64 chunks = Op::chunks(args), tasks = Op::points(args) * chunks;
    for (i64 task = tasks * block_index() / block_count(); task < tasks * (block_index() + 1) / block_count(); ++task) {
      const auto point = Op::point(args, task / chunks);
      if (!point.live) continue;
      const int place = task % chunks * TURNS * 16;
      Pack<float, 16> sums[TURNS] = {};
      for (int list = 0; list < point.lists; ++list)
        for (int at = 0, length = Op::length(args, point, list); at < length; ++at)
          if (const auto item = Op::item(args, point, list, at); item.live)
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn) sums[turn].lanes += item.weight * Op::value(args, point, item, place + 16 * turn).lanes;
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) Op::finish(args, point, place + 16 * turn, sums[turn]);
    }
  }
};
