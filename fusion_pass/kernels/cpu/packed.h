// Attention over packed tokens, as one problem for each sequence.
#pragma once

#include "cpu/run.h"

namespace fusion_pass::cpu {

// Any rotation must have been done. Throws unless the slots count the rows in order.
void run_packed(Call& call, const Device& device, const ParallelFor& parallel_for);

}  // namespace fusion_pass::cpu
