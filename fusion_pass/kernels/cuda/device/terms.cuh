// Takes a fragment of products through the scale, the soft cap and the terms.
#pragma once

#include "cuda/device/steps.cuh"

namespace fusion_pass::cuda {

INLINE float soft_cap(float x, float cap) {
  if constexpr (kExact) return cap * tanhf(x / cap);
  // The hardware's tanh is good to only 11 bits, which a cap of 50 would magnify.
  return cap - __fdividef(2 * cap, 1 + power_of_two(x * (2 * kLog2E / cap)));
}

constexpr bool kFloored =
    any_term(kVariant.features, [](TermFeatures f) { return f.action == int(Action::floor); });
constexpr bool kEveryTileHasWork = kSoftcap || kVariant.features.prescaled || kSloped || kFloored;

// A plain tile's slopes then cost one multiply-add an element, as a row's part is left for later.
constexpr bool kFoldsSlopes =
    kSloped && !kExact && !kSoftcap && !kVariant.features.prescaled && !kFloored &&
    !any_term(kVariant.features, [](TermFeatures f) { return f.absolute; });

// A score is s * factor + shift, which the exponential takes for free. The factor is positive.
struct Remainder {
  float factor[2] = {1, 1};
  float shift[2] = {-0.f, -0.f};  // -0 is the one number whose addition may be dropped
};

// The term whose bias is asked for before the products start, if the registers allow one.
constexpr int early_term() {
  for (int t = 0; t < kTerms && kPath == kHopper && kRows == 128; ++t) {
    const TermFeatures f = kVariant.features.terms[t];
    if (is_staged(f.bias, Type(f.bias_type)) && kChunk <= (f.bias == kDense ? 64 : 128)) return t;
  }
  return -1;
}

// For the 16 rows from `first_row` on. It keeps what every tile needs, and looks up the rest.
class Scorer {
 public:
  INLINE Scorer(const Arguments& a, const Item& item, int first_row)
      : a_(&a), tile_(&item.tile), first_row_(first_row) {
    inverse_scale_ = __fdividef(1, a.problem.scale);
    const LaneRows rows(a.grid, item.tile, first_row);
    if constexpr (kQuantised) steps_.open(a, item.tile, rows);
    UNROLL for (int r = 0; r < 2; ++r) {
      scale_[r] = rows.row[r].scale(a.problem);
      for_terms([&](auto which) INLINE_LAMBDA {
        if constexpr (FEATURES_OF(which).slopes) {
          const Term& term = a.problem.terms[which.value];
          slope_[which.value][r] = load<Type::f32>(rows.row[r].in(term.slopes));
          diagonal_[which.value][r] =
              rows.row[r].diagonal(a.problem, term, FEATURES_OF(which).offset);
        }
      });
    }
  }

  INLINE void prepare(Visit visit) {
    visit_ = visit;
    if constexpr (kEarly >= 0) {
      early_ = {};  // ends the last tile's hold on the registers
      if (!visit.plain) early_.start(a_->problem.terms[kEarly].bias, rows(), visit);
    }
  }

  // In place of `apply`, for a tile whose products only need scaling.
  INLINE Remainder bare(float key_factor) const {
    const float scale = a_->problem.scale;
    Remainder rest{{scale, scale}};
    UNROLL for (int r = 0; r < 2 * kQuantised; ++r)
      rest.factor[r] *= steps_.of_query(r) * key_factor, rest.shift[r] = scale * steps_.centre(r);
    return rest;
  }

  INLINE Remainder apply(Scores& s, float key_step = 0) {
    if (kQuantised) steps_.restore(*a_, visit_, key_step, s);
    Remainder rest;
    if (!visit_.plain) {
      apply_terms<false>(s);
    } else if constexpr (kFoldsSlopes) {
      rest = fold_slopes(s);
    } else if constexpr (kEveryTileHasWork) {
      apply_terms<true>(s);
    } else {
      rest.factor[0] = rest.factor[1] = a_->problem.scale;
    }
    if (visit_.keys < kWarpKeys) {
      const int count = visit_.keys - 2 * quad_lane();
      UNROLL for (int i = 0; i < kWarpKeys / 2; ++i)
        s[i] = column_of(i) < count ? s[i] : -INF;
    }
    return rest;
  }

  // The terms that come after the softmax.
  INLINE void zero(Scores& weights) {
    for_terms([&](auto which) INLINE_LAMBDA {
      if constexpr (FEATURES_OF(which).zeroes()) apply_term<false>(which, weights);
    });
  }

 private:
  static constexpr int kEarly = early_term();
  static constexpr TermFeatures kEarlyFeatures = kVariant.features.terms[kEarly < 0 ? 0 : kEarly];

  INLINE LaneRows rows() const { return {a_->grid, *tile_, first_row_}; }

  INLINE float distance(int term, bool has_offset, int r) const {
    const Index distance = visit_.key + 2 * quad_lane() - diagonal_[term][r];
    return has_offset ? float(distance) : float(int(distance));
  }

