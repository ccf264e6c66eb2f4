// A node's attributes, validated when the session is created.
#pragma once

#include "ort/api.h"
#include "problem.h"

namespace fusion_pass::ort {

// How query, key, value or the output is stored.
struct Layout {
  int position[4];  // where batch, head, sequence and feature lie among the stored axes
  Index merged;     // if not 0, the last two stored axes are one, and the first has this size
};

struct Attributes {
  Layout query, key, value, output;
  Problem constants;  // the fields that no input affects
  bool from_end[kMaxTerms];
};

Attributes read_attributes(const Api& api, const KernelInfo* info);

}  // namespace fusion_pass::ort
