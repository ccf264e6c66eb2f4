#include "cuda/call.h"

#include <algorithm>
#include <cmath>

#include "cuda/features.h"
#include "cuda/gpu.h"
#include "moves.h"

namespace fusion_pass::cuda {
namespace {

void add(Moves& moves, const Move& move) { moves.list[moves.count++] = move; }

// For the kernels that read K and V only in the query's type.
void convert_cache(Problem& p, Moves& moves, const Allocate& allocate) {
  const Step& step = moves.step;
  for (View* matrix : {&p.key, &p.value}) {
    if (matrix->type == p.query.type) continue;
    const bool is_key = matrix == &p.key;
    Extent size = is_key ? step.key : step.value;
    size.rows = p.keys;
    Move move = into_scratch(*matrix, size, p.query.type, false, allocate);
    move.scales = is_key ? step.key_scales : step.value_scales;
    add(moves, move);
  }
}

// The kernels know packed tokens by a last term whose mask is the slots.
void hide_absent_keys(Problem& p, const View& slots) {
  Term& term = p.terms[p.term_count++] = {};
  term.mask = slots, term.action = Action::replace, term.fill = -INFINITY;
}

// Leaves the new rows of a cache in place to the decoding kernel. Unless a term is as long as the
// keys, the lengths may then grow up to the cache's room.
void write_while_decoding(const Move& key, const Move& value, Job& job) {
  DecodingStep& step = job.step;
  Problem& p = job.problem;
  step.key = key.fresh, step.value = value.fresh, step.starts = key.starts;
  step.new_rows = key.size.rows, step.start = key.start;
  const Index room = std::min(key.rows, value.rows);
  step.latest_start = room - step.new_rows;
  const bool has_columns = std::any_of(p.terms, p.terms + p.term_count, [](const Term& term) {
    return term.bias || term.mask || term.indexing >= 0;
  });
  if (p.lengths && !has_columns) job.likely_keys = p.keys, p.keys = room;
}

void queue(const Moves& moves, Function kernel, Stream stream) {
  Index rows = 0;
  for (const Move* move = moves.list; move < moves.list + moves.count; ++move)
    rows = std::max(rows, move->size.batch * move->size.heads * move->written_rows());
  const unsigned blocks = std::min<Index>(ceil_div(rows, kMoveThreads / 32), 1 << 16);
  const unsigned down = moves.count;
  if (blocks) launch({kernel, blocks, kMoveThreads, 0, down}, stream, false, &moves);
}

// Rotates and fills the cache, or leaves that to the kernel. `job` then has the call's problem.
void take_step(Call& call, Job& job, const Overrides& overrides, Stream stream,
               const ContextScope& context, const Allocate& allocate) {
  Problem& p = call.problem;
  const Step& step = call.step;
  Moves moves{step, p.lengths, p.keys}, conversions = moves;
  if (step.has_cache) {
    add(moves, into_cache(call, p.key));
    add(moves, into_cache(call, p.value));
  } else {
    add(moves, into_scratch(p.key, step.key, p.key.type, true, allocate));
  }
  const bool is_inside = !step.slots && p.queries && p.keys && steps_itself(p);
  if (!is_inside) convert_cache(p, conversions, allocate);
  job.step.rotation = step;
  job.step.key_scales = step.key_scales, job.step.value_scales = step.value_scales;
  job.step.rotates_queries =
      step.rotated && is_inside && variant_of(p, overrides, context).tiling.slice >= p.head_size;
  const Move key = moves.list[0], value = moves.list[1];
  const bool writes = is_inside && key.is_in_place() && value.is_in_place() &&
                      key.size.rows <= p.queries && key.size.rows == value.size.rows;
  if (writes) moves.count = 0;
  if (step.rotated && !job.step.rotates_queries)
    add(moves, into_scratch(p.query, step.query, p.query.type, true, allocate));
  if (step.slots && !drop_full_slots(call)) hide_absent_keys(p, step.slots);
  job.problem = p;
  if (writes) write_while_decoding(key, value, job);
  if (!moves.count) return;
  const Function kernel = Gpu::of(context).kernels(variant_of(p, overrides, context)).move;
  queue(moves, kernel, stream);
  queue(conversions, kernel, stream);
}

}  // namespace

void run(Call call, const Overrides& overrides, Stream stream, const Allocate& allocate) {
  Problem& p = call.problem;
  const Step& step = call.step;
  if (!p.batch || !p.group || !p.value_size || (step.slots && !step.query.rows)) return;
  const ContextScope context(stream);
  drop_idle_terms(p);
  Job job;
  if (step.has_cache || step.rotated) {
    take_step(call, job, overrides, stream, context, allocate);
  } else {
    if (step.slots && !drop_full_slots(call)) hide_absent_keys(p, step.slots);
    job.problem = p;
  }
  if (step.slots) job.tokens = step.query.rows;
  run(job, overrides, stream, context, allocate);
}

}  // namespace fusion_pass::cuda
