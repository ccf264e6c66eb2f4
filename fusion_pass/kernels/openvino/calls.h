// The calls by which libfusion_pass.so runs the op on the CPU for OpenVINO. They hold none of its
// types, so the library suits every release. Each gives null, or what went wrong.
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

struct FusionPassNode;

// Dense, in row-major order.
struct FusionPassTensor {
  int type;               // ONNX's number for it
  std::size_t rank;       // at most 4
  std::int64_t shape[4];  // -1 for a size that is not known yet
  void* data;
};

using FusionPassJob = void (*)(void* data, std::size_t index);
using FusionPassParallelFor = void (*)(std::size_t count, FusionPassJob job, void* data);

// From the attributes inputs, outputs, layouts, settings, terms and softmax_precision.
const char* FusionPassOpen(const char* const* attributes, FusionPassNode** node);
void FusionPassClose(FusionPassNode* node);

// Describes the one or three outputs. It reads no data.
const char* FusionPassInfer(const FusionPassNode* node, const FusionPassTensor* inputs,
                            std::size_t count, FusionPassTensor* outputs,
                            std::size_t* output_count);

// The outputs must be as described. Several threads may run one node at once.
const char* FusionPassRun(const FusionPassNode* node, const FusionPassTensor* inputs,
                          std::size_t count, const FusionPassTensor* outputs, int threads,
                          FusionPassParallelFor parallel_for);
}
#pragma GCC visibility pop
