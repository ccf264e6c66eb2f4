// The two matrix products.
//
// Scores are held transposed, [key][query row], so the softmax needs no horizontal reductions, and
// K and V are read one broadcast element at a time, in the layout they already have.
#pragma once

#include <type_traits>

#include "cpu/prefetch.h"

namespace fusion_pass::cpu {
namespace {

constexpr int kMicroRows = 6;
constexpr int kStripVectors = kRegisters / 8;  // with 6 rows, 3/4 of the registers accumulate
constexpr int kStripLanes = kStripVectors * kLanes;

// Calls body(constant n) for a run-time n from 1 to Most.
template <int Most, typename Body>
INLINE void with_constant(Index n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body(std::integral_constant<int, Most>{});
}

// sum[m][v] = Σk a[m * a_row + k * a_step] * b[k * kStripLanes + v * kLanes], handed to `finish`.
// `depth` is at least 1.
template <int M, int V, bool Pairs, typename Finish>
INLINE void micro_kernel(const float* a, Index a_row, Index a_step, const float* b, Index depth,
                         Finish finish) {
  Vec sums[M][V];
  const auto step = [&](Index k, auto first) __attribute__((always_inline)) {
    Vec row[V];
    UNROLL for (int v = 0; v < V; ++v)
      row[v] = load(b + k * kStripLanes + v * kLanes);
    UNROLL for (int m = 0; m < M; ++m) {
      const float* element = a + m * a_row + k * a_step;
      const Vec x = Pairs ? Vec(Bits{} + load<std::uint32_t>(element)) : splat(*element);
      UNROLL for (int v = 0; v < V; ++v) {
        const Vec sum = first ? -Vec{} : sums[m][v];  // adding -0 is no operation
        sums[m][v] = Pairs ? dot_pairs(sum, row[v], x) : sum + x * row[v];
      }
    }
  };
  // The first step writes the sums, which is 5% faster than clearing them. Longer unrolling spills.
  step(0, std::true_type{});
  _Pragma("GCC unroll 2") for (Index k = 1; k < depth; ++k) step(k, std::false_type{});
  UNROLL for (int m = 0; m < M; ++m) {
    UNROLL for (int v = 0; v < V; ++v)
      finish(m, v, sums[m][v]);
  }
}

// Covers `count` rows with micro-kernels. One of few rows would wait on the multiply-add's latency,
// so a remainder is made up by taking a row from each of several.
template <typename Body>
INLINE void for_micro_rows(Index count, Body body) {
  const Index kernels = (count + kMicroRows - 1) / kMicroRows;
  const Index least = count / kernels, longer = count % kernels;
  Index at = 0;
  for (const Index extra : {1, 0}) {
    const Index end = extra ? longer * (least + 1) : count;
    with_constant<kMicroRows>(least + extra, [&](auto rows) {
      for (; at < end; at += rows) body(at, rows);
    });
  }
}

// scores[key][row] = K[key] · Q[row], with `queries` stored as [feature][row].
template <int V, bool Pairs>
__attribute__((noinline)) void wide_scores(const float* keys, Index key_stride, Index count,
                                           Index depth, const float* queries, const float* scales,
                                           float* scores, Prefetcher& prefetcher) {
  for_micro_rows(count, [&](Index at, auto rows) {
    prefetcher.step();
    micro_kernel<rows, V, Pairs>(keys + at * key_stride, key_stride, 1, queries, depth,
                                 [&](int m, int v, Vec sum) {
                                   if (Pairs) sum *= load(scales + v * kLanes);
                                   store(scores + (at + m) * kStripLanes + v * kLanes, sum);
                                 });
  });
}

// output[feature][row] = output * rescale[row] + Σkey V[key][feature] * weights[key][row]
// Without `rescale`, the output holds nothing yet.
template <int V, bool Pairs>
__attribute__((noinline)) void wide_output(const float* values, Index value_stride, Index depth,
                                           Index features, const float* weights,
                                           const float* rescale, float* output) {
  for_micro_rows(features, [&](Index at, auto rows) {
    micro_kernel<rows, V, Pairs>(
        values + at, 1, value_stride, weights, depth, [&](int m, int v, Vec sum) {
          float* to = output + (at + m) * kStripLanes + v * kLanes;
          store(to, rescale ? load(to) * load(rescale + v * kLanes) + sum : sum);
        });
  });
}

}  // namespace
}  // namespace fusion_pass::cpu
