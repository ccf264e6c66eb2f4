#include "cpu/call.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/indices.h"
#include "cpu/packed.h"
#include "moves.h"

namespace fusion_pass::cpu {
namespace {

constexpr Index kRowsPerTask = 256;
constexpr Index kElementsPerThread = 16384;  // that repay waking one

void require_within(const char* what, Index number, Index most, Index entry) {
  if (number < 0 || number > most)
    throw std::invalid_argument("in sequence " + std::to_string(entry) + ", " + what + " is " +
                                std::to_string(number) + ", outside 0 to " + std::to_string(most));
}

void check_indices(const Call& call, const Move& move) {
  const Extent& size = move.size;
  const Step& step = call.step;
  for (Index b = 0; b < size.batch; ++b) {
    require_within("the cache's row for the first new token", move.start_of(b),
                   std::min(size.past_rows, move.rows - size.rows), b);
    for (Index i = 0; move.rotates && step.positions && i < size.rows; ++i)
      require_within("a position in the rotary tables", step.position(b, i, size.rows),
                     step.table_rows - 1, b);
  }
}

// Some moves, cut into tasks that each write a run of one head's rows.
class Moves {
 public:
  Moves(const Call& call, const Device& device) : call_(call), device_(device) {}

  void add(const Move& move) {
    check_indices(call_, move);
    const Index rows = move.written_rows(), heads = move.size.batch * move.size.heads;
    moves_[count_] = move;
    ends_[count_] = tasks_ += move.size.columns ? heads * ceil_div(rows, kRowsPerTask) : 0;
    elements_ += heads * rows * move.size.columns;
    ++count_;
  }

  void run(const ParallelFor& parallel_for) {
    const Index workers =
        std::clamp<Index>(elements_ / kElementsPerThread, 1, device_.limits.threads);
    // Three rows of floats for each worker.
    stride_ = (std::max(call_.problem.head_size, call_.problem.value_size) + 31) / 16 * 16 * 3;
    Buffer buffer;
    scratch_ = reinterpret_cast<float*>(buffer.reserve(workers * stride_ * Index{sizeof(float)}));
    const Job job = [](void* self, std::size_t worker) { static_cast<Moves*>(self)->work(worker); };
    if (workers == 1) return job(this, 0);
    parallel_for(static_cast<std::size_t>(workers), job, this);
  }

 private:
  void work(std::size_t worker) {
    for (Index task = next_++; task < tasks_; task = next_++) {
      const auto which = std::upper_bound(ends_, ends_ + count_, task) - ends_;
      const Move& move = moves_[which];
      const Index own = task - (which ? ends_[which - 1] : 0), rows = move.written_rows();
      const Index runs = ceil_div(rows, kRowsPerTask), head = own / runs,
                  batch = head / move.size.heads;
      const Index first = own % runs * kRowsPerTask;
      const Index origin = move.is_in_place() ? move.start_of(batch) : 0;
      device_.instructions->move(call_, move, batch, head % move.size.heads, origin + first,
                                 origin + std::min(first + kRowsPerTask, rows),
                                 scratch_ + static_cast<Index>(worker) * stride_);
    }
  }

  const Call& call_;
  const Device& device_;
  Move moves_[3];
  Index ends_[3], count_ = 0, tasks_ = 0, elements_ = 0, stride_ = 0;
  std::atomic<Index> next_{0};
  float* scratch_ = nullptr;
};

// An int8 V's scales are the same for every key, so they can wait until the keys are summed.
void scale_output(const Call& call, const Device& device, const ParallelFor& parallel_for) {
  const Problem& p = call.problem;
  Moves moves(call, device);
  const Extent size{p.batch, p.kv_heads * p.group, p.queries, p.value_size};
  moves.add({p.output, {}, p.output, call.step.value_scales, {}, size, p.queries, 0, p.group});
  moves.run(parallel_for);
}

}  // namespace

void run(Call call, const Device& device, const ParallelFor& parallel_for) {
  Problem& p = call.problem;
  const Step& step = call.step;
  check_tables(p);
  const auto attend = [&] {
    step.slots ? run_packed(call, device, parallel_for) : run(p, device, parallel_for);
  };
  if (!step.has_cache && !step.rotated) return attend();
  Index longest = 0;
  for (Index b = 0; b < (p.lengths ? p.batch : 1); ++b) {
    require_within("the length with the cache", p.keys_of(b), p.keys, b);
    longest = std::max(longest, p.keys_of(b));
  }

  Buffer buffers[2], *unused = buffers;
  const auto allocate = [&](Index bytes) { return unused++->reserve(bytes); };
  Moves moves(call, device);
  if (step.rotated || step.key_scales) {  // an int8 K's scales go into Q
    Move query = into_scratch(p.query, step.query, Type::f32, step.rotated, allocate);
    query.scales = step.key_scales;
    query.heads_per_scale = p.group;
    moves.add(query);
  }
  if (step.has_cache) {
    moves.add(into_cache(call, p.key));
    moves.add(into_cache(call, p.value));
  } else {
    moves.add(into_scratch(p.key, step.key, Type::f32, true, allocate));
  }
  moves.run(parallel_for);

  p.keys = longest;  // so that the work is planned for the keys that there are
  attend();
  if (step.value_scales) scale_output(call, device, parallel_for);
}

}  // namespace fusion_pass::cpu
