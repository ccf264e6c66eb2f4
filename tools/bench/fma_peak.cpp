// Independent chains of multiply-adds, to measure what a core can do at best.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kChains = 12;

using Vec = float __attribute__((vector_size(4 * kLanes)));

// Returns the number of floating-point operations done.
extern "C" double spin(long steps, float seed, float* sink) {
  Vec sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = Vec{} + seed * i;
  const Vec factor = Vec{} + seed, term = Vec{} + (1 - seed);
  for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + term;
  }
  for (int i = 0; i < kChains; ++i)
    for (int lane = 0; lane < kLanes; ++lane) *sink += sums[i][lane];
  return 2.0 * steps * kChains * kLanes;
}
