// The flash-attention loop. This file is built once for each instruction set, which
// INSTRUCTION_SET names.
#include "cpu/move.h"
#include "cpu/strip.h"
#include "cpu/work.h"

namespace fusion_pass::cpu {
namespace {

struct Task {
  Index batch, kv_head, block, split;
  Range rows;
};

class Worker {
 public:
  Worker(const Work& work, Carver& scratch)
      : p_(work.problem),
        plan_(work.plan),
        shape_(p_, plan_.narrow, plan_.together > 1, work.products),
        tile_(p_, shape_.products, plan_.streams ? 0 : plan_.key_tile, scratch),
        prefetcher_(scratch) {
    const Index strips = plan_.strips_per_block, tile = plan_.key_tile;
    buffers_.tile_floats = round_up(tile + kKeysAtOnce, kLanes) * kStripLanes;
    buffers_.scores = scratch.take<float>(buffers_.tile_floats);
    buffers_.staging = scratch.take<float>(kStagingTiles * buffers_.tile_floats);
    queries_ = scratch.take<float>(strips * shape_.query_floats());
    states_ = scratch.take<char>(state_bytes());
    strips_ = scratch.take<Strip>(strips);
    terms_ = scratch.take<StripTerm>(strips * p_.term_count);
    for (int t = 0; t < p_.term_count; ++t) indexed_ += p_.terms[t].indexing >= 0;
    indexings_ = scratch.take<StripIndexing>(strips * indexed_);
    parts_ = scratch.take<Range>(strips);
  }

  Index state_bytes() const { return plan_.strips_per_block * shape_.state_bytes(); }

  void run(Work& work) {
    for (Index index = work.next_task++; index < plan_.tasks;) {
      // Knowing the next task lets us prefetch it, but near the end another thread may be idle.
      const bool look_ahead = index + plan_.workers < plan_.uncut_tasks;
      const Index next = look_ahead ? work.next_task++ : plan_.tasks;
      compute(work, index, next);
      index = look_ahead ? next : work.next_task++;
    }
  }

 private:
  // A head's last rows come first: under a causal mask they are the most work.
  Task task_at(Index index) const {
    const Index tail = index - plan_.uncut_tasks, cuts = tail < 0 ? 1 : plan_.cuts;
    const Index whole = tail < 0 ? index : plan_.uncut_tasks + tail / cuts;
    const Index block = whole / plan_.key_splits,
                head = block / plan_.blocks_per_head * plan_.together;
    const Index strips = plan_.strips_per_block, cut = tail < 0 ? 0 : cuts - 1 - tail % cuts;
    const Index first = (plan_.blocks_per_head - 1 - block % plan_.blocks_per_head) * strips;
    const Range rows{(first + strips * cut / cuts) * kStripLanes,
                     (first + strips * (cut + 1) / cuts) * kStripLanes};
    return {head / p_.kv_heads, head % p_.kv_heads, block, whole % plan_.key_splits,
            rows & Range{0, p_.queries * p_.group}};
  }

  void compute(Work& work, Index index, Index next) {
    task_ = task_at(index);
    if (task_.rows.empty()) return;  // a cut of a head's last block, which may be short
    start_strips();
    Range hull{0, 0};
    for (Index s = 0; s < strip_count_; ++s) hull = hull | strips_[s].hull;
    const Index share = round_up(round_up(hull.size(), plan_.key_splits) / plan_.key_splits, 2);
    const Range ours{hull.begin + task_.split * share, hull.begin + (task_.split + 1) * share};
    next_ = next < plan_.tasks ? task_at(next) : Task{};
    sweep([&](Strip& strip) { return strip.hull & ours; }, plan_.key_splits == 1 && !shape_.narrow);
    if (plan_.key_splits > 1 && !merge_splits(work, index)) return;

    // Only now are the rows' maxima known. A row with no visible key finds its weights out here.
    if (p_.term_count) {
      sweep([&](Strip& strip) { return unless_hidden(strip, {0, strip.hull.begin}); }, false);
      // V's pairs are counted from a sweep's first key, so each parity has its own.
      for (const Index odd : {0, 1})
        sweep(
            [&](Strip& strip) {
              const bool is_ours = (shape_.pairs_keys() & strip.hull.end) == odd;
              return unless_hidden(strip, {is_ours ? strip.hull.end : strip.length, strip.length});
            },
            false);
    }
    for (Index s = 0; s < strip_count_; ++s) strips_[s].finish(shape_);
  }

  void start_strips() {
    const bool by_head = shape_.by_head;
    strip_count_ = by_head ? plan_.together : ceil_div(task_.rows.size(), kStripLanes);
    for (Index s = 0; s < strip_count_; ++s) {
      Strip& strip = strips_[s];
      strip.terms = terms_ + s * p_.term_count;
      strip.indexings = indexings_ + s * indexed_;
      strip.queries = queries_ + s * shape_.query_floats();
      strip.running = reinterpret_cast<Running*>(states_ + s * shape_.state_bytes());
      const Index first = task_.rows.begin + (by_head ? 0 : s * kStripLanes);
      strip.start(shape_, task_.batch, task_.kv_head + (by_head ? s : 0),
                  task_.rows & Range{first, first + kStripLanes}, task_.split == 0);
    }
  }

