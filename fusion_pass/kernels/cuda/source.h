// The text that NVRTC compiles for a variant.
#pragma once

#include <string>
#include <vector>

#include "cuda/variant.h"

namespace fusion_pass::cuda {

struct SourceFile {
  const char *name, *text;
};

// The device's code. The build embeds it, so that the library is all that a deployment needs.
const std::vector<SourceFile>& embedded_files();

struct Source {
  std::string main, prelude;
};

Source source_of(const Variant& variant);

}  // namespace fusion_pass::cuda
