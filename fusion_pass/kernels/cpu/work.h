// What the dispatcher and each instruction set's build of the kernel share.
#pragma once

#include <atomic>

#include "cpu/plan.h"
#include "step.h"

namespace fusion_pass::cpu {

// One call. Workers draw tasks from `next_task` until none is left.
struct Work {
  const Problem& problem;
  Products products;
  Plan plan;
  std::atomic<Index> next_task{0};
  char* partials = nullptr;                   // with split keys: each task's running softmax
  std::atomic<Index>* splits_done = nullptr;  // with split keys: a count for each block
};

struct InstructionSet {
  Index vector_lanes, strip_lanes;
  bool has_pairs, has_bytes;            // it has those loops; bytes need VNNI too
  Index (*scratch_bytes)(const Work&);  // for one worker
  Index (*partial_bytes)(const Work&);  // for one task
  void (*work)(Work&, char* scratch);
  void (*move)(const Call&, const Move&, Index batch, Index head, Index begin, Index end,
               float* scratch);
};

}  // namespace fusion_pass::cpu
