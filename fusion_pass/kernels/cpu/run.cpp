#include "cpu/run.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <new>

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

Plan plan_for(const Problem& p, Products products, const Limits& limits) {
  const auto adjoin = [&](const View& view, Index columns) {
    const Index bytes = columns * bytes_of(view.type);
    return view.head_stride == bytes && view.row_stride == p.kv_heads * bytes;
  };
  const Index adjoining =
      adjoin(p.key, p.head_size) && adjoin(p.value, p.value_size) ? p.kv_heads : 1;
  return make_plan({p.batch * p.kv_heads, p.queries * p.group, p.keys, p.head_size, p.value_size,
                    Index(products), adjoining},
                   limits);
}

// A problem's tasks, with the memory that they share.
class Tasks {
 public:
  Tasks(const Problem& p, const Device& device, const Limits& limits)
      : instructions_(*device.instructions),
        products_(products_for(p, device.seconds)),
        work_{p, products_, plan_for(p, products_, limits)},
        splits_done_(work_.plan.key_splits > 1 ? work_.plan.tasks / work_.plan.key_splits : 0) {
    if (splits_done_.empty()) return;
    work_.partials = partials_.reserve(work_.plan.tasks * instructions_.partial_bytes(work_));
    work_.splits_done = splits_done_.data();
  }

  Index workers() const { return work_.plan.workers; }

  // Until none is left. Any number of threads may call it.
  void draw() {
    if (work_.next_task >= work_.plan.tasks) return;
    thread_local Buffer scratch;  // at most about the size of L2, whatever the sequence length
    instructions_.work(work_, scratch.reserve(instructions_.scratch_bytes(work_)));
  }

 private:
  const InstructionSet& instructions_;
  const Products products_;
  Work work_;
  Buffer partials_;
  std::vector<std::atomic<Index>> splits_done_;
};

template <typename Body>
void on_threads(Index count, const ParallelFor& parallel_for, Body body) {
  struct Shared {
    Body& body;
    std::atomic<bool> out_of_memory{false};
  } shared{body};
  const Job job = [](void* data, std::size_t) {
    Shared& own = *static_cast<Shared*>(data);
    try {
      [[maybe_unused]] const FlushDenormals flush;
      own.body();
    } catch (const std::bad_alloc&) {
      own.out_of_memory = true;
    }
  };
  if (count == 1) {
    job(&shared, 0);
  } else {
    parallel_for(static_cast<std::size_t>(count), job, &shared);
  }
  if (shared.out_of_memory) throw std::bad_alloc();
}

double cost_of(const Problem& p) { return static_cast<double>(p.queries) * p.keys; }

}  // namespace

void run(const Problem& p, const Device& device, const ParallelFor& parallel_for) {
  if (p.has_no_output()) return;
  Tasks tasks(p, device, device.limits);
  on_threads(tasks.workers(), parallel_for, [&] { tasks.draw(); });
}

// Each thread takes whole problems, the largest first, and then helps with those still running.
void run(const std::vector<Problem>& problems, const Device& device,
         const ParallelFor& parallel_for) {
  std::vector<const Problem*> order;
  double total = 0;
  for (const Problem& p : problems) {
    if (p.has_no_output()) continue;
    order.push_back(&p);
    total += cost_of(p);
  }
  if (order.empty()) return;
  std::stable_sort(order.begin(), order.end(),
                   [](auto* a, auto* b) { return cost_of(*a) > cost_of(*b); });
  std::deque<Tasks> all;
  Index workers = 0;
  for (const Problem* p : order) {
    Limits share = device.limits;  // twice its due, so that its tasks are small enough to even out
    const auto due = static_cast<Index>(std::ceil(2 * share.threads * cost_of(*p) / total));
    share.threads = std::clamp<Index>(due, 1, share.threads);
    workers += all.emplace_back(*p, device, share).workers();
  }
  std::atomic<std::size_t> next{0};
  on_threads(std::min(workers, device.limits.threads), parallel_for, [&] {
    for (std::size_t i = next++; i < all.size(); i = next++) all[i].draw();
    for (Tasks& tasks : all) tasks.draw();
  });
}

}  // namespace fusion_pass::cpu
