// Decoding over many keys takes two launches. The first gives each work-group a share of the keys,
// and the second joins what they found.
//
// The shares are float32 [batch, heads, shares, WIDTH + 2]: an output that is still to be divided,
// the largest score, and the sum of the weights. There are none if the keys are not split.

INLINE ulong share_at(const Task *task, int head, int share, int shares) {
  return (((ulong)task->batch * HEADS + head) * shares + share) * (WIDTH + 2);
}

INLINE void write_share(const Task *task, int head, int d, float4 x, float top, float total) {
  if (task->first_query >= task->queries) return;
  __global float *p =
      (__global float *)task->output + share_at(task, head, task->share, DIM(OUTPUT0, 2));
  const float parts[4] = {x.x, x.y, x.z, x.w};
  UNROLL for (int n = 0; n < 4; n++) if (d + n < WIDTH) p[d + n] = parts[n];
  if (d == 0) p[WIDTH] = top, p[WIDTH + 1] = total;
}

INLINE void join_shares(const Task *task) {
  __global const float *first = SHARES + share_at(task, task->head, 0, GIVEN_SHARES);
  for (int quad = get_local_id(0); quad < ACROSS * QUADS; quad += ITEMS) {
    const int d = task->first_column + 4 * quad;
    const int4 at = min(d + (int4)(0, 1, 2, 3), WIDTH);
    const float sink = sink_of(task, task->head, 0);
    float top = sink;
    PRODUCT for (int n = 0; n < GIVEN_SHARES; n++) top = fmax(top, first[n * (WIDTH + 2) + WIDTH]);
    float total = weight_of(sink, top);
    float4 x = 0.0f;
    PRODUCT for (int n = 0; n < GIVEN_SHARES; n++) {
      __global const float *p = first + n * (WIDTH + 2);
      const float factor = weight_of(p[WIDTH], top);
      total += factor * p[WIDTH + 1];
      x += factor * (float4)(p[at.x], p[at.y], p[at.z], p[at.w]);
    }
    write_output(task, task->head, task->first_query, d, normalised(x, total));
  }
}
