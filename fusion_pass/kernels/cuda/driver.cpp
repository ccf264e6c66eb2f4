#include "cuda/driver.h"

#include "cuda/dynamic.h"

namespace fusion_pass::cuda {
namespace {

using Context = struct OpaqueContext*;

// The numbers and layouts below are cuda.h's.
enum DeviceAttribute {
  kMultiprocessors = 16,
  kL2Bytes = 38,
  kMajor = 75,
  kMinor = 76,
  kSharedPerMultiprocessor = 81,
  kSharedPerBlock = 97,
};
constexpr int kMaxDynamicShared = 8, kProgrammaticSerialization = 6;
constexpr int kUint16 = 1, kSwizzle128 = 3, kPromote128 = 2;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

void* driver() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("cannot open libcuda.so.1, which is NVIDIA's driver");
  return library;
}

void check(int result, const char* call) {
  if (!result) return;
  const char* text = nullptr;
  find_symbol<int(int, const char**)>(driver(), "cuGetErrorString")(result, &text);
  throw std::runtime_error(std::string(call) + " failed: " + (text ? text : "unknown error"));
}

// The arguments' types are the call's own, so they must be exact.
#define CALL(name, ...)                                                                 \
  [](auto... arguments) {                                                               \
    static const auto call = find_symbol<int(decltype(arguments)...)>(driver(), #name); \
    check(call(arguments...), #name);                                                   \
  }(__VA_ARGS__)

}  // namespace

ContextScope::ContextScope(Stream stream) {
  Context context = nullptr;
  CALL(cuStreamGetCtx, stream, &context);
  CALL(cuCtxGetId, context, &id_);
  CALL(cuCtxPushCurrent_v2, context);
}

ContextScope::~ContextScope() {
  static const auto pop = find_symbol<int(Context*)>(driver(), "cuCtxPopCurrent_v2");
  Context context = nullptr;
  pop(&context);
}

int driver_version() {
  int version = 0;
  CALL(cuDriverGetVersion, &version);
  return version;
}

Limits query_limits() {
  int device = 0;
  CALL(cuCtxGetDevice, &device);
  const auto get = [&](DeviceAttribute attribute) {
    int value = 0;
    CALL(cuDeviceGetAttribute, &value, attribute, device);
    return value;
  };
  const int capability = 10 * get(kMajor) + get(kMinor);
  return {capability,    get(kMultiprocessors), get(kSharedPerBlock), get(kSharedPerMultiprocessor),
          get(kL2Bytes), capability == 90};
}

Module load_module(const void* image) {
  Module module = nullptr;
  CALL(cuModuleLoadData, &module, image);
  return module;
}

Function find_function(Module module, const char* name, int shared_bytes) {
  Function function = nullptr;
  CALL(cuModuleGetFunction, &function, module, name);
  if (shared_bytes) CALL(cuFuncSetAttribute, function, kMaxDynamicShared, shared_bytes);
  return function;
}

void launch(const Launch& launch, Stream stream, bool early, const void* first_argument,
            const void* second_argument) {
  const LaunchAttribute overlap{kProgrammaticSerialization, {1}};
  const LaunchConfig config{{launch.blocks, launch.blocks_down, 1},
                            {launch.threads, 1, 1},
                            launch.shared_bytes,
                            stream,
                            &overlap,
                            early};
  const void* arguments[] = {first_argument, second_argument};
  CALL(cuLaunchKernelEx, &config, launch.function, arguments, static_cast<void**>(nullptr));
}

bool is_being_captured(Stream stream) {
  int status = 0;
  CALL(cuStreamIsCapturing, stream, &status);
  return status;
}

void fill_with_zeros(const void* data, Index bytes, Stream stream) {
  CALL(cuMemsetD8Async, data, std::uint8_t{0}, bytes, stream);
}

TensorMap map_tensor(const View& view, const Index (&shape)[4], int tile_rows) {
  // The columns come first. An axis that broadcasts has one element, whose stride is never used.
  Index strides[] = {view.row_stride, view.head_stride, view.batch_stride};
  Index sizes[] = {shape[3], shape[2], shape[1], shape[0]};
  for (int axis = 0; axis < 3; ++axis)
    if (!strides[axis]) strides[axis] = 2 * shape[3], sizes[axis + 1] = 1;
  const int box[] = {kPanel, tile_rows, 1, 1}, steps[] = {1, 1, 1, 1};
  TensorMap map;
  CALL(cuTensorMapEncodeTiled, &map, kUint16, 4, view.data, sizes, strides, box, steps,
       /*interleave*/ 0, kSwizzle128, kPromote128, /*fill*/ 0);
  return map;
}

}  // namespace fusion_pass::cuda
