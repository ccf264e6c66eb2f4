// The op's operands, as fusion_pass/op/operands.txt lists and explains them.
#pragma once

#include <algorithm>
#include <string_view>

namespace fusion_pass::binding {

struct Spec {
  std::string_view name, owner, role, axes, types;

  bool takes(std::string_view type) const {
    for (std::size_t start = 0, end; start < types.size(); start = end + 1) {
      end = std::min(types.find(',', start), types.size());
      if (types.substr(start, end - start) == type) return true;
    }
    return false;
  }
};

constexpr Spec kSchema[] = {
#include "operands.inc"
};

}  // namespace fusion_pass::binding
