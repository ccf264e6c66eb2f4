// Queues one call's kernels on a stream. The host never waits for the device, or reads its memory.
#pragma once

#include <functional>

#include "cuda/driver.h"

namespace fusion_pass::cuda {

// What the environment asks for, read when a session is created.
struct Overrides {
  bool wgmma, tf32;
  int multiprocessors;  // 0 for all
};

Overrides read_overrides();

// Gives device memory that lasts until the stream has run what this call queues.
using Allocate = std::function<char*(Index bytes)>;

// A problem whose keys and values are where the kernels read them. Packed tokens have their slots
// as the last term's mask.
struct Job {
  Problem problem;
  Index likely_keys = 0;  // what to split the work for, if the lengths are likely to be shorter
  Index tokens = 0;       // the rows of packed matrices
  DecodingStep step{};
};

void run(const Job& job, const Overrides& overrides, Stream stream, const ContextScope& context,
         const Allocate& allocate);

// The one that `run` uses for this problem.
Variant variant_of(Problem problem, const Overrides& overrides, const ContextScope& context);

}  // namespace fusion_pass::cuda
