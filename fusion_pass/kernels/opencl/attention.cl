// The kernel: gives each work-group its task. The tile sizes, the layouts and the terms are macros
// that source.py writes, and the files before this one are joined to it in the order given there.

#define AS_PARAMETER(n) __global const INPUT##n##_TYPE *restrict input##n,
#define AS_ASSIGNMENT(n) task.input##n = input##n;

// The most query heads that can share their reads of K and V, and still keep the device busy.
INLINE int heads_together(int shares) {
  const int group = HEADS / max(DIM(INPUT1, KEY_H), DIM(INPUT2, VALUE_H));
  int heads = 1;
  UNROLL for (int n = 2; n <= SHARED_HEADS; n++)
    if (group % n == 0 && BATCH * HEADS * shares / n >= LEAST_GROUPS) heads = n;
  return heads;
}

// Decoding uses no sub-groups, and with 16 lanes it would spill. The preprocessor cannot read the
// size of axis 0.
#if OUTPUT_S == 0
#define MAY_PREFILL 1
#else
#define MAY_PREFILL (DIM(OUTPUT0, OUTPUT_S) > 1)
#endif
#if SUB_GROUPS && !WRITES_SHARES && MAY_PREFILL
#define SUB_GROUP_SIZE __attribute__((intel_reqd_sub_group_size(16)))
#else
#define SUB_GROUP_SIZE
#endif

__kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) SUB_GROUP_SIZE void attention(
    EACH_INPUT(AS_PARAMETER) __global OUTPUT0_TYPE *restrict output) {
  __local float4 memory[LOCAL_MEMORY];
  Task task;
  EACH_INPUT(AS_ASSIGNMENT)
  task.output = output;
  task.queries = input3[4 * 3 + 2];
  task.keys = input3[4 * 3 + 3];

  const int rows = DIM(OUTPUT0, OUTPUT_S), shares = WRITES_SHARES ? rows : 1;
  const bool lone = WRITES_SHARES | (rows == 1), joins = GIVEN_SHARES > 0;
  const int heads = (lone & !joins) ? heads_together(shares) : 1;
  const int columns = 4 * ACROSS * QUADS, parts = (WIDTH + columns - 1) / columns;
  const int tiles = max((task.queries + TILE_QUERIES - 1) / TILE_QUERIES, 1);
  int rest = get_group_id(0);
  task.first_column = rest % parts * columns, rest /= parts;
  task.share = rest % shares, rest /= shares;
  // Late queries go first, as under a causal mask they take the longest.
  task.first_query = (tiles - 1 - rest % tiles) * TILE_QUERIES, rest /= tiles;
  task.head = rest % (HEADS / heads) * heads, rest /= HEADS / heads;
  task.batch = min(rest, BATCH - 1);
  // The launch covers the bucket and every head, so the last work-groups may have nothing to do.
  // They get no keys and no queries, as PoCL miscompiles a return that comes before a barrier.
  if (rest >= BATCH) task.keys = 0, task.first_query = task.queries;
  const int each = (task.keys + shares * ITEMS - 1) / (shares * ITEMS) * ITEMS;
  task.first_key = task.share * each, task.end_key = min(task.first_key + each, task.keys);
  if (joins)
    join_shares(&task);
  else if (lone)
    decode(&task, heads, memory);
  else
    prefill(&task, memory);
}
