#include "cpu/packed.h"

#include <cmath>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <string>

#include "cpu/buffer.h"
#include "moves.h"

namespace fusion_pass::cpu {
namespace {

struct Sequence {
  Index entry, first_row, rows = 0;
  Index first = 0, end = 0;  // its places in the padded batch, from its first token to its last

  Index span() const { return end - first; }
};

// Those that have a token.
std::vector<Sequence> sequences_of(const Call& call) {
  std::vector<Sequence> found;
  Index row = 0;
  for (Index b = 0; b < call.problem.batch; ++b) {
    Sequence sequence{b, row};
    for (Index j = 0; j < call.problem.keys; ++j) {
      const Index slot = call.step.slots.column(b, j);
      if (slot == -1) continue;
      if (slot != row)
        throw std::invalid_argument("in sequence " + std::to_string(b) + ", a slot is " +
                                    std::to_string(slot) + " where " + std::to_string(row) +
                                    " or -1 would fit");
      if (!sequence.rows++) sequence.first = j;
      sequence.end = j + 1;
      ++row;
    }
    if (sequence.rows) found.push_back(sequence);
  }
  if (row != call.step.query.rows)
    throw std::invalid_argument("the slots name " + std::to_string(row) +
                                " tokens, but there are " + std::to_string(call.step.query.rows));
  return found;
}

// Queries and keys move by as much, so their distances stay.
Problem part_of(Problem p, const Sequence& sequence) {
  const auto move = [&](View& view) {
    if (view)
      view.data = view.row(sequence.entry, 0, sequence.first) + sequence.first * view.column_stride;
  };
  move(p.scales);
  move(p.sinks);
  for (Term* term = p.terms; term < p.terms + p.term_count; ++term)
    for (View* view : {&term->bias, &term->mask, &term->slopes, &term->offset}) move(*view);
  for (Indexing& x : p.indexings) {
    for (View* view : {&x.labels, &x.least, &x.most, &x.row_index, &x.key_index}) move(*view);
    if (x.table) x.table.data = x.table.row(sequence.entry, 0, 0);
    if (x.table && !x.key_index) x.table.data += sequence.first * x.table.column_stride;
  }
  for (View* view : {&p.query, &p.key, &p.value, &p.output})
    view->data = view->row(0, 0, sequence.first_row);
  p.batch = 1;
  p.queries = p.keys = sequence.span();
  return p;
}

// A sequence with holes is computed on a copy in which each token has its own place again.
class Spread {
 public:
  // Afterwards `part` reads and writes that copy.
  Spread(const Step& step, const Sequence& sequence, Problem& part)
      : output_(part.output), heads_(part.kv_heads * part.group), present_(sequence.span()) {
    for (Index j = 0; j < sequence.span(); ++j)
      present_[j] = step.slots.column(sequence.entry, sequence.first + j) >= 0;
    spread(part.query, heads_, part.head_size, buffers_[0]);
    spread(part.key, part.kv_heads, part.head_size, buffers_[1]);
    spread(part.value, part.kv_heads, part.value_size, buffers_[2]);
    result_ = part.output = allocate(output_.type, heads_, part.value_size, buffers_[3]);
    Term& term = part.terms[part.term_count++];
    term.mask = {present_.data(), Type::boolean, 0, 0, 0, 1};
    term.action = Action::replace;
    term.fill = -INFINITY;
  }

  void collect() const {
    for (Index h = 0; h < heads_; ++h)
      for (Index j = 0, row = 0; j < span(); ++j)
        if (present_[j])
          std::memcpy(const_cast<char*>(output_.row(0, h, row++)), result_.row(0, h, j),
                      result_.row_stride);
  }

 private:
  Index span() const { return static_cast<Index>(present_.size()); }

  View allocate(Type type, Index heads, Index columns, Buffer& buffer) const {
    const Index row = columns * bytes_of(type);
    return {buffer.reserve(heads * span() * row), type, 0, span() * row, row, bytes_of(type)};
  }

  void spread(View& matrix, Index heads, Index columns, Buffer& buffer) const {
    const View to = allocate(matrix.type, heads, columns, buffer);
    for (Index h = 0; h < heads; ++h) {
      for (Index j = 0, row = 0; j < span(); ++j) {
        char* own = const_cast<char*>(to.row(0, h, j));
        if (present_[j]) {
          std::memcpy(own, matrix.row(0, h, row++), to.row_stride);
        } else {
          std::memset(own, 0, to.row_stride);
        }
      }
    }
    matrix = to;
  }

  View output_, result_;
  Index heads_;
  std::vector<char> present_;
  Buffer buffers_[4];
};

}  // namespace

void run_packed(Call& call, const Device& device, const ParallelFor& parallel_for) {
  const std::vector<Sequence> sequences = sequences_of(call);
  const Problem& p = call.problem;
  if (p.has_no_output()) return;
  if (drop_full_slots(call)) return run(p, device, parallel_for);
  std::vector<Problem> parts;
  parts.reserve(sequences.size());
  std::deque<Spread> spreads;
  for (const Sequence& sequence : sequences) {
    parts.push_back(part_of(p, sequence));
    if (sequence.rows < sequence.span()) spreads.emplace_back(call.step, sequence, parts.back());
  }
  run(parts, device, parallel_for);
  for (const Spread& spread : spreads) spread.collect();
}

}  // namespace fusion_pass::cpu
