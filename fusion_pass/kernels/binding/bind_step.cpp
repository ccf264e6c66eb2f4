#include "binding/bind_step.h"

namespace fusion_pass::binding {
namespace {

void require_broadcast(const Operand* operand, const Index (&size)[4]) {
  for (const Axis axis : {kBatch, kHead, kRow, kColumn})
    if (operand) operand->require(axis, size[axis], true);
}

Extent extent_of(const Operand& x) {
  return {x.size[kBatch], x.size[kHead], x.size[kRow], x.size[kColumn]};
}

// Stretches Q's and K's batch and rows to those of the tables, as a product with them would.
void bind_rotary(Operands& operands, Step& step) {
  const Operand &cos = operands.required("cos"), &sin = operands.required("sin");
  const Operand *positions = operands.find("positions"), *last = operands.find("last");
  const bool is_looked_up = positions || last;
  step.pairs_share = cos.size[kColumn] != step.rotated;
  step.table_rows = cos.size[kRow];
  for (const Operand* table : {&cos, &sin}) {
    table->require(kHead, 1, false);
    table->require(kColumn, step.rotated >> step.pairs_share, false);
    if (is_looked_up) table->require(kBatch, 1, false);
    if (is_looked_up) table->require(kRow, step.table_rows, false);
  }
  for (Operand* x : {&operands.required("query"), &operands.required("key")}) {
    if (step.rotated > x->size[kColumn]) x->fail("has fewer features than are to be rotated");
    if (last) continue;
    for (const Operand* table : {positions ? positions : &cos, positions ? positions : &sin}) {
      for (const Axis axis : {kBatch, kRow}) {
        if (x->size[axis] == 1) x->size[axis] = table->size[axis];
        if (x->size[axis]) table->require(axis, x->size[axis], true);  // there may be no new keys
      }
    }
  }
  const Operand* whole = last ? &operands.required("query") : positions;
  if (positions) require_broadcast(positions, {whole->size[kBatch], 1, whole->size[kRow], 1});
}

// Afterwards the key or the value has the rows that are attended to.
void bind_cache(Operands& operands, const std::string& name, Extent& size) {
  Operand& fresh = operands.required(name);
  const Operand &past = operands.required("past_" + name), *extent = operands.find("extent");
  size.past_rows = past.size[kRow];
  // As for a Concat, the other sizes of an empty part do not matter.
  if (size.past_rows && !size.rows) size.batch = fresh.size[kBatch] = past.size[kBatch];
  for (const Axis axis : {kBatch, kHead, kColumn})
    if (size.past_rows) past.require(axis, fresh.size[axis], false);
  const Operand* scales = operands.find(name + "_scales");
  if ((past.view.type == Type::i8) != (scales != nullptr))
    past.fail("must have scales if it is int8, and only then");
  require_broadcast(scales, {1, size.heads, 1, size.columns});
  for (const char* counts : {"starts", "lengths"})
    require_broadcast(operands.find(counts), {size.batch, 1, 1, 1});

  const Index keys = extent ? extent->size[kColumn] : size.past_rows + size.rows;
  if (!operands.find("starts") && !operands.find("last") &&
      (keys < size.rows || keys > size.past_rows + size.rows))
    reject("a total of " + std::to_string(keys) + " keys does not fit " +
           std::to_string(size.rows) + " new ones and a cache with room for " +
           std::to_string(size.past_rows));
  fresh.size[kRow] = keys;
}

}  // namespace

void bind_step(Operands& operands, Step& step) {
  for (const Operand& operand : operands) {
    const std::string_view name = operand.spec->name, role = operand.spec->role;
    const bool is_rotary = name == "cos" || name == "sin" || name == "positions";
    if ((role == "step" || role == "cache") && !(is_rotary ? step.rotated != 0 : step.has_cache))
      operand.fail(is_rotary ? "is given, but nothing is rotated" : "is given without a present");
  }
  if (step.rotated) bind_rotary(operands, step);
  step.query = extent_of(operands.required("query"));
  step.key = extent_of(operands.required("key"));
  step.value = extent_of(operands.required("value"));
  if (!step.has_cache) return;
  bind_cache(operands, "key", step.key);
  bind_cache(operands, "value", step.value);
}

void bind_last(Operands& operands, const Attributes& attributes, Call& call) {
  Problem& p = call.problem;
  Step& step = call.step;
  const Operand& last = operands.required("last");
  if (step.starts || p.lengths) last.fail("is given with starts or lengths");
  require_broadcast(&last, {1, 1, 1, p.batch});
  for (const Extent& size : {step.query, step.key, step.value})
    if (size.batch != p.batch || size.rows != p.queries)
      last.fail("needs one batch and one number of new tokens in query, key and value");
  p.lengths = step.starts = {last.view.data, Type::i32, last.view.column_stride};
  if (step.rotated && !step.positions) step.positions = step.starts;
  for (int t = 0; t < p.term_count; ++t) {
    if (!attributes.from_end[t]) continue;
    if (p.terms[t].offset) last.fail("is given with a term that has both an offset and from_end");
    p.terms[t].offset = step.starts, p.terms[t].shift = 0;
  }
}

void allocate_presents(Host& host, const Layout& layout, Operands& operands, Call& call) {
  const auto allocate = [&](std::size_t index, const Operand& past, const Extent& size) {
    const Index rows = std::max(size.past_rows, call.problem.keys);
    const auto full = [&] {
      return "the cache has room for " + std::to_string(size.past_rows) + " tokens, and " +
             std::to_string(rows) + " are needed";
    };
    View present;
    try {
      present =
          allocate_output(host, index, layout, {size.batch, size.heads, rows, size.columns}, past);
    } catch (const std::runtime_error& error) {  // the caller has bound a buffer of another shape
      if (rows == size.past_rows) throw;
      reject(full() + " (" + error.what() + ")");
    }
    if (size.past_rows && present && present.data == past.view.data && rows != size.past_rows)
      reject(full());
    return present;
  };
  Step& step = call.step;
  step.present_key = allocate(1, operands.required("past_key"), step.key);
  step.present_value = allocate(2, operands.required("past_value"), step.value);
}

}  // namespace fusion_pass::binding
