// Everything that a kernel is compiled for. No length is among it. The host and the device both
// read this file, and every field is an int, so a variant's numbers are its source and its key.
#pragma once

#include "problem.h"

namespace fusion_pass::cuda {

// What a bias or a mask varies with, beside the batch and the head.
enum Spread : int { kAbsent, kPerRow, kPerKey, kDense };

struct TermFeatures {
  int action, left, right, absolute, offset, slopes;  // an Action, and then flags
  int bias, bias_type, mask;                          // a Spread, a Type and a Spread
  int labels, table, table_type, key_index, regions;  // flags, but for the Type
  int slots;                                          // the mask is the slots of packed tokens

  constexpr bool zeroes() const { return action == static_cast<int>(Action::zero); }
  constexpr Type mask_type() const { return slots ? Type::i64 : Type::boolean; }
  constexpr bool is_indexed() const { return labels || table; }
  constexpr bool has_keeps() const {
    return table && table_type == static_cast<int>(Type::boolean);
  }
  constexpr bool may_drop() const { return mask || labels || has_keeps(); }
  constexpr bool may_add() const { return bias || (table && !has_keeps()); }
  constexpr bool is_surveyed() const { return !zeroes() && (may_drop() || may_add()); }
};

// What the products take. Splitting a float into two TF32 numbers keeps nearly all of its bits.
enum Operands : int { kHalf, kBfloat, kTf32, kSplitTf32 };

struct Features {
  int operands, output_type, head_size, value_size;
  int aligned;               // every row of Q, K, V and the output starts on 16 bytes
  int prescaled;             // the scale may be negative, or differ between rows
  int lengths;               // each sequence has its own number of keys
  int key_type, value_type;  // decoding converts a cache of another Type as it reads it
  int quantised;             // Hopper's first product takes Q and K as 8-bit integers
  int softcap, term_count;
  TermFeatures terms[kMaxTerms];
};

enum Path : int {
  kAmpere,  // mma.sync, with the rows of one query head
  kDecode,  // the same, with the rows of all the heads that share a KV head
  kHopper,  // wgmma
};

struct Tiling {
  int path, threads, rows, keys;  // a block's tile of scores is rows × keys
  int slice, chunk;               // the features of Q and K, and of V, that it holds at once
  int stages, query_stages;       // Hopper's buffers for K and for V, and for Q
  int shared_bytes, resident;     // so many blocks share a multiprocessor
};

struct Variant {
  Features features;
  Tiling tiling;
};

template <typename Test>
constexpr bool any_term(const Features& features, Test test) {
  for (int t = 0; t < features.term_count; ++t)
    if (test(features.terms[t])) return true;
  return false;
}

// Whether only bands hide keys, so that a survey would find nothing but their norms.
constexpr bool has_only_bands(const Features& features) {
  return features.term_count &&
         !any_term(features, [](const TermFeatures& x) { return x.is_surveyed() || x.slopes; });
}

// The buffers in which a Hopper block of so many rows can find those itself. Most have no room.
constexpr int hidden_stages(const Features& features, int rows) {
  const auto adds = [](const TermFeatures& x) { return x.action == static_cast<int>(Action::add); };
  const bool fits = features.head_size <= 64 && features.value_size <= 64 && rows == 128;
  return fits && has_only_bands(features) && any_term(features, adds) ? 2 : 0;
}

constexpr int operand_bytes(int operands) { return operands >= kTf32 ? 4 : 2; }
constexpr int round_up(int number, int step) { return (number + step - 1) / step * step; }

constexpr int part_bytes(int columns) { return 4 * columns + 32; }  // of a decoding warp's row

constexpr int kRowPadding = 16;      // bytes, which spread mma.sync's rows over the banks
constexpr int kPanel = 64;           // features in one of Hopper's swizzled 128-byte rows
constexpr int kControlBytes = 1280;  // Hopper's barriers and items
constexpr int kItemBytes = 64;       // the item of any other block
constexpr int kHopperSlots = 4;      // the items that a block may have planned at once
constexpr int kListed = 1024, kListBytes = 2 * kListed;  // an item's list of tiles, if it has terms
constexpr int kSurveyThreads = 128, kConvertThreads = 256, kMoveThreads = 256;
constexpr int kMostSplits = 128, kMergedSplits = 16;  // the second, by one thread
constexpr int merged_columns(int splits) {
  return splits > kMergedSplits ? 32 : 128;
}  // by a block

}  // namespace fusion_pass::cuda
