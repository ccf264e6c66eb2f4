// From a product of Q and K to a weight. h is the head, i the query and j the key.

#define FAR (1 << 30)  // an offset beyond every sequence, that still leaves room in an int

INLINE float max4(float4 x) { return fmax(fmax(x.x, x.y), fmax(x.z, x.w)); }
INLINE float sum4(float4 x) { return (x.x + x.y) + (x.z + x.w); }

INLINE float add_products(float total, float4 a, float4 b) {
  return mad(a.w, b.w, mad(a.z, b.z, mad(a.y, b.y, mad(a.x, b.x, total))));
}

#define ADDED(fill, keep, gain) s += (keep) ? (gain) : (fill);
#define REPLACED(fill, keep, gain) s = (keep) ? s + (gain) : (fill);
#define FLOORED(fill, keep, gain) s = s < (fill) ? (fill) : s;
#define ZEROED(fill, keep, gain) s = (keep) ? s : 0.0f;
#define AS_STEP(action, fill, from_end, offset, keep, gain)                          \
  {                                                                                  \
    const int distance = j - i - (from_end) * (task->keys - task->queries) -         \
                         clamp((int)(offset), -FAR, FAR);                            \
    (void)distance;                                                                  \
    action(fill, keep, gain)                                                         \
  }

// This never falls as s grows, and never grows faster than s. Skipping relies on both.
INLINE float with_terms(const Task *task, float s, int h, int i, int j) {
  EACH_TERM(AS_STEP)
  return s;
}

// s is a weight here.
INLINE float with_later_masks(const Task *task, float s, int h, int i, int j) {
  EACH_LATER_MASK(AS_STEP)
  return s;
}

INLINE float scale_of(const Task *task, int h, int i) {
  const int j = 0;
  (void)j;
  return SCALE * SCALES;
}

INLINE float sink_of(const Task *task, int h, int i) {
  const int j = 0;
  (void)j;
  return SINKS;
}

// s is a scaled product, for a float or a float4.
#define CAPPED(s) (SOFTCAP > 0.0f ? SOFTCAP * tanh((s) * (1.0f / SOFTCAP)) : (s))

INLINE float score_of(const Task *task, float s, int h, int i, int j) {
  s = with_terms(task, s, h, i, j);
  return j < task->keys ? s : -INFINITY;
}

// exp(s - top). The difference comes first, as a fill times log2(e) would overflow.
INLINE float weight_of(float s, float top) {
  const float power = (s - (top == -INFINITY ? 0.0f : top)) * M_LOG2E_F;
  return FAST_EXPONENTIAL ? native_exp2(power) : exp2(power);
}

INLINE float4 normalised(float4 x, float total) {
  const bool blank = NAN_GUARD ? !(total > 0.0f) : total == 0.0f;
  return blank ? (float4)0.0f : x / total;
}
