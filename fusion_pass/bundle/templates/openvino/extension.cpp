// Lets OpenVINO read the bundle's ops. Each is one variant of the OpenCL kernel in kernels.xml.
//
// An op's inputs are Q, K, V, a table of sizes, tensors that broadcast against the scores, and
// others. All have four axes, in an order such as "bshd": batch, sequence, heads and features.
#include <algorithm>
#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>
#include <openvino/op/op.hpp>
#include <string>

namespace {

struct Variant {
  std::string query, key, value, output;
  std::size_t extras;  // how many inputs broadcast against the scores
  int64_t shares;      // if not 0, the op splits the keys into about so many, for the next to join
};

// `output` is batch, heads, queries and features.
ov::PartialShape shares_shape(const ov::PartialShape& output, ov::Dimension keys, int64_t enough) {
  if (output.is_dynamic() || keys.is_dynamic())
    return std::vector(4, ov::Dimension(0, 4));  // bounds get it memory, even if it is empty
  const auto size = [&](int axis) { return output[axis].get_length(); };
  const int64_t count =
      std::min(keys.get_length() / 256, enough / std::max<int64_t>(size(0) * size(1), 1));
  return {size(0), size(1), size(2) == 1 && count > 1 ? count : 0, size(3) + 2};
}

ov::PartialShape output_shape(const ov::Node& node, const Variant& variant) {
  const auto size = [&](std::size_t input, char axis) {
    const std::string order = input == 0   ? variant.query
                              : input == 1 ? variant.key
                              : input == 2 ? variant.value
                                           : "bhsd";
    const ov::PartialShape& shape = node.get_input_partial_shape(input);
    const ov::Dimension own = shape.rank().is_static() ? shape[order.find(axis)] : -1;
    return own.is_static() ? own : ov::Dimension::dynamic();
  };
  ov::Dimension batch = 1, rows = size(0, 's');
  for (std::size_t input = 0; input < 4 + variant.extras; ++input) {
    if (input == 3) continue;
    OPENVINO_ASSERT(ov::Dimension::broadcast_merge(batch, batch, size(input, 'b')),
                    "the batches of an attention's inputs do not broadcast together");
    if (input < 3) continue;
    const ov::Dimension own = size(input, 's');  // some are padded, so they need not agree
    if (rows.is_dynamic() || own.is_dynamic())
      rows = -1;
    else if (rows != 0 && (own == 0 || own.get_length() > rows.get_length()))
      rows = own;
  }
  // The kernel cannot fail, and would read outside its tensors.
  const ov::Dimension heads = size(0, 'h');
  bool fits = size(0, 'd').compatible(size(1, 'd'));
  for (std::size_t input = 1; input < node.get_input_size(); ++input) {
    const ov::Dimension own = size(input, 'h'), entries = size(input, 'b');
    if (input > 3)
      fits &= (own == 1 || own.compatible(heads)) && (entries == 1 || entries.compatible(batch));
    else if (input < 3 && own.is_static() && heads.is_static() && heads != 0)
      fits &= own != 0 && heads.get_length() % own.get_length() == 0;
  }
  OPENVINO_ASSERT(fits, "the batches, heads or head sizes of an attention's inputs do not agree");
  if (variant.shares)
    return shares_shape({batch, size(0, 'h'), rows, size(2, 'd')}, size(1, 's'), variant.shares);
  std::vector<ov::Dimension> shape;
  for (const char axis : variant.output)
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
      const Variant variant{__VA_ARGS__};                                                       \
      set_output_type(0, variant.shares ? ov::element::f32 : get_input_element_type(0),         \
                      output_shape(*this, variant));                                            \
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
