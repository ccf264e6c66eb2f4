// Compiled variants on disk, in a bundle's folder beside the library or in the user's cache. They
// only ever save time: whatever goes wrong is a miss.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "cuda/variant.h"

namespace fusion_pass::cuda {

std::filesystem::path bundled_folder();
std::filesystem::path cache_folder();  // empty if there is none to use

class CacheEntry {
 public:
  CacheEntry(const std::filesystem::path& folder, const Variant& variant, int capability);

  std::optional<std::string> read() const;
  void write(const std::string& image) const;

 private:
  std::string key_, path_;  // the path is empty if the folder is
};

}  // namespace fusion_pass::cuda
