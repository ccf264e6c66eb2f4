// Turns one run's inputs into a Call, and allocates its outputs.
#pragma once

#include "binding/attributes.h"

namespace fusion_pass::binding {

// Throws unless every index that the call allows lies inside its tensor. The indices that are data,
// such as the lengths, are for the back end to check.
Call bind(Host& host, const Attributes& attributes);

}  // namespace fusion_pass::binding
