// A term's labels and its table, as the rows of one strip see them.
#pragma once

#include "cpu/lane_rows.h"

namespace fusion_pass::cpu {
namespace {

using Staged = LaneRows::Staged;

// Each row's band, and the keys that lie in that of some row, and of every row.
struct Bands {
  Index diagonal[kStripLanes], left, right;
  Range some_rows, all_rows;
};

// Writes value(j, lane) for a tile, a vector at a time.
template <typename Value>
INLINE Staged staged_from(Index count, int lanes, float* buffer, Value value) {
  for (Index j = 0; j < count; ++j)
    for (int lane = 0; lane < lanes; lane += kLanes)
      store(buffer + j * kStripLanes + lane, value(j, lane));
  return {buffer, kStripLanes, false};
}

class StripIndexing {
 public:
  void bind(const Indexing& x, const StripRows& strip) {
    x_ = &x;
    lanes_ = strip.lanes();
    for (int region = 0; x.table && region < (x.regions ? 3 : 1); ++region) {
      regions_[region].bind(x.table, strip, [&](int lane) {
        return x.table.row(strip.batch, strip.head[lane], region) +
               load<Index>(strip.in(x.row_index, lane)) * x.table.column_stride;
      });
    }
    if (!x.labels) return;
    batch_ = strip.batch;
    some_ = {INT64_MAX, INT64_MIN}, all_ = {INT64_MIN, INT64_MAX};
    for (int i = 0; i < lanes_; ++i) {
      least_[i] = x.least ? load<Index>(strip.in(x.least, i)) : INT64_MIN;
      most_[i] = x.most ? load<Index>(strip.in(x.most, i)) : INT64_MAX;
      all_ = {larger(all_.least, least_[i]), smaller(all_.most, most_[i])};
      if (least_[i] <= most_[i])
        some_ = {smaller(some_.least, least_[i]), larger(some_.most, most_[i])};
    }
  }

  bool has_labels() const { return bool{x_->labels}; }
  bool has_gains() const { return x_->table && x_->table.type != Type::boolean; }
  bool has_keeps() const { return x_->table && x_->table.type == Type::boolean; }
  bool has_regions() const { return x_->regions; }

  // The least part of `keys` outside which no row keeps a label.
  Range labelled(Range keys) const {
    while (!keys.empty() && !some_.holds(label(keys.begin))) ++keys.begin;
    while (!keys.empty() && !some_.holds(label(keys.end - 1))) --keys.end;
    return keys;
  }

  // As for a mask.
  LaneRows::Contents label_contents(Range keys) const {
    if (!x_->labels.column_stride) keys = {0, 1};
    const Index* labels = reinterpret_cast<const Index*>(x_->labels.row(batch_, 0, 0));
    Index kept = 0, dropped = 0;
    for (Index j = keys.begin; j < keys.end; ++j)
      kept += some_.holds(labels[j]), dropped += !all_.holds(labels[j]);
    return {1, dropped > 0, kept > 0};
  }

  Staged stage_labels(Range keys, float* buffer) const {
    for (Index j = 0; j < keys.size(); ++j) {
      const Index own = label(keys.begin + j);
      for (int i = 0; i < lanes_; ++i)
        buffer[j * kStripLanes + i] = (least_[i] <= own) & (own <= most_[i]);
    }
    return {buffer, kStripLanes, false};
  }

  // The least part of `keys` outside which no element of the table exceeds `level`.
  Range above(float level, Range keys, const Bands& bands) const {
    if (x_->key_index) return keys;
    Range hull{0, 0};
    for_regions(keys, bands,
                [&](int region, Range part) { hull = hull | regions_[region].above(level, part); });
    return hull;
  }

  // Of the elements that these keys read, and perhaps of some more.
  LaneRows::Contents contents(Range keys, const Bands& bands) const {
    LaneRows::Contents found;
    for_regions(keys, bands, [&](int region, Range part) {
      const Range read = elements(part);
      found = found |
              (read.size() > 4 * part.size() + kLanes ? LaneRows::Contents{kInfinity, true, true}
                                                      : regions_[region].contents(read));
    });
    return found;
  }

  // `spare` holds two more tiles.
  Staged stage(Range keys, const Bands& bands, float* buffer, float* spare,
               Index tile_floats) const {
    Staged result{};
    for_regions(keys, bands, [&](int region, Range) {
      const Staged earlier = result;
      result = stage_region(region, keys, earlier.data ? spare : buffer, spare + tile_floats,
                            tile_floats);
      if (!earlier.data) return;
      // Each later region takes over from its first key on.
      float first[kStripLanes];
      for (int i = 0; i < lanes_; ++i) {
        const Index start = bands.diagonal[i] + (region == 1 ? -bands.left : bands.right + 1);
        first[i] = static_cast<float>(larger<Index>(0, smaller(start - keys.begin, keys.size())));
      }
      const Staged later = result;
      float* to = earlier.step == kStripLanes ? buffer : spare + tile_floats;
      result = staged_from(keys.size(), lanes_, to, [&](Index j, int lane) {
        return splat(static_cast<float>(j)) >= load(first + lane) ? later.at(j, lane)
                                                                  : earlier.at(j, lane);
      });
      if (to != buffer) std::memcpy(buffer, to, keys.size() * kStripLanes * sizeof(float));
      result.data = buffer;
    });
    return result;
  }

 private:
  struct Interval {
    Index least, most;

    bool holds(Index label) const { return (least <= label) & (label <= most); }
  };

  Index label(Index key) const { return x_->labels.column(batch_, key); }

  // Calls body(region, the keys that may lie in it for some row).
  template <typename Body>
  void for_regions(Range keys, const Bands& bands, Body body) const {
    if (!x_->regions) return body(0, keys);
    const Range parts[] = {
        {0, bands.all_rows.begin}, bands.some_rows, {bands.all_rows.end, keys.end}};
    for (int region = 0; region < 3; ++region)
      if (const Range part = keys & parts[region]; !part.empty()) body(region, part);
  }

  // Those of a row of the table that these keys read, with any between them.
  Range elements(Range keys) const {
    if (!x_->key_index) return keys;
    Range found{INT64_MAX, INT64_MIN};
    for (Index j = keys.begin; j < keys.end; ++j) {
      const Index index = x_->key_index.column(0, j);
      found = {smaller(found.begin, index), larger(found.end, index + 1)};
    }
    return found;
  }

  Staged stage_region(int region, Range keys, float* buffer, float* spare,
                      Index tile_floats) const {
    if (!x_->key_index) return regions_[region].stage(keys, buffer);
    const Range all = elements(keys);
    const bool at_once = all.size() + kLanes < tile_floats / kStripLanes;
    Staged read = at_once ? regions_[region].stage(all, spare) : Staged{};
    for (Index j = 0; j < keys.size(); ++j) {
      const Index index = x_->key_index.column(0, keys.begin + j);
      if (!at_once) read = regions_[region].stage({index, index + 1}, spare);
      for (int lane = 0; lane < lanes_; lane += kLanes)
        store(buffer + j * kStripLanes + lane, read.at(at_once ? index - all.begin : 0, lane));
    }
    return {buffer, kStripLanes, false};
  }

  const Indexing* x_;
  int lanes_;
  Index batch_, least_[kStripLanes], most_[kStripLanes];
  Interval some_, all_;  // the labels that some row may keep, and that every row does
  LaneRows regions_[3];
};

}  // namespace
}  // namespace fusion_pass::cpu
