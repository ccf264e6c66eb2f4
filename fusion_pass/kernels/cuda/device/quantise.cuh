// Rounds Q and K to 8-bit integers, for Hopper's first product in the mode int8.
#pragma once

#include "cuda/device/rows.cuh"

namespace fusion_pass::cuda {

// A block takes kKeys rows, and a thread 8 features of some of them.
class Quantiser {
 public:
  // Of a query head, or of the KV head's keys if `head` is negative.
  INLINE Quantiser(const Arguments& a, const Quantising& q, int batch, int kv_head, int head,
                   int first)
      : a_(a),
        q_(q),
        batch_(batch),
        kv_head_(kv_head),
        head_(head),
        first_(first),
        keys_(keys_of(a.problem, batch)) {}

  INLINE void run() {
    const Eight sample =
        read(q_.key, kv_head_, (2 * row(0) + 1) * Index{keys_} / (2 * kAtOnce), keys_);
    UNROLL for (int i = 0; i < kRounds; ++i) {
      pieces_[i] = read(head_ < 0 ? q_.key : q_.query, head_ < 0 ? kv_head_ : head_,
                        first_ + row(i), head_ < 0 ? keys_ : a_.problem.queries);
    }
    find_centre(sample);
    head_ < 0 ? round_keys() : round_queries();
  }

 private:
  using Eight = Piece<kOutputType, 8>;
  static constexpr int kLanes = kSlice <= 128 ? 16 : 32, kAtOnce = kConvertThreads / kLanes;
  static constexpr int kRounds = kQuantised ? kKeys / kAtOnce : 1;
  static constexpr float kLeastStep = 0x1p-120f;

  // A channel of K often has a large offset, which would coarsen the others. So the keys lose a
  // centre: in each channel, the number nearest to 0 in the range of a few of them.
  INLINE void find_centre(const Eight& sample) {
    __shared__ float samples[kAtOnce][8 * kLanes], centres[8 * kLanes];
    UNROLL for (int c = 0; c < 8; ++c)
      samples[row(0)][c * kLanes + column() / 8] = sample[c];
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
      centre_[c] = centres[c * kLanes + column() / 8];
  }

  INLINE void round_queries() const {
    const Row first{batch_, head_, first_ + row(0)};
    RoundedQuery* rounded = a_.rounded_queries + first.number(a_.problem);
    const char* to = first.in(q_.rounded_query);
    UNROLL for (int i = 0; i < kRounds; ++i) {
      float x[8], centre = 0;
      UNROLL for (int c = 0; c < 8; ++c)
        x[c] = pieces_[i][c], centre += x[c] * centre_[c];
      const RoundedQuery own{step_of(x), sum_across<kLanes>(centre)};
      if (first_ + row(i) >= int(a_.problem.queries)) continue;
      write(to + i * kAtOnce * kSlice, x, own.step);
      if (!column()) rounded[i * kAtOnce] = own;
    }
  }

  // The keys that one lane of the attention sees share a step, unless that would coarsen one of
  // them much, or one is not finite. A key that the centre would coarsen goes without it, and has a
  // negative step.
  INLINE void round_keys() const {
    __shared__ float largest[kAtOnce];
    const Problem& p = a_.problem;
    float x[8], steps[kRounds], shared = kLeastStep, coarsest = INF;
    const auto key = [&](int i, bool is_centred) -> const float (&)[8] {
      UNROLL for (int c = 0; c < 8; ++c)
        x[c] = pieces_[i][c] - (is_centred && first_ + row(i) < keys_ ? centre_[c] : 0);
      return x;
    };
    UNROLL for (int i = 0; i < kRounds; ++i) {
      const float centred = step_of(key(i, true)), plain = step_of(key(i, false));
      steps[i] = centred > 2 * plain ? -plain : centred;
      shared = fmaxf(shared, steps[i]);
      if (first_ + row(i) < keys_)
        coarsest = fminf(coarsest, steps[i] > 0 ? 4 * fmaxf(centred, plain) : 0);
    }
    if (!column()) largest[row(0)] = shared;
    __syncthreads();
    const int quad_lane = row(0) % 8 / 2;
    UNROLL for (int other = 0; other < kAtOnce; other += 8)
      shared =
          fmaxf(shared, fmaxf(largest[other + 2 * quad_lane], largest[other + 2 * quad_lane + 1]));
    const bool is_even = __syncthreads_and(shared < INF && shared <= coarsest);
    const Index tile = (batch_ * p.kv_heads + kv_head_) * a_.grid.key_tiles + first_ / kKeys;
    if (!column() && row(0) == 2 * quad_lane)
      a_.lane_steps[4 * tile + quad_lane] = is_even ? shared : 0;
    const char* to = q_.rounded_key.row(batch_, kv_head_, first_);
    UNROLL for (int i = 0; i < kRounds; ++i) {
      const float step = is_even ? shared : steps[i];
      if (!column()) a_.key_steps[tile * kKeys + row(i)] = step;
      if (first_ + row(i) < int(p.keys)) write(to + row(i) * kSlice, key(i, step > 0), fabsf(step));
    }
  }

  static INLINE int row(int round) { return round * kAtOnce + threadIdx.x / kLanes; }
  static INLINE int column() { return threadIdx.x % kLanes * 8; }

  INLINE Eight read(const View& view, int head, Index index, Index count) const {
    Eight piece;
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

  static INLINE void write(const char* row, const float (&x)[8], float step) {
    const float inverse = __fdividef(1, step);
    const auto pair = [&](int c) {
      return __byte_perm(__float_as_uint(fmaf(x[c], inverse, kIntegerBase)),
                         __float_as_uint(fmaf(x[c + 1], inverse, kIntegerBase)), 0x40);
    };
    if (column() < kSlice)
      *reinterpret_cast<uint2*>(const_cast<char*>(row) + column()) = {
          __byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)};
  }

  const Arguments& a_;
  const Quantising& q_;
  const int batch_, kv_head_, head_, first_, keys_;
  Eight pieces_[kRounds];
  float centre_[8];
};

// For each KV head, one block for each tile of its keys, and then for those of its queries.
extern "C" __global__ __launch_bounds__(
    kConvertThreads,
    kOutputType == Type::f32 ? 2 : 3) void quantise(const __grid_constant__ Arguments a,
                                                    const __grid_constant__ Quantising q) {
  if constexpr (kQuantised) {
    const Problem& p = a.problem;
    const int query_tiles = ceil_div(p.queries, kKeys), group = p.group, kv_heads = p.kv_heads;
    const int tiles = a.grid.key_tiles + group * query_tiles;
    const int head = blockIdx.x / tiles, tile = blockIdx.x % tiles - a.grid.key_tiles;
    const int kv_head = head % kv_heads;
    await_previous_kernel();
    Quantiser(a, q, head / kv_heads, kv_head, tile < 0 ? -1 : kv_head * group + tile / query_tiles,
              (tile < 0 ? tile + a.grid.key_tiles : tile % query_tiles) * kKeys)
        .run();
  }
}

}  // namespace fusion_pass::cuda
