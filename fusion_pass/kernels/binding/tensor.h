// A runtime's tensors, as binding sees them.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>

#include "problem.h"

namespace fusion_pass::binding {

// ONNX's numbers.
enum ElementType : int {
  kAnyType = 0,
  kFloat = 1,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kHalf = 10,
  kBfloat = 16
};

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

// The tensors of one run of a node, as some runtime holds them.
class Host {
 public:
  virtual std::size_t input_count() const = 0;
  virtual std::optional<Tensor> input(std::size_t index, const char* name) const = 0;
  virtual Tensor output(std::size_t index, const Index* shape, std::size_t rank) = 0;

 protected:
  ~Host() = default;
};

}  // namespace fusion_pass::binding
