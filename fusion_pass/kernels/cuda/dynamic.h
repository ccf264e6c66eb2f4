// A shared library that is opened at run time, and stays open.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace fusion_pass::cuda {

template <typename Signature>
Signature* find_symbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return reinterpret_cast<Signature*>(symbol);
  throw std::runtime_error(std::string("CUDA 12 or newer is needed, but there is no ") + name);
}

}  // namespace fusion_pass::cuda
