// What the warps of a Hopper block share: rings of tiles, and a ring of slots that hold items.
#pragma once

#include "cuda/device/items.cuh"
#include "cuda/device/pipeline.cuh"
#include "cuda/device/wgmma.cuh"

namespace fusion_pass::cuda {

constexpr int kGroups = kRows / 64, kConsumerWarps = 4 * kGroups;
constexpr int kSlots = kHopperSlots;

using QueryRing = TileRing<kVariant.tiling.query_stages, kRows, kKeyColumns, 0>;
using KeyRing = TileRing<kVariant.tiling.stages, kKeys, kKeyColumns, QueryRing::kEnd>;
using ValueRing = TileRing<kVariant.tiling.stages, kKeys, kChunk, KeyRing::kEnd>;

constexpr bool kMayMeasureKeys = hidden_stages(kVariant.features, kRows) > 0;
using HiddenKeyRing = TileRing<2, kKeys, kKeyColumns, ValueRing::kEnd>;
constexpr int kControl = kMayMeasureKeys ? HiddenKeyRing::kEnd : ValueRing::kEnd;

// The lanes that write or read a tile's factors each arrive at its barriers.
constexpr int kFactorLanes = kQuantised ? 4 : 0, kKeyReaders = kQuantised ? kFactorLanes : 1;

// In place of an item's number. A block finishes an item only as it starts the next, so the planner
// sends a pause before it waits for the last ones.
constexpr int kPause = -1, kStop = -2;

struct Slot {
  Item item;
  Run rows;  // of packed tokens
  int number;
  float level;  // at which tiles looked hidden
  // What comes back for the proof: the largest norm of a query, and each warp's least maximum.
  float query_norm, maxima[kConsumerWarps];
};

struct Control {
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  HiddenKeyRing hidden_keys;
  Ring<kSlots> items;
  Barrier nearly_loaded[kSlots];
  Slot slots[kSlots];
  // With each 8-bit tile of K: its lane steps, negated if it is not bare. They are 0 if its keys
  // share no steps.
  float factors[kQuantised ? kStages : 1][4];
  RootOfBase root;

  INLINE void initialise() {
    queries.initialise(kConsumerWarps + (kTerms ? 32 : 0));
    keys.initialise(kConsumerWarps * kKeyReaders, 1 + kFactorLanes);
    values.initialise(kConsumerWarps);
    if (kMayMeasureKeys) hidden_keys.initialise(32);
    items.initialise(kThreads - (kTerms ? 32 : 64), 32);
    UNROLL for (int i = 0; i < kSlots; ++i)
      nearly_loaded[i].initialise(1);
    if (kQuantised) root.initialise();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  INLINE Slot& slot(Word count) { return slots[count % kSlots]; }

  INLINE void await_nearly_loaded(Word count) const {
    nearly_loaded[count % kSlots].wait(count / kSlots % 2);
  }

  INLINE int await_number(Word count) {
    items.await_filled(count);
    return uniform(slot(count).number);
  }
};

static_assert(sizeof(Control) <= kControlBytes);
constexpr int kLists = kControl + kControlBytes;  // each slot's item has one
static_assert(kLists + (kTerms ? kSlots * kListBytes : 0) == kVariant.tiling.shared_bytes);

INLINE Control& control() { return *reinterpret_cast<Control*>(shared_memory + kControl); }

}  // namespace fusion_pass::cuda
