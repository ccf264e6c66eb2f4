// Tile sizes and the work split, as a pure function of a problem's sizes and a CPU's limits.
#pragma once

#include "problem.h"

namespace fusion_pass::cpu {

// The loops that can do the two wide products, the most precise first.
enum class Products {
  floats,
  pairs,  // bf16 numbers, two to a lane
  words,  // 16-bit integers, two to a lane
  bytes,  // with VNNI: Q and K as 8-bit integers, four to a lane, and P and V as words
};
constexpr int kProductLoops = 4;
constexpr bool is_integer(Products products) { return products >= Products::words; }

struct Limits {
  Index threads, l1_bytes, l2_bytes;
  Index vector_lanes;  // floats in a register
  Index strip_lanes;   // query rows in the micro-kernel
};

struct Sizes {
  Index kv_heads;  // over the whole batch
  Index rows;      // queries times the query heads that share a KV head
  Index keys, head_size, value_size;
  Index products;   // a Products
  Index adjoining;  // the KV heads that lie side by side in each key's row, as in bshd; else 1
};

// A KV head's rows form strips, and strips form blocks. A task is one block with one share of keys.
struct Plan {
  Index narrow;    // 1 if there are too few rows to fill a register, as in decoding
  Index streams;   // 1 if it is narrow, and reads K and V in place
  Index together;  // if over 1, a block is so many KV heads, with a strip for each
  Index key_tile, strips_per_block, blocks_per_head, key_splits, tasks, workers;
  // The last blocks are each cut into several tasks, so that the threads finish together.
  Index uncut_tasks, cuts;
};

Plan make_plan(const Sizes& sizes, const Limits& limits);

}  // namespace fusion_pass::cpu
