// Pulls the next tile's rows into the cache a little at a time, while this tile is computed.
#pragma once

#include "cpu/carver.h"
#include "cpu/pack.h"
#include "cpu/range.h"

namespace fusion_pass::cpu {
namespace {

using Line = std::uintptr_t;

INLINE void prefetch(Line line) { __builtin_prefetch(reinterpret_cast<const char*>(line), 0, 2); }

// A stack of cache lines. While any are left, the wide products ask for one in each round of their
// innermost loop, since several at once would stall it.
class Prefetcher {
 public:
  struct Lines {
    const Line *begin, *end;
  };

  explicit Prefetcher(Carver& scratch) : lines_(scratch.take<Line>(kCapacity)) {}

  void clear() { top_ = 0; }

  // The rows may lie past a tensor's end. Those that were added last are fetched first.
  void add(Rows rows, Range range) {
    Index bytes = rows.columns * bytes_of(rows.type);
    if (rows.stride == bytes && !range.empty()) bytes *= range.size(), range.end = range.begin + 1;
    Line* top = lines_ + top_;
    const Line* const end = lines_ + kCapacity;
    for (Index r = range.begin; r < range.end; ++r) {
      const Line first = rows.address(r) / 64 * 64;
      const Index count = smaller<Index>(ceil_div(rows.address(r) - first + bytes, 64), end - top);
      for (Index i = 0; i < count; ++i) *top++ = first + 64 * i;
    }
    top_ = top - lines_;
  }

  INLINE Lines take(Index most) {
    const Line* const end = lines_ + top_;
    top_ -= smaller(most, top_);
    return {lines_ + top_, end};
  }

 private:
  static constexpr Index kCapacity = 4096;
  Line* const lines_;
  Index top_ = 0;
};

}  // namespace
}  // namespace fusion_pass::cpu
