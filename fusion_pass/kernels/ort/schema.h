// The op's operands, as fusion_pass/op/operands.txt lists and explains them.
#pragma once

#include <string>
#include <string_view>

namespace fusion_pass::ort {

struct Spec {
  std::string_view name, owner, role, axes, types;

  bool takes(std::string_view type) const {
    return ("," + std::string(types) + ",").find("," + std::string(type) + ",") != types.npos;
  }
};

constexpr Spec kSchema[] = {
#include "operands.inc"
};

}  // namespace fusion_pass::ort
