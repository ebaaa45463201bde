// Weighs segmented lots ahead of their chain, since it takes a whole warp to find a stack's segment.
template <class Op, class Config> struct ChainWeights {
  using Lots = ChainLots<Op, Config>;
  static constexpr int WARPS = Config::THREADS / 32;
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    wait_for_previous_kernel();
    if (block_index() == 0 && thread_index() == 0) *Lots::counter(args) = 0;
    const u32 stacks = Lots::stacks(args);
    for (u32 stack = block_index() * WARPS + warp_index(); stack < stacks; stack += block_count() * WARPS) {
      const auto rows = Lots::Walk::run_of(args, stack, Lots::height(args));
      const bool is_alone = rows.is_first && u32(rows.last - rows.first) <= Lots::height(args);
      for (u32 gang = lane_index(); gang < Lots::gangs(args); gang += 32)
        Lots::weights(args)[gang * stacks + stack] = rows.first < rows.last ? 2 * Lots::weigh(args, gang, rows) + is_alone : 0;
    }
  }
};
