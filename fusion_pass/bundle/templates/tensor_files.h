// Tensors in NumPy's .npy files, and the comparison of outputs with a bundle's sample.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <regex>
#include <stdexcept>
#include <string>
#include <vector>

namespace fs = std::filesystem;

struct Array {
  std::string type;  // NumPy's kind and size, such as f4 or i8; V2 is bfloat16
  std::vector<std::int64_t> shape;
  std::vector<char> bytes;

  std::size_t count() const {
    std::size_t product = 1;
    for (const std::int64_t size : shape) product *= size;
    return product;
  }

  std::size_t byte_count() const { return count() * std::stoul(type.substr(1)); }
  bool is_float() const { return type[0] == 'f' || type == "V2"; }

  double number(std::size_t index) const {
    if (type == "f8") {
      double wide;
      std::memcpy(&wide, &bytes[8 * index], 8);
      return wide;
    }
    std::uint32_t bits = 0;
    const std::size_t size = type == "f4" ? 4 : 2;
    std::memcpy(&bits, &bytes[size * index], size);
    if (type == "f2") {
      const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
      const float magnitude = exponent ? std::ldexp(1024.f + mantissa, exponent - 25)
                                       : std::ldexp(float(mantissa), -24);
      return (bits >> 15 ? -1 : 1) * (exponent == 31 ? INFINITY : magnitude);
    }
    float value;
    std::memcpy(&value, &(bits <<= 32 - 8 * size), 4);
    return value;
  }
};

// NAME0.npy, NAME1.npy and so on, in the order of the model's inputs or outputs.
inline fs::path numbered(const fs::path& folder, const std::string& name, std::size_t index) {
  return folder / (name + std::to_string(index) + ".npy");
}

inline Array read_array(const fs::path& path) {
  static const std::regex form(
      R"('descr': '[<|](\w\d)', 'fortran_order': False, 'shape': \(([\d, ]*)\))"),
      digits(R"(\d+)");
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path.string() + ": cannot open it");
  unsigned char start[10] = {};
  file.read(reinterpret_cast<char*>(start), sizeof start);
  std::string header(start[8] | start[9] << 8, ' ');
  std::smatch found;
  if (std::memcmp(start, "\x93NUMPY\x01", 7) || header.size() > 4096 ||
      !file.read(header.data(), header.size()) || !std::regex_search(header, found, form))
    throw std::runtime_error(path.string() + ": is not an .npy file of numbers in C order");
  Array array{found[1], {}, {std::istreambuf_iterator<char>(file), {}}};
  for (std::sregex_iterator size(found[2].first, found[2].second, digits), end; size != end; ++size)
    array.shape.push_back(std::stoll(size->str()));
  if (array.bytes.size() != array.byte_count())
    throw std::runtime_error(path.string() + ": its size does not fit its shape");
  return array;
}

inline void write_array(const fs::path& path, const Array& array) {
  std::string header = "{'descr': '<" + array.type + "', 'fortran_order': False, 'shape': (";
  for (const std::int64_t size : array.shape) header += std::to_string(size) + ", ";
  header += ")}";
  header.append(63 - (10 + header.size()) % 64, ' ') += '\n';
  std::ofstream file(path, std::ios::binary);
  file.write("\x93NUMPY\x01", 8) << char(header.size()) << char(header.size() >> 8) << header;
  if (!file.write(array.bytes.data(), array.bytes.size()).flush())
    throw std::runtime_error(path.string() + ": cannot write it");
}

// The largest difference, relative to the largest value, wherever `want` is finite.
inline double difference(const Array& got, const Array& want) {
  if (got.type != want.type || got.shape != want.shape) return INFINITY;
  if (!want.is_float()) return got.bytes == want.bytes ? 0 : INFINITY;
  double scale = 0, worst = 0;
  for (std::size_t i = 0; i < want.count(); ++i)  // a lower value is likely a mask's fill
    if (const double x = want.number(i); x > -9000 && x < 1e30)
      scale = std::max(scale, std::abs(x));
  for (std::size_t i = 0; i < want.count(); ++i) {
    const double ours = got.number(i), theirs = want.number(i);
    if (!std::isfinite(theirs) || ours == theirs) continue;
    if (!std::isfinite(ours)) return INFINITY;
    worst = std::max(worst, std::abs(ours - theirs) / std::max({scale, std::abs(theirs), 1e-30}));
  }
  return worst;
}

// What both programs take: BUNDLE [DEVICE [INPUTS [OUTPUTS]]].
struct Job {
  fs::path bundle, inputs, outputs;
  std::string device;  // empty for the default

  Job(int count, char** words) {
    if (count < 2 || count > 5 || words[1][0] == '-')
      throw std::runtime_error("usage: run BUNDLE [DEVICE [INPUTS [OUTPUTS]]]");
    bundle = fs::absolute(words[1]);
    if (!fs::exists(bundle / "manifest.json"))
      throw std::runtime_error(bundle.string() + ": is not a bundle");
    device = count > 2 ? words[2] : "";
    inputs = count > 3 ? words[3] : bundle / "sample";
    outputs = count > 4 ? words[4] : "";
  }

  Array input(std::size_t index) const {
    if (!fs::is_directory(inputs))
      throw std::runtime_error(inputs.string() + ": is missing; name a folder of inputs");
    return read_array(numbered(inputs, "input", index));
  }

  // Saves an output if asked, and compares it with the one beside the inputs, if that is there.
  bool deliver(std::size_t index, const Array& got) const {
    constexpr double kTolerance = 0.05;  // wide enough for float16, TF32 and int8 on another device
    const fs::path expected = numbered(inputs, "output", index);
    const bool compares = fs::exists(expected);
    const double error = compares ? difference(got, read_array(expected)) : 0;
    if (!outputs.empty()) {
      fs::create_directories(outputs);
      write_array(numbered(outputs, "output", index), got);
    }
    std::cout << "output" << index << ": " << got.count() << " elements";
    if (compares) std::cout << ", which differ from those expected by " << error;
    std::cout << (error <= kTolerance ? "\n" : ": too much\n");
    return error <= kTolerance;
  }
};

// The exit status is 0 on success, 1 if an output differs, and 2 for any other failure.
template <typename Run>
int run_job(int count, char** words, Run run) {
  try {
    return run(Job(count, words)) ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 2;
  }
}

// Looks a row up in a table of NumPy's types and a runtime's.
template <typename Table, typename Test>
auto find_type(const Table& table, Test test) {
  for (const auto& row : table)
    if (test(row)) return row;
  throw std::runtime_error("a tensor has a type that this program does not know");
}
