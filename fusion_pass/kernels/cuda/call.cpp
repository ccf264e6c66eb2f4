#include "cuda/call.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "moves.h"

namespace fusion_pass::cuda {
namespace {

void add(Moves& moves, const Move& move) { moves.list[moves.count++] = move; }

// Adds a term that hides the keys outside a mask, which `moves` is to write.
void add_mask(Problem& p, Moves& moves, const Allocate& allocate) {
  if (p.term_count == kMaxTerms) throw std::invalid_argument("on CUDA, lengths count as a term");
  Term& term = p.terms[p.term_count++];
  term.action = Action::replace;
  term.fill = -INFINITY;
  moves.mask = allocate(p.batch * p.keys);
  term.mask = {moves.mask, Type::boolean, p.batch == 1 ? 0 : p.keys, 0, 0, p.keys != 1};
}

// The attention kernels read K and V in the query's type, and take lengths only as a mask.
Moves adapt_cache(Call& call, const Allocate& allocate) {
  Problem& p = call.problem;
  const Step& step = call.step;
  Moves moves{step, p.lengths, p.batch, p.keys};
  for (View* matrix : {&p.key, &p.value}) {
    if (matrix->type == p.query.type) continue;
    const bool is_key = matrix == &p.key;
    Extent size = is_key ? step.key : step.value;
    size.rows = p.keys;
    Move move = into_scratch(*matrix, size, p.query.type, false, allocate);
    move.scales = is_key ? step.key_scales : step.value_scales;
    add(moves, move);
  }
  if (p.lengths) add_mask(p, moves, allocate);
  p.lengths = {};
  return moves;
}

// They also take only padded batches. `after` gets the move that packs their output again.
Moves unpack(Call& call, Moves& after, const Allocate& allocate) {
  Problem& p = call.problem;
  const Step& step = call.step;
  const auto padded = [&](View& matrix, Index heads, Index columns) {
    Move move =
        into_scratch(matrix, {p.batch, heads, p.keys, columns}, matrix.type, false, allocate);
    move.packing = Move::unpacks;
    return move;
  };
  Moves moves{step, {}, p.batch, p.keys};
  add(moves, padded(p.query, step.query.heads, p.head_size));
  add(moves, padded(p.key, step.key.heads, p.head_size));
  add(moves, padded(p.value, step.value.heads, p.value_size));
  add_mask(p, moves, allocate);
  Move back = padded(p.output, step.query.heads, p.value_size);
  std::swap(back.fresh, back.to);
  back.packing = Move::packs;
  add(after, back);
  return moves;
}

void queue(const Moves& moves, Function kernel, Stream stream) {
  Index rows = moves.mask ? moves.batch * ceil_div(moves.keys, 32) : 0;
  for (const Move* move = moves.list; move < moves.list + moves.count; ++move)
    rows = std::max(rows, move->size.batch * move->size.heads * move->written_rows());
  const Index blocks = std::min<Index>(ceil_div(rows, kMoveThreads / 32), 1 << 16);
  const unsigned down = moves.count + (moves.mask != nullptr);
  if (blocks)
    launch({kernel, static_cast<unsigned>(blocks), kMoveThreads, 0, down}, stream, false, &moves);
}

}  // namespace

void run(Call call, const Overrides& overrides, Stream stream, const Allocate& allocate) {
  Problem& p = call.problem;
  const Step& step = call.step;
  if (step.slots && !step.query.rows) return;
  if (step.slots && !step.rotated) drop_full_slots(call);
  if (!step.has_cache && !step.rotated && !step.slots) return run(p, overrides, stream, allocate);
  if (!p.batch || !p.group || !p.value_size) return;
  const ContextScope context(stream);

  Moves moves{step, p.lengths, p.batch, p.keys}, after = moves;
  if (step.rotated) add(moves, into_scratch(p.query, step.query, p.query.type, true, allocate));
  if (step.has_cache) {
    add(moves, into_cache(call, p.key));
    add(moves, into_cache(call, p.value));
  } else if (step.rotated) {
    add(moves, into_scratch(p.key, step.key, p.key.type, true, allocate));
  }
  const Moves adapted = step.slots && !drop_full_slots(call) ? unpack(call, after, allocate)
                                                             : adapt_cache(call, allocate);
  const Function kernel = move_kernel(p, overrides, context);
  queue(moves, kernel, stream);
  queue(adapted, kernel, stream);
  run(p, overrides, stream, allocate);
  queue(after, kernel, stream);
}

}  // namespace fusion_pass::cuda
