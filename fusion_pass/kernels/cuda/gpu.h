// One GPU's limits and loaded kernels, shared by every session and thread of the process.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "cuda/driver.h"

namespace fusion_pass::cuda {

struct Kernels {
  Function convert, quantise, survey, attend, merge, move;
};

class Gpu {
 public:
  static Gpu& of(const ContextScope& context);

  const Limits limits = query_limits();
  const int driver = driver_version();

  // From memory, from the disk cache, or compiled now.
  const Kernels& kernels(const Variant& variant);

 private:
  struct Loaded {
    std::mutex loading;  // other variants need not wait while one compiles
    Kernels kernels{};
  };

  Module load(const Variant& variant) const;

  std::mutex mutex_;
  std::map<std::string, Loaded, std::less<>> loaded_;
};

}  // namespace fusion_pass::cuda
