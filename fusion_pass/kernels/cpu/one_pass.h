// Decoding at most four rows over keys that no term touches, in one pass.
//
// The keys' order does not matter then. So a few at a time go through both products, K and V stream
// side by side with no pause for the softmax, and the scores stay in a few dense vectors.
#pragma once

#include "cpu/narrow.h"
#include "cpu/softmax.h"

namespace fusion_pass::cpu {
namespace {

constexpr int kCombsAtOnce = 4;  // their exponentials overlap

// Folds the keys into `running`, and into `output`, which is [row][features]. Every mode computes
// as fp32 does, since memory is the limit.
template <int R>
void attend_in_one_pass(Rows keys, Rows values, Index count, bool other_heads, Index depth,
                        const float* queries, Running& running, Index features, float* output) {
  constexpr int P = lanes_for(R), kComb = kCombKeys * P;
  constexpr int kVectors = ceil_div(kCombsAtOnce * kComb, kLanes);
  const bool runs = adjoin(keys) && adjoin(values);
  const Combs k(keys, count, {keys.address(count), other_heads}, runs);
  const Combs v(values, count, {values.address(count), other_heads}, runs);
  Vec most, sums{};  // lane i is for row i % P
  for (int i = 0; i < kLanes; ++i) most[i] = i % P < R ? running.max[i % P] : 0;

  for (Index first = 0; first < k.count(); first += kCombsAtOnce) {
    const Index combs = smaller<Index>(kCombsAtOnce, k.count() - first);
    Vec w[kVectors];
    float* scores = reinterpret_cast<float*>(w);
    for (Vec& x : w) x = splat(-kInfinity);
    for (Index c = 0; c < combs; ++c)
      k.with(first + c, [&](const auto& comb) {
        comb_scores<R>(comb, depth, queries, scores + c * kComb, P);
      });

    Vec top = most;
    for (const Vec& x : w) top = max(x, top);
    if (any(top > most)) {
      for (int i = P; i < kLanes; ++i) top[i % P] = larger<float>(top[i % P], top[i]);
      for (int i = P; i < kLanes; ++i) top[i] = top[i % P];
      const Vec factor = exp(most - origin(top));
      for (int r = 0; r < R; ++r) {
        running.sum[r] *= factor[r];
        for (float* to = output + r * features; to < output + (r + 1) * features; to += kLanes)
          store(to, load(to) * factor[r]);
      }
      sums *= factor;
      most = top;
    }
    for (Vec& x : w) x -= origin(most);
    exp_each<true>(w);
    for (const Vec& x : w) sums += x;

    for (Index c = 0; c < combs; ++c)
      v.with(first + c, [&](const auto& comb) {
        comb_output<R>(comb, features, scores + c * kComb, P, output);
      });
  }
  for (int r = 0; r < R; ++r) {
    running.max[r] = most[r];
    for (int i = r; i < kLanes; i += P) running.sum[r] += sums[i];
  }
}

}  // namespace
}  // namespace fusion_pass::cpu
