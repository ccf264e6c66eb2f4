// The library's environment variables. One that is empty counts as not set.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace fusion_pass {

inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// A number of threads or multiprocessors, or 0 if it is not set.
inline int count_variable(const char* name) {
  const std::string text = variable(name);
  if (text.empty()) return 0;
  char* end = nullptr;
  const long count = std::strtol(text.c_str(), &end, 10);
  if (*end || count < 1 || count > 4096)
    throw std::invalid_argument(std::string(name) + " must be a number from 1 to 4096");
  return static_cast<int>(count);
}

}  // namespace fusion_pass
