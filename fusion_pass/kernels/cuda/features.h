// What a call asks of a kernel, with its lengths taken away.
#pragma once

#include "cuda/plan.h"

namespace fusion_pass::cuda {

Sizes sizes_of(const Problem& p);

// Drops a causal mask that the lengths of a one-token step make idle.
void drop_idle_terms(Problem& p);

// Whether the kernel can take a step itself, and read a cache of any type.
bool steps_itself(const Problem& p);

// With `tf32`, float32 tensors may be rounded to TF32 for the products.
Features features_of(const Problem& p, bool tf32, const Limits& limits);

// A bound on the scores before the terms, whatever Q and K hold.
float any_score(const Problem& p, const Features& features);

}  // namespace fusion_pass::cuda
