// Which batch entry, head and query each row of a tile stands for.
#pragma once

#include "cuda/device/common.cuh"

namespace fusion_pass::cuda {

struct Row {
  int batch, head, query;
  bool real;  // rows past a unit's end repeat its last

  INLINE const char* in(const View& view) const { return view.row(batch, head, query); }

  INLINE Index diagonal(const Term& term, bool has_offset) const {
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
