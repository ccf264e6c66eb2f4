// Plans and compiles for GPUs that are not at hand. Each call gives null, or what went wrong.
#include "cuda/cache.h"
#include "cuda/compiler.h"
#include "cuda/plan.h"
#include "export.h"

namespace fusion_pass::cuda {
namespace {

constexpr int kNewestRelease = 13;

template <typename Body>
const char* guarded(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

FUSION_PASS_EXPORT const char* FusionPassPlanCuda(const Features* features, const Sizes* sizes,
                                                  const Limits* limits, Plan* plan) {
  return guarded([&] { *plan = make_plan(*features, *sizes, *limits); });
}

// Puts the variant in the disk cache. `log` is the compiler's, or null if it was there already.
FUSION_PASS_EXPORT const char* FusionPassCompileCuda(const Features* features, const Tiling* tiling,
                                                     int capability, const char** log) {
  return guarded([&] {
    const Variant variant{*features, *tiling};
    const CacheEntry cached(variant, capability);
    *log = nullptr;
    if (cached.read()) return;
    thread_local Compiled compiled;
    compiled = compile(variant, capability, kNewestRelease);
    cached.write(compiled.image);
    *log = compiled.log.c_str();
  });
}

}  // namespace fusion_pass::cuda
