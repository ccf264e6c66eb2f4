// Turns one run's inputs into a Call, and allocates its outputs.
#pragma once

#include "ort/attributes.h"

namespace fusion_pass::ort {

constexpr std::size_t kMostInputs = 96;

// Throws unless every index that the call allows lies inside its tensor. The indices that are data,
// such as the lengths, are for the back end to check.
Call bind(const Api& api, Context* context, const Attributes& attributes);

}  // namespace fusion_pass::ort
