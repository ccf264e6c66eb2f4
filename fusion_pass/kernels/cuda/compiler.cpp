#include "cuda/compiler.h"

#include <algorithm>
#include <filesystem>
#include <memory>

#include "cuda/dynamic.h"
#include "environment.h"

namespace fusion_pass::cuda {
namespace {

namespace fs = std::filesystem;

using Program = struct OpaqueProgram*;

constexpr int kOldestRelease = 12;
constexpr const char* kStdint = "namespace std { using int64_t = long long; }";

// The loader's own search, then pip's packages beside ours, then a toolkit.
std::vector<fs::path> candidates(int newest) {
  std::vector<fs::path> paths;
  const fs::path packages = folder_of(kStdint) / "../../nvidia";
  for (int release = newest; release >= kOldestRelease; --release) {
    const std::string number = std::to_string(release), name = "libnvrtc.so." + number;
    paths.insert(paths.end(),
                 {name, packages / ("cu" + number) / "lib" / name,
                  packages / "cuda_nvrtc/lib" / name, "/usr/local/cuda/lib64/" + name});
  }
  return paths;
}

void* open_nvrtc(int newest) {
  if (const std::string chosen = variable("FUSION_PASS_NVRTC"); !chosen.empty()) {
    if (void* library = dlopen(chosen.c_str(), RTLD_NOW)) return library;
    throw std::runtime_error(std::string("FUSION_PASS_NVRTC must be NVRTC's path: ") + dlerror());
  }
  for (const fs::path& path : candidates(newest))
    if (void* library = dlopen(path.c_str(), RTLD_NOW)) return library;
  throw std::runtime_error(
      "cannot find libnvrtc.so." + std::to_string(newest) +
      ", which compiles the CUDA kernel; the package nvidia-cuda-nvrtc brings it, as does the "
      "extra \"fusion-pass[cuda]\", or set FUSION_PASS_NVRTC to its path");
}

class Nvrtc {
 public:
  explicit Nvrtc(int newest) : library_(open_nvrtc(newest)) {
    // NVRTC opens this by name, and some of pip's builds do not look beside themselves.
    int major = 0, minor = 0;
    call("nvrtcVersion", &major, &minor);
    release_ = 100 * major + minor;
    const std::string name =
        "libnvrtc-builtins.so." + std::to_string(major) + "." + std::to_string(minor);
    dlopen((folder_of(dlsym(library_, "nvrtcVersion")) / name).c_str(), RTLD_NOW);
  }

  // The arguments' types are the call's own, so they must be exact.
  template <typename... Arguments>
  int attempt(const char* name, Arguments... arguments) const {
    return find_symbol<int(Arguments...)>(library_, name)(arguments...);
  }

  template <typename... Arguments>
  void call(const std::string& name, Arguments... arguments) const {
    if (const int result = attempt(name.c_str(), arguments...))
      throw std::runtime_error(name + " failed with error " + std::to_string(result));
  }

  std::string fetch(Program program, const std::string& what) const {
    std::size_t size = 0;
    call("nvrtcGet" + what + "Size", program, &size);
    std::string bytes(size, '\0');
    call("nvrtcGet" + what, program, bytes.data());
    return bytes;
  }

  int release() const { return release_; }

  bool knows(int capability) const {
    int count = 0;
    call("nvrtcGetNumSupportedArchs", &count);
    std::vector<int> known(count);
    call("nvrtcGetSupportedArchs", known.data());
    return std::count(known.begin(), known.end(), capability);
  }

 private:
  void* library_;
  int release_;
};

const Nvrtc& opened(int newest) {
  static const Nvrtc nvrtc(newest);
  return nvrtc;
}

}  // namespace

int nvrtc_release(int newest) { return opened(newest).release(); }

Compiled compile(const Variant& variant, int capability, int newest) {
  const Nvrtc& nvrtc = opened(newest);
  const Source source = source_of(variant);
  std::vector<const char*> names = {"prelude.cuh", "cstdint"};
  std::vector<const char*> texts = {source.prelude.c_str(), kStdint};
  for (const SourceFile& file : embedded_files()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  Program program = nullptr;
  nvrtc.call("nvrtcCreateProgram", &program, source.main.c_str(), "attention.cu",
             static_cast<int>(names.size()), texts.data(), names.data());
  const auto destroy = [&](Program owned) { nvrtc.attempt("nvrtcDestroyProgram", &owned); };
  const std::unique_ptr<OpaqueProgram, decltype(destroy)> owner(program, destroy);

  const bool native = nvrtc.knows(capability);
  const std::string target = native ? "-arch=sm_" + std::to_string(capability) +
                                          (variant.tiling.path == kHopper ? "a" : "")
                                    : "-arch=compute_90";
  std::vector<const char*> options = {target.c_str(), "-std=c++17", "-default-device",
                                      "--ptxas-options=-v"};
  // Beside a driver it keeps a cache of its own, which would repeat ours and gives no log.
  if (nvrtc.release() >= 1209) options.push_back("--no-cache");
  const bool failed = nvrtc.attempt("nvrtcCompileProgram", program,
                                    static_cast<int>(options.size()), options.data());
  const std::string log = nvrtc.fetch(program, "ProgramLog").c_str();
  if (failed) throw std::runtime_error("NVRTC cannot compile the kernel:\n" + log);
  return {nvrtc.fetch(program, native ? "CUBIN" : "PTX"), log, native};
}

}  // namespace fusion_pass::cuda
