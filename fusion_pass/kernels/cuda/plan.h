// Tiles and the work split, from a device's limits. Nothing here touches a device.
#pragma once

#include <vector>

#include "cuda/arguments.h"
#include "cuda/variant.h"

namespace fusion_pass::cuda {

struct Limits {
  int capability;  // 90 for sm_90
  int multiprocessors, shared_per_block, shared_per_multiprocessor, l2_bytes;
  int wgmma;
};

struct Sizes {
  Index batch, kv_heads, group, queries, keys;
};

struct Plan {
  Tiling tiling;
  Grid grid;
  int blocks;
  int worth_surveying;  // there is enough work for skipping to repay a launch
  int is_short_band;    // Hopper then takes the items in a fixed order, and needs no launch before
};

// With so few rows to a KV head, reading K and V is all the work.
bool is_decoding(const Sizes& sizes);

bool suits_hopper(const Features& features, const Limits& limits);

// Every tiling that a call may get if its batch, its keys or the multiprocessors were other.
std::vector<Tiling> tilings(const Features& features, const Sizes& sizes, const Limits& limits);

// Whatever the lengths, a node's tiling is one of at most four.
Plan make_plan(const Features& features, const Sizes& sizes, const Limits& limits);

}  // namespace fusion_pass::cuda
