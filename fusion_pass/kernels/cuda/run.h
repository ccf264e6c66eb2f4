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

void run(const Problem& problem, const Overrides& overrides, Stream stream,
         const Allocate& allocate);

// It comes from the module that `run` uses for this problem.
Function move_kernel(Problem problem, const Overrides& overrides, const ContextScope& context);

}  // namespace fusion_pass::cuda
