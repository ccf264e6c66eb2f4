#include "cpu/choice.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "cpu/run.h"
#include "export.h"

namespace fusion_pass::cpu {
namespace {

// A loop must be this much faster than a more precise one. So noise does not change results from
// one process to the next, and the gain outweighs the conversions of shorter calls.
constexpr double kClearlyFaster = 1.12;
constexpr Index kLeastRows = 48, kLeastKeys = 32, kLeastFeatures = 32;  // for integers
constexpr Index kMostFeatures = 16384;                                  // whose sums fit 32 bits

bool is_within(Precision mode, Products products) {
  return products == Products::floats || mode == Precision::int8 ||
         (mode == Precision::bf16 && products == Products::pairs);
}

bool can_run(Products products, const InstructionSet& instructions, bool has_vnni) {
  if (products == Products::bytes) return instructions.has_bytes && has_vnni;
  return products != Products::pairs || instructions.has_pairs;
}

Timings measure(const InstructionSet& instructions, bool has_vnni, Limits limits) {
  constexpr Index kTokens = 192, kFeatures = 64, kRounds = 7;
  std::vector<float> input(kTokens * kFeatures), output(input.size());
  for (std::size_t i = 0; i < input.size(); ++i) input[i] = static_cast<float>(i % 61) / 64 - 0.5f;
  const auto view = [](const std::vector<float>& x) {
    return View{reinterpret_cast<const char*>(x.data()), Type::f32, 0, 0, kFeatures * 4, 4};
  };
  Problem p;
  p.batch = p.kv_heads = p.group = limits.threads = 1;
  p.queries = p.keys = kTokens, p.head_size = p.value_size = kFeatures;
  p.query = p.key = p.value = view(input), p.output = view(output);
  p.precision = Precision::int8;
  Timings best{};
  for (Index round = 0; round < kRounds; ++round) {
    for (int loop = 0; loop < kProductLoops; ++loop) {
      if (!can_run(Products(loop), instructions, has_vnni)) continue;
      const Device device{&instructions, limits,
                          favouring(kLoopNames[loop], instructions, has_vnni)};
      const auto start = std::chrono::steady_clock::now();
      run(p, device, {});
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      best[loop] = round ? std::min(best[loop], took.count()) : took.count();
    }
  }
  return best;
}

}  // namespace

Products fastest_within(Precision mode, const Timings& seconds) {
  int best = 0;
  for (const Products products : {Products::pairs, Products::words, Products::bytes}) {
    const double own = seconds[int(products)];
    if (is_within(mode, products) && own > 0 && own * kClearlyFaster < seconds[best])
      best = int(products);
  }
  return Products(best);
}

const Timings& measured(const InstructionSet& instructions, bool has_vnni, const Limits& limits) {
  static std::mutex mutex;
  static std::map<const InstructionSet*, Timings> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(&instructions);
  if (found != known.end()) return found->second;
  return known[&instructions] = measure(instructions, has_vnni, limits);
}

Timings favouring(const std::string& name, const InstructionSet& instructions, bool has_vnni) {
  std::string names;
  for (int loop = 0; loop < kProductLoops; ++loop) {
    if (!can_run(Products(loop), instructions, has_vnni)) continue;
    names += std::string(" ") + kLoopNames[loop];
    Timings seconds{2};
    seconds[loop] = 1;
    if (name == kLoopNames[loop]) return seconds;
  }
  throw std::invalid_argument("on this CPU, FUSION_PASS_PRODUCTS must be one of:" + names);
}

Products products_for(const Problem& p, const Timings& all) {
  Timings seconds = all;
  if (p.zeroes_weights()) seconds[int(Products::pairs)] = 0;
  if (p.queries * p.group < kLeastRows || p.keys < kLeastKeys ||
      p.head_size + p.value_size < kLeastFeatures || p.head_size > kMostFeatures)
    seconds[int(Products::words)] = seconds[int(Products::bytes)] = 0;
  return fastest_within(p.precision, seconds);
}

// For `doctor`, and lets tests choose for CPUs that are not at hand.
FUSION_PASS_EXPORT int FusionPassFastestLoop(int mode, const Timings* seconds) {
  return int(fastest_within(Precision(mode), *seconds));
}

}  // namespace fusion_pass::cpu
