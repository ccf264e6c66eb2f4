#include <algorithm>
#include <cmath>
#include <map>
#include <sstream>

#include "binding/attributes.h"

namespace fusion_pass::binding {
namespace {

// The operands that the back ends know. The schema may have more, which are then refused.
const std::map<std::string_view, View Problem::*> kOwnInputs = {
    {"query", &Problem::query},   {"key", &Problem::key},     {"value", &Problem::value},
    {"scales", &Problem::scales}, {"sinks", &Problem::sinks}, {"lengths", &Problem::lengths}};
const std::map<std::string_view, View Step::*> kStepInputs = {{"past_key", &Step::past_key},
                                                              {"past_value", &Step::past_value},
                                                              {"key_scales", &Step::key_scales},
                                                              {"value_scales", &Step::value_scales},
                                                              {"extent", &Step::extent},
                                                              {"starts", &Step::starts},
                                                              {"last", &Step::last},
                                                              {"cos", &Step::cos},
                                                              {"sin", &Step::sin},
                                                              {"positions", &Step::positions},
                                                              {"slots", &Step::slots}};
const std::map<std::string_view, View Term::*> kTermInputs = {{"bias", &Term::bias},
                                                              {"mask", &Term::mask},
                                                              {"slopes", &Term::slopes},
                                                              {"offset", &Term::offset}};

const std::map<std::string_view, View Indexing::*> kIndexingInputs = {
    {"labels", &Indexing::labels},      {"least", &Indexing::least},
    {"most", &Indexing::most},          {"gains", &Indexing::table},
    {"keeps", &Indexing::table},        {"row_index", &Indexing::row_index},
    {"key_index", &Indexing::key_index}};

[[noreturn]] void reject_unknown(const std::string& what, const std::string& name) {
  reject(what + " \"" + name + "\" is unknown to this release of the library");
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);)
    if (!part.empty()) parts.push_back(part);
  return parts;
}

// Text such as "add,right=0,fill=-inf". Each setting is taken once, and none may be left over.
class Settings {
 public:
  explicit Settings(const std::string& text) {
    for (const std::string& pair : split(text, ',')) {
      const std::size_t sign = std::min(pair.find('='), pair.size());
      values_[pair.substr(0, sign)] = pair.substr(std::min(sign + 1, pair.size()));
    }
  }

  std::string take_word(const std::string& text) {
    const std::string word = text.substr(0, text.find(','));
    values_.erase(word);
    return word;
  }

  float number(const char* name, float otherwise) {
    const auto found = values_.find(name);
    if (found != values_.end() && (found->second == "inf" || found->second == "-inf")) {
      const float infinite = found->second == "inf" ? INFINITY : -INFINITY;
      return values_.erase(found), infinite;
    }
    return static_cast<float>(take<double>(name, otherwise));
  }

  Index integer(const char* name, Index otherwise, Index least, Index most) {
    const Index value = take(name, otherwise);
    if (value < least || value > most) reject(std::string(name) + " is out of range");
    return value;
  }

  bool flag(const char* name) { return integer(name, 0, 0, 1); }

  void finish() const {
    if (!values_.empty()) reject_unknown("the setting", values_.begin()->first);
  }

 private:
  template <typename T>
  T take(const char* name, T value) {
    const auto found = values_.extract(name);
    if (!found) return value;
    std::istringstream stream(found.mapped());
    stream.imbue(std::locale::classic());
    if (!(stream >> value) || !stream.eof()) reject(std::string(name) + " must be a number");
    return value;
  }

  std::map<std::string, std::string> values_;
};

Layout read_layout(const std::string& text) {
  Settings settings(text);
  const std::string order = settings.take_word(text), natural = "bhsd";
  if (order.size() != 4 || order[3] != 'd' ||
      !std::is_permutation(order.begin(), order.end(), natural.begin()))
    reject("a layout must be a permutation of b, h and s, followed by d");
  Layout layout;
  for (int i = 0; i < 4; ++i) layout.position[i] = static_cast<int>(order.find(natural[i]));
  layout.merged = settings.integer("merged_heads", 0, 0, INT32_MAX);
  if (layout.merged && order[2] != 'h') reject("a layout must put merged heads third");
  layout.first_head = settings.integer("first_head", 0, 0, layout.merged);
  layout.heads =
      settings.integer("heads", 0, !!layout.first_head, layout.merged - layout.first_head);
  settings.finish();
  return layout;
}

Indexing& indexing_of(Problem& p, int t) {
  int& own = p.terms[t].indexing;
  if (own < 0)
    own = std::count_if(p.terms, p.terms + kMaxTerms, [](Term& x) { return x.indexing >= 0; });
  if (own == kMaxIndexed) reject("at most 3 terms may have labels or a table");
  return p.indexings[own];
}

