// Rounds Q, K, V and the weights to integers. docs/precision.md has the method and its bound.
#pragma once

#include "cpu/pack.h"
#include "cpu/plan.h"

namespace fusion_pass::cpu {
namespace {

constexpr float kLargestWord = 32767;
// Anything larger, or NaN, stays in floats. So no product of two steps overflows.
constexpr float kModerate = 0x1p40f;
constexpr float kLeastRange = 0x1p-60f;

// The larger magnitude, given that `most` is one. NaN counts as the largest.
INLINE Vec larger_size(Vec most, Vec x) {
  const Ints a = Ints(most), b = Ints(abs(x));
  return Vec(a > b ? a : b);
}

// The nearest integer to x * factor is in the low bits.
INLINE Bits low_bits(Vec x, Vec factor, float offset = 0) {
  return Bits(x * factor + (0x1.8p23f + offset));
}

INLINE Bits pair_words(Bits low, Bits high) { return (low & 0xffffu) | high << 16; }

// But for the rounding of a product or two.
INLINE Ints is_whole(Vec x) { return abs(x - nearest_integer(x)) <= abs(x) * 0x1p-21f; }

constexpr int features_per_lane(Products products) {
  return products == Products::bytes ? 4 : products == Products::floats ? 1 : 2;
}

// The largest integer in Q or K. Words are as fine as their sum allows.
inline float largest_level(Products products, Index features) {
  if (products == Products::bytes) return 127;
  return smaller(kLargestWord, __builtin_floorf(__builtin_sqrtf(0x1p30f / features)));
}

// A strip's queries are steps * integers.
struct QuerySteps {
  float steps[kStripLanes];
  std::int32_t starts[kStripLanes];  // of each sum, which cancel the 128 in the keys' bytes
};

// From [feature][row] floats times their scales, with zeros up to a multiple of 4 features. Returns
// false if they must stay floats.
template <Products P>
bool round_queries(const float* from, const float* scales, int lanes, Index features, float* to,
                   QuerySteps& result) {
  constexpr int kTogether = features_per_lane(P);
  const float level = largest_level(P, features);
  for (int r = 0; r < lanes; r += kLanes) {
    const auto at = [&](Index c) { return load(from + c * kStripLanes + r); };
    Vec most = splat(kLeastRange);
    for (Index c = 0; c < features; ++c) most = larger_size(most, at(c));
    if (any(~(most < kModerate))) return false;
    const Vec unit = 1.f / abs(load(scales + r));
    Ints whole = (most * unit < level + 0.5f) & (unit > 1 / kModerate);  // as a quantised source's
    for (Index c = 0; c < features && any(whole); ++c) whole &= is_whole(at(c) * unit);
    const Vec factor = whole ? unit : level / most;
    Ints total{};
    for (Index c = 0; c < features; c += kTogether) {
      Bits x = pair_words(low_bits(at(c), factor), low_bits(at(c + kTogether / 2), factor));
      if constexpr (P == Products::bytes) {
        const Bits odd = pair_words(low_bits(at(c + 1), factor), low_bits(at(c + 3), factor));
        x = (x & 0x00ff00ffu) | (odd << 8 & 0xff00ff00u);
        total = dot_bytes(total, Ints(Bits{} + 0x80808080u), Ints(x));
      }
      store(to + c / kTogether * kStripLanes + r, x);
    }
    store(result.steps + r, 1.f / factor);
    store(result.starts + r, -total);
  }
  return true;
}

// Key j is shares[j] * mean + steps[j] * integers. Its share is 1 if that leaves less to round,
// and otherwise 0: a sink's key, or a masked one, may lie far from the others.
struct KeySteps {
  float *steps, *shares, *mean;

