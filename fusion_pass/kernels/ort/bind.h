// Turns one run's inputs into a Problem, and allocates its output.
#pragma once

#include "ort/attributes.h"

namespace fusion_pass::ort {

constexpr std::size_t kMostInputs = 96;

// Throws unless every index that the Problem allows lies inside its tensor.
Problem bind(const Api& api, Context* context, const Attributes& attributes);

}  // namespace fusion_pass::ort
