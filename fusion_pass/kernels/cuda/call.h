// Queues a whole call: the rotation and the cache first, and then the attention.
#pragma once

#include "cuda/run.h"
#include "step.h"

namespace fusion_pass::cuda {

// Starts, lengths and positions lie on the device, where no error can be raised. What one that is
// out of range would touch is left out.
void run(Call call, const Overrides& overrides, Stream stream, const Allocate& allocate);

}  // namespace fusion_pass::cuda
