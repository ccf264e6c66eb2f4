// The two products for a few query rows, as in decoding. The lanes run along the features, and K
// and V are read in their own type.
#pragma once

#include "cpu/products.h"

namespace fusion_pass::cpu {
namespace {

constexpr int kNarrowRows = 4, kCombKeys = 8;
// The first AVX-512 cores' L1 can wait for too few lines at once, so there a prefetch goes only as
// far as L2.
constexpr int kLocality = kRegisters >= 32 && !kHasPairs ? 2 : 3;

// Keys first, first + step and so on, below `end`, from a tile of K or V.
template <Type Element>
struct Comb {
  static constexpr Index kBytes = bytes_of(Element), kLine = 64 / kBytes;

  const char* tile;
  Index stride, first, step, end;
  std::uintptr_t lead;  // bytes from a row to the one to prefetch

  // The prefetch may lie past a tensor's end, since it cannot fault.
  INLINE Vec read(Index key, Index column, bool prefetch) const {
    const char* at = tile + key * stride + column * kBytes;
    const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(at) + lead;
    if (prefetch) __builtin_prefetch(reinterpret_cast<const char*>(ahead), 0, kLocality);
    return load_full(at, Element);
  }
};

// What is read after a tile: the one at `then`, or first the other heads' parts of the same rows.
struct Ahead {
  std::uintptr_t then;
  bool other_heads;
};

// Memory is the limit here, and a core draws up to half as much again from several sequential
// streams as from one. So a tile of adjoining rows is cut into runs, and each comb takes one key
// from every run. Rows that lie apart are taken in order. If other heads read the rest of them,
// each head prefetches its part of the next tile, so that together they fetch all of it.
class Combs {
 public:
  Combs(Rows tile, Index keys, Ahead ahead, bool runs)
      : tile_(tile),
        keys_(keys),
        ahead_(ahead),
        count_(ceil_div(keys, kCombKeys) | runs),  // odd runs do not share the cache's sets
        step_(runs ? count_ : 1),
        spacing_(runs ? 1 : kCombKeys) {}

  Index count() const { return count_; }

  // Calls body(comb), with the tile's type as a constant.
  template <typename Body>
  INLINE void with(Index c, Body body) const {
    const Index first = c * spacing_, end = smaller(first + kCombKeys * step_, keys_);
    with_element_type(tile_.type, [&](auto type) __attribute__((always_inline)) {
      body(Comb<type>{tile_.data, tile_.stride, first, step_, end, lead(c)});
    });
  }

  // Calls body(comb, first query row, constant count of rows).
  template <typename Body>
  INLINE void for_each(int rows, Body body) const {
    for (Index c = 0; c < count_; ++c)
      with(c, [&](const auto& comb) {
        for (int row = 0; row < rows; row += kNarrowRows)
          with_constant<kNarrowRows>(rows - row, [&](auto size) { body(comb, row, size); });
      });
  }

 private:
  INLINE std::uintptr_t lead(Index c) const {
    const Index bytes = spacing_ * tile_.stride;
    const Index combs_ahead = tile_.stride < 256 ? 8 : tile_.stride < 512 ? 4 : 2;
    if (ahead_.other_heads) return keys_ * tile_.stride;
    if (c + combs_ahead < count_) return combs_ahead * bytes;
    return ahead_.then - tile_.address(0) + (combs_ahead - count_) * bytes;
  }