  INLINE Remainder fold_slopes(Scores& s) const {
    Remainder rest{{a_->problem.scale, a_->problem.scale}};
    float step[2] = {-0.f, -0.f};
    for_terms([&](auto which) INLINE_LAMBDA {
      if constexpr (FEATURES_OF(which).slopes) {
        UNROLL for (int r = 0; r < 2; ++r) {
          const float slope = slope_[which.value][r];
          step[r] += slope * inverse_scale_;
          rest.shift[r] += slope * distance(which.value, FEATURES_OF(which).offset, r);
        }
      }
    });
    UNROLL for (int i = 0; i < kWarpKeys / 2; ++i)
      s[i] = fmaf(step[row_of(i)], column_of(i), s[i]);
    return rest;
  }

  // In a plain tile only slopes and floors have an effect.
  template <bool Plain>
  INLINE void apply_terms(Scores& s) {
    UNROLL for (int i = 0; i < kWarpKeys / 2; ++i) {
      s[i] *= scale_[row_of(i)];
      if constexpr (kSoftcap) s[i] = soft_cap(s[i], a_->problem.softcap);
    }
    for_terms([&](auto which) INLINE_LAMBDA {
      if constexpr (FEATURES_OF(which).action == int(Action::floor)) {
        const float floor = a_->problem.terms[which.value].fill;
        UNROLL for (int i = 0; i < kWarpKeys / 2; ++i) {
          asm("max.NaN.f32 %0, %0, %1;" : "+f"(s[i]) : "f"(floor));
        }
      } else if constexpr (FEATURES_OF(which).slots) {
        const bool is_cut = visit_.keys < min(kWarpKeys, int(a_->problem.keys) - visit_.key);
        if (!is_cut) apply_term<Plain>(which, s);
      } else if constexpr (!FEATURES_OF(which).zeroes()) {
        apply_term<Plain>(which, s);
      }
    });
  }

  template <bool Plain, typename Which>
  INLINE void apply_term(Which which, Scores& s) {
    constexpr TermFeatures f = FEATURES_OF(which);
    const Term& term = a_->problem.terms[Which::value];
    const LaneRows rows = this->rows();
    Elements<f.bias, Type(f.bias_type)> bias;
    Elements<f.mask, f.mask_type()> mask;
    if constexpr (!Plain) {
      if constexpr (Which::value == kEarly) {
        bias = early_;
      } else {
        bias.start(term.bias, rows, visit_);
      }
      mask.start(term.mask, rows, visit_);
      bias.finish();
    }
    int first[2], last[2];
    float distance[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      Index diagonal =
          f.slopes ? diagonal_[Which::value][r] : rows.row[r].diagonal(a_->problem, term, f.offset);
      diagonal -= visit_.key + 2 * quad_lane();
      first[r] = clipped(diagonal - term.left), last[r] = clipped(diagonal + term.right);
      if (f.slopes) distance[r] = this->distance(Which::value, f.offset, r);
    }
    const RowIndexing<Which::value> indexing[2] = {{a_->problem, rows.row[0]},
                                                   {a_->problem, rows.row[1]}};
    const float (&slope)[2] = slope_[Which::value];
    UNROLL for (int i = 0; i < kWarpKeys / 2; ++i) {
      const int r = row_of(i), column = column_of(i);
      float gain = -0.f;
      if constexpr (f.bias && !Plain) gain = bias.at(i);
      if constexpr (f.slopes && f.absolute) {
        gain += slope[r] * fabsf(distance[r] + column);
      } else if constexpr (f.slopes && kExact) {
        gain += slope[r] * (distance[r] + column);
      } else if constexpr (f.slopes) {
        gain += fmaf(slope[r], column, slope[r] * distance[r]);
      }
      bool kept = true;
      if constexpr (f.mask && !Plain) kept = mask.at(i) != 0;
      if constexpr (f.left && !Plain) kept &= column >= first[r];
      // A lane's second row is 8 after its first, and so they can share most of their comparisons.
      constexpr bool kShares = kPath != kDecode && !f.offset && !f.left;
      if constexpr (f.right && !Plain)
        kept &= kShares ? column - 8 * r <= last[0] : column <= last[r];
      if constexpr (!Plain) indexing[r].see(visit_.key + 2 * quad_lane() + column, gain, kept);
      if constexpr (f.action != int(Action::add)) {
        s[i] = kept ? s[i] + gain : term.fill;
      } else {
        s[i] += kept ? gain : term.fill;
      }
    }
  }

  const Arguments* a_;
  const RowTile* tile_;
  int first_row_;
  Visit visit_;
  Steps steps_;
  Elements<kEarlyFeatures.bias, Type(kEarlyFeatures.bias_type)> early_;
  float inverse_scale_, scale_[2], slope_[kTerms ? kTerms : 1][2];
  Index diagonal_[kTerms ? kTerms : 1][2];
};

}  // namespace fusion_pass::cuda
