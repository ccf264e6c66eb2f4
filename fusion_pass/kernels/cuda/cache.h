// Compiled variants on disk. The cache only ever saves time: whatever goes wrong is a miss.
#pragma once

#include <optional>
#include <string>

#include "cuda/variant.h"

namespace fusion_pass::cuda {

class CacheEntry {
 public:
  CacheEntry(const Variant& variant, int capability);

  std::optional<std::string> read() const;
  void write(const std::string& image) const;

 private:
  std::string key_, path_;  // the path is empty if there is no folder to use
};

}  // namespace fusion_pass::cuda
