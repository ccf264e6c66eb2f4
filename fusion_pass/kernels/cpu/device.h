// The CPU we run on: its best instruction set, caches and threads.
#pragma once

#include "cpu/choice.h"

namespace fusion_pass::cpu {

struct Device {
  const InstructionSet* instructions;
  Limits limits;
  Timings seconds;
};

// FUSION_PASS_ISA, _PRODUCTS and _THREADS override what is found. Throws if one is invalid.
// Nothing is timed for a mode that has only one loop.
Device query_device(Precision mode);

}  // namespace fusion_pass::cpu
