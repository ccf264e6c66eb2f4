// The steps of prefill.cl, in plain OpenCL C.
//
// The items form a grid of DOWN x ACROSS. Each keeps ROWS queries in registers: their scores for
// four keys, and QUADS x 4 columns of their output. Local memory holds first slices of Q and K,
// then the weights and slices of V, so its size does not depend on the head size.

#define SLICE_PITCH (SLICE_QUADS | 1)
#define VALUE_PITCH (ACROSS * QUADS)

INLINE void begin(const Task *task, const Workspace *w) {}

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
    const int i = task->first_query + row;
    w->tiles[row * WEIGHT_PITCH + me.across] = (float4)(
        with_later_masks(task, p.x, h, i, j), with_later_masks(task, p.y, h, i, j + 1),
        with_later_masks(task, p.z, h, i, j + 2), with_later_masks(task, p.w, h, i, j + 3));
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
