// Rotates a new row and writes it into a cache. Memory is the limit, so the types are chosen at run
// time.
#pragma once

#include "cuda/device/common.cuh"

namespace fusion_pass::cuda {

// Reading is apart from converting, so that several reads can wait for memory together.
struct Element {
  Word bits;
  Type type;

  INLINE Element(const char* row, Type own, int index) : type(own) {
    bits = own == Type::f32  ? reinterpret_cast<const Word*>(row)[index]
           : own == Type::i8 ? reinterpret_cast<const signed char*>(row)[index]
                             : reinterpret_cast<const unsigned short*>(row)[index];
  }

  INLINE float value() const {
    if (type == Type::i8) return int(bits);
    return type == Type::f16 ? widen<Type::f16>(bits)
                             : __uint_as_float(type == Type::f32 ? bits : bits << 16);
  }
};

// One pair of features, and what the tables have for it.
struct Turn {
  int first, second;
  Element cos[2], sin[2];

  INLINE Turn(const Rotation& r, Index batch, Index position, int pair)
      : first(r.interleaved ? 2 * pair : pair),
        second(first + (r.interleaved ? 1 : int(r.rotated) / 2)),
        cos{{r.cos.row(batch, 0, position), r.cos.type, r.pairs_share ? pair : first},
            {r.cos.row(batch, 0, position), r.cos.type, r.pairs_share ? pair : second}},
        sin{{r.sin.row(batch, 0, position), r.sin.type, r.pairs_share ? pair : first},
            {r.sin.row(batch, 0, position), r.sin.type, r.pairs_share ? pair : second}} {}

  INLINE float2 of(Element a, Element b) const {
    return {fmaf(a.value(), cos[0].value(), -b.value() * sin[0].value()),
            fmaf(b.value(), cos[1].value(), a.value() * sin[1].value())};
  }
};

INLINE bool is_in_tables(const Rotation& r, Index position) {
  return !r.positions || (position >= 0 && position < r.table_rows);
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

// For a whole warp. Row `row` of `new_rows` goes to `to`. An int8 `to` is divided by the scales,
// and any other multiplied.
INLINE void write_fresh_row(const Rotation& rotation, bool rotates, const View& fresh,
                            const View& scales, Index batch, Index head, Index row, Index new_rows,
                            int columns, char* to, Type type) {
  const char* from = fresh.row(batch, head, row);
  if (!rotates && !scales && fresh.type == type)
    return copy_row(to, from, columns * bytes_of(type), lane());
  const Index position = rotates ? rotation.position(batch, row, new_rows) : 0;
  if (rotates && !is_in_tables(rotation, position)) return;
  const auto set = [&](int c, float x) {
    if (scales) {
      const float scale = load<Type::f32>(scales.row(0, head, 0) + c * scales.column_stride);
      x = type == Type::i8 ? __fdiv_rn(x, scale) : x * scale;
    }
    set_element(to, type, c, x);
  };
  const int pairs = rotates ? rotation.rotated / 2 : 0;
  _Pragma("unroll 1") for (int pair = lane(); pair < pairs; pair += 32) {
    const Turn turn(rotation, batch, position, pair);
    const float2 x = turn.of({from, fresh.type, turn.first}, {from, fresh.type, turn.second});
    set(turn.first, x.x), set(turn.second, x.y);
  }
  _Pragma("unroll 1") for (int c = 2 * pairs + lane(); c < columns; c += 32)
      set(c, Element(from, fresh.type, c).value());
}

}  // namespace fusion_pass::cuda
