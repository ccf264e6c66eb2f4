#include "cuda/features.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace fusion_pass::cuda {
namespace {

bool is_packed(const Problem& p) {
  return p.term_count && p.terms[p.term_count - 1].mask.type == Type::i64;
}

// A tensor is dense, so its rows are aligned if its first is and their length is.
bool is_aligned(const Problem& p, Index element_bytes) {
  for (const View* view : {&p.query, &p.key, &p.value, &p.output})
    if (reinterpret_cast<std::uintptr_t>(view->data) % 16) return false;
  // The copy engine cannot repeat a lone query.
  return p.head_size * element_bytes % 16 == 0 && p.value_size * element_bytes % 16 == 0 &&
         (p.query.row_stride || p.queries == 1 || is_packed(p));
}

Operands operands_of(const Problem& p, bool tf32) {
  if (p.query.type == Type::f16) return kHalf;
  if (p.query.type == Type::bf16) return kBfloat;
  if (p.query.type != Type::f32) throw std::runtime_error("the CUDA kernel takes only floats");
  // Rounding first costs a pass over Q, K and V, which is all that decoding does anyway.
  if (!is_decoding(sizes_of(p)) && is_aligned(p, 2)) {
    if (p.precision == Precision::fp16) return kHalf;
    if (p.precision == Precision::bf16 || p.precision == Precision::int8) return kBfloat;
  }
  return tf32 ? kTf32 : kSplitTf32;
}

// An axis of one element has no stride, and must not make a variant of its own.
Spread spread_of(const Problem& p, const View& view) {
  if (!view) return kAbsent;
  if (!view.column_stride && p.keys > 1) return kPerRow;
  return view.row_stride || is_decoding(sizes_of(p)) ? kDense : kPerKey;
}

TermFeatures term_features(const Problem& p, const Term& term) {
  TermFeatures f{};
  f.action = static_cast<int>(term.action);
  if (term.action == Action::floor) return f;
  if (term.indexing >= 0) {
    const Indexing& x = p.indexings[term.indexing];
    f.labels = bool{x.labels}, f.table = bool{x.table},
    f.table_type = static_cast<int>(x.table.type);
    f.key_index = bool{x.key_index}, f.regions = x.regions;
  }
  f.left = term.left != kUnbounded && !f.regions, f.right = term.right != kUnbounded && !f.regions;
  f.absolute = term.absolute && term.slopes;
  f.offset = bool{term.offset}, f.slopes = bool{term.slopes};
  f.bias = spread_of(p, term.bias), f.bias_type = static_cast<int>(term.bias.type);
  f.mask = spread_of(p, term.mask), f.slots = term.mask.type == Type::i64;
  return f;
}

// Rounding is a pass over Q and K, which only long rows of keys repay. A small head gains nothing,
// as its softmax outlasts its products.
bool is_worth_quantising(const Problem& p, const Features& f) {
  const bool is_narrowed = any_term(f, [](const TermFeatures& x) { return x.left || x.slopes; });
  return p.precision == Precision::int8 && p.head_size > 64 && p.keys >= 8192 &&
         p.queries * p.group >= 2048 && p.queries >= 512 && !is_narrowed && !is_packed(p);
}

}  // namespace

Sizes sizes_of(const Problem& p) { return {p.batch, p.kv_heads, p.group, p.queries, p.keys}; }

void drop_idle_terms(Problem& p) {
  const auto is_idle = [&](const Term& x) {
    return p.queries == 1 && x.offset.is_last() && x.right >= 0 && x.left == kUnbounded &&
           x.action != Action::floor && !x.bias && !x.mask && !x.slopes && x.indexing < 0;
  };
  p.term_count = std::remove_if(p.terms, p.terms + p.term_count, is_idle) - p.terms;
}

bool steps_itself(const Problem& p) {
  return is_decoding(sizes_of(p)) && is_aligned(p, bytes_of(p.query.type)) && !is_packed(p);
}

Features features_of(const Problem& p, bool tf32, const Limits& limits) {
  if (std::max(p.head_size, p.value_size) > 1 << 24)
    throw std::runtime_error("the CUDA kernel takes a head size of at most 2^24");
  Features features{};
  features.operands = operands_of(p, tf32);
  features.output_type = static_cast<int>(p.output.type);
  features.head_size = static_cast<int>(p.head_size);
  features.value_size = static_cast<int>(p.value_size);
  features.aligned = is_aligned(p, operand_bytes(features.operands));
  features.prescaled = p.scales || p.scale < 1e-30f || p.scale > 1e30f;
  features.lengths = bool{p.lengths};
  const bool converts = steps_itself(p);
  features.key_type = static_cast<int>((converts ? p.key : p.query).type);
  features.value_type = static_cast<int>((converts ? p.value : p.query).type);
  features.softcap = p.softcap > 0;
  features.term_count = p.term_count;
  for (int t = 0; t < p.term_count; ++t) features.terms[t] = term_features(p, p.terms[t]);
  features.quantised = is_worth_quantising(p, features) && suits_hopper(features, limits);
  return features;
}

float any_score(const Problem& p, const Features& features) {
  if (p.softcap > 0) return p.softcap;
  if (features.operands != kHalf || p.scales) return kAnyScore;
  return std::min(kAnyScore, std::abs(p.scale) * 0x1p32f * p.head_size);
}

}  // namespace fusion_pass::cuda
