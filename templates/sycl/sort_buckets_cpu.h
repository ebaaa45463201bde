// A stable counting sort of each batch point's items by a key in [0, capacity], in one work-item.
template <class Op, class Config> struct SortBucketsCpu {
  struct Shared {};

  OW_FN static void run(const Args& args, Shared&) {
    const volatile int hidden = Op::capacity(args);  // as a large constant, it costs Intel's driver half a minute
    const int count = Op::items(args), capacity = hidden;
    for (int batch = block_index(); batch < Op::batches(args); batch += block_count()) {
      int *const order = Op::order(args) + i64(batch) * count, *const keys = Op::spare(args) + i64(batch) * count;
      int* const starts = Op::starts(args) + i64(batch) * (capacity + 1);
      for (int key = 0; key <= capacity; ++key) starts[key] = 0;
      for (int item = 0; item < count; ++item) ++starts[keys[item] = Op::key(args, batch, item)];
      for (int key = 0; key < capacity; ++key) starts[key + 1] += starts[key];
      for (int item = count - 1; item >= 0; --item) order[--starts[keys[item]]] = item;
    }
  }
};
