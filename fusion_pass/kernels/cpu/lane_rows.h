// The rows of a bias, a mask or a table that one strip reads.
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

    Contents operator|(const Contents& other) const {
      return {larger(max, other.max), zero || other.zero, nonzero || other.nonzero};
    }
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
    bind(view, strip, [&](int lane) { return strip.in(view, lane); });
  }

  template <typename RowOf>
  void bind(const View& view, const StripRows& strip, RowOf row_of) {
    type_ = view.type;
    has_keys_ = view.column_stride != 0;
    lanes_ = view ? strip.lanes() : 0;
    count_ = strip.count;
    shared_ = true;
    slides_ = has_keys_ && count_ > 1;
    for (int i = 0; i < lanes_; ++i) {
      rows_[i] = row_of(i);
      shared_ &= rows_[i] == rows_[0];
      slides_ &= i >= count_ || rows_[0] - rows_[i] == i * bytes_of(type_);
    }
  }

  explicit operator bool() const { return lanes_; }

  Contents contents(Range keys) const {
    if (!has_keys_) keys = {0, 1};
    if (slides_) keys.begin -= count_ - 1;  // the first row then stands for them all
    Vec most = splat(-kInfinity);
    Ints zero{}, nonzero{};
    const auto see = [&](Vec x) {
      most = x == x ? max(x, most) : splat(kInfinity);  // NaN must not pass for hidden
      zero |= x == 0;
      nonzero |= x != 0;
    };
    for_distinct(shared_ || slides_, [&](const char* row) {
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
    for_distinct(shared_, [&](const char* row) {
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
    if (slides_) {  // one reversed run, which each key reads from another place
      const Index real = keys.size() + count_ - 1;
      for (Index k = 0; k < keys.size() + lanes_ - 1; ++k)
        buffer[k] = element(rows_[0], keys.end - 1 - smaller(k, real - 1));
      return {buffer + keys.size() - 1, -1, false};
    }
    if (shared_) {
      pack_rows({rows_[0] + keys.begin * bytes_of(type_), 0, type_, keys.size()}, 1, buffer, 0);
    } else {
      pack_transposed(rows_, lanes_, type_, keys.begin, keys.size(), buffer, kStripLanes);
    }
    return {buffer, !has_keys_ ? 0 : shared_ ? 1 : kStripLanes, shared_};
  }

 private:
  template <typename Body>
  INLINE void for_distinct(bool only_first, Body body) const {
    for (int i = 0; i < (only_first ? 1 : lanes_); ++i)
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
  int lanes_, count_;
  bool has_keys_, shared_;
  bool slides_;  // each row starts one element before the last, as in a table by distance
};

}  // namespace
}  // namespace fusion_pass::cpu
