#include "ort/bind.h"

#include <algorithm>

#include "ort/tensor.h"

namespace fusion_pass::ort {
namespace {

enum Axis { kBatch, kHead, kRow, kColumn };

// A tensor seen as [batch, head, row, column].
struct Operand {
  const char* name = "";
  const Spec* spec = nullptr;
  Tensor tensor;
  Index size[4] = {1, 1, 1, 1};
  View view;

  [[noreturn]] void fail(const std::string& problem) const {
    reject(std::string(name) + " " + tensor.shape_text() + " " + problem);
  }

  void require(Axis axis, Index wanted, bool may_broadcast) const {
    static const char* const nouns[] = {"batch entries", "heads", "rows", "columns"};
    if (size[axis] != wanted && !(may_broadcast && size[axis] == 1))
      fail("has " + std::to_string(size[axis]) + " " + nouns[axis] + " where " +
           std::to_string(wanted) + (may_broadcast && wanted != 1 ? " or 1" : "") + " would fit");
  }

  void lay_out(const Index (&stored)[4], const int (&position)[4]) {
    // An empty tensor is never read, and the product of its other sizes may overflow.
    Index step = std::count(stored, stored + 4, 0) ? 0 : bytes_of(view.type), strides[4];
    for (int i = 3; i >= 0; --i) {
      strides[i] = stored[i] == 1 ? 0 : step;
      step *= stored[i];
    }
    for (int axis = 0; axis < 4; ++axis) size[axis] = stored[position[axis]];
    view.data = tensor.data;
    view.batch_stride = strides[position[kBatch]];
    view.head_stride = strides[position[kHead]];
    view.row_stride = strides[position[kRow]];
    view.column_stride = strides[position[kColumn]];
  }
};

struct KnownType {
  ElementType element;
  const char* name;
  Type type;
};
constexpr KnownType kTypes[] = {{kFloat, "float32", Type::f32},
                                {kHalf, "float16", Type::f16},
                                {kBfloat, "bfloat16", Type::bf16},
                                {kBool, "bool", Type::boolean},
                                {kInt64, "int64", Type::i64}};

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
}

// Aligned on its last axis, as broadcasting has it.
void lay_out_plainly(Operand& operand) {
  const Tensor& tensor = operand.tensor;
  Index stored[4] = {1, 1, 1, 1};
  std::copy_n(tensor.shape, tensor.rank, stored + 4 - tensor.rank);
  operand.lay_out(stored, {0, 1, 2, 3});
}

// Every input that is there and is no placeholder. Each one's view also goes into the Problem.
std::vector<Operand> read_inputs(const Api& api, const Context* context,
                                 const Attributes& attributes, Problem& p) {
  std::size_t count = 0;
  api.check(KernelContext_GetInputCount, context, &count);
  if (count > attributes.inputs.size()) reject("there are more inputs than have names");
  std::vector<Operand> operands;
  operands.reserve(count);
  for (std::size_t index = 0; index < count; ++index) {
    const Input& input = attributes.inputs[index];
    const Value* value = nullptr;
    if (input.spec) api.check(KernelContext_GetInput, context, index, &value);
    if (!value) continue;
    Operand& operand = operands.emplace_back();
    operand.name = input.name.c_str();
    operand.spec = input.spec;
    operand.tensor = read_tensor(api, value, operand.name);
    operand.view.type = type_of(operand, *input.spec);
    if (input.spec->role != "matrix") {
      lay_out_plainly(operand);
    } else {
      lay_out_matrix(operand, input.name == "query" ? attributes.query
                              : input.name == "key" ? attributes.key
                                                    : attributes.value);
    }
    View& place = input.in(p);
    if (place) operand.fail("is given twice");
    place = operand.view;
  }
  return operands;
}

const Operand& required(const std::vector<Operand>& operands, std::string_view name) {
  for (const Operand& operand : operands)
    if (operand.name == name) return operand;
  reject(std::string(name) + " is missing");
}

// The size of an axis that broadcasts across several operands: the one that is not 1.
void widen(Index& common, Index size) {
  if (common == 1) common = size;
}

View allocate_output(const Api& api, Context* context, const Layout& layout, const Problem& p) {
  const Index size[4] = {p.batch, p.kv_heads * p.group, p.queries, p.value_size};
  Index stored[4];
  for (int axis = 0; axis < 4; ++axis) stored[layout.position[axis]] = size[axis];
  Index shape[4] = {stored[0], stored[1], stored[2], stored[3]};
  if (layout.merged &&
      (layout.merged != size[kHead] || __builtin_mul_overflow(stored[2], stored[3], &shape[2])))
    reject("merged_heads does not match the output's " + std::to_string(size[kHead]) + " heads");
  Value* value = nullptr;
  api.check(KernelContext_GetOutput, context, 0, shape, layout.merged ? 3 : 4, &value);
  Operand output;
  output.tensor = read_tensor(api, value, "the output");
  output.name = "the output";
  output.view.type = type_of(output, kSchema[0]);
  if (output.view.type != p.query.type) reject("the output must have the query's element type");
  output.lay_out(stored, layout.position);
  return output.view;
}

}  // namespace

Problem bind(const Api& api, Context* context, const Attributes& attributes) {
  Problem p = attributes.constants;
  const std::vector<Operand> operands = read_inputs(api, context, attributes, p);
  const Operand &query = required(operands, "query"), &key = required(operands, "key"),
                &value = required(operands, "value");
  if (key.view.type != query.view.type || value.view.type != query.view.type)
    reject("query, key and value must have one element type");

  p.batch = query.size[kBatch];
  p.queries = query.size[kRow];
  p.head_size = query.size[kColumn];
  p.kv_heads = key.size[kHead];
  p.keys = value.size[kRow];
  p.value_size = value.size[kColumn];
  widen(p.batch, key.size[kBatch]);
  widen(p.batch, value.size[kBatch]);
  widen(p.kv_heads, value.size[kHead]);
  const Index heads = query.size[kHead];
  if (p.kv_heads ? heads % p.kv_heads : heads)
    query.fail("has no whole number of heads for each of " + std::to_string(p.kv_heads) +
               " KV heads");
  p.group = heads ? heads / p.kv_heads : 0;

  // The sizes are final only once every input has been seen, so checking takes a second pass.
  for (const Operand& operand : operands) {
    if (operand.spec->role != "scores") continue;
    widen(p.batch, operand.size[kBatch]);
    widen(p.queries, operand.size[kRow]);
  }

  query.require(kBatch, p.batch, true);
  query.require(kRow, p.queries, true);
  for (const Operand* operand : {&key, &value}) {
    operand->require(kBatch, p.batch, true);
    operand->require(kHead, p.kv_heads, true);
    operand->require(kRow, p.keys, false);
  }
  key.require(kColumn, p.head_size, false);
  if (p.head_size == 0) query.fail("has a head size of 0");
  for (const Operand& operand : operands) {
    if (operand.spec->role != "scores") continue;
    operand.require(kBatch, p.batch, true);
    operand.require(kHead, heads, true);
    operand.require(kRow, p.queries, true);
    operand.require(kColumn, operand.spec->axes[kColumn] == 'j' ? p.keys : 1, true);
  }
  for (int t = 0; t < p.term_count; ++t)
    if (attributes.from_end[t]) p.terms[t].shift = p.keys - p.queries;
  p.output = allocate_output(api, context, attributes.output, p);
  return p;
}

}  // namespace fusion_pass::ort
