// Many queries: a work-group takes a tile of them through the keys, a tile at a time.
//
// The items form a grid of DOWN x ACROSS. Each keeps ROWS queries in registers: their scores for
// four keys, and QUADS x 4 columns of their output. Local memory holds first slices of Q and K,
// then the weights and slices of V, so its size does not depend on the head size.

// Odd pitches spread the rows over the banks.
#define SLICE_PITCH (SLICE_QUADS | 1)
#define WEIGHT_PITCH (ACROSS | 1)
#define VALUE_PITCH (ACROSS * QUADS)

typedef struct {
  __local float4 *tiles;
  __local float *partials;  // [TILE_QUERIES][WEIGHT_PITCH], to reduce along the keys
  __local float *tops, *factors;  // for each query: its maximum, and what rescales its output
  __local const int *zero;
} Workspace;

typedef struct {
  int item, down, across;
} Place;

// The compiler cannot know that this adds 0. Otherwise it would compute every address before the
// loop over the keys, and on Intel's GPUs spill the registers that hold them.
INLINE Place place_in(const Workspace *w) {
  const uint item = get_local_id(0) + *w->zero;
  return (Place){item, item / ACROSS, item % ACROSS};
}

INLINE void multiply_keys(const Task *task, const Workspace *w, int first_key, float4 *products) {
  __local float4 *queries = w->tiles, *keys = w->tiles + TILE_QUERIES * SLICE_PITCH;
  UNROLL for (int r = 0; r < ROWS; r++) products[r] = 0.0f;
  _Pragma("unroll 1") for (int first = 0; first < DEPTH; first += 4 * SLICE_QUADS) {
    barrier(CLK_LOCAL_MEM_FENCE);
    const Place me = place_in(w);
    STAGING for (int at = 0; at < TILE_QUERIES * SLICE_QUADS; at += ITEMS) {
      const int row = (uint)(at + me.item) / SLICE_QUADS, quad = (uint)(at + me.item) % SLICE_QUADS;
      if (TILE_QUERIES * SLICE_QUADS % ITEMS == 0 || row < TILE_QUERIES)
        queries[row * SLICE_PITCH + quad] =
            read_query(task, task->head, task->first_query + row, first + 4 * quad);
    }
    // An item's four keys are neighbours in K, but lie ACROSS rows apart here.
    STAGING for (int at = 0; at < TILE_KEYS * SLICE_QUADS; at += ITEMS) {
      const int row = (uint)(at + me.item) / SLICE_QUADS, quad = (uint)(at + me.item) % SLICE_QUADS;
      const int key = first_key + 4 * (row % ACROSS) + row / ACROSS;
      if (TILE_KEYS * SLICE_QUADS % ITEMS == 0 || row < TILE_KEYS)
        keys[row * SLICE_PITCH + quad] = read_key(task, task->head, key, first + 4 * quad);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    PRODUCT for (int quad = 0; quad < SLICE_QUADS; quad++) {
      float4 k[4];
      UNROLL for (int n = 0; n < 4; n++) k[n] = keys[(me.across + n * ACROSS) * SLICE_PITCH + quad];
      UNROLL for (int r = 0; r < ROWS; r++) {
        const float4 q = queries[(me.down + r * DOWN) * SLICE_PITCH + quad], s = products[r];
        products[r] = (float4)(add_products(s.x, q, k[0]), add_products(s.y, q, k[1]),
                               add_products(s.z, q, k[2]), add_products(s.w, q, k[3]));
      }
    }
  }
}

// Leaves the weights in local memory, and brings the sums and the output to the new maxima.
INLINE void weigh(const Task *task, const Workspace *w, int first_key, float4 *s, float *sums,
                  float4 *output) {
  const Place me = place_in(w);
  const int h = task->head, j = first_key + 4 * me.across;
  // A loop of its own, or the next would be too long for Intel's compiler to unroll.
  UNROLL for (int r = 0; r < ROWS; r++) {
    s[r] *= scale_of(task, h, task->first_query + me.down + r * DOWN);
    s[r] = CAPPED(s[r]);
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    const int row = me.down + r * DOWN, i = task->first_query + row;
    s[r] = (float4)(score_of(task, s[r].x, h, i, j), score_of(task, s[r].y, h, i, j + 1),
                    score_of(task, s[r].z, h, i, j + 2), score_of(task, s[r].w, h, i, j + 3));
    w->partials[row * WEIGHT_PITCH + me.across] = max4(s[r]);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int row = me.item; row < TILE_QUERIES; row += ITEMS) {
    float top = w->tops[row];
    UNROLL for (int n = 0; n < ACROSS; n++) top = fmax(top, w->partials[row * WEIGHT_PITCH + n]);
    w->factors[row] = weight_of(w->tops[row], top);
    w->tops[row] = top;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int r = 0; r < ROWS; r++) {
    const int row = me.down + r * DOWN;
    const float top = w->tops[row], factor = w->factors[row];
    const float4 p = (float4)(weight_of(s[r].x, top), weight_of(s[r].y, top),
                              weight_of(s[r].z, top), weight_of(s[r].w, top));
    w->tiles[row * WEIGHT_PITCH + me.across] = p;
    sums[r] = mad(sums[r], factor, sum4(p));
    UNROLL for (int c = 0; c < QUADS; c++) output[r * QUADS + c] *= factor;
  }
}

INLINE void multiply_values(const Task *task, const Workspace *w, int first_key, float4 *output) {
  __local float4 *weights = w->tiles, *values = w->tiles + TILE_QUERIES * WEIGHT_PITCH;
  _Pragma("unroll 1") for (int first = 0; first < TILE_KEYS; first += SLICE_KEYS) {
    const Place me = place_in(w);
    STAGING for (int at = 0; at < SLICE_KEYS * VALUE_PITCH; at += ITEMS) {
      const int row = (uint)(at + me.item) / VALUE_PITCH, quad = (uint)(at + me.item) % VALUE_PITCH;
      if (SLICE_KEYS * VALUE_PITCH % ITEMS == 0 || row < SLICE_KEYS)
        values[at + me.item] =
            read_value(task, task->head, first_key + first + row, task->first_column + 4 * quad);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    PRODUCT for (int key = 0; key < SLICE_KEYS; key += 4) {
      float4 p[ROWS];
      UNROLL for (int r = 0; r < ROWS; r++)
        p[r] = weights[(me.down + r * DOWN) * WEIGHT_PITCH + (first + key) / 4];
      UNROLL for (int c = 0; c < QUADS; c++) {
        __local const float4 *v = values + key * VALUE_PITCH + c * ACROSS + me.across;
        const float4 v0 = v[0], v1 = v[VALUE_PITCH];
        const float4 v2 = v[2 * VALUE_PITCH], v3 = v[3 * VALUE_PITCH];
        UNROLL for (int r = 0; r < ROWS; r++) {
          float4 x = mad((float4)p[r].x, v0, output[r * QUADS + c]);
          x = mad((float4)p[r].z, v2, mad((float4)p[r].y, v1, x));
          output[r * QUADS + c] = mad((float4)p[r].w, v3, x);
        }
      }
    }
    if (SLICE_KEYS < TILE_KEYS) barrier(CLK_LOCAL_MEM_FENCE);
  }
}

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

INLINE void finish(const Task *task, const Workspace *w, const float *sums, const float4 *output) {
  const Place me = place_in(w);
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int r = 0; r < ROWS; r++)
    w->partials[(me.down + r * DOWN) * WEIGHT_PITCH + me.across] = sums[r];
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int row = me.item; row < TILE_QUERIES; row += ITEMS) {
    float total = weight_of(sink_of(task, task->head, task->first_query + row), w->tops[row]);
    UNROLL for (int n = 0; n < ACROSS; n++) total += w->partials[row * WEIGHT_PITCH + n];
    w->factors[row] = total;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int r = 0; r < ROWS; r++) {
    const int row = me.down + r * DOWN;
    UNROLL for (int c = 0; c < QUADS; c++)
        write_output(task, task->head, task->first_query + row,
                     task->first_column + 4 * (c * ACROSS + me.across),
                     normalised(output[r * QUADS + c], w->factors[row]));
  }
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
