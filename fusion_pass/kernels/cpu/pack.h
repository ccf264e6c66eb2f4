// Moves rows of any element type into and out of the kernel's f32 scratch layouts.
#pragma once

#include <type_traits>

#include "cpu/vector.h"

namespace fusion_pass::cpu {
namespace {

// Calls body(constant type).
template <typename Body>
INLINE void with_element_type(Type type, Body body) {
  if (type == Type::f32) return body(std::integral_constant<Type, Type::f32>{});
  if (type == Type::f16) return body(std::integral_constant<Type, Type::f16>{});
  if (type == Type::bf16) return body(std::integral_constant<Type, Type::bf16>{});
  if (type == Type::i8) return body(std::integral_constant<Type, Type::i8>{});
  __builtin_trap();  // a type that this file does not know must never be read as another
}

INLINE Vec load_full(const char* from, Type type) {
  if (type == Type::f32) return load(from);
  if (type == Type::f16) return widen_f16(load<Shorts>(from));
  if (type == Type::boolean) return widen_bytes(load<Bytes>(from));
  if (type == Type::bf16) return widen_bf16(load<Shorts>(from));
  if (type == Type::i8) return widen_i8(load<SignedBytes>(from));
  __builtin_trap();
}

__attribute__((noinline)) Vec load_part(const char* from, Type type, Index count) {
  char padded[sizeof(Vec)] = {};
  std::memcpy(padded, from, count * bytes_of(type));
  return load_full(padded, type);
}

// Elements [at, at + kLanes) of a row that ends at `end`, with zeros past that.
INLINE Vec load_from(const char* row, Type type, Index at, Index end) {
  const char* from = row + at * bytes_of(type);
  return end - at >= kLanes ? load_full(from, type) : load_part(from, type, end - at);
}

INLINE float load_one(const char* from, Type type) {
  if (type == Type::f32) return load<float>(from);
  return type == Type::boolean ? *from != 0 : load_part(from, type, 1)[0];
}

// Writes the lanes that fall in [at, end) of a row.
INLINE void store_to(char* row, Type type, Index at, Index end, Vec x) {
  const auto write = [&](auto packed) {
    constexpr Index size = sizeof packed / kLanes;
    if (end - at >= kLanes) return store(row + at * size, packed);
    std::memcpy(row + at * size, &packed, (end - at) * size);
  };
  if (type == Type::f32) return write(x);
  if (type == Type::f16) return write(narrow_f16(x));
  if (type == Type::bf16) return write(__builtin_convertvector(round_bf16(x) >> 16, Shorts));
  if (type == Type::i8) return write(narrow_i8(x));
  __builtin_trap();
}

// Rows in a tensor, or their copy in scratch memory.
struct Rows {
  const char* data;
  Index stride;  // bytes
  Type type;
  Index columns;

