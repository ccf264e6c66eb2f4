// FusionPassSDPA as an extension of OpenVINO's CPU plugin, which runs it on its own threads.
//
// An extension suits only the release of OpenVINO that it was built with, so this comes as source.
#include <array>
#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>
#include <openvino/core/parallel.hpp>
#include <openvino/core/version.hpp>
#include <openvino/op/op.hpp>

#include "calls.h"

namespace {

// The plugin turns booleans into bytes.
const std::pair<ov::element::Type, int> kTypes[] = {
    {ov::element::f32, 1},  {ov::element::i8, 3},      {ov::element::i32, 6},
    {ov::element::i64, 7},  {ov::element::boolean, 9}, {ov::element::u8, 9},
    {ov::element::f16, 10}, {ov::element::bf16, 16}};

void check(const char* failure) {
  if (failure) OPENVINO_THROW("FusionPassSDPA: ", failure);
}

FusionPassTensor describe(ov::element::Type type, const ov::PartialShape& shape,
                          const void* data = nullptr) {
  FusionPassTensor x{0, 4, {-1, -1, -1, -1}, const_cast<void*>(data)};
  for (const auto& [theirs, ours] : kTypes)
    if (theirs == type) x.type = ours;
  if (shape.rank().is_dynamic()) return x;
  if ((x.rank = shape.size()) > 4) check("an input has more than 4 axes");
  for (std::size_t i = 0; i < x.rank; ++i)
    x.shape[i] = shape[i].is_static() ? shape[i].get_length() : -1;
  return x;
}

class FusionPassSDPA : public ov::op::Op {
 public:
  OPENVINO_OP("FusionPassSDPA");

  bool visit_attributes(ov::AttributeVisitor& visitor) override {
    visitor.on_attribute("op_version", version_);
    for (std::size_t i = 0; i < std::size(kNames); ++i) visitor.on_attribute(kNames[i], texts_[i]);
    return true;
  }

  void validate_and_infer_types() override {
    if (!node_) open();
    std::vector<FusionPassTensor> inputs;
    for (const auto& x : input_values())
      inputs.push_back(describe(x.get_element_type(), x.get_partial_shape()));
    const std::vector<FusionPassTensor> outputs = infer(inputs);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const FusionPassTensor& x = outputs[i];
      const auto is_its = [&](const auto& row) { return row.second == x.type; };
      const auto* row = std::find_if(std::begin(kTypes), std::end(kTypes), is_its);
      set_output_type(i, row == std::end(kTypes) ? ov::element::dynamic : row->first,
                      std::vector<std::int64_t>(x.shape, x.shape + x.rank));
    }
  }

  std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
    const auto copy = std::make_shared<FusionPassSDPA>();
    copy->version_ = version_, copy->texts_ = texts_, copy->node_ = node_;
    copy->set_arguments(inputs);
    copy->validate_and_infer_types();
    return copy;
  }

  bool has_evaluate() const override { return true; }

  bool evaluate(ov::TensorVector& results, const ov::TensorVector& given) const override {
    std::vector<FusionPassTensor> inputs;
    for (const ov::Tensor& x : given)
      inputs.push_back(describe(x.get_element_type(), x.get_shape(), x.data()));
    std::vector<FusionPassTensor> outputs = infer(inputs);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      results.at(i).set_shape({outputs[i].shape, outputs[i].shape + outputs[i].rank});
      outputs[i].data = results[i].data();
    }
    check(FusionPassRun(node_.get(), inputs.data(), inputs.size(), outputs.data(),
                        parallel_get_max_threads(),
                        [](std::size_t count, FusionPassJob job, void* data) {
                          ov::parallel_for(count, [&](std::size_t index) { job(data, index); });
                        }));
    return true;
  }

 private:
  static constexpr const char* kNames[] = {"inputs",   "outputs", "layouts",
                                           "settings", "terms",   "softmax_precision"};

  void open() {
    if (version_ != "2")
      check("it is of another version; fuse the model again for the target openvino-cpu");
    const char* texts[std::size(kNames)];
    for (std::size_t i = 0; i < std::size(kNames); ++i) texts[i] = texts_[i].c_str();
    FusionPassNode* node = nullptr;
    check(FusionPassOpen(texts, &node));
    node_.reset(node, FusionPassClose);
  }

  std::vector<FusionPassTensor> infer(const std::vector<FusionPassTensor>& inputs) const {
    FusionPassTensor outputs[3];
    std::size_t count = 0;
    check(FusionPassInfer(node_.get(), inputs.data(), inputs.size(), outputs, &count));
    return {outputs, outputs + count};
  }

  std::string version_;
  std::array<std::string, std::size(kNames)> texts_;
  std::shared_ptr<FusionPassNode> node_;
};

#define JOINED(major, minor, patch) #major "." #minor "." #patch
#define RELEASE(...) JOINED(__VA_ARGS__)

std::vector<ov::Extension::Ptr> extensions() {
  const char* built =
      RELEASE(OPENVINO_VERSION_MAJOR, OPENVINO_VERSION_MINOR, OPENVINO_VERSION_PATCH);
  const std::string running = ov::get_openvino_version().buildNumber;
  if (running.substr(0, running.find('-')) != built)
    OPENVINO_THROW("fusion-pass's extension was built for OpenVINO ", built, ", and this is ",
                   running, "; build it again with this release");
  return {std::make_shared<ov::OpExtension<FusionPassSDPA>>()};
}

}  // namespace

OPENVINO_CREATE_EXTENSIONS(extensions());
