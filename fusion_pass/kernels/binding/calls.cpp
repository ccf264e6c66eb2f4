#include "openvino/calls.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "binding/bind.h"
#include "cpu/call.h"
#include "export.h"

struct FusionPassNode {
  fusion_pass::binding::Attributes attributes;
  fusion_pass::cpu::Device device =
      fusion_pass::cpu::query_device(attributes.constants.problem.precision);
};

namespace fusion_pass::binding {
namespace {

// With no outputs to write, it describes them instead.
class Given final : public Host {
 public:
  Given(const Attributes& attributes, const FusionPassTensor* inputs, std::size_t count,
        const FusionPassTensor* outputs = nullptr)
      : attributes_(attributes), inputs_(inputs), count_(count), outputs_(outputs) {}

  FusionPassTensor described[3] = {};

  std::size_t input_count() const override { return count_; }

  // The CPU plugin narrows every int64 to int32.
  std::optional<Tensor> input(std::size_t index, const char*) const override {
    Tensor x = tensor_of(inputs_[index]);
    if (x.type != kInt32 || !attributes_.inputs[index].spec->takes("int64")) return x;
    x.type = kInt64;
    if (!outputs_) return x;
    const auto* narrow = reinterpret_cast<const std::int32_t*>(x.data);
    const Index count = std::accumulate(x.shape, x.shape + x.rank, Index{1}, std::multiplies<>());
    x.data = reinterpret_cast<const char*>(widened_.emplace_back(narrow, narrow + count).data());
    return x;
  }

  Tensor output(std::size_t index, const Index* shape, std::size_t rank) override {
    FusionPassTensor& own = described[index] = {like(index).type, rank, {}, nullptr};
    std::copy_n(shape, rank, own.shape);
    own.data = outputs_ && outputs_[index].data ? outputs_[index].data : &own;  // no past's address
    return tensor_of(own);
  }

  // The input whose type an output has.
  const FusionPassTensor& like(std::size_t output) const {
    return named(output == 0 ? "query" : output == 1 ? "past_key" : "past_value");
  }

  const FusionPassTensor& named(const std::string& name) const {
    for (std::size_t index = 0; index < std::min(count_, attributes_.inputs.size()); ++index)
      if (attributes_.inputs[index].name == name) return inputs_[index];
    reject(name + " is missing");
  }

 private:
  // Binding takes a null address for an absent tensor, but reads none.
  static Tensor tensor_of(const FusionPassTensor& x) {
    static const char nothing = 0;
    Tensor tensor{ElementType(x.type), x.rank, {}, x.data ? static_cast<char*>(x.data) : &nothing};
    std::copy_n(x.shape, x.rank, tensor.shape);
    return tensor;
  }

  const Attributes& attributes_;
  const FusionPassTensor* inputs_;
  const std::size_t count_;
  const FusionPassTensor* outputs_;
  mutable std::deque<std::vector<Index>> widened_;
};

Index heads_of(const FusionPassTensor& x, const Layout& layout) {
  return layout.heads ? layout.heads : layout.merged ? layout.merged : x.shape[layout.position[1]];
}

Index features_of(const FusionPassTensor& x, const Layout& layout) {
  return !layout.merged ? x.shape[3] : x.shape[2] < 0 ? -1 : x.shape[2] / layout.merged;
}

// While some sizes are unknown, an output has only its heads and its features.
FusionPassTensor outline(int type, const Layout& layout, Index heads, Index features) {
  FusionPassTensor x{type, layout.merged ? 3u : 4u, {-1, -1, -1, features}, nullptr};
  x.shape[layout.position[1]] = heads;
  if (layout.merged) x.shape[2] = features < 0 ? -1 : layout.merged * features;
  return x;
}

void outline_outputs(const Attributes& a, Given& given) {
  const FusionPassTensor &key = given.named("key"), &value = given.named("value");
  given.described[0] = outline(given.like(0).type, a.output, heads_of(given.like(0), a.query),
                               features_of(value, a.value));
  if (!a.constants.step.has_cache) return;
  given.described[1] =
      outline(given.like(1).type, a.cache, heads_of(key, a.key), features_of(key, a.key));
  given.described[2] =
      outline(given.like(2).type, a.cache, heads_of(value, a.value), features_of(value, a.value));
}

}  // namespace
}  // namespace fusion_pass::binding

using namespace fusion_pass;

const char* FusionPassOpen(const char* const* texts, FusionPassNode** node) {
  return failure_of([&] {
    *node = new FusionPassNode{
        binding::read_attributes({texts[0], texts[1], texts[2], texts[3], texts[4], texts[5]})};
  });
}

void FusionPassClose(FusionPassNode* node) { delete node; }

const char* FusionPassInfer(const FusionPassNode* node, const FusionPassTensor* inputs,
                            std::size_t count, FusionPassTensor* outputs,
                            std::size_t* output_count) {
  return failure_of([&] {
    binding::Given given(node->attributes, inputs, count);
    const auto is_known = [](const FusionPassTensor& x) {
      return !std::count(x.shape, x.shape + x.rank, -1);
    };
    if (std::all_of(inputs, inputs + count, is_known)) {
      binding::bind(given, node->attributes);
    } else {
      outline_outputs(node->attributes, given);
    }
    *output_count = node->attributes.constants.step.has_cache ? 3 : 1;
    std::copy_n(given.described, *output_count, outputs);
  });
}

const char* FusionPassRun(const FusionPassNode* node, const FusionPassTensor* inputs,
                          std::size_t count, const FusionPassTensor* outputs, int threads,
                          FusionPassParallelFor parallel_for) {
  return failure_of([&] {
    binding::Given given(node->attributes, inputs, count, outputs);
    cpu::Device device = node->device;
    device.limits.threads = threads;
    cpu::run(binding::bind(given, node->attributes), device, parallel_for);
  });
}
