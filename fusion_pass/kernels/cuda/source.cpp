#include "cuda/source.h"

#include <cstring>

namespace fusion_pass::cuda {
namespace {

using std::string;
using std::to_string;

string definition(const Variant& variant) {
  int numbers[sizeof variant / sizeof(int)];
  std::memcpy(numbers, &variant, sizeof variant);
  string text = "constexpr Variant kVariant = {";
  for (const int number : numbers) text += to_string(number) + ",";
  return text + "};\n";
}

// A function round one wgmma of 64 rows. In its PTX, @n stands for input n, whose real number
// follows the accumulators'. Input 0 says whether it adds to them. ptxas runs one product at a time
// if accumulators change their type between two, so those that ever hold integers go `as_bits`.
string wgmma(const string& signature, int columns, const string& type, const string& operands,
             const string& inputs, bool as_bits = false) {
  const int count = columns / 2;
  const bool integers = type == "s8";
  const string element = as_bits ? R"("+r"((int&)d[)" : R"("+f"(d[)";
  string registers, outputs;
  for (int i = 0; i < count; ++i) {
    registers += (i ? ", %" : "%") + to_string(i);
    outputs += (i ? ", " : "") + element + to_string(i) + "])";
  }
  string ptx = "{ .reg .pred adds; setp.ne.b32 adds, @0, 0; wgmma.mma_async.sync.aligned.m64n" +
               to_string(columns) + (integers ? "k32.s32." : "k16.f32.") + type + "." + type +
               " {" + registers + "}, " + operands + "; }";
  for (std::size_t at; (at = ptx.find('@')) != string::npos;)
    ptx.replace(at, 2, "%" + to_string(count + ptx[at + 1] - '0'));
  return "__forceinline__ void " + signature + " {\n  asm volatile(\"" + ptx + "\" : " + outputs +
         " : \"r\"(adds), " + inputs + ");\n}\n";
}

string hopper_products(const Variant& variant) {
  const string type = variant.features.operands == kHalf ? "f16" : "bf16";
  const string shared = "(float* d, unsigned long long a, unsigned long long b, int adds)";
  const string descriptors = R"("l"(a), "l"(b))";
  const int keys = variant.tiling.keys;
  return wgmma("wgmma_scores" + shared, keys, type, "@1, @2, adds, 1, 1, 0, 0", descriptors,
               variant.features.quantised) +
         wgmma("wgmma_integers" + shared, keys, "s8", "@1, @2, adds", descriptors, true) +
         wgmma("wgmma_outputs(float* d, const unsigned* a, unsigned long long b, int adds)",
               variant.tiling.chunk, type, "{@1, @2, @3, @4}, @5, adds, 1, 1, 1",
               R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))");
}

}  // namespace

Source source_of(const Variant& variant) {
  const bool hopper = variant.tiling.path == kHopper;
  string main;
  for (const char* name :
       {hopper ? "hopper" : "ampere", "survey", "convert", "quantise", "merge", "move"})
    main += string("#include \"cuda/device/") + name + ".cuh\"\n";
  return {main, "#include \"cuda/variant.h\"\nnamespace fusion_pass::cuda {\n" +
                    definition(variant) + (hopper ? hopper_products(variant) : "") + "}\n"};
}

}  // namespace fusion_pass::cuda
