// The two products for a few query rows, as in decoding. The lanes run along the features.
#pragma once

#include "cpu/products.h"

namespace fusion_pass::cpu {
namespace {

constexpr int kNarrowRows = 4;

// Keys first, first + step and so on, below `end`, from a tile of K or V.
struct Comb {
  const float* tile;
  Index stride, first, step, end;
  std::uintptr_t lead;  // bytes from a row to the one to prefetch

  // The address may lie past a tensor's end, since a prefetch cannot fault.
  INLINE void fetch_after(const float* at) const {
    __builtin_prefetch(reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(at) + lead));
    asm volatile("");  // or GCC drops a function that only prefetches, as having no effect
  }
};

// Memory is the limit here, and a core draws up to half as much again from several sequential
// streams as from one. So a tile is cut into runs, and each comb takes one key from every run.
// Calls body(comb, first query row, constant count of rows). `then` is the tile that is read next.
template <typename Body>
INLINE void for_combs(Rows tile, Index count, const char* then, int rows, Body body) {
  constexpr Index kStreams = 8, kLead = 2;
  const Index run = ceil_div(count, kStreams) | 1;  // odd, or the runs would share the cache's sets
  const auto jump =
      reinterpret_cast<std::uintptr_t>(then) - reinterpret_cast<std::uintptr_t>(tile[0]);
  for (Index first = 0; first < run; ++first) {
    const std::uintptr_t lead =
        first + kLead < run ? kLead * tile.stride : jump + (kLead - run) * tile.stride;
    const Comb comb{tile.floats(0), tile.float_stride(), first, run, count, lead};
    for (int row = 0; row < rows; row += kNarrowRows)
      with_constant<kNarrowRows>(rows - row, [&](auto size) { body(comb, row, size); });
  }
}

// kLanes dot products at a time, for R rows and kLanes / R keys.
template <int R>
__attribute__((noinline)) void comb_scores(const Comb& from, Index depth, const float* queries,
                                           float* scores) {
  constexpr int kKeys = kLanes / R;
  const Comb keys = from;
  for (Index first = keys.first; first < keys.end; first += kKeys * keys.step) {
    Index key[kKeys];  // past the end, the first is repeated
    UNROLL for (int k = 0; k < kKeys; ++k)
      key[k] = first + k * keys.step < keys.end ? first + k * keys.step : first;
    Vec sums[kLanes] = {};
    const auto add = [&](Index c, bool fetch) __attribute__((always_inline)) {
      Vec query[R];
      UNROLL for (int r = 0; r < R; ++r)
        query[r] = in_order(load(queries + r * depth + c));
      UNROLL for (int k = 0; k < kKeys; ++k) {
        const float* at = keys.tile + key[k] * keys.stride + c;
        if (fetch) keys.fetch_after(at);
        const Vec x = load(at);
        UNROLL for (int r = 0; r < R; ++r)
          sums[k * R + r] += x * query[r];
      }
    };
    Index c = 0;
    for (; c + kLineFloats <= depth; c += kLineFloats) {
      UNROLL for (int i = 0; i < kLineFloats; i += kLanes)
        add(c + i, i == 0);
    }
    for (; c < depth; c += kLanes) add(c, true);
    float dots[kLanes];
    store(dots, sum_each(sums));
    UNROLL for (int k = 0; k < kKeys; ++k)
      std::memcpy(scores + key[k] * kStripLanes, dots + k * R, R * sizeof(float));
  }
}

// As wide_scores, with `queries` stored as [row][depth], in whole vectors and whole groups of rows.
inline void narrow_scores(Rows keys, Index count, const char* then, int rows, Index depth,
                          const float* queries, float* scores) {
  for_combs(keys, count, then, rows, [&](const Comb& comb, int row, auto size) {
    if (row == 0)  // clears the unused lanes
      for (Index j = comb.first; j < count; j += comb.step) store(scores + j * kStripLanes, Vec{});
    comb_scores<size == 3 ? 4 : int{size}>(comb, depth, queries + row * depth, scores + row);
  });
}

template <int R>
__attribute__((noinline)) void comb_output(const Comb& from, Index features, const float* weights,
                                           float* output) {
  constexpr int kVectors = R <= 2 ? 4 : kStripVectors;
  const Comb values = from;
  const Index count = ceil_div(values.end - values.first, values.step);
  const Index value_step = values.step * values.stride;
  for (Index at = 0; at < features; at += kVectors * kLanes) {
    with_constant<kVectors>((features - at) / kLanes, [&](auto vectors) {
      const float* first = values.tile + values.first * values.stride + at;
      micro_kernel<R, vectors, false>(
          weights + values.first * kStripLanes, 1, values.step * kStripLanes, first, value_step,
          count,
          [&](int m, int v, Vec sum) {
            float* to = output + m * features + at + v * kLanes;
            store(to, load(to) + sum);
          },
          [&](Index k) {
            for (int c = 0; c < vectors * kLanes; c += kLineFloats)
              values.fetch_after(first + k * value_step + c);
          });
    });
  }
}

// As wide_output, with `output` stored as [row][features], in whole vectors.
inline void narrow_output(Rows values, Index count, const char* then, int rows, Index features,
                          const float* weights, const float* rescale, float* output) {
  for (int row = 0; row < rows; ++row)
    for (float* to = output + row * features; to < output + (row + 1) * features; to += kLanes)
      store(to, rescale ? load(to) * rescale[row] : Vec{});
  for_combs(values, count, then, rows, [&](const Comb& comb, int row, auto size) {
    comb_output<size>(comb, features, weights + row, output + row * features);
  });
}

}  // namespace
}  // namespace fusion_pass::cpu
