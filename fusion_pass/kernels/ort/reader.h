// Reads a node's attributes through ONNX Runtime's C ABI.
#pragma once

#include <vector>

#include "binding/attributes.h"
#include "ort/tensors.h"

namespace fusion_pass::ort {

using binding::Texts;

class Reader {
 public:
  Reader(const Api& api, const KernelInfo* info) : api_(api), info_(info) {}

  bool has_text(const char* name) const {
    std::size_t size = 0;
    Status* status = api_[KernelInfoGetAttribute_string](info_, name, nullptr, &size);
    if (status) api_[ReleaseStatus](status);
    return !status;
  }

  float number(const char* name) const {
    float value = 0;
    get(KernelInfoGetAttribute_float, name, &value);
    return value;
  }

  std::string text(const char* name) const {
    std::size_t size = 0;
    get(KernelInfoGetAttribute_string, name, nullptr, &size);
    std::vector<char> value(size + 1);
    get(KernelInfoGetAttribute_string, name, value.data(), &size);
    return value.data();
  }

  std::vector<Index> integers(const char* name) const {
    std::size_t size = 0;
    get(KernelInfoGetAttributeArray_int64, name, nullptr, &size);
    std::vector<Index> values(size);
    if (size) get(KernelInfoGetAttributeArray_int64, name, values.data(), &size);
    return values;
  }

  template <typename T>
  std::vector<T> tensor(const char* name, ElementType type) const {
    Allocator* allocator = nullptr;
    api_.check(GetAllocatorWithDefaultOptions, &allocator);
    Value* value = nullptr;
    get(KernelInfoGetAttribute_tensor, name, allocator, &value);
    const std::unique_ptr<Value, void (*)(Value*)> owner(value, api_[ReleaseValue]);
    const Tensor tensor = read_tensor(api_, value, name);
    if (tensor.type != type) reject(std::string("attribute ") + name + " has the wrong type");
    Index count = 1;
    for (std::size_t i = 0; i < tensor.rank; ++i) count *= tensor.shape[i];
    const T* data = reinterpret_cast<const T*>(tensor.data);
    return {data, data + count};
  }

 private:
  template <typename Which, typename... Arguments>
  void get(Which call, const char* name, Arguments... arguments) const {
    try {
      api_.check(call, info_, name, arguments...);
    } catch (const std::runtime_error& error) {
      reject(std::string("cannot read attribute ") + name + ": " + error.what());
    }
  }

  const Api& api_;
  const KernelInfo* info_;
};

// A version 1 node's attributes, as version 2 would have them.
Texts from_version_1(const Reader& reader);

}  // namespace fusion_pass::ort
