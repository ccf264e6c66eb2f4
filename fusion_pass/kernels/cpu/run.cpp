#include "cpu/run.h"

#include <new>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "cpu/buffer.h"

namespace fusion_pass::cpu {
namespace {

// Tiny weights, as under ALiBi, make denormal products, which cost some CPUs 100 cycles each.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

struct Shared {
  Work& work;
  const InstructionSet& instructions;
  std::atomic<bool> out_of_memory{false};
};

void run_worker(void* data, std::size_t) {
  Shared& shared = *static_cast<Shared*>(data);
  if (shared.work.next_task >= shared.work.plan.tasks) return;
  thread_local Buffer scratch;  // at most about the size of L2, whatever the sequence length
  try {
    [[maybe_unused]] const FlushDenormals flush;
    shared.instructions.work(shared.work,
                             scratch.reserve(shared.instructions.scratch_bytes(shared.work)));
  } catch (const std::bad_alloc&) {
    shared.out_of_memory = true;
  }
}

}  // namespace

void run(const Problem& p, const Device& device, const ParallelFor& parallel_for) {
  if (p.has_no_output()) return;
  const bool pairs = device.instructions->has_pairs && p.precision == Precision::bf16;
  const auto adjoin = [&](const View& view, Index columns) {
    const Index bytes = columns * bytes_of(view.type);
    return view.head_stride == bytes && view.row_stride == p.kv_heads * bytes;
  };
  const Index adjoining =
      adjoin(p.key, p.head_size) && adjoin(p.value, p.value_size) ? p.kv_heads : 1;
  const Sizes sizes{p.batch * p.kv_heads,
                    p.queries * p.group,
                    p.keys,
                    p.head_size,
                    p.value_size,
                    pairs,
                    adjoining};
  Work work{p, make_plan(sizes, device.limits)};
  const Plan& plan = work.plan;

  Buffer partials;
  std::vector<std::atomic<Index>> splits_done(plan.key_splits > 1 ? plan.tasks / plan.key_splits
                                                                  : 0);
  if (plan.key_splits > 1) {
    work.partials = partials.reserve(plan.tasks * device.instructions->partial_bytes(work));
    work.splits_done = splits_done.data();
  }

  Shared shared{work, *device.instructions};
  if (plan.workers == 1) {
    run_worker(&shared, 0);
  } else {
    parallel_for(static_cast<std::size_t>(plan.workers), run_worker, &shared);
  }
  if (shared.out_of_memory) throw std::bad_alloc();
}

}  // namespace fusion_pass::cpu
