// The two matrix products.
//
// Scores are held transposed, [key][query row], so the softmax needs no horizontal reductions, and
// K and V are read one broadcast element at a time, in the layout they already have.
#pragma once

#include <type_traits>

#include "cpu/prefetch.h"
#include "cpu/tile.h"

namespace fusion_pass::cpu {
namespace {

// Calls body(constant n) for a run-time n from 1 to Most.
template <int Most, typename Body>
INLINE void with_constant(Index n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Calls body(constant products).
template <typename Body>
INLINE void with_products(Products products, Body body) {
  const auto is = [&](auto own) { return products == own && (body(own), true); };
  using P = Products;
  if constexpr (kHasPairs)
    if (is(std::integral_constant<P, P::pairs>{})) return;
  if constexpr (kHasBytes)
    if (is(std::integral_constant<P, P::bytes>{})) return;
  if (!is(std::integral_constant<P, P::words>{})) body(std::integral_constant<P, P::floats>{});
}

// One step of a product. `element` is from K, or with OfValues from V.
template <Products P, bool OfValues, typename T>
INLINE T multiply_add(T sum, T element, T row) {
  if constexpr (P == Products::floats) return sum + element * row;
  if constexpr (P == Products::pairs) return dot_pairs(sum, row, element);
  if constexpr (P == Products::words) return dot_words(sum, element, row);
  if constexpr (P == Products::bytes)
    return OfValues ? dot_words_at_once(sum, element, row) : dot_bytes(sum, element, row);
}

// sum[m][v] = Σk a[m * a_row + k * a_step] * b[k * kStripLanes + v * kLanes], handed to `finish`
// as floats. `depth` is at least 1. Sums of bytes begin at `starts`.
template <int M, int V, Products P, bool OfValues, typename Finish>
INLINE void micro_kernel(const float* a, Index a_row, Index a_step, const float* b, Index depth,
                         const std::int32_t* starts, Prefetcher& prefetcher, Finish finish) {
  using T = std::conditional_t<is_integer(P), Ints, Vec>;  // casts in the loop would spill
  T sums[M][V];
  const auto step = [&](Index k, auto first) __attribute__((always_inline)) {
    T row[V];
    UNROLL for (int v = 0; v < V; ++v)
      row[v] = load<T>(b + k * kStripLanes + v * kLanes);
    UNROLL for (int m = 0; m < M; ++m) {
      const float* element = a + m * a_row + k * a_step;
      const T x =
          P == Products::floats ? T(splat(*element)) : T(Bits{} + load<std::uint32_t>(element));
      UNROLL for (int v = 0; v < V; ++v) {
        if (first && P == Products::bytes && !OfValues) {
          sums[m][v] = load<T>(starts + v * kLanes);
        } else if (first) {
          sums[m][v] = -T{};  // adding -0 is no operation
        }
        sums[m][v] = multiply_add<P, OfValues>(sums[m][v], x, row[v]);
      }
    }
  };
  // The first step writes the sums, which is 5% faster than clearing them. Longer rounds spill.
  constexpr Index kRound = is_integer(P) ? 1 : 2;
  step(0, std::true_type{});
  Index k = 1;
  const auto [first_line, end] = prefetcher.take((depth - 1) / kRound);
  _Pragma("GCC unroll 1") for (const Line* line = first_line; line < end; ++line, k += kRound) {
    prefetch(*line);
    UNROLL for (Index i = 0; i < kRound; ++i)
      step(k + i, std::false_type{});
  }
  if constexpr (kRound == 1) {
    _Pragma("GCC unroll 1") for (; k < depth; ++k) step(k, std::false_type{});
  } else {
    _Pragma("GCC unroll 2") for (; k < depth; ++k) step(k, std::false_type{});
  }
  UNROLL for (int m = 0; m < M; ++m) {
    UNROLL for (int v = 0; v < V; ++v)
      finish(m, v, __builtin_convertvector(sums[m][v], Vec));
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

// A strip's queries as [feature][row], in the form that some keys have.
struct Queries {
  const float* data;
  const float* scales;         // of each row's scores, unless they are floats
  const std::int32_t* starts;  // for bytes
  const float* with_mean;      // for integers: the score of the keys' mean, before the scale
};

// Hands finish(key, v, x) the scores of M keys from `first`, before the scale.
template <int M, int V, Products P, typename Finish>
INLINE void score_keys(const Keys& keys, Index first, const Queries& queries,
                       Prefetcher& prefetcher, Finish finish) {
  const Rows& rows = keys.rows;
  micro_kernel<M, V, P, false>(
      rows.floats(first), rows.float_stride(), 1, queries.data,
      ceil_div(rows.columns, features_per_lane(P)), queries.starts, prefetcher,
      [&](int m, int v, Vec sum) __attribute__((always_inline)) {
        if constexpr (is_integer(P))
          sum = sum * keys.steps.steps[first + m] +
                keys.steps.shares[first + m] * load(queries.with_mean + v * kLanes);
        finish(m, v, sum);
      });
}

// scores[key][row] = K[key] · Q[row]
template <int V, Products P>
__attribute__((noinline)) void wide_scores(const Keys keys, Index count, const Queries queries,
                                           float* scores, Prefetcher& prefetcher) {
  const auto some = [&](Index at, auto rows) __attribute__((always_inline)) {
    score_keys<rows, V, P>(keys, at, queries, prefetcher, [&](int m, int v, Vec sum) {
      if (P != Products::floats) sum *= load(queries.scales + v * kLanes);
      store(scores + (at + m) * kStripLanes + v * kLanes, sum);
    });
  };
  if constexpr (P == Products::floats) {
    for_micro_rows(count, some);
  } else {  // a copy has room after its last key
    for (Index at = 0; at < count; at += kMicroRows)
      some(at, std::integral_constant<int, kMicroRows>{});
  }
}

// output[feature][row] = output * rescale[row] + Σkey V[key][feature] * weights[key][row]
// Without `rescale`, the output holds nothing yet. Integer weights have a step for each row.
template <int V, Products P>
__attribute__((noinline)) void wide_output(const Values values, Index count, const float* weights,
                                           const float* steps, const float* rescale, float* output,
                                           Prefetcher& prefetcher) {
  const Index depth = P == Products::floats ? count : (count + 1) / 2;
  for_micro_rows(values.rows.columns, [&](Index at, auto rows) {
    micro_kernel<rows, V, P, true>(
        values.rows.floats(0) + at, 1, values.rows.float_stride(), weights, depth, nullptr,
        prefetcher, [&](int m, int v, Vec sum) __attribute__((always_inline)) {
          float* to = output + (at + m) * kStripLanes + v * kLanes;
          if (is_integer(P)) sum *= values.steps[at + m] * load(steps + v * kLanes);
          store(to, rescale ? load(to) * load(rescale + v * kLanes) + sum : sum);
        });
  });
}

}  // namespace
}  // namespace fusion_pass::cpu
