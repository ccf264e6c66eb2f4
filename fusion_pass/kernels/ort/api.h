// The few calls of ONNX Runtime's C ABI that we use. That ABI only ever grows at its end, so a
// call's slot in the function table is stable, and the build needs no ONNX Runtime headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "binding/tensor.h"

namespace fusion_pass::ort {

constexpr std::uint32_t kApiVersion = 23;  // of ONNX Runtime 1.23, the oldest that is tested

struct Allocator;
struct Context;
struct Domain;
struct KernelInfo;
struct MemoryInfo;
struct SessionOptions;
struct ShapeInfo;
struct Status;
struct Value;

using binding::ElementType;
enum Presence : int { kRequired = 0, kOptional = 1, kVariadic = 2 };
constexpr int kInvalidArgument = 2;

// From the CUDA provider's cuda_resource.h.
constexpr int kCudaResourceVersion = 3, kUseTf32 = 10011;

class Api;

struct ApiBase {
  const Api* (*get_api)(std::uint32_t version);
  const char* (*version_string)();
};

struct CustomOp {
  std::uint32_t version;
  void* create_v1;
  const char* (*name)(const CustomOp*);
  const char* (*provider)(const CustomOp*);
  ElementType (*input_type)(const CustomOp*, std::size_t);
  std::size_t (*input_count)(const CustomOp*);
  ElementType (*output_type)(const CustomOp*, std::size_t);
  std::size_t (*output_count)(const CustomOp*);
  void* compute_v1;
  void (*destroy)(void* kernel);
  Presence (*input_presence)(const CustomOp*, std::size_t);
  Presence (*output_presence)(const CustomOp*, std::size_t);
  int (*input_memory)(const CustomOp*, std::size_t);
  void* variadic_inputs[2];
  int (*least_variadic_outputs)(const CustomOp*);
  int (*variadic_outputs_are_alike)(const CustomOp*);
  Status* (*create)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*compute)(void* kernel, Context*);
  void* infer_shape;  // stays null: ONNX Runtime turns unnamed dimensions into a literal -1
  int (*start_version)(const CustomOp*);
  int (*end_version)(const CustomOp*);
  void* aliasing[4];
};

template <int Slot, typename Signature>
struct Entry {};

// Each constant carries the call's name in OrtApi; tools/check_ort_abi.py reads this list.
// clang-format off
constexpr Entry<0, Status*(int, const char*)> CreateStatus;
constexpr Entry<2, const char*(const Status*)> GetErrorMessage;
constexpr Entry<26, Status*(const char*, Domain**)> CreateCustomOpDomain;
constexpr Entry<27, Status*(Domain*, const CustomOp*)> CustomOpDomain_Add;
constexpr Entry<28, Status*(SessionOptions*, Domain*)> AddCustomOpDomain;
constexpr Entry<51, Status*(const Value*, void**)> GetTensorMutableData;
constexpr Entry<60, Status*(const ShapeInfo*, ElementType*)> GetTensorElementType;
constexpr Entry<61, Status*(const ShapeInfo*, std::size_t*)> GetDimensionsCount;
constexpr Entry<62, Status*(const ShapeInfo*, std::int64_t*, std::size_t)> GetDimensions;
constexpr Entry<65, Status*(const Value*, ShapeInfo**)> GetTensorTypeAndShape;
constexpr Entry<76, Status*(Allocator*, void*)> AllocatorFree;
constexpr Entry<78, Status*(Allocator**)> GetAllocatorWithDefaultOptions;
constexpr Entry<85, Status*(const KernelInfo*, const char*, float*)> KernelInfoGetAttribute_float;
constexpr Entry<87, Status*(const KernelInfo*, const char*, char*, std::size_t*)> KernelInfoGetAttribute_string;
constexpr Entry<88, Status*(const Context*, std::size_t*)> KernelContext_GetInputCount;
constexpr Entry<90, Status*(const Context*, std::size_t, const Value**)> KernelContext_GetInput;
constexpr Entry<91, Status*(Context*, std::size_t, const std::int64_t*, std::size_t, Value**)> KernelContext_GetOutput;
constexpr Entry<93, void(Status*)> ReleaseStatus;
constexpr Entry<96, void(Value*)> ReleaseValue;
constexpr Entry<99, void(ShapeInfo*)> ReleaseTensorTypeAndShapeInfo;
constexpr Entry<130, Status*(SessionOptions*, const char*, const char*)> AddSessionConfigEntry;
constexpr Entry<132, void(Allocator*)> ReleaseAllocator;
constexpr Entry<163, Status*(const KernelInfo*, const char*, std::int64_t*, std::size_t*)> KernelInfoGetAttributeArray_int64;
constexpr Entry<193, Status*(const Context*, void**)> KernelContext_GetGPUComputeStream;
constexpr Entry<194, Status*(const Value*, const MemoryInfo**)> GetTensorMemoryInfo;
constexpr Entry<236, Status*(const KernelInfo*, const char*, Allocator*, Value**)> KernelInfoGetAttribute_tensor;
constexpr Entry<237, Status*(const SessionOptions*, const char*, int*)> HasSessionConfigEntry;
constexpr Entry<253, Status*(const Context*, const MemoryInfo*, Allocator**)> KernelContext_GetAllocator;
constexpr Entry<265, Status*(const Context*, int, int, void**)> KernelContext_GetResource;
constexpr Entry<274, Status*(const Context*, void (*)(void*, std::size_t), std::size_t, std::size_t, void*)> KernelContext_ParallelFor;
constexpr Entry<277, Status*(const Context*, const MemoryInfo*, std::size_t, void**)> KernelContext_GetScratchBuffer;
// clang-format on

// Laid over the runtime's own table, and never constructed.
class Api {
 public:
  template <int Slot, typename Signature>
  Signature* operator[](Entry<Slot, Signature>) const {
    return reinterpret_cast<Signature*>(slots_[Slot]);
  }

  // Makes a call that returns a status, and throws its message if it failed.
  template <int Slot, typename Signature, typename... Arguments>
  void check(Entry<Slot, Signature> call, Arguments... arguments) const {
    if (Status* status = (*this)[call](arguments...)) {
      const std::string message = (*this)[GetErrorMessage](status);
      (*this)[ReleaseStatus](status);
      throw std::runtime_error(message);
    }
  }

 private:
  void (*slots_[278])();
};

}  // namespace fusion_pass::ort
