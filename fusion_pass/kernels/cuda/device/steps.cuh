// What turns a lane's products of 8-bit Q and K back into those of the numbers.
#pragma once

#include "cuda/device/fragments.cuh"

namespace fusion_pass::cuda {

// In an even tile all of a lane's keys have one step. In any other, the steps are stored negative.
class Steps {
 public:
  INLINE void open(const Arguments& a, const RowTile& tile, const LaneRows& rows) {
    const Problem& p = a.problem;
    const Index head = tile.batch * p.kv_heads + tile.kv_head(p);
    keys_ = a.key_steps + head * a.grid.key_tiles * kKeys + 2 * quad_lane();
    UNROLL for (int r = 0; r < 2; ++r) {
      queries_[r] =
          __ldg(reinterpret_cast<const float2*>(a.rounded_queries + rows.row[r].number(p)));
    }
  }

  INLINE void prepare(const Arguments& a, Visit visit) { key_ = __ldg(of_tile(a, visit)); }
  INLINE bool are_even() const { return __all_sync(kWarp, key_ > 0); }
  INLINE float product(int r) const { return queries_[r].x * key_; }
  INLINE float centre(int r) const { return queries_[r].y; }

  INLINE void restore(const Arguments& a, Visit visit, Scores& s) const {
    UNROLL for (int i = 0; i < kKeys / 2; i += 4) {
      const float2 steps = __ldg(reinterpret_cast<const float2*>(of_tile(a, visit) + column_of(i)));
      UNROLL for (int j = i; j < i + 4; ++j) {
        const float step = fabsf(j % 2 ? steps.y : steps.x);
        s[j] = fmaf(s[j] * step, queries_[row_of(j)].x, centre(row_of(j)));
      }
    }
  }

 private:
  INLINE const float* of_tile(const Arguments& a, Visit visit) const {
    return keys_ + min(visit.key, (a.grid.key_tiles - 1) * kKeys);
  }

  const float* keys_;
  float2 queries_[2];
  float key_;
};

}  // namespace fusion_pass::cuda
