// The short way from Q and K to weights, for keys that no term touches.
//
// Any origin near a row's maximum gives the same softmax. So the maximum that is already known
// serves, and scores become weights while they are still in registers.
#pragma once

#include "cpu/softmax.h"

namespace fusion_pass::cpu {
namespace {

// The most that a tile's weights may add up to. Times values below 2^65, which the tile checks
// for, that leaves the output far from overflow.
constexpr float kDirectWeight = 0x1p40f;

// As wide_scores and weigh, but a row keeps its `running.max`, or takes the first score if it has
// none. It stops where weights grow too large or NaN, and returns how many keys it has weighed:
// all, or an even number.
template <int V, Products P, bool Precise>
__attribute__((noinline)) Index weigh_directly(const Keys keys, Index count, const Queries queries,
                                               Running& running, float* weights, Weighed& result,
                                               Prefetcher& prefetcher) {
  constexpr int M = kRegisters < 32 ? kMicroRows : V > 2 ? 4 : kKeysAtOnce;
  if (P == Products::floats && count < M) return 0;
  Vec factor[V] = {}, shift[V] = {}, total[V] = {};
  Index at = 0;
  for (; at < count; at += M) {
    // Floats may end at the last key, so some of the keys before are scored again.
    const Index first = P == Products::floats ? smaller(at, count - M) : at;
    Vec w[V][M];
    score_keys<M, V, P>(keys, first, queries, prefetcher,
                        [&](int m, int v, Vec sum) { w[v][m] = sum; });
    if (__builtin_expect(at == 0, 0)) {
      UNROLL for (int v = 0; v < V; ++v) {
        const Vec scale = P == Products::floats ? splat(1) : load(queries.scales + v * kLanes);
        const Vec known = load(running.max + v * kLanes);
        const Vec origin = known == -kInfinity ? w[v][0] * scale : known;
        factor[v] = scale * kLog2e, shift[v] = origin * -kLog2e;
        const Ints is_fine = abs(origin) < (Precise ? 64.f : 1024.f);  // or the shift is too coarse
        if (any(~is_fine | (abs(factor[v]) == kInfinity))) return 0;
        store(running.max + v * kLanes, origin);
      }
    }
    UNROLL for (int i = 0; i < V * M; ++i) {
      const Vec own = P == Products::floats ? splat(kLog2e) : factor[i / M];
      w[i / M][i % M] = w[i / M][i % M] * own + shift[i / M];
    }
    Vec sums[V], all = -Vec{};
    const auto weigh = [&](auto is_last) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < V; ++v) {
        exp2_each<Precise>(w[v]);
        sums[v] = total[v];
        UNROLL for (int m = 0; m < M; m += 2) {
          const auto own = [&](int i) {
            return !is_last || (at <= first + i && first + i < count);
          };
          const Vec a = own(m) ? w[v][m] : Vec{}, b = own(m + 1) ? w[v][m + 1] : Vec{};
          if constexpr (P == Products::pairs) {
            const Vec pair = pair_lanes(a, b);
            store(weights + (at / 2 + m / 2) * kStripLanes + v * kLanes, pair);
            sums[v] = add_pair(sums[v], pair);
          } else {
            store(weights + (first + m) * kStripLanes + v * kLanes, w[v][m]);
            store(weights + (first + m + 1) * kStripLanes + v * kLanes, w[v][m + 1]);
            sums[v] += a + b;
          }
        }
        all += sums[v];
      }
    };
    __builtin_expect(at + M > count, 0) ? weigh(std::true_type{}) : weigh(std::false_type{});
    if (any(~(all < kDirectWeight))) break;
    UNROLL for (int v = 0; v < V; ++v)
      total[v] = sums[v];
  }
  UNROLL for (int v = 0; v < V; ++v) {
    store(running.sum + v * kLanes, load(running.sum + v * kLanes) + total[v]);
    store(result.sum + v * kLanes, total[v]);
    store(result.rescale + v * kLanes, splat(1));
  }
  return smaller(at, count);
}

}  // namespace
}  // namespace fusion_pass::cpu
