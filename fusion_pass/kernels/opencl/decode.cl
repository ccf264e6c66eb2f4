// One query: a work-group reads a KV head once, for up to SHARED_HEADS of its query heads.
//
// K and V come straight from global memory, ITEMS keys at a time. Each of the DOWN rows of items
// runs a softmax of its own over its part of the keys, and the parts are merged at the end.

#define LANES (ITEMS < 4 ? ITEMS : 4)  // items that read one key together

// Leaves the scores of ITEMS keys in `scores`, as [head][key].
INLINE void score_keys(const Task *task, int heads, int first_key, __local float *partials,
                       __local float *scores) {
  const int item = get_local_id(0), slots = ITEMS / LANES;
  float products[SHARED_HEADS][LANES] = {{0.0f}};
  PRODUCT for (int first = 0; first < DEPTH; first += 4 * LANES) {
    const int d = first + 4 * (item % LANES);
    float4 k[LANES];
    UNROLL for (int n = 0; n < LANES; n++)
      k[n] = read_key(task, task->head, first_key + n * slots + item / LANES, d);
    UNROLL for (int h = 0; h < SHARED_HEADS; h++) if (h < heads) {
      const float4 q = read_query(task, task->head + h, 0, d);
      UNROLL for (int n = 0; n < LANES; n++) products[h][n] = add_products(products[h][n], q, k[n]);
    }
  }
  UNROLL for (int h = 0; h < SHARED_HEADS; h++) if (h < heads)
    UNROLL for (int n = 0; n < LANES; n++) partials[(h * LANES + n) * ITEMS + item] = products[h][n];
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int h = 0; h < SHARED_HEADS; h++) if (h < heads) {
    float product = 0.0f;
    UNROLL for (int n = 0; n < LANES; n++) product += partials[(h * ITEMS + item) * LANES + n];
    product *= scale_of(task, task->head + h, 0);
    scores[h * ITEMS + item] = score_of(task, CAPPED(product), task->head + h, 0, first_key + item);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// Joins the parts of one head, and writes its output.
INLINE void merge(const Task *task, int head, float top, float sum, const float4 *output,
                  __local float4 *memory) {
  const int item = get_local_id(0);
  __local float *tops = (__local float *)(memory + ITEMS * QUADS), *sums = tops + DOWN;
  UNROLL for (int c = 0; c < QUADS; c++) memory[c * ITEMS + item] = output[c];
  if (item % ACROSS == 0) tops[item / ACROSS] = top, sums[item / ACROSS] = sum;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int quad = item; quad < ACROSS * QUADS; quad += ITEMS) {
    const float sink = WRITES_SHARES ? -INFINITY : sink_of(task, head, 0);
    top = sink;
    for (int n = 0; n < DOWN; n++) top = fmax(top, tops[n]);
    float total = weight_of(sink, top);
    float4 x = 0.0f;
    for (int n = 0; n < DOWN; n++) {
      const float factor = weight_of(tops[n], top);
      total += factor * sums[n];
      x += factor * memory[quad / ACROSS * ITEMS + n * ACROSS + quad % ACROSS];
    }
    const int d = task->first_column + 4 * quad;
    if (WRITES_SHARES)
      write_share(task, head, d, x, top, total);
    else
      write_output(task, head, task->first_query, d, normalised(x, total));
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void decode(const Task *task, int heads, __local float4 *memory) {
  __local float *partials = (__local float *)memory;
  __local float *scores = partials + SHARED_HEADS * LANES * ITEMS;
  const int across = get_local_id(0) % ACROSS, part = get_local_id(0) - across;
  float tops[SHARED_HEADS], sums[SHARED_HEADS];
  float4 output[SHARED_HEADS][QUADS];
  UNROLL for (int h = 0; h < SHARED_HEADS; h++) {
    tops[h] = -INFINITY, sums[h] = 0.0f;
    UNROLL for (int c = 0; c < QUADS; c++) output[h][c] = 0.0f;
  }
  for (int first_key = task->first_key; first_key < task->end_key; first_key += ITEMS) {
    score_keys(task, heads, first_key, partials, scores);
    UNROLL for (int h = 0; h < SHARED_HEADS; h++) if (h < heads) {
      float top = tops[h];
      STAGING for (int n = 0; n < ACROSS; n++) top = fmax(top, scores[h * ITEMS + part + n]);
      const float factor = weight_of(tops[h], top);
      tops[h] = top, sums[h] *= factor;
      UNROLL for (int c = 0; c < QUADS; c++) output[h][c] *= factor;
    }
    STAGING for (int n = 0; n < ACROSS; n++) {
      float4 v[QUADS];
      UNROLL for (int c = 0; c < QUADS; c++)
        v[c] = read_value(task, task->head, first_key + part + n,
                          task->first_column + 4 * (c * ACROSS + across));
      UNROLL for (int h = 0; h < SHARED_HEADS; h++) if (h < heads) {
        const float p = weight_of(scores[h * ITEMS + part + n], tops[h]);
        sums[h] += p;
        const float kept = with_later_masks(task, p, task->head + h, 0, first_key + part + n);
        UNROLL for (int c = 0; c < QUADS; c++) output[h][c] = mad((float4)kept, v[c], output[h][c]);
      }
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int h = 0; h < SHARED_HEADS; h++)
    if (h < heads) merge(task, task->head + h, tops[h], sums[h], output[h], memory);
}
