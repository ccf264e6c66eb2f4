// Version 1 of the op has its inputs by position, and its layouts and terms as numbers.
#include <algorithm>
#include <limits>
#include <sstream>

#include "ort/reader.h"

namespace fusion_pass::ort {
namespace {

using namespace binding;

std::string exactly(float number) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(std::numeric_limits<float>::max_digits10);
  text << number;
  return text.str();
}

// An input's axes are the Transpose into [B,H,S,D]; the output's are the Transpose out of it.
std::string layout(const Reader& reader, const std::string& name, Index merged) {
  const std::vector<Index> axes = reader.integers((name + "_axes").c_str());
  const Index natural[] = {0, 1, 2, 3};
  if (axes.size() != 4 || !std::is_permutation(axes.begin(), axes.end(), natural))
    reject(name + "_axes must be a permutation of 0, 1, 2, followed by 3");
  std::string order = "bhsd";
  for (int i = 0; i < 4; ++i) {
    const bool is_output = name == "output";
    order[is_output ? i : axes[i]] = "bhsd"[is_output ? axes[i] : i];
  }
  return order + ",merged_heads=" + std::to_string(merged) + " ";
}

}  // namespace

Texts from_version_1(const Reader& reader) {
  Texts texts{"query key value scales sinks",  "output", "", "", "",
              reader.text("softmax_precision")};
  const auto merged = reader.tensor<Index>("merged_heads", kInt64);
  if (merged.size() != 4) reject("merged_heads must have 4 numbers");
  const char* const names[] = {"query", "key", "value", "output"};
  for (int i = 0; i < 4; ++i) texts.layouts += layout(reader, names[i], merged[i]);

  const auto guard = reader.tensor<Index>("nan_guard", kInt64);
  if (guard.size() != 1) reject("nan_guard must be one number");
  texts.settings = "scale=" + exactly(reader.number("scale")) +
                   ",softcap=" + exactly(reader.number("softcap")) +
                   ",nan_guard=" + std::to_string(guard[0]);

  const auto table = reader.tensor<Index>("terms", kInt64);
  const auto fills = reader.tensor<float>("fills", kFloat);
  if (table.size() != fills.size() * 5) reject("terms must have 5 numbers for each fill");
  for (std::size_t t = 0; t < fills.size(); ++t) {
    const Index* row = &table[t * 5];
    texts.terms += row[0] == 0 ? "add" : row[0] == 1 ? "replace" : row[0] == 2 ? "floor" : "?";
    for (const char* column : {",left=", ",right=", ",from_end=", ",absolute="})
      texts.terms += column + std::to_string(*++row);
    texts.terms += ",fill=" + exactly(fills[t]) + " ";
    for (const char* input : {" bias", " mask", " slopes", " offset"})
      texts.inputs += input + std::to_string(t);
  }
  return texts;
}

}  // namespace fusion_pass::ort
