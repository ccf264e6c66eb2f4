// The steps of prefill.cl, with Intel's sub-groups and block reads.
//
// A tile has 16 queries, one for each lane. A sub-group reads 16 features of a key or a value with
// one instruction, and every lane then takes each of them from the lane that holds it. So K and V
// never pass through local memory, which holds Q and the weights, with the queries side by side.
// Each of the DOWN sub-groups scores its part of the tile's keys, and keeps 16 output columns.

#define LANE ((int)get_sub_group_local_id())
// After a broadcast the compiler knows that all lanes have one value, and keeps each address once.
// workspace.cl explains the zero.
#define GROUP sub_group_broadcast((int)get_sub_group_id() + *w->zero, 0)
#define OWN_KEYS (TILE_KEYS / DOWN)
#define KEYS_AT_ONCE 8  // more would not fit the registers
#define WEIGHTS(w) ((__local float *)(w)->tiles + LANE)
#define QUERIES(w) (WEIGHTS(w) + 16 * TILE_KEYS)

#define BLOCK_float(p) as_float(intel_sub_group_block_read((__global const uint *)(p)))
#define BLOCK_half(p) widened(intel_sub_group_block_read_us((__global const ushort *)(p)))

INLINE float widened(ushort bits) { return vload_half(0, (const half *)&bits); }

// Gives each lane one of 16 features from d on, or 0 past the last.
#define BLOCK(T, row, d)                                                          \
  (ALIGNED(T) && (DIM(T, 3) % 16 == 0 ? d < DIM(T, 3) : d + 16 <= DIM(T, 3))      \
       ? JOIN(BLOCK_, T##_TYPE)(row + d)                                          \
   : !(ALIGNED(T) && DIM(T, 3) % 16 == 0) && d + LANE < DIM(T, 3)                 \
       ? JOIN(LOAD_, T##_TYPE)(row, d + LANE)                                     \
       : 0.0f)
#define FROM_LANES(x, n)                                                      \
  (float4)(sub_group_broadcast(x, n), sub_group_broadcast(x, n + 1),          \
           sub_group_broadcast(x, n + 2), sub_group_broadcast(x, n + 3))

INLINE void begin(const Task *task, const Workspace *w) {
  for (int d = 4 * get_sub_group_id(); d < 4 * SLICE_QUADS; d += 4 * DOWN) {
    const float4 q = read_query(task, task->head, task->first_query + LANE, d);
    __local float *to = QUERIES(w) + 16 * d;
    to[0] = q.x, to[16] = q.y, to[32] = q.z, to[48] = q.w;
  }
}

// The products go to local memory, so the last argument is not needed.
INLINE void multiply_keys(const Task *task, const Workspace *w, int first_key, float4 *unused) {
  barrier(CLK_LOCAL_MEM_FENCE);
  const int first = OWN_KEYS * GROUP;
  _Pragma("unroll 1") for (int key = first; key < first + OWN_KEYS; key += KEYS_AT_ONCE) {
    float products[KEYS_AT_ONCE] = {0.0f};
    _Pragma("unroll 1") for (int d = 0; d < DEPTH; d += 16) {
      float k[KEYS_AT_ONCE];
      UNROLL for (int n = 0; n < KEYS_AT_ONCE; n++)
        k[n] = BLOCK(INPUT1, read_key_row(task, task->head, first_key + key + n), d);
      UNROLL for (int feature = 0; feature < 16; feature++) {
        const float q = QUERIES(w)[16 * (d + feature)];
        UNROLL for (int n = 0; n < KEYS_AT_ONCE; n++)
          products[n] = mad(sub_group_broadcast(k[n], feature), q, products[n]);
      }
    }
    UNROLL for (int n = 0; n < KEYS_AT_ONCE; n++) WEIGHTS(w)[16 * (key + n)] = products[n];
  }
}

INLINE void weigh(const Task *task, const Workspace *w, int first_key, float4 *unused, float *sums,
                  float4 *output) {
  const int h = task->head, i = task->first_query + LANE, first = OWN_KEYS * GROUP;
  const float before = w->tops[LANE], scale = scale_of(task, h, i);
  float top = before;
  _Pragma("unroll 1") for (int key = first; key < first + OWN_KEYS; key++) {
    const float s = score_of(task, CAPPED(WEIGHTS(w)[16 * key] * scale), h, i, first_key + key);
    WEIGHTS(w)[16 * key] = s;
    top = fmax(top, s);
  }
  w->partials[16 * GROUP + LANE] = top;
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int n = 0; n < DOWN; n++) top = fmax(top, w->partials[16 * n + LANE]);
  if (first == 0) w->tops[LANE] = top;
  const float factor = weight_of(before, top);
  sums[0] *= factor;
  UNROLL for (int c = 0; c < 4; c++) output[c] *= factor;
  _Pragma("unroll 1") for (int key = first; key < first + OWN_KEYS; key++) {
    const float p = weight_of(WEIGHTS(w)[16 * key], top);
    sums[0] += p;
    WEIGHTS(w)[16 * key] = with_later_masks(task, p, h, i, first_key + key);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void multiply_values(const Task *task, const Workspace *w, int first_key, float4 *output) {
  const int d = task->first_column + 16 * GROUP;
  _Pragma("unroll 4") for (int key = 0; key < TILE_KEYS; key++) {
    const float4 p = WEIGHTS(w)[16 * key];
    const float v = BLOCK(INPUT2, read_value_row(task, task->head, first_key + key), d);
    UNROLL for (int c = 0; c < 4; c++) output[c] = mad(FROM_LANES(v, 4 * c), p, output[c]);
  }
}

INLINE void finish(const Task *task, const Workspace *w, const float *sums, const float4 *output) {
  const int i = task->first_query + LANE, first = task->first_column + 16 * GROUP;
  barrier(CLK_LOCAL_MEM_FENCE);
  w->partials[16 * GROUP + LANE] = sums[0];
  barrier(CLK_LOCAL_MEM_FENCE);
  float total = weight_of(sink_of(task, task->head, i), w->tops[LANE]);
  UNROLL for (int n = 0; n < DOWN; n++) total += w->partials[16 * n + LANE];
  UNROLL for (int c = 0; c < 4; c++)
    write_output(task, task->head, i, first + 4 * c, normalised(output[c], total));
}
