// Rounds Q and K to 8-bit integers, for Hopper's first product in the mode int8.
#pragma once

#include "cuda/device/rows.cuh"

namespace fusion_pass::cuda {

// A block takes kKeys rows, and a thread 8 features of some of them.
class Quantiser {
 public:
  // A channel of K often has a large offset, which would coarsen the others. So the keys lose a
  // centre: in each channel, the number nearest to 0 in the range of a few of them.
  INLINE Quantiser(const Arguments& a, const Quantising& q, int batch, int kv_head)
      : a_(a), q_(q), batch_(batch), kv_head_(kv_head), keys_(keys_of(a.problem, batch)) {
    __shared__ float samples[kAtOnce][8 * kLanes], centres[8 * kLanes];
    const Index key = (2 * row(0) + 1) * Index{keys_} / (2 * kAtOnce);
    const Features8 sample = read(q.key, kv_head, key, keys_);
    UNROLL for (int c = 0; c < 8; ++c)
      samples[row(0)][column() + c] = sample[c];
    __syncthreads();
    if (threadIdx.x < 8 * kLanes) {
      float least = INF, most = -INF;
      UNROLL for (const auto& own : samples)
        least = fminf(least, own[threadIdx.x]), most = fmaxf(most, own[threadIdx.x]);
      const float centre = fmaxf(least, fminf(most, 0));
      centres[threadIdx.x] = fabsf(centre) < 0x1p60f ? centre : 0;
    }
    __syncthreads();
    UNROLL for (int c = 0; c < 8; ++c)
      centre_[c] = centres[column() + c];
  }

  INLINE void round_queries(int head, int first) const {
    const Problem& p = a_.problem;
    Features8 pieces[kRounds];
    UNROLL for (int i = 0; i < kRounds; ++i)
      pieces[i] = read(q_.query, head, first + row(i), p.queries);
    UNROLL for (int i = 0; i < kRounds; ++i) {
      float x[8], centre = 0, squares = 0;
      UNROLL for (int c = 0; c < 8; ++c)
        x[c] = pieces[i][c], centre += x[c] * centre_[c], squares += x[c] * x[c];
      const RoundedQuery rounded{step_of(x), sum_across<kLanes>(centre),
                                 sum_across<kLanes>(squares)};
      const Row own{batch_, head, first + row(i)};
      if (own.query >= p.queries) continue;
      write(own.in(q_.rounded_query), x, rounded.step);
      if (!column()) a_.rounded_queries[own.number(p)] = rounded;
    }
  }

  // The keys that one lane of the attention sees share a step, unless that would coarsen one of
  // them much, or one is not finite.
  INLINE void round_keys(int first) const {
    __shared__ float largest[kAtOnce];
    const Problem& p = a_.problem;
    float x[kRounds][8], steps[kRounds], shared = kLeastStep;
    UNROLL for (int i = 0; i < kRounds; ++i) {
      const Features8 piece = read(q_.key, kv_head_, first + row(i), keys_);
      UNROLL for (int c = 0; c < 8; ++c)
        x[i][c] = first + row(i) < keys_ ? piece[c] - centre_[c] : 0;
    }
    UNROLL for (int i = 0; i < kRounds; ++i)
      shared = fmaxf(shared, steps[i] = step_of(x[i]));
    if (!column()) largest[row(0)] = shared;
    __syncthreads();
    UNROLL for (int other = 0; other < kAtOnce; ++other) {
      if (other % 8 / 2 == row(0) % 8 / 2) shared = fmaxf(shared, largest[other]);
    }
    bool even = shared < INF;
    UNROLL for (int i = 0; i < kRounds; ++i)
      even &= first + row(i) >= keys_ || 4 * steps[i] >= shared;
    even = __syncthreads_and(even);
    float* stored = a_.key_steps + (batch_ * p.kv_heads + kv_head_) * a_.grid.key_tiles * kKeys;
    UNROLL for (int i = 0; i < kRounds; ++i) {
      const int key = first + row(i);
      if (!column()) stored[key] = even ? shared : -steps[i];
      if (key < p.keys)
        write(q_.rounded_key.row(batch_, kv_head_, key), x[i], even ? shared : steps[i]);
    }
  }

 private:
  using Features8 = Piece<kOutputType, 8>;
  static constexpr int kLanes = kSlice <= 128 ? 16 : 32, kAtOnce = kConvertThreads / kLanes;
  static constexpr int kRounds = kQuantised ? kKeys / kAtOnce : 1;
  static constexpr float kLeastStep = 0x1p-120f;

  static INLINE int row(int round) { return round * kAtOnce + threadIdx.x / kLanes; }
  static INLINE int column() { return threadIdx.x % kLanes * 8; }

  INLINE Features8 read(const View& view, int head, Index index, Index count) const {
    Features8 piece;
    if (index < count && column() < kHeadSize)
      piece.read(view.row(batch_, head, index) + column() * bytes_of(kOutputType));
    return piece;
  }

  // NaN if a number is, so that the row's scores are. The bits of magnitudes sort NaN last.
  static INLINE float step_of(const float (&x)[8]) {
    Word most = __float_as_uint(127 * kLeastStep);
    UNROLL for (const float own : x)
      most = max(most, __float_as_uint(own) & 0x7fffffff);
    return __uint_as_float(across<kLanes>(most, [](Word a, Word b) { return max(a, b); })) *
           (1.f / 127);
  }

  // Adding 1.5 × 2^23 leaves a rounded number in a float's last bits.
  static INLINE void write(const char* row, const float (&x)[8], float step) {
    const float inverse = __frcp_rn(step);
    const auto pair = [&](int c) {
      return __byte_perm(__float_as_uint(fmaf(x[c], inverse, 0x1.8p23f)),
                         __float_as_uint(fmaf(x[c + 1], inverse, 0x1.8p23f)), 0x40);
    };
    if (column() < kSlice)
      *reinterpret_cast<uint2*>(const_cast<char*>(row) + column()) = {
          __byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)};
  }

  const Arguments& a_;
  const Quantising& q_;
  const int batch_, kv_head_, keys_;
  float centre_[8];
};

// For each KV head, one block for each tile of its keys, and then for those of its queries.
extern "C" __global__ __launch_bounds__(kConvertThreads) void quantise(
    const __grid_constant__ Arguments a, const __grid_constant__ Quantising q) {
  if constexpr (kQuantised) {
    const Problem& p = a.problem;
    const int query_tiles = ceil_div(p.queries, kKeys), group = p.group, kv_heads = p.kv_heads;
    const int tiles = a.grid.key_tiles + group * query_tiles;
    const int head = blockIdx.x / tiles, tile = blockIdx.x % tiles - a.grid.key_tiles;
    await_previous_kernel();
    const Quantiser quantiser(a, q, head / kv_heads, head % kv_heads);
    if (tile < 0) return quantiser.round_keys((tile + a.grid.key_tiles) * kKeys);
    quantiser.round_queries(head % kv_heads * group + tile / query_tiles,
                            tile % query_tiles * kKeys);
  }
}

}  // namespace fusion_pass::cuda
