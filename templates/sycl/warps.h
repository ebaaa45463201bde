{% if target.is_cpu %}
// Work-items share nothing here, so each is a warp and a team of its own. That spares the slowest headers.
OW_FN int lane_index() { return 0; }
OW_FN int warp_index() { return 0; }
OW_FN void barrier() {}
OW_FN void warp_barrier() {}
template <class T> OW_FN T shuffle(T value, int) { return value; }
OW_FN u32 lanes_where(bool vote) { return vote; }
{% elif target.emulates_warps %}
// Warps emulated through local memory, to test the GPU forms on a CPU. Intel's CPU driver gives a kernel sub-groups of
// one, whatever it asks for, if it fails to vectorise it. All warps of a block must make the same calls here.
OW_FN int lane_index() { return thread_index() % 32; }
OW_FN int warp_index() { return thread_index() / 32; }
OW_FN void warp_barrier() { barrier(); }
struct alignas(16) Mailbox { char bytes[16]; };
static syclex::work_group_static<Mailbox[512]> mailboxes;
template <class T, class Read> OW_FN auto exchange(T value, Read read) {
  *reinterpret_cast<T*>(&mailboxes[thread_index()]) = value;
  barrier();
  const auto result = read([](int lane) { return *reinterpret_cast<T*>(&mailboxes[warp_index() * 32 + lane]); });
  barrier();
  return result;
}
template <class T> OW_FN T shuffle(T value, int lane) {
  return exchange(value, [=](auto of) { return of(lane); });
}
OW_FN u32 lanes_with(int value) {
  return exchange(value, [=](auto of) {
    u32 lanes = 0;
    for (int lane = 0; lane < 32; ++lane) lanes |= u32(of(lane) == value) << lane;
    return lanes;
  });
}
OW_FN u32 lanes_where(bool vote) { return lanes_with(vote) ^ (vote ? 0u : ~0u); }
{% else %}
// A warp is a sub-group of 32.
OW_FN int lane_index() { return this_item().get_sub_group().get_local_linear_id(); }
OW_FN int warp_index() { return this_item().get_sub_group().get_group_linear_id(); }
OW_FN void warp_barrier() { sycl::group_barrier(this_item().get_sub_group()); }
template <class T> OW_FN T shuffle(T value, int lane) {
  return sycl::select_from_group(this_item().get_sub_group(), value, lane);
}
OW_FN u32 lanes_with(int value) {
  u32 lanes = 0;
#pragma nounroll
  for (int lane = 0; lane < 32; ++lane) lanes |= u32(shuffle(value, lane) == value) << lane;
  return lanes;
}
OW_FN u32 lanes_where(bool vote) {
  return sycl::reduce_over_group(this_item().get_sub_group(), u32(vote) << lane_index(), sycl::plus<u32>());
}
{% endif %}
