// Which batch entry, head and query each row of a tile stands for.
#pragma once

#include "cuda/device/common.cuh"

namespace fusion_pass::cuda {

INLINE int keys_of(const Problem& p, int batch) {
  return kLengths ? max(Index{0}, min(p.lengths.length(batch), p.keys)) : p.keys;
}

// The row of Q, K, V and the output for a place in the padded batch, or -1 if there is none.
INLINE int stored_row(const Arguments& a, int batch, int place) {
  if constexpr (!kPacked) return place;
  const Problem& p = a.problem;
  const Index* slots =
      reinterpret_cast<const Index*>(p.terms[max(kTerms - 1, 0)].mask.row(batch, 0, 0));
  const Index slot = place < p.keys ? __ldg(slots + place) : -1;
  return slot >= 0 && slot < a.tokens ? slot : -1;
}

// Where the places of one tile are stored. If it is unbroken, those from `begin` to `end` are all
// that it has, and they follow each other.
struct Run {
  int begin, end, offset;
  bool unbroken;

  // For a whole warp.
  template <int Places>
  static INLINE Run of(const Arguments& a, int batch, int first) {
    int begin = Places, end = 0, least = 1 << 30, most = -least;
    UNROLL for (int base = 0; base < Places; base += 32) {
      const int within = base + lane(), row = stored_row(a, batch, first + within);
      if (row < 0) continue;
      begin = min(begin, within), end = within + 1;
      least = min(least, row - within), most = max(most, row - within);
    }
    least = __reduce_min_sync(kWarp, least), most = __reduce_max_sync(kWarp, most);
    return {__reduce_min_sync(kWarp, begin), __reduce_max_sync(kWarp, end), min(least, a.tokens),
            least >= most};
  }

  INLINE int row(const Arguments& a, int batch, int first, int within) const {
    if (kPacked && !unbroken) return stored_row(a, batch, first + within);
    return within >= begin && within < end ? offset + within : -1;
  }
};

struct Row {
  int batch, head, query;
  bool real;  // rows past a unit's end repeat its last

  INLINE const char* in(const View& view) const { return view.row(batch, head, query); }

  INLINE Index diagonal(const Problem& p, const Term& term, bool has_offset) const {
    if (kLengths && has_offset && term.offset.is_last())
      return query + term.offset.start(batch, p.queries);
    const Index offset = has_offset ? __ldg(reinterpret_cast<const Index*>(in(term.offset))) : 0;
    return query + term.shift + max(-kUnbounded / 2, min(offset, kUnbounded / 2));
  }

  INLINE float scale(const Problem& p) const {
    return kVariant.features.prescaled && p.scales ? p.scale * load<Type::f32>(in(p.scales))
                                                   : p.scale;
  }

  INLINE Index number(const Problem& p) const {
    return (batch * p.kv_heads * p.group + head) * p.queries + query;
  }
};

struct RowTile {
  int batch, unit, index;

  INLINE Row row(const Grid& grid, int within) const {
    const int wanted = index * kRows + within, row = min(wanted, grid.rows - 1);
    if constexpr (kPath != kDecode) return {batch, unit, row, row == wanted};
    return {batch, unit * grid.pack + row % grid.pack, row / grid.pack, row == wanted};
  }

  INLINE int count(const Grid& grid) const { return min(kRows, grid.rows - index * kRows); }

  INLINE int kv_head(const Problem& p) const {
    return kPath == kDecode ? unit : unit / static_cast<int>(p.group);
  }
};

// A key's position, cut down to an int. There are fewer keys than the limit.
INLINE int clipped(Index key) {
  constexpr Index kLimit = (1 << 30) - 1;
  return max(-kLimit, min(key, kLimit));
}

}  // namespace fusion_pass::cuda
