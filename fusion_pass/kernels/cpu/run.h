// Runs a problem on the CPU, on the caller's thread pool.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "cpu/device.h"

namespace fusion_pass::cpu {

using Job = void (*)(void* data, std::size_t index);
using ParallelFor = std::function<void(std::size_t count, Job, void* data)>;

void run(const Problem& problem, const Device& device, const ParallelFor& parallel_for);

// Problems that differ only in their lengths and their places, all at once.
void run(const std::vector<Problem>& problems, const Device& device,
         const ParallelFor& parallel_for);

}  // namespace fusion_pass::cpu