  // The worker that finishes a block's last share merges them all, always in the same order.
  bool merge_splits(Work& work, Index index) {
    const Index bytes = state_bytes();
    for (Index s = 0; s < strip_count_; ++s) strips_[s].clear_if_blank(shape_);
    std::memcpy(work.partials + index * bytes, states_, bytes);
    if (++work.splits_done[task_.block] < plan_.key_splits) return false;
    const char* partials = work.partials + task_.block * plan_.key_splits * bytes;
    std::memcpy(states_, partials, bytes);
    for (Index split = 1; split < plan_.key_splits; ++split)
      for (Index s = 0; s < strip_count_; ++s)
        strips_[s].merge(shape_, reinterpret_cast<const Running*>(partials + split * bytes +
                                                                  s * shape_.state_bytes()));
    return true;
  }

  void find_effects(const Strip& strip, Range keys) {
    for (int t = 0; t < p_.term_count; ++t) effects_[t] = strip.terms[t].effect(keys);
  }

  Range unless_hidden(Strip& strip, Range keys) {
    if (keys.empty() || strip.finished) return {0, 0};
    find_effects(strip, keys);
    return strip.negligible(p_, effects_, [] { return kInfinity; }) ? Range{0, 0} : keys;
  }

  Rows key_rows(const Task& task, Index first) const {
    return {p_.key.row(task.batch, task.kv_head, first), p_.key.row_stride, p_.key.type,
            p_.head_size};
  }
  Rows value_rows(const Task& task, Index first) const {
    return {p_.value.row(task.batch, task.kv_head, first), p_.value.row_stride, p_.value.type,
            p_.value_size};
  }

  // Takes each strip through its part of the keys, a tile at a time. Wide tiles run from the last
  // key to the first: under ALiBi the nearest keys then set a maximum that rules out the farthest.
  // With `may_finish`, a strip that needs no other keys is written out while it is still in L1.
  template <typename Part>
  void sweep(Part part, bool may_finish) {
    Range all{0, 0};
    for (Index s = 0; s < strip_count_; ++s) all = all | (parts_[s] = part(strips_[s]));
    if (all.empty()) return;
    if (plan_.streams && strip_count_ == 1 && strips_[0].suits_one_pass(p_)) {
      find_effects(strips_[0], all);  // with no scores to store, tiles would only cut the streams
      if (untouched()) return visit(task_, {0, 1}, all, false);
    }
    const Index tiles = round_up(all.size(), plan_.key_tile) / plan_.key_tile;
    const Index size =
        shape_.narrow ? plan_.key_tile : round_up(round_up(all.size(), tiles) / tiles, 6);
    const Index count = round_up(all.size(), size) / size;
    const auto tile_at = [&](Index step) {
      const Index first = all.begin + (shape_.narrow ? step : count - 1 - step) * size;
      return all & Range{first, first + size};
    };
    for (Index step = 0; step < count; ++step) {
      const bool last = step + 1 == count;
      // The next task's first tile is not known yet, but is usually the same keys as this task's.
      ahead_ = {last ? &next_ : &task_, tile_at(last ? 0 : step + 1)};
      if (!shape_.by_head) {
        visit(task_, {0, strip_count_}, tile_at(step), may_finish);
        continue;
      }
      Task head = task_;
      for (Index s = 0; s < strip_count_; ++s, ++head.kv_head)
        visit(head, {s, s + 1}, tile_at(step), may_finish);
    }
  }

  // Its output, the next strip's queries, and its share of the next tile. Rows that lie far apart
  // crowd into few of the cache's sets, so nothing is fetched long before use.
  void prefetch_for_strip(Index s, bool ends) {
    if (shape_.narrow) return;
    prefetcher_.clear();
    if (const auto [task, keys] = ahead_; !task->rows.empty()) {
      const Index shares = larger<Index>(1, task_.rows.size() / kStripLanes);
      const Range share = keys & Range{keys.begin + keys.size() * s / shares,
                                       keys.begin + keys.size() * (s + 1) / shares};
      prefetcher_.add(value_rows(*task, 0), share);
      prefetcher_.add(key_rows(*task, 0), share);
    }
    if (p_.group > 1) return;  // the rows would not be evenly spaced
    const auto add = [&](const View& view, Index columns, const Task& task, Index strip) {
      const Index first = task.rows.begin + strip * kStripLanes;
      if (first < task.rows.end)
        prefetcher_.add(
            {view.row(task.batch, task.kv_head, 0), view.row_stride, view.type, columns},
            task.rows & Range{first, first + kStripLanes});
    };
    if (s + 1 < strip_count_ && !strips_[s + 1].opened) add(p_.query, p_.head_size, task_, s + 1);
    if (s + 1 == (task_.rows.size() + kStripLanes - kLanes) / kStripLanes && ends)
      add(p_.query, p_.head_size, next_, 0);
    if (ends) add(p_.output, p_.value_size, task_, s);
  }

