// The online softmax of a lane's two rows.
#pragma once

#include "cuda/device/terms.cuh"

namespace fusion_pass::cuda {

using Outputs = float[kChunk / 2];  // laid out like Scores

// What to subtract from the scores. A row of -inf must give zeros, not NaN.
INLINE float pivot(float maximum) { return maximum == -INF ? 0 : maximum; }

// A weight is 2 to the power of s * slope + start, for each of a lane's rows.
struct Exponent {
  float slope[2], start[2];

  // For 8-bit products that are too large by kIntegerBase. Taking that out here saves an addition
  // for each, and errs as if a product were off by 2 or so.
  INLINE Exponent for_integers(float key_step) const {
    Exponent e;
    UNROLL for (int r = 0; r < 2; ++r)
      e.slope[r] = slope[r] * key_step, e.start[r] = start[r] - kIntegerBase * e.slope[r];
    return e;
  }

  INLINE bool is_finite() const { return fabsf(start[0] + start[1]) < INF; }
};

struct Softmax {
  float maximum[2] = {-INF, -INF};  // what the weights are relative to; no score is much larger
  float sum[2] = {0, 0};            // of this lane's columns
  float offset[2];                  // the maximum's part of an exponent
  bool steady = false;              // the maxima of the warp's rows are moderate, and have settled

  // A sink is a key with no value, which the last split takes.
  INLINE void start(const Arguments& a, const Item& item, int first_row) {
    if (!a.problem.sinks || item.split != a.grid.splits - 1) return;
    const LaneRows rows(a.grid, item.tile, first_row);
    UNROLL for (int r = 0; r < 2; ++r) {
      maximum[r] = load<Type::f32>(rows.row[r].in(a.problem.sinks));
      sum[r] = quad_lane() == 0;
    }
  }

  INLINE Exponent exponent_of(Remainder rest) const {
    Exponent e;
    UNROLL for (int r = 0; r < 2; ++r)
      e.slope[r] = rest.factor[r] * kLog2E, e.start[r] = rest.shift[r] * kLog2E + offset[r];
    return e;
  }

  // Turns scores into weights, in place.
  INLINE void weigh(Scores& s, Remainder rest, Outputs& outputs) {
    raise_maxima(s, rest, outputs, true);
    UNROLL for (int i = 0; i < kWarpKeys / 2; ++i)
      sum[row_of(i)] += s[i] = weight(s, i, exponent_of(rest));
  }

  // The same, into the left operand of a 16-bit product. A softmax may be taken relative to any
  // score, so this keeps the old maxima, and starts again only if a weight comes out too large.
  // The tile has no more than `keys` keys.
  INLINE void weigh(Scores& s, Remainder rest, int keys, Outputs& outputs, bool has_outputs,
                    Word* weights) {
    float added[2];
    for (bool guessing = steady;; guessing = false) {
      if (!guessing) raise_maxima(s, rest, outputs, has_outputs);
      added[0] = added[1] = -0.f;
      if (keys > kWarpKeys - 16) {
        UNROLL for (int key = 0; key < kWarpKeys; key += 16)
          weigh_16(s, exponent_of(rest), key, added, weights);
      } else {
        UNROLL for (int i = 0; i < kWarpKeys / 4; ++i)
          weights[i] = 0;
        UNROLL for (int key = 0; key < kWarpKeys - 16; key += 16) {
          if (key >= keys) break;
          weigh_16(s, exponent_of(rest), key, added, weights);
        }
      }
      if (!guessing || are_moderate(added)) break;
    }
    sum[0] += added[0], sum[1] += added[1];
  }

  // Its first try alone, for a whole tile while the maxima are steady.
  INLINE bool guess(const Scores& s, Exponent exponent, Word (&weights)[kWarpKeys / 4]) {
    float added[2] = {-0.f, -0.f};
    UNROLL for (int key = 0; key < kWarpKeys; key += 16)
      weigh_16(s, exponent, key, added, weights);
    if constexpr (kQuantised && kOperands == kHalf)
      added[0] = rough_sum(weights, 0), added[1] = rough_sum(weights, 1);
    if ((steady = are_moderate(added))) sum[0] += added[0], sum[1] += added[1];
    return steady;
  }

 private:
  static INLINE bool are_moderate(const float (&sums)[2]) {
    return __all_sync(kWarp, sums[0] + sums[1] <= 1 << 14);
  }

  // Of a row's float16 weights, in half the instructions. It errs by at most 2^-8 of itself.
  static INLINE float rough_sum(const Word* weights, int r) {
    Word sums[2] = {weights[r], weights[2 + r]};
    UNROLL for (int i = 2; i < kWarpKeys / 8; ++i)
      asm("add.f16x2 %0, %0, %1;" : "+r"(sums[i % 2]) : "r"(weights[2 * i + r]));
    asm("add.f16x2 %0, %0, %1;" : "+r"(sums[0]) : "r"(sums[1]));
    return widen<Type::f16>(sums[0]) + widen<Type::f16>(sums[0] >> 16);
  }

  static INLINE float weight(const Scores& s, int i, Exponent exponent) {
    return power_of_two(fmaf(s[i], exponent.slope[row_of(i)], exponent.start[row_of(i)]));
  }

  static INLINE void weigh_16(const Scores& s, Exponent exponent, int key, float (&added)[2],
                              Word* weights) {
    UNROLL for (int i = key / 2; i < key / 2 + 8; i += 2) {
      const float low = weight(s, i, exponent), high = weight(s, i + 1, exponent);
      added[row_of(i)] += low + high;
      weights[i / 2] = pack<kOperandType>(low, high);
    }
  }

  INLINE void raise_maxima(Scores& s, Remainder& rest, Outputs& outputs, bool has_outputs) {
    float decay[2];
    bool rising = false;
    UNROLL for (int r = 0; r < 2; ++r) {
      float most[4];
      UNROLL for (int i = 0; i < kWarpKeys / 4; ++i) {
        const float score = s[i / 2 * 4 + 2 * r + i % 2];
        most[i % 4] = i < 4 ? score : fmaxf(most[i % 4], score);
      }
      const float own = fmaxf(fmaxf(most[0], most[1]), fmaxf(most[2], most[3]));
      const float before = maximum[r];
      maximum[r] = fmaxf(before, max_across<4>(__fmaf_rn(own, rest.factor[r], rest.shift[r])));
      decay[r] = power_of_two((before - pivot(maximum[r])) * kLog2E);
      rising |= before != -INF && maximum[r] > before + 4;
      offset[r] = maximum[r] * -kLog2E;
      sum[r] *= decay[r];
    }
    // One multiply-add an element is enough, unless a maximum is so large that its rounding would
    // show, or that it would overflow, as a fill of the type's minimum does.
    const bool extreme = fmaxf(fabsf(maximum[0]), fabsf(maximum[1])) > 1024;
    steady = !__any_sync(kWarp, extreme || rising);
    if (kExact || __any_sync(kWarp, extreme)) {
      UNROLL for (int i = 0; i < kWarpKeys / 2; ++i) {
        s[i] = __fmaf_rn(s[i], rest.factor[row_of(i)], rest.shift[row_of(i)]) -
               pivot(maximum[row_of(i)]);
      }
      rest = {}, offset[0] = offset[1] = 0;
    }
    if (has_outputs) {
      UNROLL for (int i = 0; i < kChunk / 2; ++i)
        outputs[i] *= decay[row_of(i)];
    }
  }
};

}  // namespace fusion_pass::cuda
