// Segments that lie end to end. A bad length or offset ends the list, so segments never overlap or pass `limit`.
struct Segment { int index, first, last; };

// The first segment with positions at or after `position`; its index is -1 if there is none.
template <bool OFFSETS, class T> OW_FN Segment segment_from(const T* values, i64 stride, int count, int limit, int position) {
  Segment found{-1, limit, limit};
  i64 first = OFFSETS ? values[0] : 0;
  // No early exit, so that the loads do not wait for each other.
#pragma unroll 8
  for (int index = 0; index < count; ++index) {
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
