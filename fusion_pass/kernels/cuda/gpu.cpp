#include "cuda/gpu.h"

#include <stdexcept>
#include <string_view>

#include "cuda/cache.h"
#include "cuda/compiler.h"

namespace fusion_pass::cuda {

Gpu& Gpu::of(const ContextScope& context) {
  static std::mutex mutex;
  static auto& all = *new std::map<std::uint64_t, Gpu>;  // sessions may outlive static objects
  const std::lock_guard lock(mutex);
  return all[context.id()];
}

const Kernels& Gpu::kernels(const Variant& variant) {
  const std::string_view key(reinterpret_cast<const char*>(&variant), sizeof variant);
  std::unique_lock table(mutex_);
  const auto found = loaded_.find(key);
  Loaded& entry = found != loaded_.end() ? found->second : loaded_[std::string(key)];
  table.unlock();
  const std::lock_guard lock(entry.loading);
  if (!entry.kernels.attend) {
    const Module module = load(variant);
    entry.kernels = {find_function(module, "convert"),
                     find_function(module, "quantise"),
                     find_function(module, "survey"),
                     find_function(module, "attend", variant.tiling.shared_bytes),
                     find_function(module, "merge"),
                     find_function(module, "move")};
  }
  return entry.kernels;
}

Module Gpu::load(const Variant& variant) const {
  const CacheEntry bundled(bundled_folder(), variant, limits.capability);
  const CacheEntry cached(cache_folder(), variant, limits.capability);
  for (const CacheEntry* entry : {&bundled, &cached}) {
    try {
      if (const auto image = entry->read()) return load_module(image->c_str());
    } catch (const std::runtime_error&) {
      // It may have been compiled for a newer driver.
    }
  }
  const Compiled compiled = compile(variant, limits.capability, driver / 1000);
  const Module module = load_module(compiled.image.c_str());
  cached.write(compiled.image);
  return module;
}

}  // namespace fusion_pass::cuda
