// ONNX Runtime's tensors, each read once.
#pragma once

#include <memory>

#include "ort/api.h"

namespace fusion_pass::ort {

using binding::reject, binding::Tensor;

inline Tensor read_tensor(const Api& api, const Value* value, const char* name) {
  Tensor tensor;
  ShapeInfo* info = nullptr;
  api.check(GetTensorTypeAndShape, value, &info);
  const std::unique_ptr<ShapeInfo, void (*)(ShapeInfo*)> owner(info,
                                                               api[ReleaseTensorTypeAndShapeInfo]);
  api.check(GetTensorElementType, info, &tensor.type);
  api.check(GetDimensionsCount, info, &tensor.rank);
  if (tensor.rank > 4) reject(std::string(name) + " has more than 4 axes");
  api.check(GetDimensions, info, tensor.shape, tensor.rank);
  void* data = nullptr;
  api.check(GetTensorMutableData, value, &data);
  tensor.data = static_cast<const char*>(data);
  return tensor;
}

class Tensors final : public binding::Host {
 public:
  Tensors(const Api& api, Context* context) : api_(api), context_(context) {}

  std::size_t input_count() const override {
    std::size_t count = 0;
    api_.check(KernelContext_GetInputCount, context_, &count);
    return count;
  }

  std::optional<Tensor> input(std::size_t index, const char* name) const override {
    const Value* value = nullptr;
    api_.check(KernelContext_GetInput, context_, index, &value);
    if (!value) return {};
    return read_tensor(api_, value, name);
  }

  Tensor output(std::size_t index, const Index* shape, std::size_t rank) override {
    Value* value = nullptr;
    api_.check(KernelContext_GetOutput, context_, index, shape, rank, &value);
    if (!value) reject("an output is missing");
    return read_tensor(api_, value, "an output");
  }

 private:
  const Api& api_;
  Context* context_;
};

}  // namespace fusion_pass::ort
