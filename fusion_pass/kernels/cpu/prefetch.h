// Pulls the next tile's rows into the cache a few at a time, while this tile is computed.
#pragma once

#include "cpu/pack.h"

namespace fusion_pass::cpu {
namespace {

class Prefetcher {
 public:
  void clear() { queued_ = current_ = 0; }

  void add(Rows rows, Index count) {
    if (count > 0 && queued_ < kCapacity)
      queue_[queued_++] = {rows.data, rows.stride, rows.columns * bytes_of(rows.type), count};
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
    for (Index r = 0; r < rows; ++r)
      for (Index at = 0; at < span.bytes; at += 64)
        __builtin_prefetch(span.next + r * span.stride + at, 0, 2);
    if ((span.count -= rows) == 0) {
      ++current_;
    } else {
      span.next += rows * span.stride;
    }
  }

 private:
  static constexpr int kCapacity = 4;
  struct Span {
    const char* next;
    Index stride, bytes, count;
  } queue_[kCapacity];
  int queued_ = 0, current_ = 0;
  Index rows_per_step_ = 1;
};

}  // namespace
}  // namespace fusion_pass::cpu
