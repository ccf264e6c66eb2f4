// One validated call of the op, as every back end sees it. docs/op.md gives the meaning.
#pragma once

#include <cstdint>

namespace fusion_pass {

using Index = std::int64_t;

enum class Type { f32, f16, bf16, boolean, i64, i8, i32 };
enum class Precision { fp32, fast, bf16, fp16, int8 };

// What a term does with its fill value. The numbers are stored in models.
enum class Action { add = 0, replace = 1, floor = 2, zero = 3 };

constexpr int kMaxTerms = 8, kMaxIndexed = 3;
constexpr Index kUnbounded = Index{1} << 60;  // a band's open side

// What the back ends skip keys by; see "Skipping" in docs/op.md.
// A fill this low usually hides its keys. It only orders the work: skipping needs a proof.
constexpr float kLikelyHidden = -9000;
constexpr float kUnderflow = 104;        // e^-104 is below the least denormal
constexpr float kAnyScore = 0x1.fp127f;  // a source whose scores pass this is overflowing

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

constexpr Index bytes_of(Type type) {
  switch (type) {
    case Type::boolean:
    case Type::i8:
      return 1;
    case Type::f16:
    case Type::bf16:
      return 2;
    case Type::f32:
    case Type::i32:
      return 4;
    case Type::i64:
      return 8;
  }
  return 0;
}

// A tensor indexed by (batch, head, row, column). A stride is in bytes, and 0 where it broadcasts.
struct View {
  const char* data = nullptr;  // null for an absent input
  Type type = Type::f32;
  Index batch_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;

  explicit operator bool() const { return data != nullptr; }
  const char* row(Index batch, Index head, Index index) const {
    return data + batch * batch_stride + head * head_stride + index * row_stride;
  }
  Index column(Index batch, Index index) const {
    return *reinterpret_cast<const Index*>(row(batch, 0, 0) + index * column_stride);
  }
  Index integer(Index batch, Index index = 0) const {
    return *reinterpret_cast<const Index*>(row(batch, 0, index));
  }

  // The operand `last`, the only one of int32, stands in for lengths, starts, offsets and
  // positions.
  bool is_last() const { return type == Type::i32; }
  Index length(Index batch) const {
    if (!is_last()) return integer(batch);
    const Index last = *reinterpret_cast<const int*>(row(batch, 0, 0));
    return last + (last >= 0);
  }
  Index start(Index batch, Index new_rows) const {
    if (!is_last()) return integer(batch);
    const Index before = length(batch) - new_rows;
    return before > 0 ? before : 0;
  }
};

// With diagonal = query + shift + offset, a key is kept if the mask holds and
// diagonal - left <= key <= diagonal + right. A kept score gains bias + slopes * (key - diagonal).
struct Term {
  View bias, mask, slopes, offset;
  Index left = kUnbounded, right = kUnbounded, shift = 0;
  bool absolute = false;  // the slopes multiply |key - diagonal|
  Action action = Action::add;
  float fill = 0;
  int indexing = -1;  // its place among the problem's, if it has one
};

// A key is kept only if least <= labels <= most. The table is one more bias, or a mask if it is
// boolean, whose element is at row_index + key_index. It has three rows if the band picks among
// them instead of dropping keys: for those before it, inside it and after it.
struct Indexing {
  View labels, least, most, table, row_index, key_index;
  Index elements = 0;  // in a row of the table
  bool regions = false;
};

struct Problem {
  Index batch = 0, kv_heads = 0, group = 0;  // `group` query heads share each KV head
  Index queries = 0, keys = 0, head_size = 0, value_size = 0;
  View query, key, value, output;  // columns are contiguous
  View scales, sinks;
  View lengths;  // how many of the keys each batch entry has, if not all
  float scale = 1, softcap = 0;
  bool nan_guard = false;
  Precision precision = Precision::fp32;
  int term_count = 0;
  Term terms[kMaxTerms];
  Indexing indexings[kMaxIndexed];

  bool zeroes_weights() const {
    for (int t = 0; t < term_count; ++t)
      if (terms[t].action == Action::zero) return true;
    return false;
  }
  Index keys_of(Index entry) const { return lengths ? lengths.length(entry) : keys; }
  bool has_no_output() const { return !batch || !group || !queries || !value_size; }
};

}  // namespace fusion_pass