void read_term(const std::string& text, Problem& p, int t, bool& from_end) {
  static const std::map<std::string, Action> actions = {{"add", Action::add},
                                                        {"replace", Action::replace},
                                                        {"floor", Action::floor},
                                                        {"zero", Action::zero}};
  Term& term = p.terms[t];
  Settings settings(text);
  const std::string action = settings.take_word(text);
  if (!actions.count(action)) reject_unknown("the action", action);
  term.action = actions.at(action);
  if (settings.flag("regions")) indexing_of(p, t).regions = true;
  term.left = settings.integer("left", kUnbounded, -kUnbounded, kUnbounded);
  term.right = settings.integer("right", kUnbounded, -kUnbounded, kUnbounded);
  term.absolute = settings.flag("absolute");
  term.fill = settings.number("fill", 0);
  from_end = settings.flag("from_end");
  settings.finish();
}

void read_settings(const std::string& text, Problem& constants, Step& step) {
  Settings settings(text);
  step.rotated = settings.integer("rotated", 0, 0, INT32_MAX);
  step.interleaved = settings.flag("interleaved");
  step.clears = settings.flag("clears");
  constants.scale = settings.number("scale", 1);
  constants.softcap = settings.number("softcap", 0);
  constants.nan_guard = settings.flag("nan_guard");
  settings.finish();
  if (step.rotated % 2) reject("rotated must be even");
  if (!std::isfinite(constants.scale)) reject("scale must be finite");
  if (!std::isfinite(constants.softcap) || constants.softcap < 0)
    reject("softcap must be finite and not negative");
}

Precision read_precision(const std::string& name) {
  if (name == "fp32") return Precision::fp32;
  if (name == "fast") return Precision::fast;
  if (name == "bf16") return Precision::bf16;
  if (name == "fp16") return Precision::fp16;
  if (name == "int8") return Precision::int8;
  reject("softmax_precision must be fp32, fast, bf16, fp16 or int8");
}

Input read_input(const std::string& name, int terms) {
  if (name == "-") return {name};
  for (const Spec& spec : kSchema) {
    if (name == spec.name && (kOwnInputs.count(name) || kStepInputs.count(name)))
      return {name, &spec};
    const bool is_known = kTermInputs.count(spec.name) || kIndexingInputs.count(spec.name);
    for (int t = 0; t < terms && spec.owner == "term" && is_known; ++t)
      if (name == std::string(spec.name) + std::to_string(t)) return {name, &spec, t};
  }
  reject_unknown("the input", name);
}

}  // namespace

View& Input::in(Call& call) const {
  Problem& p = call.problem;
  if (kStepInputs.count(spec->name)) return call.step.*kStepInputs.at(spec->name);
  if (spec->owner == "op") return p.*kOwnInputs.at(spec->name);
  if (kTermInputs.count(spec->name)) return p.terms[term].*kTermInputs.at(spec->name);
  return p.indexings[p.terms[term].indexing].*kIndexingInputs.at(spec->name);
}

Attributes read_attributes(const Texts& texts) {
  Attributes attributes;
  Problem& constants = attributes.constants.problem;
  Step& step = attributes.constants.step;
  constants.precision = read_precision(texts.precision);
  read_settings(texts.settings, constants, step);
  step.has_cache = texts.outputs == "output present_key present_value";
  if (!step.has_cache && texts.outputs != "output")
    reject_unknown("the list of outputs", texts.outputs);

  const auto layouts = split(texts.layouts, ' ');
  if (layouts.size() != 4u + step.has_cache) reject("there must be 4 layouts, or 5 with a cache");
  attributes.query = read_layout(layouts[0]);
  attributes.key = read_layout(layouts[1]);
  attributes.value = read_layout(layouts[2]);
  attributes.output = read_layout(layouts[3]);
  if (step.has_cache) attributes.cache = read_layout(layouts[4]);
  if (attributes.output.heads || attributes.cache.heads)
    reject("only Q, K and V may be a part of a tensor");

  for (const std::string& text : split(texts.terms, ' ')) {
    const int t = constants.term_count++;
    if (t == kMaxTerms) reject("there may be at most 8 terms");
    read_term(text, constants, t, attributes.from_end[t]);
  }
  for (const std::string& name : split(texts.inputs, ' ')) {
    const Input& input = attributes.inputs.emplace_back(read_input(name, constants.term_count));
    if (input.spec && kIndexingInputs.count(input.spec->name)) indexing_of(constants, input.term);
  }
  if (attributes.inputs.empty() || attributes.inputs[0].name != "query")
    reject("the first input must be the query");
  return attributes;
}

}  // namespace fusion_pass::binding
