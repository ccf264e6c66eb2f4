// Which tiles of keys look hidden from a tile of rows, and what would prove it.
//
// A kernel leaves out the tiles that look hidden, and carries a ceiling on their scores. Once the
// rows' maxima are known it checks that those scores must underflow. If not, it computes them.
#pragma once

#include "cuda/device/indexing.cuh"

namespace fusion_pass::cuda {

constexpr bool kSloped = any_term(kVariant.features, [](TermFeatures f) { return f.slopes; });

// Under ALiBi far keys fade long before that. Hopper's blocks try this level until a proof fails.
constexpr float kBoldLevel = kPath == kHopper && kSloped ? -160 : kLikelyHidden;

// If no product exceeds `a`, then no score exceeds max(a + added, fixed).
struct Ceiling {
  float added, fixed;

  static INLINE Ceiling none() { return {-INF, -INF}; }
  INLINE Ceiling operator+(float gain) const { return {added + gain, fixed + gain}; }
  INLINE Ceiling operator|(Ceiling other) const {
    return {fmaxf(added, other.added), fmaxf(fixed, other.fixed)};
  }
  INLINE float at(float product) const { return fmaxf(product + added, fixed); }
};

// What a term's band and slopes are, over all the rows of a tile. One warp works it out.
struct Geometry {
  int some_first, some_last, all_first,
      all_last;  // the keys in some row's band, and in every row's
  float least_diagonal, most_diagonal, least_slope, most_slope;

  template <typename Which>
  INLINE void find(Which which, const Arguments& a, const RowTile& tile) {
    constexpr TermFeatures f = FEATURES_OF(which);
    const Term& term = a.problem.terms[Which::value];
    Index least = tile.row(a.grid, 0).diagonal(a.problem, term, f.offset);
    Index most = tile.row(a.grid, kRows - 1).diagonal(a.problem, term, f.offset);
    least_slope = INF, most_slope = -INF;
    if constexpr (f.offset || f.slopes) {
      _Pragma("unroll 1") for (int within = lane(); within < kRows; within += 32) {
        const Row row = tile.row(a.grid, within);
        const Index diagonal = row.diagonal(a.problem, term, f.offset);
        least = min(least, diagonal), most = max(most, diagonal);
        const float slope = f.slopes ? load<Type::f32>(row.in(term.slopes)) : 0;
        least_slope = fminf(least_slope, slope), most_slope = fmaxf(most_slope, slope);
      }
      least_slope = -max_across(-least_slope), most_slope = max_across(most_slope);
    }
    if constexpr (f.offset) {
      least = across<32>(least, [](Index x, Index y) { return min(x, y); });
      most = across<32>(most, [](Index x, Index y) { return max(x, y); });
    }
    some_first = clipped(least - term.left), some_last = clipped(most + term.right);
    all_first = clipped(most - term.left), all_last = clipped(least + term.right);
    least_diagonal = __ll2float_rd(least), most_diagonal = __ll2float_ru(most);
  }

  INLINE float largest_slope_gain(int first, int last, bool absolute) const {
    float near = __fsub_rd(__int2float_rd(first), most_diagonal);
    float far = __fsub_ru(__int2float_ru(last), least_diagonal);
    if (absolute) {
      const float farthest = fmaxf(-near, far);
      near = fmaxf(0, fmaxf(near, -far)), far = farthest;
    }
    return fmaxf(fmaxf(least_slope * near, least_slope * far),
                 fmaxf(most_slope * near, most_slope * far));
  }
};

struct Verdict {
  Ceiling ceiling;
  bool plain;  // no band, mask or bias touches the tile

  INLINE Verdict operator|(Verdict other) const {
    return {ceiling | other.ceiling, plain && other.plain};
  }
};

// The terms, as one tile of rows sees them.
class Outlook {
 public:
  INLINE Outlook(const Arguments& a, const RowTile& tile) : a_(a) {
    for_terms([&](auto which) { geometry_[which.value].find(which, a, tile); });
  }

  // `summary_of(which)` tells what a term's tensors hold in this tile.
  template <typename SummaryOf>
  INLINE Verdict judge(int key_tile, SummaryOf summary_of) const {
    const int first = key_tile * kKeys, last = min(first + kKeys, int(a_.problem.keys)) - 1;
    Verdict verdict{{0, -INF}, true};
    for_terms([&](auto which) {
      constexpr TermFeatures f = FEATURES_OF(which);
      const Geometry& geometry = geometry_[which.value];
      const float fill = a_.problem.terms[which.value].fill;
      const Ceiling before = verdict.ceiling, filled{-INF, fill};
      if constexpr (f.action == int(Action::floor)) {
        verdict.ceiling = before | filled;
      } else if constexpr (!f.zeroes()) {
        Summary s{0, true, false, false};
        if constexpr (f.is_surveyed()) s = summary_of(which);
        if constexpr (f.left || f.right) {
          s.keeps &= first <= geometry.some_last && last >= geometry.some_first;
          s.drops |= first < geometry.all_first || last > geometry.all_last;
        }
        if constexpr (f.slopes) s.gain += geometry.largest_slope_gain(first, last, f.absolute);
        const Ceiling dropped = f.action == int(Action::replace) ? filled : before + fill;
        verdict.ceiling =
            (s.keeps ? before + s.gain : Ceiling::none()) | (s.drops ? dropped : Ceiling::none());
        verdict.plain &= !s.drops && !s.biases;
      }
    });
    return verdict;
  }

 private:
  const Arguments& a_;
  Geometry geometry_[kTerms ? kTerms : 1];
};

// Whether a ceiling that looks low enough is so only if the norms of Q and K are small.
INLINE bool needs_norms(const Arguments& a, Ceiling ceiling) {
  return a.any_score + ceiling.added > kLikelyHidden;
}

// The constant covers squares that underflowed.
INLINE float norm_of(float squares) { return sqrtf(squares) + 1e-17f; }

// What is known of the tiles that an item leaves out.
struct Omission {
  int tiles;  // 0 if there is nothing to prove
  Ceiling ceiling;
  float key_norm;

  INLINE bool needs_query_norm() const { return ceiling.added != -INF; }

  // The norm includes the scale.
  INLINE bool is_negligible(float query_norm, float maximum) const {
    const float product = fminf(1.02f * query_norm * key_norm, INF);  // 2% covers rounding
    return ceiling.at(needs_query_norm() ? product : 0) - maximum < -kUnderflow;
  }
};

}  // namespace fusion_pass::cuda
