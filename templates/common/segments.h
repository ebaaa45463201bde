// Segments that lie end to end. A bad length or offset ends the list, so segments never overlap or pass `limit`.
struct Segment { int index, first, last; };

// The first segment with positions at or after `position`; its index is -1 if there is none.
template <bool OFFSETS, class T> OW_FN Segment segment_from(const T* values, i64 stride, int count, int limit,
    int position) {
  Segment found{-1, limit, limit};
  i64 first = OFFSETS ? values[0] : 0;
{% if target.is_cpu %}
  for (int index = 0; index < count && found.index < 0; ++index) {
{% else %}
#pragma unroll 4
  for (int index = 0; index < count; ++index) {  // with no early exit, the loads do not wait for each other
{% endif %}
    const i64 value = values[(index + OFFSETS) * stride], room = limit - first;
    const bool fits = first >= 0 && (OFFSETS ? first <= value && value <= limit : 0 <= value && value <= room);
    const i64 last = !fits ? -1 : OFFSETS ? value : first + value;
    if (found.index < 0 && last > position && last > first && fits) found = {index, int(first), int(last)};
    first = last;
  }
  return found;
}
template <bool OFFSETS, class T> OW_FN int segment_of(const T* values, i64 stride, int count, int limit, int position) {
  const Segment found = segment_from<OFFSETS>(values, stride, count, limit, position);
  return found.first <= position ? found.index : -1;
}

{% if not target.is_cpu %}
// Where each lane's segment ends, if the warp's segments have these lengths and begin at `start`. Ends saturate at `bad`.
OW_FN u32 end_of_own(i64 length, u32 start, u32 bad) {
  u32 end = 0 <= length && length < bad ? u32(length) : bad;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const u32 before = shuffle(end, maximum(lane_index() - step, 0));
    end = minimum(end + (lane_index() >= step ? before : 0), bad);
  }
  return minimum(end + start, bad);
}
{% endif %}

// The same for a lengths tensor, where the whole warp calls together: 32 segments at a step.
template <class T> OW_FN int segment_of_warp(const T* lengths, i64 stride, int count, int limit, int position) {
{% if target.is_cpu %}
  return segment_of<false>(lengths, stride, count, limit, position);
{% else %}
  const int lane = lane_index();
  const u32 bad = u32(limit) + 1;
  int found = -1;
  u32 start = 0;
#pragma unroll 2
  for (int first = 0; first < count; first += 32) {
    const u32 end = end_of_own(first + lane < count ? lengths[(first + lane) * stride] : 0, start, bad);
    int index = 0;
#pragma unroll
    for (int step = 16; step; step /= 2) index += shuffle(end, index + step - 1) <= u32(position) ? step : 0;
    const u32 own_end = shuffle(end, index);
    if (start <= u32(position) && u32(position) < own_end && own_end != bad) found = first + index;
    start = shuffle(end, 31);
  }
  return found;
{% endif %}
}

// The first segment for which test(index, last) holds; its index is -1 if there is none. The whole warp calls together.
template <bool OFFSETS, class T, class Test> OW_FN Segment first_segment_where(const T* values, i64 stride, int count, int limit, Test test) {
  constexpr int LANES = {{ 1 if target.is_cpu else 32 }};
  const u32 bad = u32(limit) + 1;
  auto checked = [&](i64 value) { return 0 <= value && value <= limit ? u32(value) : bad; };
  Segment found{-1, 0, 0};
  bool has_ended = false;
  u32 start = OFFSETS ? checked(values[0]) : 0;
{% if target.is_cpu %}
  for (int base = 0; base < count && !has_ended; ++base) {
    const u32 value = checked(values[(base + OFFSETS) * stride]), first = start, last = OFFSETS ? value : minimum(first + value, bad);
{% else %}
#pragma unroll {{ 4 if target.has_tensor_cores else 1 }}
  for (int base = 0; base < count; base += LANES) {  // with no early exit, the loads do not wait for each other
    const i64 value = base + lane_index() < count ? values[(base + lane_index() + OFFSETS) * stride] : -1;
    const u32 last = OFFSETS ? checked(value) : end_of_own(value, start, bad), before = shuffle(last, maximum(lane_index() - 1, 0));
    const u32 first = lane_index() ? before : start;
{% endif %}
    const bool is_bad = last == bad || last < first;
    if (const u32 ends = lanes_where(is_bad || test(base + lane_index(), last)); ends && !has_ended) {
      const int lane = lowest_bit(ends);
      found = {shuffle(is_bad ? -1 : base + lane_index(), lane), int(shuffle(first, lane)), int(shuffle(last, lane))};
      has_ended = true;
    }
    start = shuffle(last, LANES - 1);
  }
  return found;
}
