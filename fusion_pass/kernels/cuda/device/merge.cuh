// Adds up the parts that the splits of the keys have written, in a fixed order.
#pragma once

#include "cuda/device/output.cuh"

namespace fusion_pass::cuda {

constexpr int kMostTeams = kMostSplits / kMergedSplits;

// A block takes some columns of one row, and each team of its threads some of the splits.
extern "C" __global__ __launch_bounds__(32 * kMostTeams) void merge(
    const __grid_constant__ Arguments a) {
  __shared__ Part of_team[kMostTeams][32];
  const Problem& p = a.problem;
  const Word queries = p.queries, heads = p.kv_heads * p.group, unit = blockIdx.x / queries;
  const int columns = merged_columns(a.grid.splits);
  const int team = threadIdx.x / columns, teams = blockDim.x / columns;
  const int within = threadIdx.x % columns, skipped = team * kMergedSplits;
  const Index first = Index{blockIdx.x} * a.grid.splits + skipped;
  const float2* statistics = reinterpret_cast<const float2*>(a.statistics) + first;
  await_previous_kernel();
  const int batch = unit / heads, row = stored_row(a, batch, blockIdx.x % queries);
  if (row < 0) return;
  for (int base = blockIdx.y * columns; base < kValueSize; base += gridDim.y * columns) {
    const int column = min(base + within, kValueSize - 1);
    const float* partials = a.partials + first * kValueSize + column;
    Part total = add_up<kMergedSplits>(a.grid.splits - skipped, [&](int i) {
      const float2 own = statistics[i];
      return Part{own.x, own.y, partials[i * kValueSize]};
    });
    if (teams > 1) {
      __syncthreads();
      of_team[team][within] = total;
      __syncthreads();
      if (!team) total = add_up<kMostTeams>(teams, [&](int i) { return of_team[i][within]; });
    }
    if (!team && base + within < kValueSize)
      write_result(p, const_cast<char*>(p.output.row(batch, unit % heads, row)), column, total);
  }
}

}  // namespace fusion_pass::cuda
