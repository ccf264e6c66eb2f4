// Compiles a variant with NVRTC, which is opened on first use. No GPU is needed.
#pragma once

#include "cuda/source.h"

namespace fusion_pass::cuda {

struct Compiled {
  std::string image;  // machine code, or PTX for a GPU that is newer than NVRTC
  std::string log;    // with each kernel's registers and spills
  bool is_machine_code;
};

// `newest` is the last major release of CUDA whose code the driver can load.
Compiled compile(const Variant& variant, int capability, int newest);

// 1305 for 13.5.
int nvrtc_release(int newest);

}  // namespace fusion_pass::cuda
