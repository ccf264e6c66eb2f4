#include "cpu/device.h"

#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sched.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include "environment.h"
#include "export.h"

namespace fusion_pass::cpu {

// One build of kernel.cpp each; CMakeLists.txt has their flags.
extern const InstructionSet portable, avx2, avx512, avx512bf16, emulated512;

namespace {

struct Choice {
  std::string name;
  const InstructionSet* instructions;
};

// The fastest comes first.
std::vector<Choice> supported() {
  std::vector<Choice> choices;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  [[maybe_unused]] const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
#if defined(FUSION_PASS_AVX512BF16)
  if (has_avx512 && __builtin_cpu_supports("avx512bf16"))
    choices.push_back({"avx512bf16", &avx512bf16});
#endif
#if defined(FUSION_PASS_AVX512)
  if (has_avx512) choices.push_back({"avx512", &avx512});
#endif
#if defined(FUSION_PASS_AVX2)
  if (has_avx2) choices.push_back({"avx2", &avx2});
#endif
#if defined(FUSION_PASS_PORTABLE)
  choices.push_back({"portable", &portable});
#endif
#if defined(FUSION_PASS_EMULATED512)
  choices.push_back({"emulated512", &emulated512});
#endif
  return choices;
}

const std::string& supported_names() {
  static const std::string names = [] {
    std::string joined;
    for (const Choice& choice : supported()) joined += (joined.empty() ? "" : " ") + choice.name;
    return joined;
  }();
  return names;
}

const InstructionSet* choose_instructions() {
  const std::string forced = variable("FUSION_PASS_ISA");
  for (const Choice& choice : supported())
    if (forced.empty() || choice.name == forced) return choice.instructions;
  throw std::invalid_argument("on this CPU, FUSION_PASS_ISA must be one of: " + supported_names());
}

bool has_vnni([[maybe_unused]] const InstructionSet* instructions) {
#if defined(FUSION_PASS_EMULATED512)
  if (instructions == &emulated512) return true;
#endif
#if defined(__x86_64__)
  static const bool has_short = [] {  // older compilers have no name for AVX-VNNI
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
  }();
  return instructions->vector_lanes == 16 ? __builtin_cpu_supports("avx512vnni") : has_short;
#else
  return false;
#endif
}

// ONNX Runtime does not tell a custom op the size of its pool, so we plan for every CPU we may use.
Index thread_count() {
  if (const int forced = count_variable("FUSION_PASS_THREADS")) return forced;
#if defined(__linux__)
  if (cpu_set_t allowed; sched_getaffinity(getpid(), sizeof allowed, &allowed) == 0)
    return CPU_COUNT(&allowed);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

Index cache_bytes([[maybe_unused]] int level, Index fallback) {
  Index bytes = 0;
#if defined(_SC_LEVEL1_DCACHE_SIZE)
  bytes = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#elif defined(__APPLE__)
  std::size_t size = sizeof bytes;
  sysctlbyname(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize", &bytes, &size, nullptr, 0);
#endif
  return bytes > 0 ? bytes : fallback;
}

}  // namespace

Device query_device(Precision mode) {
  // In a virtual machine each cache query traps, so a model's nodes share one answer.
  static const Index l1 = cache_bytes(1, 32 << 10), l2 = cache_bytes(2, 512 << 10);
  const InstructionSet* instructions = choose_instructions();
  const Limits limits{thread_count(), l1, l2, instructions->vector_lanes,
                      instructions->strip_lanes};
  if (const std::string forced = variable("FUSION_PASS_PRODUCTS"); !forced.empty())
    return {instructions, limits, favouring(forced, *instructions, has_vnni(instructions))};
  if (mode != Precision::bf16 && mode != Precision::int8) return {instructions, limits, {}};
  return {instructions, limits, measured(*instructions, has_vnni(instructions), limits)};
}

// What a new session will choose its loop by. Returns null, or why a variable is invalid.
FUSION_PASS_EXPORT const char* FusionPassLoopTimings(Timings* seconds) {
  static thread_local std::string problem;
  try {
    *seconds = query_device(Precision::int8).seconds;
    return nullptr;
  } catch (const std::exception& error) {
    problem = error.what();
    return problem.c_str();
  }
}

// The values that FUSION_PASS_ISA may take here, separated by spaces, the default first.
FUSION_PASS_EXPORT const char* FusionPassInstructionSets() { return supported_names().c_str(); }

}  // namespace fusion_pass::cpu
