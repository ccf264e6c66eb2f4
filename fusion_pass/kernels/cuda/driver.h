// The few calls of CUDA's driver that we use. It is opened on first use, so the library builds and
// loads with no CUDA.
#pragma once

#include "cuda/plan.h"

namespace fusion_pass::cuda {

using Stream = struct OpaqueStream*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;

// Makes a stream's context the thread's while it lives. The calls below act on that context.
class ContextScope {
 public:
  explicit ContextScope(Stream stream);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;

  std::uint64_t id() const { return id_; }  // never reused

 private:
  std::uint64_t id_ = 0;
};

int driver_version();  // 12040 for 12.4
Limits query_limits();

Module load_module(const void* image);
Function find_function(Module module, const char* name, int shared_bytes = 0);

struct Launch {
  Function function;
  unsigned blocks, threads, shared_bytes = 0, blocks_down = 1;
};

// An `early` kernel may start before the one before it ends, and waits for that itself.
void launch(const Launch& launch, Stream stream, bool early, const void* first_argument,
            const void* second_argument = nullptr);

bool is_being_captured(Stream stream);  // into a CUDA graph

void fill_with_zeros(const void* data, Index bytes, Stream stream);

// Describes a 16-bit tensor to the copy engine, which moves panels of `tile_rows` rows.
TensorMap map_tensor(const View& view, const Index (&shape)[4], int tile_rows);

}  // namespace fusion_pass::cuda
