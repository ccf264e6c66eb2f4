// Which loop does the products: the fastest on this CPU among those within a mode's bound.
#pragma once

#include <array>
#include <string>

#include "cpu/work.h"

namespace fusion_pass::cpu {

constexpr const char* kLoopNames[kProductLoops] = {"floats", "pairs", "words", "bytes"};

// Of one small attention, for each loop. It is 0 for a loop that cannot or may not run.
using Timings = std::array<double, kProductLoops>;

Products fastest_within(Precision mode, const Timings& seconds);

// Measures each instruction set once in a process, which takes a few milliseconds.
const Timings& measured(const InstructionSet& instructions, bool has_vnni, const Limits& limits);

// Timings by which the named loop wins wherever it is allowed. Throws if it cannot run.
Timings favouring(const std::string& name, const InstructionSet& instructions, bool has_vnni);

// The loop for one call: a few rows or keys do not repay converting the operands.
Products products_for(const Problem& problem, const Timings& seconds);

}  // namespace fusion_pass::cpu
