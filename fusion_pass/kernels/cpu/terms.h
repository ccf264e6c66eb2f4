// One mask term, as the rows of one strip see it: where it hides keys, a bound on what it does to
// a range of keys, and the term itself.
#pragma once

#include "cpu/products.h"
#include "cpu/range.h"

namespace fusion_pass::cpu {
namespace {

// Which query head and query each lane computes. Lanes past `count` repeat the last row.
struct StripRows {
  Index batch, head[kStripLanes], query[kStripLanes];
  int count, vectors;

  int lanes() const { return vectors * kLanes; }
  const char* in(const View& view, int lane) const {
    return view.row(batch, head[lane], query[lane]);
  }
};

// A bias or mask tensor's row for each lane.
class LaneRows {
 public:
  struct Contents {
    float max = -kInfinity;
    bool zero = false, nonzero = false;
  };

  // The values for key j are the vector, or if `shared` the one float, at data + j * step.
  struct Staged {
    const float* data;
    Index step;
    bool shared;

    INLINE Vec at(Index j, int lane) const {
      return shared ? splat(data[j * step]) : load(data + j * step + lane);
    }
  };

  void bind(const View& view, const StripRows& strip) {
    type_ = view.type;
    has_keys_ = view.column_stride != 0;
    lanes_ = view ? strip.lanes() : 0;
    shared_ = true;
    for (int i = 0; i < lanes_; ++i) {
      rows_[i] = strip.in(view, i);
      shared_ &= rows_[i] == rows_[0];
    }
  }

  explicit operator bool() const { return lanes_; }

  Contents contents(Range keys) const {
    if (!has_keys_) keys = {0, 1};
    Vec most = splat(-kInfinity);
    Ints zero{}, nonzero{};
    const auto see = [&](Vec x) {
      most = x == x ? max(x, most) : splat(kInfinity);  // NaN must not pass for hidden
      zero |= x == 0;
      nonzero |= x != 0;
    };
    for_distinct([&](const char* row) {
      if (keys.size() < kLanes) {
        for (Index j = keys.begin; j < keys.end; ++j) see(splat(element(row, j)));
        return;
      }
      for (Index j = keys.begin; j < keys.end - kLanes; j += kLanes) see(vector(row, j));
      see(vector(row, keys.end - kLanes));
    });
    return {largest_lane(most), any(zero), any(nonzero)};
  }

  // The least part of `keys` outside which no value exceeds `level`, or is NaN.
  Range above(float level, Range keys) const {
    if (!has_keys_) return keys;
    Range hull{0, 0};
    for_distinct([&](const char* row) {
      Range r = keys;
      while (r.size() >= kLanes && !any(~(vector(row, r.begin) <= level))) r.begin += kLanes;
      while (!r.empty() && element(row, r.begin) <= level) ++r.begin;
      while (r.size() >= kLanes && !any(~(vector(row, r.end - kLanes) <= level))) r.end -= kLanes;
      while (!r.empty() && element(row, r.end - 1) <= level) --r.end;
      hull = hull | r;
    });
    return hull;
  }

  Staged stage(Range keys, float* buffer) const {
    if (!has_keys_) keys = {0, 1};
    if (shared_) {
      pack_rows({rows_[0] + keys.begin * bytes_of(type_), 0, type_, keys.size()}, 1, buffer, 0);
    } else {
      pack_transposed(rows_, lanes_, type_, keys.begin, keys.size(), buffer, kStripLanes);
    }
    return {buffer, !has_keys_ ? 0 : shared_ ? 1 : kStripLanes, shared_};
  }

 private:
  template <typename Body>
  INLINE void for_distinct(Body body) const {
    for (int i = 0; i < (shared_ ? 1 : lanes_); ++i)
      if (i == 0 || rows_[i] != rows_[i - 1]) body(rows_[i]);
  }
  INLINE float element(const char* row, Index j) const {
    return load_one(row + j * bytes_of(type_), type_);
  }
  INLINE Vec vector(const char* row, Index j) const {
    return load_full(row + j * bytes_of(type_), type_);
  }

  const char* rows_[kStripLanes];
  Type type_;
  int lanes_;
  bool has_keys_, shared_;
};

// What a term may do to a range of keys. A flag that is false is certain.
struct Effect {
  bool keeps = true, band_drops = false, mask_drops = false, biases = false, slopes = false;
  float gain = 0;  // no kept score gains more

