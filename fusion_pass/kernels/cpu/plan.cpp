#include "cpu/plan.h"

#include <algorithm>

#include "export.h"

namespace fusion_pass::cpu {
namespace {

constexpr Index kTasksPerThread = 4;       // evens out masks and a thread that starts late
constexpr double kWorkPerThread = 150000;  // multiply-adds that repay waking a thread
constexpr Index kKeysPerSplit = 128;       // fewer do not repay the merge
constexpr Index kCuts = 4;

}  // namespace

Plan make_plan(const Sizes& sizes, const Limits& limits) {
  Plan plan{};
  const Index features = sizes.head_size + sizes.value_size;
  plan.narrow = sizes.rows <= limits.vector_lanes;
  const Products products = plan.narrow ? Products::floats : Products(sizes.products);
  const Index feature_bytes = features * (products == Products::floats ? 4 : 2);
  plan.streams = plan.narrow && sizes.head_size % limits.vector_lanes == 0 &&
                 sizes.value_size % limits.vector_lanes == 0;

  // A strip's weights stay in L1, and a tile of K and V in a quarter of L2. The narrow path reads a
  // tile once: a copy of it stays in L1, and in place it is best as long as the scores allow.
  const Index score_bytes = limits.strip_lanes * (products == Products::pairs ? 2 : 4);
  const Index by_l1 = limits.l1_bytes / (plan.narrow ? feature_bytes : score_bytes);
  const Index by_l2 = limits.l2_bytes / 4 / feature_bytes;
  const Index grain = plan.narrow ? 16 : 12;  // whole micro-kernels, and pairs of keys
  const Index tile = plan.streams ? std::min<Index>(limits.l2_bytes / 8 / score_bytes, 1024)
                                  : std::min<Index>({by_l1, by_l2, 256});
  plan.key_tile = std::max(tile, 2 * grain) / grain * grain;

  // One head's part of each row is too short a run for the memory. So a block takes whole rows,
  // in tiles so short that the one in use and the next share half of L2.
  plan.together = plan.streams ? sizes.adjoining : 1;
  if (plan.together > 1) plan.key_tile = by_l2 / plan.together < 32 ? 16 : 32;

  const double work = static_cast<double>(sizes.kv_heads) * sizes.keys * features *
                      std::max(sizes.rows, limits.vector_lanes);
  const auto threads = static_cast<Index>(
      std::clamp(work / kWorkPerThread, 1.0, static_cast<double>(limits.threads)));
  const Index wanted = threads == 1 ? 1 : ceil_div(threads * kTasksPerThread, sizes.kv_heads);

  // A block's queries and accumulators take about as much of L2 again.
  const Index strips = ceil_div(sizes.rows, limits.strip_lanes);
  const Index most = std::max<Index>(1, by_l2 / limits.strip_lanes);
  const Index blocks = std::min(strips, std::max(ceil_div(strips, most), wanted));
  plan.strips_per_block = ceil_div(strips, blocks);
  plan.blocks_per_head = ceil_div(strips, plan.strips_per_block);

  if (plan.together > 1) plan.strips_per_block = plan.together;

  const Index all_blocks = sizes.kv_heads / plan.together * plan.blocks_per_head;
  plan.key_splits = 1;
  if (threads > 1 && all_blocks < 2 * threads) {
    // Decoding's tasks are alike, and nothing prefetches their first keys. So they are few, and
    // there are as many for each thread.
    Index splits = ceil_div(threads * (plan.narrow ? 2 : kTasksPerThread), all_blocks);
    while (plan.narrow && all_blocks * splits % threads) ++splits;
    plan.key_splits = std::clamp<Index>(sizes.keys / kKeysPerSplit, 1, splits);
  }
  plan.tasks = all_blocks * plan.key_splits;
  plan.workers = std::min(threads, plan.tasks);
  const bool cut = threads > 1 && plan.key_splits == 1 && plan.together == 1;
  plan.cuts = cut ? std::min(kCuts, plan.strips_per_block) : 1;
  plan.uncut_tasks = plan.tasks - plan.workers;
  plan.tasks = plan.uncut_tasks + plan.workers * plan.cuts;
  plan.workers = std::min(threads, plan.tasks);
  return plan;
}

// Lets tests plan for CPUs that are not at hand.
FUSION_PASS_EXPORT void FusionPassPlanCpu(const Sizes* sizes, const Limits* limits, Plan* plan) {
  *plan = make_plan(*sizes, *limits);
}

}  // namespace fusion_pass::cpu
