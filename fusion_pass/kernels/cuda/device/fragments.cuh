// How a tile lies in a warp's registers, and how a bias or a mask is read to match it.
#pragma once

#include "cuda/device/items.cuh"

namespace fusion_pass::cuda {

// A lane's part of 16 rows of a tile. Element i is in the lane's row row_of(i), and lies
// column_of(i) past its first column.
using Scores = float[kWarpKeys / 2];
constexpr int row_of(int i) { return i / 2 % 2; }
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

struct LaneRows {
  Row row[2];

  INLINE LaneRows(const Grid& grid, const RowTile& tile, int first)
      : row{tile.row(grid, first + quad()), tile.row(grid, first + quad() + 8)} {}
};

// 16-bit elements fit the registers all at once, which allows wide loads, and early ones.
constexpr bool is_staged(int spread, Type type) {
  return spread >= kPerKey && bytes_of(type) == 2 && kWarpKeys % 32 == 0;
}

// A lane's elements of a bias or a mask. `start` asks for them, and `finish` makes them ready.
template <int Spread, Type T>
class Elements {
 public:
  INLINE void start(const View& view, const LaneRows& lane_rows, Visit visit) {
    count_ = visit.keys - 2 * quad_lane();
    UNROLL for (int r = 0; r < 2; ++r) {
      rows_[r] = lane_rows.row[Spread == kPerKey ? 0 : r].in(view);
      if (Spread != kPerRow) rows_[r] += (visit.key + 2 * quad_lane()) * bytes_of(T);
    }
    if constexpr (kStaged) stage(visit);
  }

  INLINE void finish() {
    if constexpr (kStaged && Spread == kDense) {
      if (!wide_) return;
      UNROLL for (int i = 0; i < kWarpKeys / 4; i += 4) {
        transpose_in_quad(&pairs_[i / (kWarpKeys / 8)][i % (kWarpKeys / 8)]);
      }
    }
  }

  INLINE float at(int i) {
    if constexpr (kStaged) return widen<T>(pairs_[row_of(i) % kDistinct][i / 4] >> 16 * (i % 2));
    if (Spread == kPerRow) return load<T>(rows_[row_of(i)]);
    if (Spread == kDense || !row_of(i))
      last_[i % 2] = column_of(i) < count_ ? load<T>(rows_[row_of(i)], column_of(i)) : 0;
    return last_[i % 2];
  }

 private:
  static constexpr bool kStaged = is_staged(Spread, T);
  static constexpr int kDistinct = Spread == kDense ? 2 : 1;

  INLINE void stage(Visit visit) {
    const Index starts = reinterpret_cast<Index>(rows_[0]) | reinterpret_cast<Index>(rows_[1]);
    wide_ = __all_sync(kWarp, starts % 16 == 4 * quad_lane() && visit.keys >= kWarpKeys);
    if (wide_) {
      UNROLL for (int i = 0; i < kDistinct * kWarpKeys / 8; i += 4) {
        const int r = i / (kWarpKeys / 8), at = i % (kWarpKeys / 8);
        Word* words = pairs_[r] + at;
        if constexpr (Spread == kDense) {
          const uint4 x = __ldg(reinterpret_cast<const uint4*>(rows_[r] + 12 * quad_lane()) + at);
          words[0] = x.x, words[1] = x.y, words[2] = x.z, words[3] = x.w;
        } else {
          UNROLL for (int w = 0; w < 4; ++w) {
            words[w] = __ldg(reinterpret_cast<const Word*>(rows_[r]) + 4 * (at + w));
          }
        }
      }
      return;
    }
    UNROLL for (int i = 0; i < kDistinct * kWarpKeys / 8; ++i) {
      const int r = i / (kWarpKeys / 8), column = i % (kWarpKeys / 8) * 8;
      const unsigned short* pair = reinterpret_cast<const unsigned short*>(rows_[r]) + column;
      pairs_[r][column / 8] =
          (column < count_ ? __ldg(pair) : 0) | (column + 1 < count_ ? __ldg(pair + 1) : 0) << 16;
    }
  }

  const char* rows_[2];
  int count_;      // of the keys from the lane's first on
  float last_[2];  // the first row's, which the second shares if it can
  bool wide_;
  Word pairs_[kDistinct][kWarpKeys / 8];
};

}  // namespace fusion_pass::cuda
