// A node's attributes, validated when the session is created. docs/op.md specifies them.
#pragma once

#include <vector>

#include "binding/schema.h"
#include "binding/tensor.h"
#include "step.h"

namespace fusion_pass::binding {

// How query, key, value or the output is stored.
struct Layout {
  int position[4] = {0, 1, 2, 3};  // where batch, head, sequence and feature lie among its axes
  Index merged = 0;  // if not 0, the last two stored axes are one, and the first has this size
  Index first_head = 0, heads = 0;  // if `heads` is not 0, only so many of those are meant
};

struct Input {
  std::string name;            // such as "mask0"
  const Spec* spec = nullptr;  // null for a placeholder
  int term = 0;

  View& in(Call& call) const;  // its place
};

struct Attributes {
  std::vector<Input> inputs;  // one for each of the node's, or more in version 1
  Layout query, key, value, output, cache;
  Call constants;  // the fields that no input affects
  bool from_end[kMaxTerms] = {};
};

// The attributes, as version 2 of the op stores them.
struct Texts {
  std::string inputs, outputs, layouts, settings, terms, precision;
};

// Throws if one is malformed, or names anything that this library does not know.
Attributes read_attributes(const Texts& texts);

}  // namespace fusion_pass::binding
