#pragma once

#include <exception>
#include <string>

// The library's C ABI. Every other symbol is hidden.
#define FUSION_PASS_EXPORT extern "C" __attribute__((visibility("default")))

namespace fusion_pass {

// No exception may cross it. This gives null, or what went wrong.
template <typename Body>
const char* failure_of(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace fusion_pass
