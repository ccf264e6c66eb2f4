// Lets OpenVINO read the bundle's ops. Each is one variant of the OpenCL kernel in kernels.xml.
//
// An op's inputs are Q, K, V, a table of sizes, and then tensors that broadcast against the scores.
// All have four axes, in an order such as "bshd": batch, sequence, heads and features.
#include <algorithm>
#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>
#include <openvino/op/op.hpp>
#include <string>

namespace {

struct Orders {
  std::string query, key, value, output;
};

ov::PartialShape output_shape(const ov::Node& node, const Orders& orders) {
  const auto size = [&](std::size_t input, char axis) {
    const std::string order = input == 0   ? orders.query
                              : input == 1 ? orders.key
                              : input == 2 ? orders.value
                                           : "bhsd";
    const ov::PartialShape& shape = node.get_input_partial_shape(input);
    const ov::Dimension own = shape.rank().is_static() ? shape[order.find(axis)] : -1;
    return own.is_static() ? own : ov::Dimension::dynamic();
  };
  ov::Dimension batch = 1, rows = size(0, 's');
  for (std::size_t input = 0; input < node.get_input_size(); ++input) {
    if (input == 3) continue;
    OPENVINO_ASSERT(ov::Dimension::broadcast_merge(batch, batch, size(input, 'b')),
                    "the batches of an attention's inputs do not broadcast together");
    if (input < 3) continue;
    const ov::Dimension own = size(input, 's');  // some are padded, so they need not agree
    rows = rows.is_static() && own.is_static() ? std::max(rows.get_length(), own.get_length()) : -1;
  }
  std::vector<ov::Dimension> shape;
  for (const char axis : orders.output)
    shape.push_back(axis == 'b' ? batch : axis == 's' ? rows : size(axis == 'd' ? 2 : 0, axis));
  return shape;
}

#define VARIANT(Name, ...)                                                                      \
  class Name : public ov::op::Op {                                                              \
   public:                                                                                      \
    OPENVINO_OP(#Name);                                                                         \
    Name() = default;                                                                           \
    explicit Name(const ov::OutputVector& inputs) : Op(inputs) {                                \
      constructor_validate_and_infer_types();                                                   \
    }                                                                                           \
    void validate_and_infer_types() override {                                                  \
      set_output_type(0, get_input_element_type(0), output_shape(*this, {__VA_ARGS__}));        \
    }                                                                                           \
    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& x) const override { \
      return std::make_shared<Name>(x);                                                         \
    }                                                                                           \
    bool visit_attributes(ov::AttributeVisitor&) override { return true; }                      \
  };
#include "variants.inc"
#undef VARIANT

std::vector<ov::Extension::Ptr> extensions() {
#define VARIANT(Name, ...) std::make_shared<ov::OpExtension<Name>>(),
  return {
#include "variants.inc"
  };
}

}  // namespace

OPENVINO_CREATE_EXTENSIONS(extensions());
