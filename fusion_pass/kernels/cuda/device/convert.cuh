// Rounds float32 Q, K and V to 16 bits once, for the modes that let the products take them so.
#pragma once

#include "cuda/device/common.cuh"

namespace fusion_pass::cuda {

// The grid's second axis picks the tensor.
extern "C" __global__ __launch_bounds__(kConvertThreads) void convert(
    const __grid_constant__ Conversion conversion) {
  if constexpr (kOperandType != kOutputType) {
    await_previous_kernel();
    const auto& tensor = conversion.tensors[blockIdx.y];
    const Index step = Index{gridDim.x} * kConvertThreads;
    for (Index i = Index{blockIdx.x} * kConvertThreads + threadIdx.x; i < tensor.count / 8;
         i += step) {
      const float4* from = reinterpret_cast<const float4*>(tensor.from) + 2 * i;
      const float4 a = __ldg(from), b = __ldg(from + 1);
      reinterpret_cast<uint4*>(tensor.to)[i] = {
          pack<kOperandType>(a.x, a.y), pack<kOperandType>(a.z, a.w), pack<kOperandType>(b.x, b.y),
          pack<kOperandType>(b.z, b.w)};
    }
  }
}

}  // namespace fusion_pass::cuda
