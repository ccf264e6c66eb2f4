// Writes rows of a cache or of a rotated copy.
#pragma once

#include "cpu/pack.h"
#include "cpu/range.h"
#include "step.h"

namespace fusion_pass::cpu {
namespace {

// A table's row as floats: in place, or converted into `buffer`.
inline const float* table_row(const View& table, Index batch, Index row, Index columns,
                              float* buffer) {
  const Rows rows{table.row(batch, 0, row), 0, table.type, columns};
  if (table.type == Type::f32) return rows.floats(0);
  pack_rows(rows, 1, buffer, 0);
  return buffer;
}

inline void rotate(const Step& step, float* __restrict x, const float* __restrict cos,
                   const float* __restrict sin) {
  const Index pairs = step.rotated / 2;
  const auto turn = [&](Index a, Index b, Index first, Index second)
                        __attribute__((always_inline)) {
                          const float low = x[a], high = x[b];
                          x[a] = low * cos[first] - high * sin[first];
                          x[b] = high * cos[second] + low * sin[second];
                        };
  if (!step.interleaved) {
    const Index apart = step.pairs_share ? 0 : pairs;
    for (Index i = 0; i < pairs; ++i) turn(i, pairs + i, i, apart + i);
  } else if (step.pairs_share) {
    for (Index i = 0; i < pairs; ++i) turn(2 * i, 2 * i + 1, i, i);
  } else {
    for (Index i = 0; i < pairs; ++i) turn(2 * i, 2 * i + 1, 2 * i, 2 * i + 1);
  }
}

inline void write_fresh_row(const Step& step, const Move& move, Index batch, Index head, Index row,
                            char* to, float* scratch) {
  const Rows from{move.fresh.row(batch, head, row), 0, move.fresh.type, move.size.columns};
  const Type type = move.to.type;
  if (!move.rotates && !move.scales && from.type == type)
    return void(std::memcpy(to, from.data, move.size.columns * bytes_of(type)));
  pack_rows(from, 1, scratch, 0);
  if (move.rotates) {
    const Index at = step.position(batch, row, move.size.rows),
                columns = step.rotated >> step.pairs_share;
    const Index width = round_up(move.size.columns, kLanes);
    rotate(step, scratch, table_row(step.cos, batch, at, columns, scratch + width),
           table_row(step.sin, batch, at, columns, scratch + 2 * width));
  }
  const char* scales = move.scales ? move.scales.row(0, head / move.heads_per_scale, 0) : nullptr;
  for (Index c = 0; c < move.size.columns; c += kLanes) {
    Vec x = load(scratch + c);
    if (scales) {
      const Vec scale = move.scales.column_stride
                            ? load_from(scales, Type::f32, c, move.size.columns)
                            : splat(load<float>(scales));
      x = type == Type::i8 ? x / scale : x * scale;
    }
    store_to(to, type, c, move.size.columns, x);
  }
}

// Rows [begin, end) of one head. `scratch` holds three rows of floats, in whole vectors.
void move(const Call& call, const Move& move, Index batch, Index head, Index begin, Index end,
          float* scratch) {
  const Step& step = call.step;
  const Index start = move.start_of(batch), stop = start + move.size.rows;
  const Index bytes = move.size.columns * bytes_of(move.to.type);
  const Range ours{begin, end};
  const auto to = [&](Index row) { return const_cast<char*>(move.to.row(batch, head, row)); };
  // Calls body(first row, bytes), once if the rows adjoin.
  const auto for_runs = [&](Range rows, auto body) {
    rows = rows & ours;
    const Index run = move.to.row_stride == bytes ? rows.size() : 1;
    for (Index row = rows.begin; row < rows.end; row += run) body(row, run * bytes);
  };
  const Range fresh = ours & Range{start, stop};
  for (Index row = fresh.begin; row < fresh.end; ++row)
    write_fresh_row(step, move, batch, head, row - start, to(row), scratch);
  if (move.is_in_place() || move.rows == move.size.rows) return;
  const Index kept =
      smaller(move.size.past_rows, step.clears ? call.problem.keys_of(batch) : move.rows);
  for (const Range old : {Range{0, start}, Range{stop, kept}})
    for_runs(old,
             [&](Index row, Index n) { std::memcpy(to(row), move.past.row(batch, head, row), n); });
  for_runs({larger(stop, kept), move.rows},
           [&](Index row, Index n) { std::memset(to(row), 0, n); });
}

}  // namespace
}  // namespace fusion_pass::cpu