  Rows tile_;
  Index keys_;
  Ahead ahead_;
  Index count_, step_, spacing_;
};

inline bool adjoin(Rows rows) { return rows.stride == rows.columns * bytes_of(rows.type); }

// The lanes that one key's scores take.
constexpr int lanes_for(int rows) { return rows == 3 ? 4 : rows; }

// Up to kLanes dot products at a time, for R rows and several keys. The scores of the comb's keys
// lie `apart` floats from each other.
template <int R, Type Element>
__attribute__((noinline)) void comb_scores(const Comb<Element>& comb, Index depth,
                                           const float* queries, float* scores, Index apart) {
  constexpr int P = lanes_for(R), kKeys = smaller(kLanes / P, kCombKeys);
  const auto keys = comb;  // which no store can alias
  for (Index first = keys.first; first < keys.end; first += kKeys * keys.step) {
    Index key[kKeys];  // past the end, the first is repeated
    UNROLL for (int k = 0; k < kKeys; ++k)
      key[k] = first + k * keys.step < keys.end ? first + k * keys.step : first;
    Vec sums[kLanes] = {};
    const auto add = [&](Index c, bool prefetch) __attribute__((always_inline)) {
      Vec query[R];
      UNROLL for (int r = 0; r < R; ++r)
        query[r] = in_order(load(queries + r * depth + c));
      UNROLL for (int k = 0; k < kKeys; ++k) {
        const Vec x = keys.read(key[k], c, prefetch);
        UNROLL for (int r = 0; r < R; ++r)
          sums[k * P + r] += x * query[r];
      }
    };
    Index c = 0;
    for (; c + 2 * kLanes <= depth; c += 2 * kLanes) {
      add(c, true);
      add(c + kLanes, kLanes >= keys.kLine);
    }
    if (c < depth) add(c, true);
    float dots[kLanes];
    store(dots, sum_each(sums));
    UNROLL for (int k = 0; k < kKeys; ++k) {
      if (first + k * keys.step < keys.end) std::memcpy(scores, dots + k * P, P * sizeof(float));
      scores += apart;
    }
  }
}

// As wide_scores, with `queries` stored as [row][depth], in whole vectors.
inline void narrow_scores(Rows keys, Index count, Ahead ahead, int rows, Index depth,
                          const float* queries, float* scores) {
  Combs(keys, count, ahead, adjoin(keys)).for_each(rows, [&](const auto& comb, int row, auto size) {
    if (row == 0)  // clears the unused lanes
      for (Index j = comb.first; j < comb.end; j += comb.step)
        store(scores + j * kStripLanes, Vec{});
    comb_scores<size>(comb, depth, queries + row * depth, scores + comb.first * kStripLanes + row,
                      comb.step * kStripLanes);
  });
}

template <int R, Type Element>
__attribute__((noinline)) void comb_output(const Comb<Element>& comb, Index features,
                                           const float* weights, Index apart, float* output) {
  const auto values = comb;
  const auto add = [&](Index c, auto vectors) __attribute__((always_inline)) {
    constexpr int V = vectors;
    Vec sums[R][V] = {};
    const float* own = weights;
    for (Index key = values.first; key < values.end; key += values.step, own += apart) {
      UNROLL for (int v = 0; v < V; ++v) {
        const Vec x = values.read(key, c + v * kLanes, v * kLanes % values.kLine == 0);
        UNROLL for (int r = 0; r < R; ++r)
          sums[r][v] += x * own[r];
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) {
        float* to = output + r * features + c + v * kLanes;
        store(to, load(to) + sums[r][v]);
      }
    }
  };
  constexpr int kVectors = R <= 2 ? 4 : kStripVectors;
  Index c = 0;
  for (; c + kVectors * kLanes <= features; c += kVectors * kLanes)
    add(c, std::integral_constant<int, kVectors>{});
  for (; c < features; c += kLanes) add(c, std::integral_constant<int, 1>{});
}

// As wide_output, with `output` stored as [row][features], in whole vectors.
inline void narrow_output(Rows values, Index count, Ahead ahead, int rows, Index features,
                          const float* weights, const float* rescale, float* output) {
  for (int row = 0; row < rows; ++row)
    for (float* to = output + row * features; to < output + (row + 1) * features; to += kLanes)
      store(to, rescale ? load(to) * rescale[row] : Vec{});
  Combs(values, count, ahead, adjoin(values))
      .for_each(rows, [&](const auto& comb, int row, auto size) {
        comb_output<size>(comb, features, weights + comb.first * kStripLanes + row,
                          comb.step * kStripLanes, output + row * features);
      });
}

}  // namespace
}  // namespace fusion_pass::cpu
