#include "ort/providers.h"

#include <vector>

namespace fusion_pass::ort {
namespace {

// Memory from the provider's arena, which lends it again only to work that the stream runs later.
class DeviceScratch {
 public:
  DeviceScratch(const Api& api, Context* context) : api_(api), context_(context) {}
  DeviceScratch(const DeviceScratch&) = delete;

  ~DeviceScratch() {
    for (void* data : pieces_)
      if (Status* status = api_[AllocatorFree](allocator_, data)) api_[ReleaseStatus](status);
    if (allocator_) api_[ReleaseAllocator](allocator_);
  }

  char* allocate(Index bytes) {
    const Value* query = nullptr;
    const MemoryInfo* where = nullptr;
    api_.check(KernelContext_GetInput, context_, 0, &query);
    api_.check(GetTensorMemoryInfo, query, &where);
    if (!allocator_) api_.check(KernelContext_GetAllocator, context_, where, &allocator_);
    void* data = nullptr;
    api_.check(KernelContext_GetScratchBuffer, context_, where, bytes ? bytes : 1, &data);
    if (!data) throw std::runtime_error("the GPU is out of memory");
    return static_cast<char*>(pieces_.emplace_back(data));
  }

 private:
  const Api& api_;
  Context* context_;
  Allocator* allocator_ = nullptr;
  std::vector<void*> pieces_;
};

// The provider's option `use_tf32`. Some releases answer "no" with an error.
bool allows_tf32(const Api& api, const Context* context) {
  void* allowed = nullptr;
  if (Status* status =
          api[KernelContext_GetResource](context, kCudaResourceVersion, kUseTf32, &allowed))
    api[ReleaseStatus](status);
  return allowed;
}

}  // namespace

void Cpu::run(const Api& api, Context* context, const Call& call) const {
  cpu::run(call, device, [&](std::size_t count, cpu::Job job, void* data) {
    api.check(KernelContext_ParallelFor, context, job, count, 0, data);
  });
}

void Cuda::run(const Api& api, Context* context, const Call& call) const {
  void* stream = nullptr;
  api.check(KernelContext_GetGPUComputeStream, context, &stream);
  cuda::Overrides chosen = overrides;
  chosen.tf32 &= call.problem.query.type == Type::f32 && allows_tf32(api, context);
  DeviceScratch scratch(api, context);
  cuda::run(call, chosen, static_cast<cuda::Stream>(stream),
            [&](Index bytes) { return scratch.allocate(bytes); });
}

}  // namespace fusion_pass::ort
