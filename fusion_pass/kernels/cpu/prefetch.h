// Pulls the next tile's rows into the cache a little at a time, while this tile is computed.
#pragma once

#include "cpu/pack.h"

namespace fusion_pass::cpu {
namespace {

// For the wide products, which have much more to compute than to fetch.
class RowQueue {
 public:
  void clear() { queued_ = current_ = 0; }

  void add(Rows rows, Index count, bool to_write = false) {
    if (count > 0 && queued_ < kCapacity)
      queue_[queued_++] = {rows.data, rows.stride, rows.columns * bytes_of(rows.type), count,
                           to_write};
  }

  // Spreads the queued rows over this many calls of step().
  void spread(Index steps) {
    Index rows = 0;
    for (int i = current_; i < queued_; ++i) rows += queue_[i].count;
    rows_per_step_ = rows / larger<Index>(steps, 1) + 1;
  }

  INLINE void step() {
    if (current_ == queued_) return;
    Span& span = queue_[current_];
    const Index rows = smaller(rows_per_step_, span.count);
    for (Index r = 0; r < rows; ++r) {
      const auto first = reinterpret_cast<std::uintptr_t>(span.next + r * span.stride);
      for (auto line = first / 64 * 64; line < first + span.bytes; line += 64) {
        if (span.to_write) {
          __builtin_prefetch(reinterpret_cast<const char*>(line), 1);
        } else {
          __builtin_prefetch(reinterpret_cast<const char*>(line), 0, 2);
        }
      }
    }
    if ((span.count -= rows) == 0) {
      ++current_;
    } else {
      span.next += rows * span.stride;
    }
  }

 private:
  static constexpr int kCapacity = 2;
  struct Span {
    const char* next;
    Index stride, bytes, count;
    bool to_write;  // takes the line from the core that last had it
  } queue_[kCapacity];
  int queued_ = 0, current_ = 0;
  Index rows_per_step_ = 1;
};

// Rows that lie far apart crowd into few of the cache's sets, so nothing is fetched long before
// use.
struct Prefetcher {
  RowQueue tile;   // the next tile of K and V
  RowQueue strip;  // this strip's output, and the next strip's queries

  INLINE void step() {
    tile.step();
    strip.step();
  }
};

}  // namespace
}  // namespace fusion_pass::cpu
