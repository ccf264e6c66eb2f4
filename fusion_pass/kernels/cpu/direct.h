// The short way from bf16 operands to weights, for keys that no term touches.
//
// Any origin near a row's maximum gives the same softmax. So the maximum that is already known
// serves, and scores become weights while they are still in registers.
#pragma once

#include "cpu/softmax.h"

namespace fusion_pass::cpu {
namespace {

constexpr int kDirectKeys = 8;  // the most in one micro-kernel; so many are read past the last key
// The most that a tile's weights may add up to. Times values below 2^65, which pack_row_pairs
// checks for, that leaves the output far from overflow.
constexpr float kDirectWeight = 0x1p40f;

// As wide_scores and weigh with pairs, but it leaves `running.max` alone. It stops where weights
// grow too large or NaN, and returns how many keys it has weighed: all, or an even number.
template <int V>
__attribute__((noinline)) Index weigh_directly(const float* keys, Index key_stride, Index count,
                                               Index depth, const float* queries,
                                               const float* scales, Running& running,
                                               float* weights, Prefetcher& prefetcher) {
  constexpr int M = V > 2 ? 4 : kDirectKeys;
  Vec factor[V], shift[V], total[V];
  UNROLL for (int v = 0; v < V; ++v) {
    const Vec origin = load(running.max + v * kLanes);
    if (any(~(abs(origin) < 1024.f))) return 0;  // the shift would be too coarse
    factor[v] = load(scales + v * kLanes) * kLog2e;
    if (any(abs(factor[v]) == kInfinity)) return 0;
    shift[v] = origin * -kLog2e;
    total[v] = Vec{};
  }
  Index at = 0;
  for (; at < count; at += M) {
    prefetcher.step();
    Vec w[V][M];
    micro_kernel<M, V, true>(keys + at * key_stride, key_stride, 1, queries, depth,
                             [&](int m, int v, Vec sum) { w[v][m] = sum * factor[v] + shift[v]; });
    if (__builtin_expect(at + M > count, 0)) {
      UNROLL for (int m = 1; m < M; ++m) {
        UNROLL for (int v = 0; v < V; ++v)
          w[v][m] = at + m < count ? w[v][m] : splat(-200);  // weighs 0
      }
    }
    Vec sums[V], all = -Vec{};
    UNROLL for (int v = 0; v < V; ++v) {
      exp2_each(w[v]);
      sums[v] = total[v];
      UNROLL for (int m = 0; m < M; m += 2) {
        const Vec pair = pair_lanes(w[v][m], w[v][m + 1]);
        store(weights + (at / 2 + m / 2) * kStripLanes + v * kLanes, pair);
        sums[v] = add_pair(sums[v], pair);
      }
      all += sums[v];
    }
    if (any(~(all < kDirectWeight))) break;
    UNROLL for (int v = 0; v < V; ++v)
      total[v] = sums[v];
  }
  UNROLL for (int v = 0; v < V; ++v)
    store(running.sum + v * kLanes, load(running.sum + v * kLanes) + total[v]);
  return smaller(at, count);
}

}  // namespace
}  // namespace fusion_pass::cpu