  bool changes_scores() const { return band_drops || mask_drops || biases || slopes; }
};

class StripTerm {
 public:
  void bind(const Term& term, const StripRows& strip) {
    term_ = &term;
    lanes_ = strip.lanes();
    bias_.bind(term.bias, strip);
    mask_.bind(term.mask, strip);
    Index least = 2 * kUnbounded, most = -2 * kUnbounded;
    sloped_ = false;
    least_slope_ = kInfinity, most_slope_ = -kInfinity;
    for (int i = 0; i < lanes_; ++i) {
      const Index offset = term.offset ? load<Index>(strip.in(term.offset, i)) : 0;
      diagonal_[i] =
          strip.query[i] + term.shift + larger(-kUnbounded / 2, smaller(offset, kUnbounded / 2));
      least = smaller(least, diagonal_[i]);
      most = larger(most, diagonal_[i]);
      slopes_[i] = term.slopes ? load_one(strip.in(term.slopes, i), term.slopes.type) : 0;
      sloped_ |= slopes_[i] != 0;
      least_slope_ = smaller(least_slope_, slopes_[i]);
      most_slope_ = __builtin_isfinite(slopes_[i]) ? larger(most_slope_, slopes_[i]) : kInfinity;
    }
    diagonals_ = {least, most + 1};
    some_rows_ = {least - term.left, most + term.right + 1};
    all_rows_ = {most - term.left, least + term.right + 1};
  }

  // Trims from both ends the keys that the term probably hides from every row.
  Range trim(Range keys) const {
    if (term_->action == Action::floor) return keys;
    const auto unless_empty = [&](Range part) { keys = part.empty() ? keys : part; };
    if (term_->fill <= kLikelyHidden) {
      keys = keys & some_rows_;
      if (mask_ && !keys.empty()) unless_empty(mask_.above(0, keys));
    }
    if (bias_ && !keys.empty()) unless_empty(bias_.above(kLikelyHidden, keys));
    return keys;
  }

  Effect effect(Range keys) const {
    Effect effect;
    if (term_->action == Action::floor) return effect;
    effect.band_drops = keys.begin < all_rows_.begin || keys.end > all_rows_.end;
    keys = keys & some_rows_;
    effect.keeps = !keys.empty();
    if (effect.keeps && mask_) {
      const auto contents = mask_.contents(keys);
      effect.keeps = contents.nonzero;
      effect.mask_drops = contents.zero;
    }
    if (effect.keeps && bias_) {
      const auto contents = bias_.contents(keys);
      effect.biases = contents.nonzero;
      effect.gain = contents.max;
    }
    if (effect.keeps && sloped_) {
      effect.slopes = true;
      effect.gain += largest_slope_gain(keys);
    }
    return effect;
  }

  // A bound on the scores after the term, given one on the scores before it.
  float ceiling(const Effect& effect, float before) const {
    if (term_->action == Action::floor) return larger(before, term_->fill);
    const float kept = effect.keeps ? before + effect.gain : -kInfinity;
    if (!effect.band_drops && !effect.mask_drops) return kept;
    return larger(kept, term_->action == Action::replace ? term_->fill : before + term_->fill);
  }

  // `staging` holds two tiles of `tile_floats` each.
  void apply(const Effect& effect, Range keys, float* scores, float* staging,
             Index tile_floats) const {
    if (term_->action == Action::floor) {
      for (Index j = 0; j < keys.size(); ++j)
        for (float* at = scores + j * kStripLanes; at < scores + j * kStripLanes + lanes_;
             at += kLanes)
          store(at, max(splat(term_->fill), load(at)));
      return;
    }
    const auto cover = [&](Effect what, Range part) {
      if (part.empty()) return;
      float* first = scores + (part.begin - keys.begin) * kStripLanes;
      if (what.band_drops || what.mask_drops || (what.biases && what.slopes)) {
        evaluate(what, part, first, staging, tile_floats);
      } else if (what.biases) {
        add_bias(part, first, staging);
      } else if (what.slopes) {
        add_slopes(part, first);
      }
    };
    // The band drops keys only at its two edges.
    Range inner = keys & all_rows_;
    if (inner.empty()) inner = {keys.end, keys.end};
    Effect inside = effect;
    inside.band_drops = false;
    cover(effect, {keys.begin, inner.begin});
    cover(inside, inner);
    cover(effect, {inner.end, keys.end});
  }

