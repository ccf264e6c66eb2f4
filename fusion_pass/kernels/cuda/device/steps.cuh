// What turns a lane's products of 8-bit Q and K back into those of the numbers.
#pragma once

#include "cuda/device/fragments.cuh"

namespace fusion_pass::cuda {

class Steps {
 public:
  INLINE void open(const Arguments& a, const RowTile& tile, const LaneRows& rows) {
    const Problem& p = a.problem;
    first_tile_ = (tile.batch * int(p.kv_heads) + tile.kv_head(p)) * a.grid.key_tiles;
    UNROLL for (int r = 0; r < 2; ++r) {
      queries_[r] =
          __ldg(reinterpret_cast<const float2*>(a.rounded_queries + rows.row[r].number(p)));
    }
  }

  INLINE float of_query(int r) const { return queries_[r].x; }
  INLINE float centre(int r) const { return queries_[r].y; }

  // `shared` is the step of all the lane's keys, or 0 if each has its own, which is then fetched.
  INLINE void restore(const Arguments& a, Visit visit, float shared, Scores& s) const {
    if (__all_sync(kWarp, shared > 0)) {
      UNROLL for (int i = 0; i < kWarpKeys / 2; ++i)
        s[i] = fmaf(s[i] * shared, of_query(row_of(i)), centre(row_of(i)));
      return;
    }
    const Index tile = first_tile_ + min(Word(visit.key) / kKeys, a.grid.key_tiles - 1u);
    const float* keys = a.key_steps + tile * kKeys + 2 * quad_lane();
    UNROLL for (int i = 0; i < kWarpKeys / 2; i += 4) {
      const float2 steps = __ldg(reinterpret_cast<const float2*>(keys + column_of(i)));
      UNROLL for (int j = i; j < i + 4; ++j) {
        const float step = j % 2 ? steps.y : steps.x;  // negative for a key that is not centred
        s[j] = fmaf(s[j] * fabsf(step), of_query(row_of(j)), step < 0 ? 0 : centre(row_of(j)));
      }
    }
  }

 private:
  Word first_tile_;
  float2 queries_[2];  // as in RoundedQuery
};

}  // namespace fusion_pass::cuda
