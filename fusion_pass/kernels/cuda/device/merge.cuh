// Adds up the parts that the splits of the keys have written, in a fixed order.
#pragma once

#include "cuda/device/output.cuh"

namespace fusion_pass::cuda {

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

constexpr int kMostTeams = kMostSplits / kMergedSplits;

// One block for each row, in which a team of threads takes kMergedSplits of its splits.
extern "C" __global__ __launch_bounds__(kMostTeams* kMergedColumns) void merge(
    const __grid_constant__ Arguments a) {
  __shared__ Part of_team[kMostTeams][kMergedColumns];
  const Problem& p = a.problem;
  const Word queries = p.queries, heads = p.kv_heads * p.group, unit = blockIdx.x / queries;
  const int team = threadIdx.x / kMergedColumns, teams = blockDim.x / kMergedColumns;
  const int within = threadIdx.x % kMergedColumns, skipped = team * kMergedSplits;
  const Index first = Index{blockIdx.x} * a.grid.splits + skipped;
  const float2* statistics = reinterpret_cast<const float2*>(a.statistics) + first;
  let_next_kernel_start();
  await_previous_kernel();
  const int batch = unit / heads, row = stored_row(a, batch, blockIdx.x % queries);
  if (row < 0) return;
  for (int base = 0; base < kValueSize; base += kMergedColumns) {
    const int column = min(base + within, kValueSize - 1);
    const float* partials = a.partials + first * kValueSize + column;
    Part total = add_up<kMergedSplits>(a.grid.splits - skipped, [&](int i) {
      const float2 own = statistics[i];
      return Part{own.x, own.y, partials[i * kValueSize]};
    });
    if (teams > 1) {
      if (base) __syncthreads();
      of_team[team][within] = total;
      __syncthreads();
      if (!team) total = add_up<kMostTeams>(teams, [&](int i) { return of_team[i][within]; });
    }
    if (!team && base + within < kValueSize)
      store<kOutputType>(const_cast<char*>(p.output.row(batch, unit % heads, row)), column,
                         gives_zeros(p, total.sum) ? 0 : total.output / total.sum);
  }
}

}  // namespace fusion_pass::cuda
