// Decides which tiles of keys a tile of queries can do without.
//
// Tiles that look hidden are put off. Once the others have given each row its maximum, those are
// dropped if their weights must underflow, and computed if not.

#define LOOKS_HIDDEN -256.0f
#define UNDERFLOW 104.0f     // exp(-104) is 0 in float32
#define ANY_SCORE 1e30f      // a wider gap needs no look at Q and K

// Each round has a number of its own, so no flag needs clearing and one barrier is enough.
typedef struct {
  __local int *flags;
  int round;
} Vote;

INLINE bool anyone(Vote *vote, bool mine) {
  const int round = ++vote->round;
  if (mine) vote->flags[round & 1] = round;
  barrier(CLK_LOCAL_MEM_FENCE);
  return vote->flags[round & 1] == round;
}

INLINE float group_max(float mine, __local float *scratch) {
  barrier(CLK_LOCAL_MEM_FENCE);
  scratch[get_local_id(0)] = mine;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int n = 0; n < ITEMS; n++) mine = fmax(mine, scratch[n]);
  return mine;
}

INLINE float largest_key_element(const Task *task, __local float *scratch) {
  const int quads = (DEPTH + 3) / 4, across = min(quads, ITEMS), down = ITEMS / across;
  const int item = get_local_id(0);
  float4 largest = 0.0f;
  for (int j = item / across; j < task->keys; j += down)
    for (int quad = item % across; quad < quads; quad += across)
      largest = fmax(largest, fabs(read_key(task, task->head, j, 4 * quad)));
  return group_max(max4(largest), scratch);
}

// `hidden` is the most that the terms make of a score of 0, over this item's keys that were put off.
INLINE bool hidden_keys_matter(const Task *task, float hidden, __local const float *tops,
                               __local float *scratch, Vote *vote) {
  hidden = group_max(hidden, scratch) * 0.999f;  // which allows for rounding in the terms
  const int rows = min(TILE_QUERIES, task->queries - task->first_query);
  bool doubt = false;
  for (int row = get_local_id(0); row < rows; row += ITEMS)
    doubt |= hidden > -INFINITY && !(tops[row] - hidden > ANY_SCORE);
  doubt = anyone(vote, doubt);
  if (doubt) {
    const float key = largest_key_element(task, scratch);
    doubt = false;
    for (int row = get_local_id(0); row < rows; row += ITEMS) {
      const int i = task->first_query + row;
      float4 query = 0.0f;
      for (int d = 0; d < DEPTH; d += 4) query += fabs(read_query(task, task->head, i, d));
      const float bound = fabs(scale_of(task, task->head, i)) * sum4(query) * key;
      doubt |= !(tops[row] - hidden > 1.001f * bound + UNDERFLOW);
    }
    doubt = anyone(vote, doubt);
  }
  return doubt;
}
