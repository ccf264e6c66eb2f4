// An entry is a line with a checksum of the rest, its whole key, and then the image.
#include "cuda/cache.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string_view>

#include "cuda/dynamic.h"
#include "cuda/source.h"
#include "environment.h"

namespace fusion_pass::cuda {
namespace {

namespace fs = std::filesystem;

// FNV-1a. It guards against accidents; the folder's permissions guard against people.
std::string digest(std::string_view bytes) {
  unsigned long long hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  char text[17];
  std::snprintf(text, sizeof text, "%016llx", hash);
  return text;
}

const std::string& embedded_digest() {
  static const std::string all = [] {
    std::string text;
    for (const SourceFile& file : embedded_files()) text += file.text;
    return digest(text);
  }();
  return all;
}

// The loader's path may be relative, so it is settled before the process can change its folder.
const fs::path own_folder = [] {
  std::error_code ignored;
  return fs::absolute(folder_of(&own_folder) / ".", ignored);
}();

}  // namespace

fs::path bundled_folder() { return own_folder / "cuda-kernels"; }

fs::path cache_folder() {
  if (const fs::path chosen = variable("FUSION_PASS_CACHE"); !chosen.empty()) return chosen;
  if (const fs::path caches = variable("XDG_CACHE_HOME"); caches.is_absolute())
    return caches / "fusion-pass";
  if (const fs::path home = variable("HOME"); !home.empty()) return home / ".cache/fusion-pass";
  return {};
}

CacheEntry::CacheEntry(const fs::path& folder, const Variant& variant, int capability) {
  const Source source = source_of(variant);
  const std::string target = "sm_" + std::to_string(capability);
  key_ = target + " " + embedded_digest() + "\n" + source.main + source.prelude;
  if (!folder.empty()) path_ = folder / (target + "-" + digest(key_) + ".kernel");
}

std::optional<std::string> CacheEntry::read() const {
  std::error_code ignored;
  if (!fs::is_regular_file(path_, ignored)) return {};
  std::ifstream file(path_, std::ios::binary);
  std::string checksum;
  std::getline(file, checksum);
  std::ostringstream rest;
  rest << file.rdbuf();
  const std::string content = rest.str();
  if (checksum != digest(content) || content.compare(0, key_.size(), key_)) return {};
  return content.substr(key_.size());
}

// A reader sees the old file or the new, since the rename is atomic.
void CacheEntry::write(const std::string& image) const {
  if (path_.empty()) return;
  std::error_code ignored;
  fs::create_directories(fs::path(path_).parent_path(), ignored);
  std::string draft = path_ + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  const std::string content = key_ + image, whole = digest(content) + "\n" + content;
  const bool written = ::write(descriptor, whole.data(), whole.size()) == ssize_t(whole.size());
  // A container may run as another user than the one who filled its cache.
  fs::permissions(draft, fs::perms::group_read | fs::perms::others_read, fs::perm_options::add,
                  ignored);
  if (close(descriptor) || !written || std::rename(draft.c_str(), path_.c_str()))
    fs::remove(draft, ignored);
}

}  // namespace fusion_pass::cuda
