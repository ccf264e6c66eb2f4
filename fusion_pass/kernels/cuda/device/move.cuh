// Writes the rows of caches and of rotated or converted copies, a warp to a row.
#pragma once

#include "cuda/device/fresh.cuh"

namespace fusion_pass::cuda {

// The grid's second axis picks the move.
extern "C" __global__ __launch_bounds__(kMoveThreads) void move(
    const __grid_constant__ Moves moves) {
  const Step& step = moves.step;
  const Move& move = moves.list[blockIdx.y];
  const Extent& size = move.size;
  const Index rows = move.written_rows(), warps = Index{gridDim.x} * kMoveThreads / 32;
  for (Index i = (Index{blockIdx.x} * kMoveThreads + threadIdx.x) / 32;
       i < size.batch * size.heads * rows; i += warps) {
    const Index batch = i / rows / size.heads, head = i / rows % size.heads;
    const Index start = move.start_of(batch);
    if (start < 0 || start > size.past_rows || start + size.rows > move.rows) continue;
    const Index row = i % rows + (move.is_in_place() ? start : 0);
    char* to = const_cast<char*>(move.to.row(batch, head, row));
    if (start <= row && row < start + size.rows) {
      write_fresh_row(step, move.rotates, move.fresh, move.scales, batch, head, row - start,
                      size.rows, size.columns, to, move.to.type);
    } else {
      const Index length = moves.lengths ? moves.lengths.length(batch) : moves.keys;
      const bool kept = row < size.past_rows && (row < start || !step.clears || row < length);
      copy_row(to, kept ? move.past.row(batch, head, row) : nullptr,
               size.columns * bytes_of(move.to.type), lane());
    }
  }
}

}  // namespace fusion_pass::cuda
