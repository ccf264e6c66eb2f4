// A half-open range of keys or rows.
#pragma once

#include "cpu/vector.h"

namespace fusion_pass::cpu {
namespace {

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range operator&(Range other) const {
    return {larger(begin, other.begin), smaller(end, other.end)};
  }
  Range operator|(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {smaller(begin, other.begin), larger(end, other.end)};
  }
};

}  // namespace
}  // namespace fusion_pass::cpu
