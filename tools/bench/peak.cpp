// Loops that measure what a core can do at best.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kChains = 12;

using Vec = float __attribute__((vector_size(4 * kLanes)));

// Independent chains of multiply-adds. Returns the number of floating-point operations done.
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

// Reads a buffer as so many sequential streams, which start in different sets of the cache.
extern "C" void scan(const float* data, long count, long streams, float* sink) {
  const long run = count / streams - 272;
  Vec sums[4] = {};
  for (long i = 0; i + 4 * kLanes <= run; i += 4 * kLanes) {
    for (long stream = 0; stream < streams; ++stream) {
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) {
        Vec x;
        __builtin_memcpy(&x, data + stream * run + i + v * kLanes, sizeof x);
        sums[v] += x;
      }
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) *sink += (sums[0] + sums[1] + sums[2] + sums[3])[lane];
}
