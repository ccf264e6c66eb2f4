// Writes the output: straight from the accumulators, or by way of each split's part.
#pragma once

#include "cuda/device/softmax.cuh"

namespace fusion_pass::cuda {

INLINE bool gives_zeros(const Problem& p, float sum) { return p.nan_guard ? !(sum > 0) : sum == 0; }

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

INLINE void write_outputs(const Arguments& a, const Item& item, int first_row, int first_column,
                          const Softmax& softmax, Outputs& o) {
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
    char* row = const_cast<char*>(rows.row[r].in(p.output)) + first_column * bytes_of(kOutputType);
    write_row<kOutputType, kAligned>(o, r, row, columns, rows.row[r].real);
  }
}

// One block for each row, which adds up its splits in a fixed order.
extern "C" __global__ __launch_bounds__(kMergeThreads) void merge(
    const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  const Word splits = a.grid.splits, queries = p.queries, heads = p.kv_heads * p.group;
  const Word unit = blockIdx.x / queries;
  const Row row{int(unit / heads), int(unit % heads), int(blockIdx.x % queries), true};
  const Index first = Index{blockIdx.x} * splits;
  const float2* statistics = reinterpret_cast<const float2*>(a.statistics) + first;
  await_previous_kernel();
  for (int column = threadIdx.x; column < kValueSize; column += kMergeThreads) {
    constexpr int kAtOnce = 16;  // the time goes on waiting for memory
    float maximum = -INF, sum = 0, output = 0;
    _Pragma("unroll 1") for (int base = 0; base < splits; base += kAtOnce) {
      float2 parts[kAtOnce];
      float outputs[kAtOnce];
      const float before = maximum;
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const bool real = base + i < splits;
        parts[i] = real ? statistics[base + i] : float2{-INF, 0};
        outputs[i] = real ? a.partials[(first + base + i) * kValueSize + column] : 0;
        maximum = fmaxf(maximum, parts[i].x);
      }
      const auto weight = [&](float own) { return power_of_two((own - pivot(maximum)) * kLog2E); };
      sum *= weight(before), output *= weight(before);
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        sum += weight(parts[i].x) * parts[i].y, output += weight(parts[i].x) * outputs[i];
      }
    }
    store<kOutputType>(const_cast<char*>(row.in(p.output)), column,
                       gives_zeros(p, sum) ? 0 : output / sum);
  }
}

}  // namespace fusion_pass::cuda
