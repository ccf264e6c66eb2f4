// Runs a whole call on the CPU: the rotation and the cache first, and then the attention.
#pragma once

#include "cpu/run.h"

namespace fusion_pass::cpu {

// Throws, having written nothing, if a start, a length or a position is out of range.
void run(Call call, const Device& device, const ParallelFor& parallel_for);

}  // namespace fusion_pass::cpu
