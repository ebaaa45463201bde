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

// The same for a lengths tensor, where the whole warp calls together: 32 segments at a step.
template <class T> OW_FN int segment_of_warp(const T* lengths, i64 stride, int count, int limit, int position) {
{% if target.is_cpu %}
  return segment_of<false>(lengths, stride, count, limit, position);
{% else %}
  const int lane = lane_index();
  const u32 bad = u32(limit) + 1;  // ends saturate here
  int found = -1;
  u32 start = 0;
#pragma unroll 2
  for (int first = 0; first < count; first += 32) {
    const i64 length = first + lane < count ? lengths[(first + lane) * stride] : 0;
    u32 end = 0 <= length && length <= limit ? u32(length) : bad;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const u32 before = shuffle(end, maximum(lane - step, 0));
      end = minimum(end + (lane >= step ? before : 0), bad);
    }
    end = minimum(end + start, bad);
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
