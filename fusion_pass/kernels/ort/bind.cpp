#include "ort/bind.h"

#include <algorithm>

#include "ort/tensor.h"

namespace fusion_pass::ort {
namespace {

enum Axis { kBatch, kHead, kRow, kColumn };

// A tensor seen as [batch, head, row, column].
struct Operand {
  const char* name = "";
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

class Inputs {
 public:
  Inputs(const Api& api, const Context* context) : api_(api), context_(context) {
    api.check(KernelContext_GetInputCount, context, &count_);
  }

  std::size_t count() const { return count_; }

  Operand matrix(std::size_t index, const char* name, const Layout& layout) const {
    Operand operand = read(index, name, Type::f32);
    const Tensor& tensor = operand.tensor;
    if (!tensor.present) reject(std::string(name) + " is missing");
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
    return operand;
  }

  // An optional input that broadcasts against the scores, aligned on its last axis.
  Operand broadcast(std::size_t index, const char* name, Type kind) const {
    Operand operand = read(index, name, kind);
    const Tensor& tensor = operand.tensor;
    if (!tensor.present) return operand;
    Index stored[4] = {1, 1, 1, 1};
    std::copy_n(tensor.shape, tensor.rank, stored + 4 - tensor.rank);
    operand.lay_out(stored, {0, 1, 2, 3});
    return operand;
  }

 private:
  // A `kind` of f32 stands for any of the three float types.
  Operand read(std::size_t index, const char* name, Type kind) const {
    const Value* value = nullptr;
    if (index < count_) api_.check(KernelContext_GetInput, context_, index, &value);
    Operand operand;
    operand.name = name;
    operand.tensor = read_tensor(api_, value, name);
    if (!value) return operand;
    const ElementType type = operand.tensor.type;
    const bool fits = kind == Type::boolean ? type == kBool
                      : kind == Type::i64   ? type == kInt64
                                            : type == kFloat || type == kHalf || type == kBfloat;
    if (!fits) operand.fail("has an unsupported element type");
    operand.view.type = type == kHalf ? Type::f16 : type == kBfloat ? Type::bf16 : kind;
    return operand;
  }

  const Api& api_;
  const Context* context_;
  std::size_t count_ = 0;
};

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
  const ElementType wanted = p.query.type == Type::f32   ? kFloat
                             : p.query.type == Type::f16 ? kHalf
                                                         : kBfloat;
  if (output.tensor.type != wanted) reject("the output must have the query's element type");
  output.view.type = p.query.type;
  output.lay_out(stored, layout.position);
  return output.view;
}

}  // namespace

Problem bind(const Api& api, Context* context, const Attributes& attributes) {
  const Inputs inputs(api, context);
  Problem p = attributes.constants;
  const Operand query = inputs.matrix(kQuery, "query", attributes.query);
  const Operand key = inputs.matrix(kKey, "key", attributes.key);
  const Operand value = inputs.matrix(kValue, "value", attributes.value);
  if (key.view.type != query.view.type || value.view.type != query.view.type)
    reject("query, key and value must have one element type");
  if (inputs.count() > static_cast<std::size_t>(kFirstTerm + kTermInputs * p.term_count))
    reject("there are more inputs than the terms attribute describes");

  p.query = query.view;
  p.key = key.view;
  p.value = value.view;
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
  struct Extra {
    Operand operand;
    bool has_keys;
  } extras[kInputCount];
  int extra_count = 0;
  const auto take = [&](std::size_t index, const char* name, Type kind, bool has_keys) {
    if (index >= inputs.count()) return View{};
    const Operand operand = inputs.broadcast(index, name, kind);
    widen(p.batch, operand.size[kBatch]);
    widen(p.queries, operand.size[kRow]);
    extras[extra_count++] = {operand, has_keys};
    return operand.view;
  };
  p.scales = take(kScales, "scales", Type::f32, false);
  p.sinks = take(kSinks, "sinks", Type::f32, false);
  for (int t = 0; t < p.term_count; ++t) {
    const std::size_t first = kFirstTerm + kTermInputs * t;
    Term& term = p.terms[t];
    term.bias = take(first + kBias, "a bias", Type::f32, true);
    term.mask = take(first + kMask, "a mask", Type::boolean, true);
    term.slopes = take(first + kSlopes, "slopes", Type::f32, false);
    term.offset = take(first + kOffset, "an offset", Type::i64, false);
  }

  query.require(kBatch, p.batch, true);
  for (const Operand* operand : {&key, &value}) {
    operand->require(kBatch, p.batch, true);
    operand->require(kHead, p.kv_heads, true);
    operand->require(kRow, p.keys, false);
  }
  key.require(kColumn, p.head_size, false);
  if (p.head_size == 0) query.fail("has a head size of 0");
  for (int i = 0; i < extra_count; ++i) {
    const Operand& operand = extras[i].operand;
    operand.require(kBatch, p.batch, true);
    operand.require(kHead, heads, true);
    operand.require(kRow, p.queries, true);
    operand.require(kColumn, extras[i].has_keys ? p.keys : 1, true);
  }
  for (int t = 0; t < p.term_count; ++t)
    if (attributes.from_end[t]) p.terms[t].shift = p.keys - p.queries;
  p.output = allocate_output(api, context, attributes.output, p);
  return p;
}

}  // namespace fusion_pass::ort
