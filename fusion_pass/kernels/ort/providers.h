// What each execution provider lends to its back end: threads, or a stream and memory.
#pragma once

#include "cpu/call.h"
#include "cuda/call.h"
#include "ort/api.h"

namespace fusion_pass::ort {

struct Cpu {
  static constexpr const char* kName = "CPUExecutionProvider";
  cpu::Device device;

  explicit Cpu(Precision mode) : device(cpu::query_device(mode)) {}
  void run(const Api& api, Context* context, const Call& call) const;
};

struct Cuda {
  static constexpr const char* kName = "CUDAExecutionProvider";
  cuda::Overrides overrides = cuda::read_overrides();

  explicit Cuda(Precision) {}
  void run(const Api& api, Context* context, const Call& call) const;
};

}  // namespace fusion_pass::ort
