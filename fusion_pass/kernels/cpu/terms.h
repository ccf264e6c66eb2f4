// One mask term, as the rows of one strip see it: where it hides keys, a bound on what it does to
// a range of keys, and the term itself.
#pragma once

#include "cpu/indexing.h"

namespace fusion_pass::cpu {
namespace {

constexpr int kStagingTiles = 5;

// What a term may do to a range of keys. A flag that is false is certain.
struct Effect {
  bool keeps = true, band_drops = false, mask_drops = false, biases = false, slopes = false;
  bool labels_drop = false, table_drops = false, table_gains = false;
  float gain = 0;  // no kept score gains more

  bool masks() const { return mask_drops || labels_drop || table_drops; }
  bool drops() const { return band_drops || masks(); }
  bool adds() const { return biases || table_gains; }
  bool changes_scores() const { return drops() || adds() || slopes; }
};

class StripTerm {
 public:
  void bind(const Term& term, const StripRows& strip, const StripIndexing* indexing,
            Index queries) {
    term_ = &term;
    indexing_ = indexing;
    lanes_ = strip.lanes();
    bias_.bind(term.bias, strip);
    mask_.bind(term.mask, strip);
    Index least = 2 * kUnbounded, most = -2 * kUnbounded;
    sloped_ = false;
    least_slope_ = kInfinity, most_slope_ = -kInfinity;
    for (int i = 0; i < lanes_; ++i) {
      const Index offset = term.offset.is_last() ? term.offset.start(strip.batch, queries)
                           : term.offset         ? load<Index>(strip.in(term.offset, i))
                                                 : 0;
      bands_.diagonal[i] =
          strip.query[i] + term.shift + larger(-kUnbounded / 2, smaller(offset, kUnbounded / 2));
      least = smaller(least, bands_.diagonal[i]);
      most = larger(most, bands_.diagonal[i]);
      slopes_[i] = term.slopes ? load_one(strip.in(term.slopes, i), term.slopes.type) : 0;
      sloped_ |= slopes_[i] != 0;
      least_slope_ = smaller(least_slope_, slopes_[i]);
      most_slope_ = __builtin_isfinite(slopes_[i]) ? larger(most_slope_, slopes_[i]) : kInfinity;
    }
    diagonals_ = {least, most + 1};
    bands_.some_rows = {least - term.left, most + term.right + 1};
    bands_.all_rows = {most - term.left, least + term.right + 1};
    bands_.left = term.left, bands_.right = term.right;
    const bool drops = !indexing || !indexing->has_regions();
    some_rows_ = drops ? bands_.some_rows : Range{0, kUnbounded};
    all_rows_ = drops ? bands_.all_rows : Range{0, kUnbounded};
  }

  // Trims from both ends the keys that the term probably hides from every row.
  Range trim(Range keys) const {
    if (term_->action == Action::floor) return keys;
    const auto unless_empty = [&](Range part) { keys = part.empty() ? keys : part; };
    if (term_->fill <= kLikelyHidden) {
      keys = keys & some_rows_;
      if (mask_ && !keys.empty()) unless_empty(mask_.above(0, keys));
      if (indexing_ && indexing_->has_labels()) unless_empty(indexing_->labelled(keys));
      if (indexing_ && indexing_->has_keeps() && !keys.empty())
        unless_empty(indexing_->above(0, keys, bands_));
    }
    if (indexing_ && indexing_->has_gains() && !keys.empty())
      unless_empty(indexing_->above(kLikelyHidden, keys, bands_));
    if (bias_ && !keys.empty()) unless_empty(bias_.above(kLikelyHidden, keys));
    return keys;
  }