  KeySteps from(Index key) const { return {steps + key, shares + key, mean}; }
};

// From floats in whole vectors. Returns false if they must stay floats.
template <Products P>
bool round_keys(Rows from, Index count, float* to, Index to_stride, KeySteps result) {
  const float level = largest_level(P, from.columns);
  const float* const mean = result.mean;
  for (Index c = 0; c < from.columns; c += kLanes) {
    Vec even{}, odd{};
    for (Index j = 0; j + 1 < count; j += 2)
      even += load(from.floats(j) + c), odd += load(from.floats(j + 1) + c);
    store(result.mean + c, (even + odd) * (1.f / larger<Index>(count / 2 * 2, 1)));
  }
  bool whole = true;
  for (Index j = 0; j < count && whole; ++j)
    for (Index c = 0; c < from.columns; c += kLanes)
      whole &= !any(~is_whole(load(from.floats(j) + c)));
  for (Index first = 0; first < count; first += kLanes) {
    const Index keys = smaller<Index>(kLanes, count - first);
    Vec plain[kLanes], centred[kLanes];
    for (Index j = 0; j < kLanes; ++j) {
      const float* key = from.floats(first + smaller(j, keys - 1));
      Vec a = splat(kLeastRange), b = a;
      for (Index c = 0; c < from.columns; c += kLanes)
        a = larger_size(a, load(key + c)), b = larger_size(b, load(key + c) - load(mean + c));
      plain[j] = a, centred[j] = b;
    }
    const Vec a = join_each(plain, larger_size), b = join_each(centred, larger_size);
    if (any(~(larger_size(a, b) < kModerate))) return false;
    const Ints exact = whole ? a <= level : Ints{};
    const Vec shares = (b < a) & ~exact ? splat(1) : Vec{};
    const Vec factors = exact ? splat(1) : level / min(a, b);
    store(result.shares + first, shares);
    store(result.steps + first, 1.f / factors);
    for (Index j = 0; j < keys; ++j) {
      const float* key = from.floats(first + j);
      char* row = reinterpret_cast<char*>(to + (first + j) * to_stride);
      const Vec share = splat(shares[j]), factor = splat(factors[j]);
      for (Index c = 0; c < from.columns; c += kLanes) {
        const Vec x = load(key + c) - share * load(mean + c);
        if constexpr (P == Products::bytes) {
          store(row + c, low_bytes(low_bits(x, factor, 128)));
        } else {
          store(row + 2 * c, low_halves(low_bits(x, factor)));
        }
      }
    }
  }
  return true;
}

// From floats in whole vectors to words, with rows 2r and 2r + 1 paired and a step for each column.
// Returns false if they must stay floats, as beside a row that dwarfs another.
inline bool round_values(Rows from, Index count, float* to, Index to_stride, float* steps) {
  constexpr float kFaint = 64;
  for (Index c = 0; c < from.columns; c += kLanes) {
    Vec even = splat(kLeastRange), odd = even;
    for (Index j = 0; j < count; j += 2) {
      even = larger_size(even, load(from.floats(j) + c));
      odd = larger_size(odd, load(from.floats(smaller(j + 1, count - 1)) + c));
    }
    const Vec most = larger_size(even, odd);
    if (any(~(most < kModerate))) return false;
    store(steps + c, kLargestWord / most);
  }
  for (Index j = 0; j < count; j += 2, to += to_stride) {
    const float *first = from.floats(j), *second = from.floats(smaller(j + 1, count - 1));
    Vec sizes[2] = {};
    for (Index c = 0; c < from.columns; c += kLanes) {
      const Vec factor = load(steps + c), low = load(first + c), high = load(second + c);
      store(to + c, pair_words(low_bits(low, factor), low_bits(high, factor)));
      sizes[0] = larger_size(sizes[0], low * factor);
      sizes[1] = larger_size(sizes[1], high * factor);
    }
    for (const Vec& size : sizes)
      if (!any(size >= kFaint) && any(size > 0)) return false;
  }
  for (Index c = 0; c < from.columns; c += kLanes) store(steps + c, 1.f / load(steps + c));
  return true;
}

// Turns weights into words in place, two keys to a row, and `sums` into their steps. A row's words
// add up to the largest word, so no product with V overflows.
template <int V>
__attribute__((noinline)) void round_weights(float* weights, Index count, float* sums) {
  Vec factors[V];
  UNROLL for (int v = 0; v < V; ++v) {
    const Vec sum = max(splat(kLeastRange), load(sums + v * kLanes));
    factors[v] = kLargestWord / sum;
    store(sums + v * kLanes, sum * (1 / kLargestWord));
  }
  UNROLL for (int v = 0; v < V; ++v)
    store(weights + count * kStripLanes + v * kLanes, Vec{});
  for (Index j = 0; j < count; j += 2) {
    UNROLL for (int v = 0; v < V; ++v) {
      const float* at = weights + j * kStripLanes + v * kLanes;
      store(
          weights + j / 2 * kStripLanes + v * kLanes,
          pair_words(low_bits(load(at), factors[v]), low_bits(load(at + kStripLanes), factors[v])));
    }
  }
}

}  // namespace
}  // namespace fusion_pass::cpu
