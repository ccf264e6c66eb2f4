#include "binding/bind.h"

#include "binding/bind_step.h"

namespace fusion_pass::binding {
namespace {

// The size of an axis that broadcasts across several operands: the one that is not 1.
void widen(Index& common, Index size) {
  if (common == 1) common = size;
}

void bind_table(const Operand& table, Index heads, Problem& p) {
  Indexing& indexing = p.indexings[p.terms[table.term].indexing];
  table.require(kBatch, p.batch, true);
  table.require(kHead, heads, true);
  table.require(kRow, indexing.regions ? 3 : 1, false);
  if (indexing.elements) table.fail("is its term's second table");
  indexing.elements = table.size[kColumn];
  if (!indexing.elements && p.keys && !p.has_no_output()) table.fail("is empty");
}

bool is_complete(const Problem& p, const Term& term) {
  static const Indexing none;
  const Indexing& x = term.indexing < 0 ? none : p.indexings[term.indexing];
  const bool gains = term.bias || term.slopes || (x.table && x.table.type != Type::boolean);
  return (x.table ? bool{x.row_index} : !x.row_index && !x.key_index && !x.regions) &&
         bool{x.labels} == (x.least || x.most) &&
         !(term.action == Action::zero && (gains || term.fill != 0));
}

// Afterwards the problem has the padded batch's sizes.
void bind_slots(const Operand& slots, Operands& operands, Call& call) {
  Problem& p = call.problem;
  if (call.step.has_cache) slots.fail("is given with a cache");
  if (p.term_count == kMaxTerms) slots.fail("counts as a term, and there are 8 already");
  if (slots.tensor.rank != 4) slots.fail("must have 4 axes");
  slots.require(kHead, 1, false);
  slots.require(kRow, 1, false);
  for (const char* name : {"query", "key", "value"}) {
    operands.required(name).require(kBatch, 1, false);
    operands.required(name).require(kRow, p.queries, false);
  }
  if (p.queries > slots.size[kBatch] * slots.size[kColumn])
    slots.fail("has no room for " + std::to_string(p.queries) + " tokens");
  p.batch = slots.size[kBatch];
  p.queries = p.keys = slots.size[kColumn];
}

}  // namespace

Call bind(Host& host, const Attributes& attributes) {
  Call call = attributes.constants;
  Problem& p = call.problem;
  Operands operands(host, attributes, call);
  bind_step(operands, call.step);
  const Operand &query = operands.required("query"), &key = operands.required("key"),
                &value = operands.required("value");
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
  const Operand* slots = operands.find("slots");
  for (const Operand& operand : operands) {
    if (operand.spec->role != "scores" || slots) continue;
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
  const Index output_size[] = {p.batch, heads, p.queries, p.value_size};
  if (slots) bind_slots(*slots, operands, call);
  for (const Operand& operand : operands) {
    if (operand.spec->role == "table") bind_table(operand, heads, p);
    if (operand.spec->role != "scores") continue;
    const Index full[] = {p.batch, heads, p.queries, p.keys};
    for (const Axis axis : {kBatch, kHead, kRow, kColumn})
      operand.require(axis, operand.spec->axes[axis] == '1' ? 1 : full[axis], true);
  }
  for (int t = 0; t < p.term_count; ++t) {
    if (attributes.from_end[t]) p.terms[t].shift = p.keys - p.queries;
    if (!p.has_no_output() && p.keys && !is_complete(p, p.terms[t]))
      reject("the inputs of term " + std::to_string(t) + " do not fit together");
  }
  if (operands.find("last")) bind_last(operands, attributes, call);
  p.output = allocate_output(host, 0, attributes.output, output_size, query);
  if (call.step.has_cache) allocate_presents(host, attributes.cache, operands, call);
  return call;
}

}  // namespace fusion_pass::binding
