#include "binding/operand.h"

namespace fusion_pass::binding {
namespace {

struct KnownType {
  ElementType element;
  const char* name;
  Type type;
};
constexpr KnownType kTypes[] = {{kFloat, "float32", Type::f32},    {kHalf, "float16", Type::f16},
                                {kBfloat, "bfloat16", Type::bf16}, {kBool, "bool", Type::boolean},
                                {kInt64, "int64", Type::i64},      {kInt8, "int8", Type::i8},
                                {kInt32, "int32", Type::i32}};

Type type_of(const Operand& operand, const Spec& spec) {
  for (const KnownType& known : kTypes)
    if (known.element == operand.tensor.type && spec.takes(known.name)) return known.type;
  operand.fail("has an unsupported element type");
}

void lay_out_matrix(Operand& operand, const Layout& layout) {
  const Tensor& tensor = operand.tensor;
  if (tensor.rank != (layout.merged ? 3u : 4u))
    operand.fail(layout.merged ? "must have 3 axes" : "must have 4 axes");
  Index stored[4] = {tensor.shape[0], tensor.shape[1], tensor.shape[2], tensor.shape[3]};
  if (layout.merged) {
    if (stored[2] % layout.merged)
      operand.fail("does not split into " + std::to_string(layout.merged) + " heads");
    stored[3] = stored[2] / layout.merged;
    stored[2] = layout.merged;
  }
  operand.lay_out(stored, layout.position);
  if (!layout.heads) return;
  operand.size[kHead] = layout.heads;
  operand.view.data += layout.first_head * operand.view.head_stride;
  if (layout.heads == 1) operand.view.head_stride = 0;
}

// Aligned on its last axis, as broadcasting has it.
void lay_out_plainly(Operand& operand) {
  const Tensor& tensor = operand.tensor;
  Index stored[4] = {1, 1, 1, 1};
  std::copy_n(tensor.shape, tensor.rank, stored + 4 - tensor.rank);
  operand.lay_out(stored, {0, 1, 2, 3});
}

}  // namespace

Operands::Operands(Host& host, const Attributes& attributes, Call& call) {
  const std::size_t count = host.input_count();
  if (count > attributes.inputs.size()) reject("there are more inputs than have names");
  reserve(count);
  for (std::size_t index = 0; index < count; ++index) {
    const Input& input = attributes.inputs[index];
    const auto tensor = input.spec ? host.input(index, input.name.c_str()) : std::nullopt;
    if (!tensor) continue;
    if (find(input.name)) reject(input.name + " is given twice");
    Operand& operand = emplace_back();
    operand.name = input.name.c_str();
    operand.spec = input.spec;
    operand.term = input.term;
    operand.tensor = *tensor;
    operand.view.type = type_of(operand, *input.spec);
    if (input.spec->role == "matrix") {
      lay_out_matrix(operand, input.name == "query" ? attributes.query
                              : input.name == "key" ? attributes.key
                                                    : attributes.value);
    } else if (input.spec->role == "cache") {
      lay_out_matrix(operand, attributes.cache);
    } else {
      lay_out_plainly(operand);
    }
    input.in(call) = operand.view;
  }
}

Operand* Operands::find(std::string_view name) {
  for (Operand& operand : *this)
    if (operand.name == name) return &operand;
  return nullptr;
}

Operand& Operands::required(std::string_view name) {
  if (Operand* operand = find(name)) return *operand;
  reject(std::string(name) + " is missing");
}

View allocate_output(Host& host, std::size_t index, const Layout& layout, const Index (&size)[4],
                     const Operand& like) {
  Index stored[4];
  for (int axis = 0; axis < 4; ++axis) stored[layout.position[axis]] = size[axis];
  Index shape[4] = {stored[0], stored[1], stored[2], stored[3]};
  if (layout.merged &&
      (layout.merged != size[kHead] || __builtin_mul_overflow(stored[2], stored[3], &shape[2])))
    reject("merged_heads does not match the output's " + std::to_string(size[kHead]) + " heads");
  Operand output;
  output.tensor = host.output(index, shape, layout.merged ? 3 : 4);
  if (output.tensor.type != like.tensor.type)
    reject(std::string("an output must have the ") + like.name + "'s element type");
  output.view.type = like.view.type;
  output.lay_out(stored, layout.position);
  return output.view;
}

}  // namespace fusion_pass::binding
