// The moves that a call's step comes to, on any back end.
#pragma once

#include <algorithm>

#include "step.h"

namespace fusion_pass {

// Writes the present key or value. Afterwards `matrix`, which held the new rows, is the whole
// cache.
inline Move into_cache(Call& call, View& matrix) {
  const Step& s = call.step;
  Move move =
      &matrix == &call.problem.key
          ? Move{matrix, s.past_key, s.present_key, s.key_scales, s.starts, s.key, 0}
          : Move{matrix, s.past_value, s.present_value, s.value_scales, s.starts, s.value, 0};
  move.rows = std::max(move.size.past_rows, call.problem.keys);
  move.start = call.problem.keys - move.size.rows;
  move.rotates = s.rotated && &matrix == &call.problem.key;
  matrix = move.to;
  return move;
}

// For a call whose packed tokens are all of the padded batch's. Afterwards it is a plain one.
inline bool drop_full_slots(Call& call) {
  Problem& p = call.problem;
  if (call.step.query.rows != p.batch * p.keys) return false;
  for (View* view : {&p.query, &p.key, &p.value, &p.output})
    view->batch_stride = p.batch == 1 ? 0 : p.keys * view->row_stride;
  call.step.slots = {};
  return true;
}

// Copies a matrix into memory from `allocate`, in any type. Afterwards `matrix` is the copy.
template <typename Allocate>
Move into_scratch(View& matrix, Extent size, Type type, bool rotates, const Allocate& allocate) {
  const Index row = size.columns * bytes_of(type), head = size.rows * row,
              entry = size.heads * head;
  const auto stride = [](Index count, Index bytes) { return count == 1 ? 0 : bytes; };
  const View to{allocate(size.batch * entry), type,
                stride(size.batch, entry),    stride(size.heads, head),
                stride(size.rows, row),       bytes_of(type)};
  size.past_rows = 0;
  Move move{matrix, {}, to, {}, {}, size, size.rows};
  move.rotates = rotates;
  matrix = to;
  return move;
}

}  // namespace fusion_pass
