// Writes the rows of caches and of rotated or padded copies, a warp to a row. Memory is the limit,
// so the types are chosen at run time.
#pragma once

#include "cuda/device/common.cuh"

namespace fusion_pass::cuda {

INLINE float element(const char* row, Type type, int index) {
  if (type == Type::i8) return reinterpret_cast<const signed char*>(row)[index];
  if (type == Type::f16) return load<Type::f16>(row, index);
  return type == Type::bf16 ? load<Type::bf16>(row, index) : load<Type::f32>(row, index);
}

INLINE void set_element(char* row, Type type, int index, float x) {
  if (type == Type::f32) store<Type::f32>(row, index, x);
  if (type == Type::f16) store<Type::f16>(row, index, x);
  if (type == Type::bf16) store<Type::bf16>(row, index, x);
  if (type == Type::i8) row[index] = __float2int_rn(fminf(fmaxf(x, -128), 127));
}

// Zeros, if `from` is null.
INLINE void copy_row(char* to, const char* from, int bytes, int lane) {
  if ((reinterpret_cast<Index>(to) | reinterpret_cast<Index>(from) | bytes) % 8 == 0) {
    for (int i = lane; i < bytes / 8; i += 32)
      reinterpret_cast<Index*>(to)[i] = from ? reinterpret_cast<const Index*>(from)[i] : 0;
  } else {
    for (int i = lane; i < bytes; i += 32) to[i] = from ? from[i] : 0;
  }
}

INLINE void write_fresh_row(const Step& step, const Move& move, Index batch, Index head, Index row,
                            char* to, int lane) {
  const char* from = move.fresh.row(batch, head, row);
  const Type type = move.fresh.type;
  if (!move.rotates && !move.scales && type == move.to.type)
    return copy_row(to, from, move.size.columns * bytes_of(type), lane);
  const Index at = move.rotates ? step.position(batch, row) : 0;
  if (move.rotates && step.positions && (at < 0 || at >= step.table_rows)) return;
  const int pairs = move.rotates ? step.rotated / 2 : 0;
  for (int c = lane; c < move.size.columns; c += 32) {
    float x = element(from, type, c);
    if (c < 2 * pairs) {
      const bool is_second = step.interleaved ? c % 2 : c >= pairs;
      const int partner = step.interleaved ? c ^ 1 : is_second ? c - pairs : c + pairs;
      const int column = !step.pairs_share ? c : step.interleaved ? c / 2 : c - is_second * pairs;
      const float cos = element(step.cos.row(batch, 0, at), step.cos.type, column);
      const float sin = element(step.sin.row(batch, 0, at), step.sin.type, column);
      x = x * cos + element(from, type, partner) * (is_second ? sin : -sin);
    }
    if (move.scales) {
      const float scale =
          load<Type::f32>(move.scales.row(0, head, 0) + c * move.scales.column_stride);
      x = move.to.type == Type::i8 ? __fdiv_rn(x, scale) : x * scale;
    }
    set_element(to, move.to.type, c, x);
  }
}

// Between a place in the padded batch and its slot.
INLINE void move_token(const Step& step, const Move& move, Index batch, Index head, Index place,
                       int lane) {
  const Index slot = step.slots.column(batch, place);
  const bool present = 0 <= slot && slot < step.query.rows;
  const int bytes = move.size.columns * bytes_of(move.to.type);
  if (move.packing == Move::unpacks) {
    copy_row(const_cast<char*>(move.to.row(batch, head, place)),
             present ? move.fresh.row(0, head, slot) : nullptr, bytes, lane);
  } else if (present) {
    copy_row(const_cast<char*>(move.to.row(0, head, slot)), move.fresh.row(batch, head, place),
             bytes, lane);
  }
}

// The grid's second axis picks the move, and then the mask.
extern "C" __global__ __launch_bounds__(kMoveThreads) void move(
    const __grid_constant__ Moves moves) {
  const Step& step = moves.step;
  const Index thread = Index{blockIdx.x} * kMoveThreads + threadIdx.x;
  const Index threads = Index{gridDim.x} * kMoveThreads;
  const auto length = [&](Index batch) {
    return moves.lengths ? moves.lengths.integer(batch) : moves.keys;
  };
  if (blockIdx.y == moves.count) {
    for (Index i = thread; i < moves.batch * moves.keys; i += threads)
      moves.mask[i] = step.slots ? step.slots.column(i / moves.keys, i % moves.keys) >= 0
                                 : i % moves.keys < length(i / moves.keys);
    return;
  }
  const Move& move = moves.list[blockIdx.y];
  const Index rows = move.written_rows();
  const int lane = threadIdx.x % 32;
  for (Index i = thread / 32; i < move.size.batch * move.size.heads * rows; i += threads / 32) {
    const Index batch = i / rows / move.size.heads, head = i / rows % move.size.heads;
    if (move.packing != Move::keeps) {
      move_token(step, move, batch, head, i % rows, lane);
      continue;
    }
    const Index start = move.start_of(batch);
    if (start < 0 || start > move.size.past_rows || start + move.size.rows > move.rows) continue;
    const Index row = i % rows + (move.is_in_place() ? start : 0);
    char* to = const_cast<char*>(move.to.row(batch, head, row));
    if (start <= row && row < start + move.size.rows) {
      write_fresh_row(step, move, batch, head, row - start, to, lane);
    } else {
      const bool kept =
          row < move.size.past_rows && (row < start || !step.clears || row < length(batch));
      copy_row(to, kept ? move.past.row(batch, head, row) : nullptr,
               move.size.columns * bytes_of(move.to.type), lane);
    }
  }
}

}  // namespace fusion_pass::cuda
