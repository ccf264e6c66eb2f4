// The local memory of a work-group that takes many queries.

// An odd pitch spreads the rows over the banks.
#define WEIGHT_PITCH (ACROSS | 1)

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
