// What a call asks of a kernel, with its lengths taken away.
#pragma once

#include "cuda/plan.h"

namespace fusion_pass::cuda {

Sizes sizes_of(const Problem& p);

// With `tf32`, float32 tensors may be rounded to TF32 for the products.
Features features_of(const Problem& p, bool tf32);

// A bound on the scores before the terms, whatever Q and K hold.
float any_score(const Problem& p, const Features& features);

}  // namespace fusion_pass::cuda
