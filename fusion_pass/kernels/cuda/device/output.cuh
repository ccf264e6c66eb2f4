// Writes the output: straight from the accumulators, or by way of each split's part.
#pragma once

#include "cuda/device/softmax.cuh"

namespace fusion_pass::cuda {

INLINE bool gives_zeros(const Problem& p, float sum) { return p.nan_guard ? !(sum > 0) : sum == 0; }

// One column of some splits' output, before the division.
struct Part {
  float maximum, sum, output;
};

// The time goes on waiting for memory, so all N parts are asked for at once.
template <int N, typename PartAt>
INLINE Part add_up(int count, PartAt part_at) {
  Part parts[N], total{-INF, 0, 0};
  UNROLL for (int i = 0; i < N; ++i)
    parts[i] = i < count ? part_at(i) : Part{-INF, 0, 0};
  UNROLL for (const Part& part : parts)
    total.maximum = fmaxf(total.maximum, part.maximum);
  UNROLL for (const Part& part : parts) {
    const float weight = power_of_two((part.maximum - pivot(total.maximum)) * kLog2E);
    total.sum += weight * part.sum, total.output += weight * part.output;
  }
  return total;
}

INLINE void write_result(const Problem& p, char* row, int column, Part total) {
  store<kOutputType>(row, column,
                     gives_zeros(p, total.sum) ? 0 : __fdividef(total.output, total.sum));
}

// Row r of a fragment. `columns` of it, from `row` on, exist. The whole warp must call this.
template <Type T, bool Aligned>
INLINE void write_row(const Outputs& o, int r, char* row, int columns, bool real) {
  if constexpr (Aligned && T != Type::f32) {
    UNROLL for (int base = 0; base < kChunk; base += 32) {
      Word words[4] = {};
      UNROLL for (int w = 0; w < 4; ++w) {
        const int i = base / 2 + 4 * w + 2 * r;
        if (i < kChunk / 2) words[w] = pack<T>(o[i], o[i + 1]);
      }
      transpose_in_quad(words);
      const int column = base + 8 * quad_lane();
      if (real && column < columns)
        *reinterpret_cast<uint4*>(row + 2 * column) = {words[0], words[1], words[2], words[3]};
    }
  } else {
    UNROLL for (int i = 2 * r; i < kChunk / 2; i += 4) {
      const int column = column_of(i) + 2 * quad_lane();
      if constexpr (Aligned) {
        if (real && column < columns)
          *reinterpret_cast<float2*>(row + 4 * column) = {o[i], o[i + 1]};
      } else {
        if (real && column < columns) store<T>(row, column, o[i]);
        if (real && column + 1 < columns) store<T>(row, column + 1, o[i + 1]);
      }
    }
  }
}

// stored(within) is where the output has a row of the tile, or -1.
template <typename Stored>
INLINE void write_outputs(const Arguments& a, const Item& item, int first_row, int first_column,
                          const Softmax& softmax, Outputs& o, Stored stored) {
  const Problem& p = a.problem;
  const LaneRows rows(a.grid, item.tile, first_row);
  const int columns = min(kChunk, kValueSize - first_column);
  const float sum[2] = {sum_across<4>(softmax.sum[0]), sum_across<4>(softmax.sum[1])};
  if (a.grid.splits > 1) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const Index part = rows.row[r].number(p) * a.grid.splits + item.split;
      char* row = reinterpret_cast<char*>(a.partials + part * kValueSize + first_column);
      write_row<Type::f32, kAligned>(o, r, row, columns, rows.row[r].real);
      if (rows.row[r].real && first_column == 0 && quad_lane() == 0)
        reinterpret_cast<float2*>(a.statistics)[part] = {softmax.maximum[r], sum[r]};
    }
    return;
  }
  const float inverse[2] = {__fdividef(1, sum[0]), __fdividef(1, sum[1])};
  const bool zeros[2] = {gives_zeros(p, sum[0]), gives_zeros(p, sum[1])};
  UNROLL for (int i = 0; i < kChunk / 2; ++i)
    o[i] *= inverse[row_of(i)];
  if (__any_sync(kWarp, zeros[0] || zeros[1])) {
    UNROLL for (int i = 0; i < kChunk / 2; ++i)
      o[i] = zeros[row_of(i)] ? 0 : o[i];
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    Row own = rows.row[r];
    if constexpr (kPacked)
      own.query = stored(first_row + quad() + 8 * r), own.real &= own.query >= 0;
    char* row = const_cast<char*>(own.in(p.output)) + first_column * bytes_of(kOutputType);
    write_row<kOutputType, kAligned>(o, r, row, columns, own.real);
  }
}

}  // namespace fusion_pass::cuda
