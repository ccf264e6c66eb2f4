// An ONNX Runtime tensor's type, shape and data, read once.
#pragma once

#include <memory>

#include "ort/api.h"
#include "problem.h"

namespace fusion_pass::ort {

struct Tensor {
  ElementType type = kAnyType;
  std::size_t rank = 0;
  Index shape[4] = {};
  const char* data = nullptr;

  std::string shape_text() const {
    std::string text = "[";
    for (std::size_t i = 0; i < rank; ++i) text += (i ? "," : "") + std::to_string(shape[i]);
    return text + "]";
  }
};

[[noreturn]] inline void reject(const std::string& message) {
  throw std::invalid_argument(message);
}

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

}  // namespace fusion_pass::ort
