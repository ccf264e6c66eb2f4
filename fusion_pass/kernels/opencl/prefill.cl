// Many queries: a work-group takes a tile of them through the keys, a tile at a time. The steps are
// those of portable.cl or of sub_groups.cl.

// The most that the terms make of a score of 0, in this item's part of a tile. A NaN counts as 0.
INLINE float best_case(const Task *task, const Workspace *w, int first_key) {
  const Place me = place_in(w);
  float best = -INFINITY;
  STAGING for (int r = 0; r < ROWS; r++) {
    const int i = min(task->first_query + me.down + r * DOWN, task->queries - 1);
    UNROLL for (int n = 0; n < 4; n++) {
      const int j = min(first_key + 4 * me.across + n, task->keys - 1);
      best = fmax(best, fmin(with_terms(task, 0.0f, task->head, i, j), 0.0f));
    }
  }
  return best;
}

INLINE void prefill(const Task *task, __local float4 *memory) {
  const int item = get_local_id(0);
  Workspace w;
  w.tiles = memory;
  w.partials = (__local float *)(memory + TILE_MEMORY);
  w.tops = w.partials + TILE_QUERIES * WEIGHT_PITCH;
  w.factors = w.tops + TILE_QUERIES;
  Vote vote = {(__local int *)(w.factors + TILE_QUERIES), 0};
  w.zero = vote.flags + 2;

  if (item == 0) vote.flags[0] = vote.flags[1] = vote.flags[2] = 0;
  for (int row = item; row < TILE_QUERIES; row += ITEMS)
    w.tops[row] = sink_of(task, task->head, task->first_query + row);
  begin(task, &w);
  barrier(CLK_LOCAL_MEM_FENCE);
  float4 scores[ROWS], output[ROWS * QUADS];
  float sums[ROWS], hidden = -INFINITY;
  UNROLL for (int r = 0; r < ROWS; r++) sums[r] = 0.0f;
  UNROLL for (int n = 0; n < ROWS * QUADS; n++) output[n] = 0.0f;

  bool second_pass = false;
  do {
    for (int first_key = 0; first_key < task->keys; first_key += TILE_KEYS) {
      const float best = HAS_TERMS ? best_case(task, &w, first_key) : 0.0f;
      const bool visible = !HAS_TERMS || anyone(&vote, best > LOOKS_HIDDEN);
      hidden = visible ? hidden : fmax(hidden, best);
      if (visible != second_pass) {
        multiply_keys(task, &w, first_key, scores);
        weigh(task, &w, first_key, scores, sums, output);
        multiply_values(task, &w, first_key, output);
      }
    }
    second_pass = HAS_TERMS && !second_pass &&
                  hidden_keys_matter(task, hidden, w.tops, (__local float *)memory, &vote);
  } while (second_pass);
  finish(task, &w, sums, output);
}
