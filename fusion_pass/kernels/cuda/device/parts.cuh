// Writes the output of a decoding block, whose warps each hold one part of the keys.
#pragma once

#include "cuda/device/output.cuh"

namespace fusion_pass::cuda {

// One part of one row. The parts meet in shared memory, over the tiles, as [kParts][kRows].
struct Line {
  float2 pairs[kChunk / 2], statistics, padding[3];
};
static_assert(sizeof(Line) == part_bytes(kChunk));

INLINE Line& line_of(int part, int within) {
  return reinterpret_cast<Line*>(shared_memory)[part * kRows + within];
}

INLINE void share_part(int part, int first_row, int rows, const Softmax& softmax,
                       const Outputs& o) {
  __syncthreads();
  UNROLL for (int r = 0; r < 2; ++r) {
    const int within = first_row + quad() + 8 * r;
    const float sum = sum_across<4>(softmax.sum[r]);
    if (within >= rows) continue;
    Line& line = line_of(part, within);
    if (!quad_lane()) line.statistics = {softmax.maximum[r], sum};
    UNROLL for (int i = 2 * r; i < kChunk / 2; i += 4)
      line.pairs[column_of(i) / 2 + quad_lane()] = {o[i], o[i + 1]};
  }
  __syncthreads();
}

// A warp adds up the parts of a row. `stored` is as for write_outputs.
template <typename Stored>
INLINE void write_parts(const Arguments& a, const Item item, int first_column, Stored stored) {
  const Problem& p = a.problem;
  const int rows = item.tile.count(a.grid), columns = min(kChunk, kValueSize - first_column);
  _Pragma("unroll 1") for (int within = threadIdx.x / 32; within < rows; within += kThreads / 32) {
    Row row = item.tile.row(a.grid, within);
    const Index split = row.number(p) * a.grid.splits + item.split;
    if (kPacked && (row.query = stored(within)) < 0) continue;
    Part totals[ceil_div(kChunk, 32)];
    UNROLL for (int base = 0; base < kChunk; base += 32) {
      totals[base / 32] = add_up<kParts>(kParts, [&](int part) {
        const Line& line = line_of(part, within);
        const float* outputs = reinterpret_cast<const float*>(line.pairs);
        return Part{line.statistics.x, line.statistics.y, outputs[min(base + lane(), kChunk - 1)]};
      });
    }
    if (a.grid.splits == 1) {
      char* to = const_cast<char*>(row.in(p.output)) + first_column * bytes_of(kOutputType);
      UNROLL for (int base = 0; base < kChunk; base += 32) {
        if (base + lane() < columns) write_result(p, to, base + lane(), totals[base / 32]);
      }
      continue;
    }
    float* to = a.partials + split * kValueSize + first_column;
    UNROLL for (int base = 0; base < kChunk; base += 32) {
      if (base + lane() < columns) to[base + lane()] = totals[base / 32].output;
    }
    if (!first_column && !lane())
      reinterpret_cast<float2*>(a.statistics)[split] = {totals[0].maximum, totals[0].sum};
  }
}

}  // namespace fusion_pass::cuda