  void finish_if_complete(Strip& strip) {
    if (unless_hidden(strip, {0, strip.hull.begin}).empty() &&
        unless_hidden(strip, {strip.hull.end, strip.length}).empty())
      strip.finish(shape_);
  }

  // Leaves out the keys that are negligible, and sets `effects_` for the rest.
  template <typename KeyNorm>
  Range worth_computing(Strip& strip, Range keys, KeyNorm key_norm) {
    if (keys.empty() || !p_.term_count) return keys;
    const auto negligible = [&](Range part) {
      find_effects(strip, part);
      return strip.negligible(p_, effects_, key_norm);
    };
    if (negligible(keys)) return {0, 0};
    bool sloped = false;
    for (int t = 0; t < p_.term_count; ++t) sloped |= effects_[t].slopes;
    if (!sloped) return keys;
    // Under ALiBi the first keys fade out somewhere inside a tile.
    constexpr Index kGrain = 12;
    while (keys.size() > kGrain && negligible({keys.begin, keys.begin + kGrain}))
      keys.begin += kGrain;
    find_effects(strip, keys);
    return keys;
  }

  // Takes some strips, which are all of the task's one KV head, through a tile.
  void visit(const Task& task, Range strips, Range tile, bool may_finish) {
    tile_.reset(key_rows(task, tile.begin), value_rows(task, tile.begin), tile.size(), reading());
    float norm = -1;
    const auto key_norm = [&] {
      if (norm < 0) norm = largest_norm(key_rows(task, tile.begin), tile.size());
      return norm;
    };
    for (Index s = strips.begin; s < strips.end; ++s) {
      const Range share = parts_[s] & tile;
      Range part = worth_computing(strips_[s], share, key_norm);
      if (part.empty()) continue;
      Strip& strip = strips_[s];
      const bool ends = share.begin == parts_[s].begin;
      strip.open(shape_);
      prefetch_for_strip(s, ends);
      const Keys& keys = tile_.keys(strip.takes_floats);
      const Values& values = tile_.values(strip.takes_floats);
      const auto k = [&] { return keys.from(part.begin - tile.begin); };
      const auto v = [&] { return values.from(part.begin - tile.begin); };
      if (strip.suits_direct(shape_) && untouched() && tile_.is_moderate(values))
        part.begin += strip.attend_directly(shape_, part.size(), k(), v(), buffers_, prefetcher_);
      if (strip.suits_one_pass(p_) && untouched()) {
        strip.attend_in_one_pass(shape_, part.size(), k().rows, v().rows);
      } else if (!part.empty()) {
        strip.attend(shape_, part, k(), v(), effects_, buffers_, prefetcher_);
      }
      if (may_finish && ends) finish_if_complete(strip);
    }
  }

  Tile::Reading reading() const {
    if (shape_.narrow) return plan_.streams ? Tile::Reading::streamed : Tile::Reading::copied;
    return strip_count_ <= 2 ? Tile::Reading::in_place : Tile::Reading::if_compact;
  }

  // Whether, by `effects_`, the terms leave the scores as they are.
  bool untouched() const {
    for (int t = 0; t < p_.term_count; ++t)
      if (p_.terms[t].action == Action::floor || effects_[t].changes_scores()) return false;
    return true;
  }

  const Problem& p_;
  const Plan plan_;
  const Shape shape_;
  Tile tile_;
  Prefetcher prefetcher_;
  Task task_{}, next_{};  // the next has no rows if it is not known
  Index strip_count_ = 0;
  Effect effects_[kMaxTerms];
  struct {
    const Task* task;
    Range keys;
  } ahead_{};  // the next tile

  ScoreBuffers buffers_;
  float* queries_;
  char* states_;
  Strip* strips_;
  StripTerm* terms_;
  Index indexed_ = 0;
  StripIndexing* indexings_;
  Range* parts_;
};

Index scratch_bytes(const Work& work) {
  Carver sizes(nullptr);
  Worker(work, sizes);
  return sizes.used();
}

Index partial_bytes(const Work& work) {
  Carver sizes(nullptr);
  return Worker(work, sizes).state_bytes();
}

void work(Work& work, char* scratch) {
  Carver carver(scratch);
  Worker(work, carver).run(work);
}

}  // namespace

extern const InstructionSet INSTRUCTION_SET = {kLanes,        kStripLanes,   kHasPairs, kHasBytes,
                                               scratch_bytes, partial_bytes, work,      move};

}  // namespace fusion_pass::cpu