 private:
  // A product of two intervals is largest at a corner.
  float largest_slope_gain(Range keys) const {
    if (most_slope_ == kInfinity) return kInfinity;
    const Index first = keys.begin - (diagonals_.end - 1), last = keys.end - 1 - diagonals_.begin;
    float most = -kInfinity;
    for (const Index signed_distance : {first, last, larger(first, smaller<Index>(last, 0))}) {
      float distance = static_cast<float>(signed_distance);
      if (term_->absolute) distance = __builtin_fabsf(distance);
      most = larger(most, larger(least_slope_ * distance, most_slope_ * distance));
    }
    return most;
  }

  // The two common cases of evaluate(), without its branches.
  void add_bias(Range keys, float* scores, float* staging) const {
    const LaneRows::Staged bias = bias_.stage(keys, staging);
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      for (Index j = 0; j < keys.size(); ++j) {
        float* at = scores + j * kStripLanes + lane;
        store(at, load(at) + bias.at(j, lane));
      }
    }
  }

  void add_slopes(Range keys, float* scores) const {
    const Bits sign = Bits{} + (term_->absolute ? 0x7fffffffu : ~0u);
    for (int lane = 0; lane < lanes_; lane += kLanes) {
      const Vec slopes = load(slopes_ + lane);
      Vec distance{};
      for (int i = 0; i < kLanes; ++i)
        distance[i] = static_cast<float>(keys.begin - diagonal_[lane + i]);
      Ints key{};
      for (Index j = 0; j < keys.size(); ++j, key += 1) {
        float* at = scores + j * kStripLanes + lane;
        store(at,
              load(at) + slopes * Vec(Bits(distance + __builtin_convertvector(key, Vec)) & sign));
      }
    }
  }

  void evaluate(const Effect effect, Range keys, float* scores, float* staging,
                Index tile_floats) const {
    const Term& term = *term_;
    const Index count = keys.size();
    LaneRows::Staged bias{}, mask{};
    if (effect.biases) bias = bias_.stage(keys, staging);
    if (effect.mask_drops) mask = mask_.stage(keys, staging + tile_floats);
    const bool drops = effect.band_drops || effect.mask_drops;
    const bool replaces = term.action == Action::replace, absolute = term.absolute;
    const Vec fill = splat(term.fill);

    for (int lane = 0; lane < lanes_; lane += kLanes) {
      // Positions relative to the range are small, so floats hold them exactly.
      Vec first{}, last{}, diagonal{};
      const auto clipped = [&](Index j) {
        return static_cast<float>(larger<Index>(-1, smaller(j, count)));
      };
      for (int i = 0; i < kLanes; ++i) {
        const Index relative = diagonal_[lane + i] - keys.begin;
        first[i] = clipped(relative - term.left);
        last[i] = clipped(relative + term.right);
        diagonal[i] = static_cast<float>(relative);
      }
      const Vec slopes = load(slopes_ + lane);
      Vec key{};
      for (Index j = 0; j < count; ++j, key += 1.f) {
        float* at = scores + j * kStripLanes + lane;
        const Vec before = load(at);
        Vec gain = effect.biases ? bias.at(j, lane) : Vec{};
        if (effect.slopes) gain += slopes * (absolute ? abs(key - diagonal) : key - diagonal);
        Vec after = before + gain;
        if (drops) {
          const Vec dropped = replaces ? fill : before + fill;
          if (effect.band_drops) after = ((key >= first) & (key <= last)) ? after : dropped;
          if (effect.mask_drops) after = mask.at(j, lane) != 0 ? after : dropped;
        }
        store(at, after);
      }
    }
  }

  const Term* term_;
  int lanes_;
  bool sloped_;
  Range some_rows_, all_rows_;  // the keys inside the band of some row, and of every row
  Index diagonal_[kStripLanes];
  Range diagonals_;
  float slopes_[kStripLanes];
  float least_slope_, most_slope_;  // the most is infinite if any is not finite
  LaneRows bias_, mask_;
};

}  // namespace
}  // namespace fusion_pass::cpu
