#include "ort/attributes.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "ort/tensor.h"

namespace fusion_pass::ort {
namespace {

enum TermColumn { kAction, kLeft, kRight, kFromEnd, kAbsolute, kTermColumns };

class Reader {
 public:
  Reader(const Api& api, const KernelInfo* info) : api_(api), info_(info) {}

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

// An input's axes are the Transpose into [B,H,S,D]; the output's are the Transpose out of it.
Layout read_layout(const Reader& reader, const char* name, Index merged, bool is_output) {
  const std::vector<Index> axes = reader.integers(name);
  const Index natural[] = {0, 1, 2, 3};
  if (axes.size() != 4 || axes[3] != 3 || !std::is_permutation(axes.begin(), axes.end(), natural))
    reject(std::string(name) + " must be a permutation of 0, 1, 2, followed by 3");
  Layout layout{{}, merged};
  for (int i = 0; i < 4; ++i) {
    if (is_output) {
      layout.position[axes[i]] = i;
    } else {
      layout.position[i] = static_cast<int>(axes[i]);
    }
  }
  if (merged < 0 || merged > INT32_MAX) reject("merged_heads is out of range");
  if (merged && layout.position[1] != 2)
    reject(std::string(name) + " must put the heads third, since merged_heads is set");
  return layout;
}

Precision read_precision(const Reader& reader) {
  const std::string name = reader.text("softmax_precision");
  if (name == "fp32") return Precision::fp32;
  if (name == "fast") return Precision::fast;
  if (name == "bf16") return Precision::bf16;
  if (name == "fp16") return Precision::fp16;
  reject("softmax_precision must be fp32, fast, bf16 or fp16");
}

bool flag(Index value, const char* name) {
  if (value != 0 && value != 1) reject(std::string(name) + " must be 0 or 1");
  return value;
}

void read_terms(const Reader& reader, Attributes& attributes) {
  const auto table = reader.tensor<Index>("terms", kInt64);
  const auto fills = reader.tensor<float>("fills", kFloat);
  if (fills.size() > kMaxTerms || table.size() != fills.size() * kTermColumns)
    reject("terms must have 5 numbers for each of at most 8 fills");
  attributes.constants.term_count = static_cast<int>(fills.size());
  for (std::size_t t = 0; t < fills.size(); ++t) {
    const Index* row = &table[t * kTermColumns];
    if (row[kAction] < 0 || row[kAction] > 2) reject("a term's action must be 0, 1 or 2");
    for (const Index bound : {row[kLeft], row[kRight]})
      if (bound < -kUnbounded || bound > kUnbounded) reject("a term's band is out of range");
    if (std::isnan(fills[t])) reject("a term's fill is NaN");
    Term& term = attributes.constants.terms[t];
    term.action = static_cast<Action>(row[kAction]);
    term.left = row[kLeft];
    term.right = row[kRight];
    term.absolute = flag(row[kAbsolute], "a term's absolute flag");
    term.fill = fills[t];
    attributes.from_end[t] = flag(row[kFromEnd], "a term's from_end flag");
  }
}

}  // namespace

Attributes read_attributes(const Api& api, const KernelInfo* info) {
  const Reader reader(api, info);
  Attributes attributes{};
  const auto merged = reader.tensor<Index>("merged_heads", kInt64);
  if (merged.size() != 4) reject("merged_heads must have 4 numbers");
  attributes.query = read_layout(reader, "query_axes", merged[0], false);
  attributes.key = read_layout(reader, "key_axes", merged[1], false);
  attributes.value = read_layout(reader, "value_axes", merged[2], false);
  attributes.output = read_layout(reader, "output_axes", merged[3], true);

  Problem& constants = attributes.constants;
  constants.scale = reader.number("scale");
  constants.softcap = reader.number("softcap");
  if (!std::isfinite(constants.scale)) reject("scale must be finite");
  if (!std::isfinite(constants.softcap) || constants.softcap < 0)
    reject("softcap must be finite and not negative");
  const auto guard = reader.tensor<Index>("nan_guard", kInt64);
  if (guard.size() != 1) reject("nan_guard must be one number");
  constants.nan_guard = flag(guard[0], "nan_guard");
  constants.precision = read_precision(reader);
  read_terms(reader, attributes);
  return attributes;
}

}  // namespace fusion_pass::ort