  Effect effect(Range keys) const {
    Effect effect;
    if (term_->action == Action::floor) return effect;
    effect.band_drops = keys.begin < all_rows_.begin || keys.end > all_rows_.end;
    keys = keys & some_rows_;
    effect.keeps = !keys.empty();
    const auto masks = [&](LaneRows::Contents contents, bool& drops) {
      effect.keeps = contents.nonzero;
      drops = contents.zero;
    };
    const auto adds = [&](LaneRows::Contents contents, bool& biases) {
      biases = contents.nonzero;
      effect.gain += contents.max;
    };
    if (effect.keeps && mask_) masks(mask_.contents(keys), effect.mask_drops);
    if (effect.keeps && bias_) adds(bias_.contents(keys), effect.biases);
    if (indexing_) {
      const StripIndexing& x = *indexing_;
      if (effect.keeps && x.has_labels()) masks(x.label_contents(keys), effect.labels_drop);
      if (effect.keeps && x.has_keeps()) masks(x.contents(keys, bands_), effect.table_drops);
      if (effect.keeps && x.has_gains()) adds(x.contents(keys, bands_), effect.table_gains);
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
    if (term_->action == Action::zero) return before;
    const float kept = effect.keeps ? before + effect.gain : -kInfinity;
    if (!effect.drops()) return kept;
    return larger(kept, term_->action == Action::replace ? term_->fill : before + term_->fill);
  }

  // `staging` holds kStagingTiles of `tile_floats` each.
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
      if (what.drops() || (what.adds() && what.slopes)) {
        evaluate(what, part, first, staging, tile_floats);
      } else if (what.adds()) {
        add_bias(stage_bias(what, part, staging, tile_floats), part, first);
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

  // The bias and the mask end up in the first two tiles. The others are for their parts.
  Staged stage_bias(const Effect& effect, Range keys, float* staging, Index tile) const {
    if (!effect.table_gains) return bias_.stage(keys, staging);
    const Staged table = indexing_->stage(keys, bands_, staging + 2 * tile * effect.biases,
                                          staging + 3 * tile, tile);
    if (!effect.biases) return table;
    const Staged bias = bias_.stage(keys, staging + 3 * tile);
    return staged_from(keys.size(), lanes_, staging,
                       [&](Index j, int lane) { return bias.at(j, lane) + table.at(j, lane); });
  }

  Staged stage_mask(const Effect& effect, Range keys, float* staging, Index tile) const {
    float *const to = staging + tile, *const first = staging + 2 * tile,
                 *const other = staging + 3 * tile;
    Staged all{};
    const auto join = [&](Staged part) {
      const Staged earlier = all;
      all = !earlier.data ? part : staged_from(keys.size(), lanes_, to, [&](Index j, int lane) {
        return part.at(j, lane) != 0 ? earlier.at(j, lane) : Vec{};
      });
    };
    if (effect.table_drops) join(indexing_->stage(keys, bands_, first, other, tile));
    if (effect.labels_drop) join(indexing_->stage_labels(keys, all.data ? other : to));
    if (effect.mask_drops) join(mask_.stage(keys, all.data ? other : to));
    return all;
  }

  // The two common cases of evaluate(), without its branches.
  void add_bias(Staged bias, Range keys, float* scores) const {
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
        distance[i] = static_cast<float>(keys.begin - bands_.diagonal[lane + i]);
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
    Staged bias{}, mask{};
    const bool adds = effect.adds(), masks = effect.masks(), drops = effect.drops();
    if (adds) bias = stage_bias(effect, keys, staging, tile_floats);
    if (masks) mask = stage_mask(effect, keys, staging, tile_floats);
    const bool replaces = term.action != Action::add, absolute = term.absolute;
    const Vec fill = splat(term.fill);

    for (int lane = 0; lane < lanes_; lane += kLanes) {
      // Positions relative to the range are small, so floats hold them exactly.
      Vec first{}, last{}, diagonal{};
      const auto clipped = [&](Index j) {
        return static_cast<float>(larger<Index>(-1, smaller(j, count)));
      };
      for (int i = 0; i < kLanes; ++i) {
        const Index relative = bands_.diagonal[lane + i] - keys.begin;
        first[i] = clipped(relative - term.left);
        last[i] = clipped(relative + term.right);
        diagonal[i] = static_cast<float>(relative);
      }
      const Vec slopes = load(slopes_ + lane);
      Vec key{};
      for (Index j = 0; j < count; ++j, key += 1.f) {
        float* at = scores + j * kStripLanes + lane;
        const Vec before = load(at);
        Vec gain = adds ? bias.at(j, lane) : Vec{};
        if (effect.slopes) gain += slopes * (absolute ? abs(key - diagonal) : key - diagonal);
        Vec after = before + gain;
        if (drops) {
          const Vec dropped = replaces ? fill : before + fill;
          if (effect.band_drops) after = ((key >= first) & (key <= last)) ? after : dropped;
          if (masks) after = mask.at(j, lane) != 0 ? after : dropped;
        }
        store(at, after);
      }
    }
  }

  const Term* term_;
  int lanes_;
  bool sloped_;
  Bands bands_;
  Range some_rows_, all_rows_;  // the keys that the band keeps for some row, and for every row
  const StripIndexing* indexing_;
  Range diagonals_;
  float slopes_[kStripLanes];
  float least_slope_, most_slope_;  // the most is infinite if any is not finite
  LaneRows bias_, mask_;
};

}  // namespace
}  // namespace fusion_pass::cpu
