// Moves rows of any element type into and out of the kernel's f32 scratch layouts.
#pragma once

#include <type_traits>

#include "cpu/vector.h"

namespace fusion_pass::cpu {
namespace {

// Calls body(constant type).
template <typename Body>
INLINE void with_float_type(Type type, Body body) {
  if (type == Type::f32) return body(std::integral_constant<Type, Type::f32>{});
  if (type == Type::f16) return body(std::integral_constant<Type, Type::f16>{});
  body(std::integral_constant<Type, Type::bf16>{});
}

INLINE Vec load_full(const char* from, Type type) {
  if (type == Type::f32) return load(from);
  if (type == Type::f16) return widen_f16(load<Shorts>(from));
  if (type == Type::boolean) return widen_bytes(load<Bytes>(from));
  return widen_bf16(load<Shorts>(from));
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
  write(type == Type::f16 ? narrow_f16(x) : __builtin_convertvector(round_bf16(x) >> 16, Shorts));
}

// Rows in a tensor, or their copy in scratch memory.
struct Rows {
  const char* data;
  Index stride;  // bytes
  Type type;
  Index columns;

  const char* operator[](Index row) const { return data + row * stride; }
  // For a row that may lie past the tensor's end.
  std::uintptr_t address(Index row) const {
    return reinterpret_cast<std::uintptr_t>(data) + row * stride;
  }
  const float* floats(Index row) const { return reinterpret_cast<const float*>((*this)[row]); }
  Index float_stride() const { return stride / Index{sizeof(float)}; }
};

// Converts to f32, and pads each row with zeros to whole vectors.
inline void pack_rows(Rows from, Index count, float* to, Index to_stride) {
  const Index whole = from.type == Type::f32 ? from.columns / kLanes * kLanes : 0;
  for (Index r = 0; r < count; ++r, to += to_stride) {
    const char* row = from[r];
    Index c = 0;
    for (; c < whole; c += kLanes) store(to + c, load(row + c * sizeof(float)));
    for (; c < from.columns; c += kLanes) store(to + c, load_from(row, from.type, c, from.columns));
  }
}

// to[c][r] = rows[r][first + c] * factors[r], for `lanes` rows, and columns padded to whole
// vectors.
inline void pack_transposed(const char* const* rows, int lanes, Type type, Index first, Index count,
                            float* to, Index to_stride, const float* factors = nullptr) {
  for (int r = 0; r < lanes; r += kLanes) {
    const Vec factor = factors ? load(factors + r) : splat(1);
    for (Index c = 0; c < count; c += kLanes) {
      const auto move = [&](auto read) __attribute__((always_inline)) {
        Vec block[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i)
          block[i] = read(rows[r + i]);
        transpose(block);
        UNROLL for (int i = 0; i < kLanes; ++i)
          store(to + (c + i) * to_stride + r, block[i] * factor);
      };
      if (type == Type::f32 && count - c >= kLanes) {
        move([&](const char* row) { return load(row + (first + c) * 4); });
      } else {
        move([&](const char* row) { return load_from(row, type, first + c, first + count); });
      }
    }
  }
}

// Pairs columns 2c and 2c + 1 of each row.
inline void pack_column_pairs(Rows from, Index count, float* to, Index to_stride) {
  for (Index r = 0; r < count; ++r, to += to_stride) {
    for (Index c = 0; c < from.columns; c += 2 * kLanes) {
      const Vec a = load_from(from[r], from.type, c, from.columns);
      const Vec b = c + kLanes < from.columns
                        ? load_from(from[r], from.type, c + kLanes, from.columns)
                        : Vec{};
      store(to + c / 2, pair_neighbours(a, b));
    }
  }
}

// Pairs rows 2r and 2r + 1. `to` may be the source itself.
inline void pack_row_pairs(Rows from, Index count, float* to, Index to_stride) {
  for (Index r = 0; r < count; r += 2, to += to_stride) {
    for (Index c = 0; c < from.columns; c += kLanes) {
      const Vec high = r + 1 < count ? load_from(from[r + 1], from.type, c, from.columns) : Vec{};
      store(to + c, pair_lanes(load_from(from[r], from.type, c, from.columns), high));
    }
  }
}

// The largest Euclidean norm among the rows; infinite if one is NaN.
inline float largest_norm(Rows rows, Index count) {
  Vec most{};
  for (Index r = 0; r < count; r += kLanes) {
    Vec squares[kLanes] = {};
    const Index whole =
        rows.type == Type::f32 && count - r >= kLanes ? rows.columns / kLanes * kLanes : 0;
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
