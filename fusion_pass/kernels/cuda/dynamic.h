// A shared library that is opened at run time, and stays open.
#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>
#include <string>

namespace fusion_pass::cuda {

// The folder of the library that holds a symbol, as the loader was given it.
inline std::filesystem::path folder_of(const void* symbol) {
  Dl_info info{};
  dladdr(symbol, &info);
  return std::filesystem::path(info.dli_fname ? info.dli_fname : "").parent_path();
}

template <typename Signature>
Signature* find_symbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return reinterpret_cast<Signature*>(symbol);
  throw std::runtime_error(std::string("CUDA 12 or newer is needed, but there is no ") + name);
}

}  // namespace fusion_pass::cuda
