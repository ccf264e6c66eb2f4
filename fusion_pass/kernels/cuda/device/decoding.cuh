// The step, as a decoding block takes it before it attends.
#pragma once

#include "cuda/device/fresh.cuh"
#include "cuda/device/items.cuh"

namespace fusion_pass::cuda {

// Asks early for what the step will read, as each of those reads would wait for the one before.
INLINE void prefetch_step(const DecodingStep& step, int batch, int kv_head) {
  const auto prefetch = [](const View& view, Index batch, Index head, Index row, int columns) {
    if (32 * threadIdx.x < columns * bytes_of(view.type))
      asm volatile("prefetch.global.L1 [%0];" ::"l"(view.row(batch, head, row) + 32 * threadIdx.x));
  };
  if (!step.key || !step.new_rows) return;
  prefetch(step.key, batch, kv_head, 0, kHeadSize);
  prefetch(step.value, batch, kv_head, 0, kValueSize);
}

// Blocks cannot wait for each other, so each one that may read the new rows writes them itself.
INLINE void write_new_rows(const Arguments& a, const DecodingStep& step, const Item& item) {
  const Problem& p = a.problem;
  const int batch = item.tile.batch, head = item.tile.kv_head(p);
  const Index start = step.starts ? step.starts.start(batch, step.new_rows) : step.start;
  const int reach = max(item.visit(0).key, item.visit(item.count - 1).key) + (kKeys << item.shift);
  if (start < 0 || start > step.latest_start) return;
  if ((reach <= start || !item.keys) && item.split != a.grid.splits - 1) return;
  _Pragma("unroll 1") for (int i = threadIdx.x / 32; i < 2 * step.new_rows; i += kThreads / 32) {
    const bool is_key = i % 2 == 0;
    const View& cache = is_key ? p.key : p.value;
    write_fresh_row(step.rotation, is_key && step.rotation.rotated, is_key ? step.key : step.value,
                    is_key ? step.key_scales : step.value_scales, batch, head, i / 2, step.new_rows,
                    is_key ? kHeadSize : kValueSize,
                    const_cast<char*>(cache.row(batch, head, start + i / 2)), cache.type);
  }
  __syncthreads();
}

// In shared memory, where the rows of a query's heads follow each other. `await` returns once they
// are there.
template <typename Await>
INLINE void rotate_queries(const Arguments& a, const Rotation& rotation, const RowTile& tile,
                           char* queries, int pitch, Await await) {
  const int rows = tile.count(a.grid), pack = a.grid.pack, pairs = rotation.rotated / 2;
  bool are_there = false;
  _Pragma("unroll 1") for (int begin = 0, end; begin < rows; begin = end) {
    const int query = (tile.index * kRows + begin) / pack;
    end = min(rows, (query + 1) * pack - tile.index * kRows);
    const Index position = rotation.position(tile.batch, query, a.problem.queries);
    if (!is_in_tables(rotation, position)) continue;
    _Pragma("unroll 1") for (int base = 0; base < pairs; base += kThreads) {
      const int pair = base + threadIdx.x;
      const Turn turn(rotation, tile.batch, position, min(pair, pairs - 1));
      if (!are_there) await(), are_there = true;
      _Pragma("unroll 1") for (int within = begin; within < end && pair < pairs; ++within) {
        char* row = queries + within * pitch;
        const float2 x = turn.of({row, kOperandType, turn.first}, {row, kOperandType, turn.second});
        store<kOperandType>(row, turn.first, x.x), store<kOperandType>(row, turn.second, x.y);
      }
    }
  }
}

}  // namespace fusion_pass::cuda
