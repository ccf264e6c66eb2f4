// The CPU we run on: its best instruction set, caches and threads.
#pragma once

#include "cpu/work.h"

namespace fusion_pass::cpu {

struct Device {
  const InstructionSet* instructions;
  Limits limits;
};

// FUSION_PASS_ISA and FUSION_PASS_THREADS override what is found. Throws if either is invalid.
Device query_device();

}  // namespace fusion_pass::cpu
