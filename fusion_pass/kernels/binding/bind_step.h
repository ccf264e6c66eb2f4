// The part of binding that concerns the cache and the rotary tables.
#pragma once

#include "binding/operand.h"

namespace fusion_pass::binding {

// Checks the step's operands and fills in its sizes. Query, key and value then have the sizes
// that the attention sees.
void bind_step(Operands& operands, Step& step);

// Puts `last` in the places of all that it stands for.
void bind_last(Operands& operands, const Attributes& attributes, Call& call);

void allocate_presents(Host& host, const Layout& layout, Operands& operands, Call& call);

}  // namespace fusion_pass::binding
