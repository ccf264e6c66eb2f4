// The warp of a Hopper block that finds the norms for its proofs.
#pragma once

#include "cuda/device/hopper_control.cuh"

namespace fusion_pass::cuda {

INLINE float largest_query_norm(const Arguments& a, const Item& item, const char* tile) {
  float most = 0;
  _Pragma("unroll 1") for (int within = lane(); within < kRows; within += 32) {
    const Row own = item.tile.row(a.grid, within);
    const float largest = kQuantised ? 127 * a.rounded_queries[own.number(a.problem)].step : 0;
    float squares = kHeadSize * largest * largest;
    // The swizzle only reorders a row, and a sum does not mind.
    _Pragma("unroll 2") for (int i = 0; !kQuantised && i < 8 * QueryRing::kPanels; ++i) {
      const char* row = tile + i / 8 * QueryRing::kPanelBytes + within * 128;
      squares += sum_of_squares(reinterpret_cast<const uint4*>(row)[(i + lane()) % 8]);
    }
    most = fmaxf(most, fabsf(own.scale(a.problem)) * norm_of(squares));
  }
  return max_across(most);
}

// Of two pairs of operands. The signs are arbitrary.
INLINE Word larger_magnitudes(Word a, Word b) {
  if constexpr (kOperands == kHalf) {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// A bound on the norms of a tile's rows. It costs one instruction for two elements.
template <int Bytes>
INLINE float rough_norm(const char* tile) {
  Word most[4] = {};
  _Pragma("unroll 4") for (int i = 0; i < Bytes / 16; i += 32) {
    const uint4 x = reinterpret_cast<const uint4*>(tile)[i + lane()];
    const Word pairs[] = {x.x, x.y, x.z, x.w};
    UNROLL for (int w = 0; w < 4; ++w)
      most[w] = larger_magnitudes(most[w], pairs[w]);
  }
  const Word pair =
      larger_magnitudes(larger_magnitudes(most[0], most[1]), larger_magnitudes(most[2], most[3]));
  const float low = widen<kOperandType>(pair), high = widen<kOperandType>(pair >> 16);
  return norm_of(kHeadSize * max_across(fmaxf(fmaxf(low * low, high * high), 0)));
}

INLINE float hidden_key_norm(const Arguments& a, const TensorMap& map, const Item& item,
                             Word& count) {
  HiddenKeyRing& ring = control().hidden_keys;
  const int tiles = item.omission.tiles, batch = a.problem.key.batch_stride ? item.tile.batch : 0;
  const int head = a.problem.key.head_stride ? item.tile.kv_head(a.problem) : 0;
  float norm = 0;
  _Pragma("unroll 1") for (int i = -1; i < tiles; ++i) {
    if (i + 1 < tiles) ring.load(count + i + 1, map, batch, head, item.visit(-2 - i).key);
    if (i < 0) continue;
    ring.await_filled(count + i);
    norm = fmaxf(norm, rough_norm<HiddenKeyRing::kTileBytes>(ring.tile(count + i)));
    ring.release(count + i);
  }
  count += tiles;
  return norm;
}

// The rough bound will do if it leaves half of the fill to spare.
INLINE float query_norm(const Arguments& a, const Item& item, const char* tile) {
  if constexpr (!kSloped && !kQuantised && !kVariant.features.prescaled) {
    const float rough = a.problem.scale * rough_norm<QueryRing::kTileBytes>(tile);
    if (rough * item.omission.key_norm < -0.5f * item.omission.ceiling.added) return rough;
  }
  return largest_query_norm(a, item, tile);
}

INLINE void measure_norms(const Arguments& a, const TensorMaps& maps) {
  Control& c = control();
  Word items = 0, hidden = 0;
  await_previous_kernel();
  for (Word count = 0;; c.items.release(count++)) {
    const int number = c.await_number(count);
    if (number == kStop) return;
    if (number == kPause) continue;
    Slot& slot = c.slot(count);
    const bool measures = slot.item.omission.tiles && slot.item.omission.needs_query_norm();
    if (kMayMeasureKeys && measures && a.measures_keys) {
      const float norm = hidden_key_norm(a, maps.key, slot.item, hidden);
      __syncwarp();
      if (lane() == 0) slot.item.omission.key_norm = norm;
      __syncwarp();
    }
    c.queries.await_filled(items);
    if (measures) {
      const float norm = query_norm(a, slot.item, QueryRing::tile(items));
      if (lane() == 0) slot.query_norm = norm;
    }
    c.queries.release(items++);
  }
}

}  // namespace fusion_pass::cuda
