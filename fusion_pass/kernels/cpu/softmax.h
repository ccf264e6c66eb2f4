// FlashAttention-2's online softmax, on one strip's scores for one tile of keys.
#pragma once

#include "cpu/functions.h"
#include "cpu/products.h"
#include "cpu/range.h"

namespace fusion_pass::cpu {
namespace {

struct alignas(64) Running {
  float max[kStripLanes];  // after direct.h, some score may exceed it
  float sum[kStripLanes];  // of e^(score - max)
};

// What to subtract from a row's scores. A row that is all -inf so far must give 0, not NaN.
INLINE Vec origin(Vec row_max) { return row_max == -kInfinity ? Vec{} : row_max; }

inline void soft_cap(float* scores, Index count, int vectors, float cap) {
  for (Index j = 0; j < count; ++j) {
    for (int v = 0; v < vectors; ++v) {
      float* at = scores + j * kStripLanes + v * kLanes;
      store(at, cap * tanh(load(at) * (1 / cap)));
    }
  }
}

// What one tile's weights bring to each row.
struct alignas(64) Weighed {
  float rescale[kStripLanes];  // the factor for the output so far
  float sum[kStripLanes];
};

// Turns scores into weights in place (with Pairs, two keys to a row), and updates `running`.
// Returns the keys that it weighed: at either end it leaves out those whose weights would all be 0.
// If that is every key, nothing has changed.
template <int V, bool Precise, bool Pairs>
__attribute__((noinline)) Range weigh(float* scores, Index count, Running& running,
                                      Weighed& result) {
  constexpr int kKeys = 4;
  const Range all{0, count};
  for (; count % kKeys; ++count) {
    UNROLL for (int v = 0; v < V; ++v)
      store(scores + count * kStripLanes + v * kLanes, splat(-kInfinity));
  }
  Vec even[V], odd[V];
  UNROLL for (int v = 0; v < V; ++v)
    even[v] = odd[v] = splat(-kInfinity);
  for (Index j = 0; j < count; j += 2) {
    UNROLL for (int v = 0; v < V; ++v) {
      even[v] = max(load(scores + j * kStripLanes + v * kLanes), even[v]);
      odd[v] = max(load(scores + (j + 1) * kStripLanes + v * kLanes), odd[v]);
    }
  }
  Vec most[V];
  UNROLL for (int v = 0; v < V; ++v)
    most[v] = max(max(even[v], odd[v]), load(running.max + v * kLanes));
  const auto vanish = [&](Index first) {
    Ints matters{};
    UNROLL for (int k = 0; k < kKeys; ++k) {
      UNROLL for (int v = 0; v < V; ++v)
        matters |= ~(load(scores + (first + k) * kStripLanes + v * kLanes) - most[v] < kExpZero);
    }
    return !any(matters);
  };
  Range kept{0, count};
  while (!kept.empty() && vanish(kept.begin)) kept.begin += kKeys;
  while (!kept.empty() && vanish(kept.end - kKeys)) kept.end -= kKeys;
  if (kept.empty()) return kept;

  for (int v = 0; v < V; ++v) {
    const Vec before = load(running.max + v * kLanes), after = most[v];
    const Vec zero = origin(after), factor = exp(before - zero);
    float* column = scores + v * kLanes;
    Vec sum{};
    for (Index j = kept.begin; j < kept.end; j += kKeys) {
      Vec w[kKeys];
      UNROLL for (int k = 0; k < kKeys; ++k)
        w[k] = load(column + (j + k) * kStripLanes) - zero;
      exp_each<Precise>(w);
      // The sum is of the weights as they are held, so that they add up to 1 in the end.
      if constexpr (Pairs) {
        const Vec first = pair_lanes(w[0], w[1]), second = pair_lanes(w[2], w[3]);
        store(column + j / 2 * kStripLanes, first);
        store(column + (j / 2 + 1) * kStripLanes, second);
        sum += add_pair(add_pair(Vec{}, first), second);
      } else {
        UNROLL for (int k = 0; k < kKeys; ++k)
          store(column + (j + k) * kStripLanes, w[k]);
        sum += (w[0] + w[1]) + (w[2] + w[3]);
      }
    }
    store(running.max + v * kLanes, after);
    store(running.sum + v * kLanes, load(running.sum + v * kLanes) * factor + sum);
    store(result.rescale + v * kLanes, factor);
    store(result.sum + v * kLanes, sum);
  }
  return kept & all;
}

}  // namespace
}  // namespace fusion_pass::cpu
