// Plans and compiles for GPUs that are not at hand. Each call gives null, or what went wrong.
#include <cstring>
#include <stdexcept>

#include "cuda/cache.h"
#include "cuda/compiler.h"
#include "cuda/features.h"
#include "export.h"

namespace fusion_pass::cuda {
namespace {

constexpr int kNewestRelease = 13;

}  // namespace

// This and the next are for the tests.
FUSION_PASS_EXPORT const char* FusionPassPlanCuda(const Features* features, const Sizes* sizes,
                                                  const Limits* limits, Plan* plan) {
  return failure_of([&] { *plan = make_plan(*features, *sizes, *limits); });
}

// Puts the variant in the disk cache. `log` is the compiler's, or null if it was there already.
FUSION_PASS_EXPORT const char* FusionPassCompileCuda(const Features* features, const Tiling* tiling,
                                                     int capability, const char** log) {
  return failure_of([&] {
    const Variant variant{*features, *tiling};
    const CacheEntry cached(cache_folder(), variant, capability);
    *log = nullptr;
    if (cached.read()) return;
    thread_local Compiled compiled;
    compiled = compile(variant, capability, kNewestRelease);
    cached.write(compiled.image);
    *log = compiled.log.c_str();
  });
}

FUSION_PASS_EXPORT const char* FusionPassNvrtcRelease(int* release) {
  return failure_of([&] { *release = nvrtc_release(kNewestRelease); });
}

// Gives `receive` each variant that a call like this may need, some more than once.
FUSION_PASS_EXPORT const char* FusionPassCudaVariants(const Problem* problem, int problem_bytes,
                                                      const Limits* limits,
                                                      void (*receive)(const Variant*, int bytes)) {
  return failure_of([&] {
    if (problem_bytes != sizeof(Problem))
      throw std::runtime_error("the kernel library is from another release of fusion-pass");
    Problem p = *problem;
    drop_idle_terms(p);
    for (const bool tf32 : {true, false}) {
      const Features features = features_of(p, tf32, *limits);
      for (const Tiling& tiling : tilings(features, sizes_of(p), *limits)) {
        const Variant variant{features, tiling};
        receive(&variant, sizeof variant);
      }
    }
  });
}

// Puts one of those in a bundle's folder.
FUSION_PASS_EXPORT const char* FusionPassCompileCudaInto(const char* folder, const char* bytes,
                                                         int capability) {
  return failure_of([&] {
    Variant variant;
    std::memcpy(&variant, bytes, sizeof variant);
    const Compiled compiled = compile(variant, capability, kNewestRelease);
    if (!compiled.is_machine_code)
      throw std::runtime_error("this NVRTC is too old for sm_" + std::to_string(capability));
    const CacheEntry entry(folder, variant, capability);
    entry.write(compiled.image);
    if (!entry.read()) throw std::runtime_error("cannot write a CUDA kernel; is the disk full?");
  });
}

}  // namespace fusion_pass::cuda