  const char* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row) const { return {(*this)[row], stride, type, columns}; }
  // For a row that may lie past the tensor's end.
  std::uintptr_t address(Index row) const {
    return reinterpret_cast<std::uintptr_t>(data) + row * stride;
  }
  const float* floats(Index row) const { return reinterpret_cast<const float*>((*this)[row]); }
  Index float_stride() const { return stride / Index{sizeof(float)}; }
  // How many columns need no conversion and come in whole steps.
  Index whole_floats(Index step) const { return type == Type::f32 ? columns / step * step : 0; }
};

// Converts to f32, and pads each row with zeros to whole vectors.
inline void pack_rows(Rows from, Index count, float* to, Index to_stride) {
  const Index whole = from.whole_floats(kLanes);
  for (Index r = 0; r < count; ++r, to += to_stride) {
    const char* row = from[r];
    Index c = 0;
    for (; c < whole; c += kLanes) store(to + c, load(row + c * sizeof(float)));
    for (; c < from.columns; c += kLanes) store(to + c, load_from(row, from.type, c, from.columns));
  }
}

// Takes a square block from read(i), and hands its transpose to write(i, vector).
template <typename Read, typename Write>
INLINE void move_transposed(Read read, Write write) {
  Vec block[kLanes];
  UNROLL for (int i = 0; i < kLanes; ++i)
    block[i] = read(i);
  transpose(block);
  UNROLL for (int i = 0; i < kLanes; ++i)
    write(i, block[i]);
}

// to[c][r] = rows[r][first + c] * factors[r], for `lanes` rows, and columns padded to whole
// vectors.
inline void pack_transposed(const char* const* rows, int lanes, Type type, Index first, Index count,
                            float* to, Index to_stride, const float* factors = nullptr) {
  for (int r = 0; r < lanes; r += kLanes) {
    const Vec factor = factors ? load(factors + r) : splat(1);
    for (Index c = 0; c < count; c += kLanes) {
      const auto write = [&](int i, Vec x) { store(to + (c + i) * to_stride + r, x * factor); };
      const Index at = first + c, end = first + count;
      if (type == Type::f32 && count - c >= kLanes) {
        move_transposed([&](int i) { return load(rows[r + i] + at * 4); }, write);
      } else {
        move_transposed([&](int i) { return load_from(rows[r + i], type, at, end); }, write);
      }
    }
  }
}

// Columns [at, at + 2 * kLanes) of a row that ends at `end`, with neighbours paired.
INLINE Vec load_pairs(const char* row, Type type, Index at, Index end) {
  return pair_neighbours(load_from(row, type, at, end),
                         at + kLanes < end ? load_from(row, type, at + kLanes, end) : Vec{});
}

// The same where the row is float32 and does not end.
INLINE Vec load_pairs(const char* row, Index at) {
  return pair_neighbours(load(row + at * 4), load(row + (at + kLanes) * 4));
}

// As pack_transposed, with columns 2c and 2c + 1 paired.
inline void pack_transposed_pairs(const char* const* rows, int lanes, Type type, Index count,
                                  float* to, Index to_stride) {
  for (int r = 0; r < lanes; r += kLanes) {
    for (Index c = 0; c < count; c += 2 * kLanes) {
      float* first = to + c / 2 * to_stride + r;
      const auto write = [&](int i, Vec x) { store(first + i * to_stride, x); };
      if (type == Type::f32 && count - c >= 2 * kLanes) {
        move_transposed([&](int i) { return load_pairs(rows[r + i], c); }, write);
      } else {
        move_transposed([&](int i) { return load_pairs(rows[r + i], type, c, count); }, write);
      }
    }
  }
}

// Pairs columns 2c and 2c + 1 of each row.
inline void pack_column_pairs(Rows from, Index count, float* to, Index to_stride) {
  const Index whole = from.whole_floats(2 * kLanes);
  for (Index r = 0; r < count; ++r, to += to_stride) {
    Index c = 0;
    for (; c < whole; c += 2 * kLanes) store(to + c / 2, load_pairs(from[r], c));
    for (; c < from.columns; c += 2 * kLanes)
      store(to + c / 2, load_pairs(from[r], from.type, c, from.columns));
  }
}

// Pairs rows 2r and 2r + 1. Returns whether every number is below 2^65 in size.
inline bool pack_row_pairs(Rows from, Index count, float* to, Index to_stride) {
  Bits large{};
  for (Index r = 0; r < count; r += 2, to += to_stride) {
    const auto write = [&](Index c, Vec low, Vec high) {
      const Bits pairs = Bits(pair_lanes(low, high));
      large |= pairs & pairs << 1;  // the exponent's two highest bits
      store(to + c, pairs);
    };
    const Index whole = r + 1 < count ? from.whole_floats(kLanes) : 0;
    Index c = 0;
    for (; c < whole; c += kLanes) write(c, load(from.floats(r) + c), load(from.floats(r + 1) + c));
    for (; c < from.columns; c += kLanes)
      write(c, load_from(from[r], from.type, c, from.columns),
            r + 1 < count ? load_from(from[r + 1], from.type, c, from.columns) : Vec{});
  }
  return !any((large & 0x40004000u) != 0);
}

// Whether every number in some rows of floats is below 2^65 in size.
inline bool are_moderate(Rows rows, Index count) {
  Bits large{};
  if (rows.stride == rows.columns * 4) rows.columns *= count, count = 1;
  const Index whole = rows.whole_floats(kLanes);
  const auto see = [&](Vec x) { large |= Bits(x) & (Bits(x) + Bits(x)); };
  for (Index r = 0; r < count; ++r) {
    _Pragma("GCC unroll 4") for (Index c = 0; c < whole; c += kLanes) see(load(rows.floats(r) + c));
    if (whole < rows.columns) see(load_from(rows[r], Type::f32, whole, rows.columns));
  }
  return !any((large & 0x40000000u) != 0);
}

// The largest Euclidean norm among the rows; infinite if one is NaN.
inline float largest_norm(Rows rows, Index count) {
  Vec most{};
  for (Index r = 0; r < count; r += kLanes) {
    Vec squares[kLanes] = {};
    const Index whole = count - r >= kLanes ? rows.whole_floats(kLanes) : 0;
    for (Index c = 0; c < whole; c += kLanes) {
      UNROLL for (int i = 0; i < kLanes; ++i)
        squares[i] += load(rows.floats(r + i) + c) * load(rows.floats(r + i) + c);
    }
    for (Index c = whole; c < rows.columns; c += kLanes) {
      for (int i = 0; i < smaller<Index>(kLanes, count - r); ++i) {
        const Vec x = load_from(rows[r + i], rows.type, c, rows.columns);
        squares[i] += x * x;
      }
    }
    const Vec sums = sum_each(squares);
    most = max(most, sums == sums ? sums : splat(kInfinity));
  }
  return __builtin_sqrtf(largest_lane(most));
}

}  // namespace
}  // namespace fusion_pass::cpu
