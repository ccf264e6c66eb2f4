// The three warps that keep a Hopper block's other warpgroups supplied.
#pragma once

#include "cuda/device/hopper_control.cuh"

namespace fusion_pass::cuda {

// Whether an item can be planned and opened with no look at the inputs, and so before they are
// ready.
constexpr bool kPlansAhead = (!kTerms || has_only_bands(kVariant.features)) && !kLengths &&
                             !kQuantised && !kVariant.features.prescaled &&
                             !any_term(kVariant.features, [](TermFeatures f) { return f.offset; });

// Takes items and plans them. If an omission is not proved, its item goes round again with more.
class Planner {
 public:
  INLINE Planner(const Arguments& a)
      : a_(a), level_(a.grid.splits > 1 ? kLikelyHidden : kBoldLevel) {}

  INLINE void run() {
    if (!kPlansAhead || a_.key_norms || a_.claimed) await_previous_kernel();
    for (int fresh = blockIdx.x, taken = 0;;) {
      const bool room = issued_ - retired_ < kSlots;
      int number = -1;
      if (room && fresh < a_.grid.items) {
        if (taken++) fresh = claim(fresh);
        if (fresh < a_.grid.items) number = fresh;
      } else if (room && (!doubtful_ || retired_ == issued_)) {
        break;
      } else if (room && !paused_) {
        issue({}, kPause);
      } else {
        number = retire();
      }
      if (number >= 0) plan(number);
    }
    issue({}, kStop);
    if (a_.grid.splits > 1) let_next_kernel_start();
  }

 private:
  // Uneven items are drawn from a counter, and as late as may be, so that blocks end together.
  INLINE int claim(int last) const {
    // Otherwise the blocks go back and forth, so that none takes the longest of every round.
    if (!kTerms || !a_.claimed) return 2 * (last / gridDim.x + 1) * gridDim.x - 1 - last;
    if (issued_) control().await_nearly_loaded(issued_ - 1);
    return gridDim.x + uniform(lane() ? 0 : atomicAdd(a_.claimed, 1));
  }

  INLINE void plan(int number) {
    if constexpr (kPacked) {
      const RowTile tile = row_tile_of(a_, Word(number) / a_.grid.splits);
      const Run rows = Run::of<kRows>(a_, tile.batch, tile.index * kRows);
      if (!rows.end) return;
      if (lane() == 0) control().slot(issued_).rows = rows;
    }
    Item item = plan_item(a_, number, kLists + issued_ % kSlots * kListBytes, level_);
    if (kTerms && omits_nothing_) item.count += item.omission.tiles, item.omission.tiles = 0;
    if (kPacked && !omits_nothing_) cut_at_end(item);
    omits_nothing_ = false;
    issue(item, number);
  }

  // Where a sequence's tokens end inside the item's last tile, so do its keys. That tile then has
  // no absent token to hide.
  INLINE void cut_at_end(Item& item) const {
    __syncwarp();
    const int key = item.visit(0).key;
    const Run run = Run::of<kKeys>(a_, item.tile.batch, key);
    const bool is_last = key >= item.visit(item.count - 1).key;
    if (is_last && run.unbroken && !run.begin && run.end < kKeys)
      item.keys = min(item.keys, key + run.end);
  }

  INLINE void issue(const Item& item, int number) {
    Slot& slot = control().slot(issued_);
    __syncwarp();
    if (lane() == 0) slot.item = item, slot.number = number, slot.level = level_;
    control().items.full[issued_++ % kSlots].arrive();
    paused_ = number < 0, doubtful_ |= item.omission.tiles;
  }

  // Waits for the oldest slot. Gives its item's number if that is to be planned again.
  INLINE int retire() {
    control().await_nearly_loaded(retired_);  // PTX wants each phase of a barrier to be seen
    control().items.await_released(retired_);
    const Slot& slot = control().slot(retired_++);
    if (!kTerms || !slot.item.omission.tiles) return -1;
    const float maximum = slot.maxima[lane() % kConsumerWarps];
    if (__all_sync(kWarp, slot.item.omission.is_negligible(slot.query_norm, maximum))) return -1;
    level_ = kLikelyHidden;
    omits_nothing_ = slot.level == level_;
    const int number = slot.number;
    __syncwarp();  // the slot may be written next
    return number;
  }

  const Arguments& a_;
  float level_;
  Word issued_ = 0, retired_ = 0;
  bool paused_ = true, doubtful_ = false, omits_nothing_ = false;
};

// A tile of packed tokens or of a cache may hold other rows too. They do no harm in Q and K, but in
// V they must be zeros, as their weights of 0 would not stop a NaN.
template <bool AreValues, typename Tiles>
INLINE void load_tile(const Arguments& a, Tiles& ring, Word count, const TensorMap& map,
                      const View& view, int batch, int head, int first, Run run) {
  const bool is_whole = run.begin == 0 && run.end >= kKeys;
  if (!run.unbroken || (AreValues && !is_whole)) {
    ring.gather(count, view.row(batch, head, 0), view.row_stride,
                AreValues ? kValueSize : kHeadSize,
                [&](int within) { return run.row(a, batch, first, within); });
  } else if (kQuantised && !AreValues) {
    ring.load(count, map, batch, head, run.offset);
  } else {  // an axis that broadcasts has one element
    ring.load(count, map, view.batch_stride ? batch : 0, view.head_stride ? head : 0, run.offset);
  }
}

INLINE void share_factors(const Arguments& a, Word count, int batch, int kv_head, Visit visit) {
  const Index tile = (batch * a.problem.kv_heads + kv_head) * a.grid.key_tiles + visit.key / kKeys;
  const float step = visit.keys > 0 ? __ldg(a.lane_steps + 4 * tile + quad_lane()) : 0;
  control().keys.await_free(count);
  if (lane() < 4) control().factors[count % kStages][lane()] = visit.is_bare() ? step : -step;
  control().keys.full[count % kStages].arrive_for_warp(kFactorLanes);
}

// While the first item is planned, its queries and its likely first keys can be on their way.
INLINE void prefetch_first_item(const Arguments& a, const TensorMaps& maps, bool loads_values) {
  const Problem& p = a.problem;
  const RowTile tile = row_tile_of(a, blockIdx.x / a.grid.splits);
  const int kv_head = tile.kv_head(p), row = tile.index * kRows;
  const int key =
      min(Index{row} + kRows - 1 + max(p.keys - p.queries, Index{0}), p.keys - 1) / kKeys * kKeys;
  const auto ask = [&](auto ring, const TensorMap& map, const View& view, int head, int first) {
    ring->prefetch(map, view.batch_stride ? tile.batch : 0, view.head_stride ? head : 0, first);
  };
  await_previous_kernel();
  if (lane()) return;
  if (loads_values) return ask(&control().values, maps.value, p.value, kv_head, key);
  ask(&control().queries, maps.query, p.query, tile.unit, row);
  ask(&control().keys, maps.key, p.key, kv_head, key);
}

// The next item is claimed once the tile that is this far from an item's end is on its way. With
// large heads, two tiles are too few to hide the planning.
constexpr int kLead = kHeadSize > 64 ? 4 : 2;

// One warp loads Q and K, and another V, so that neither waits for the other's buffers.
INLINE void load_tiles(const Arguments& a, const TensorMaps& maps, bool loads_values) {
  const Problem& p = a.problem;
  Control& c = control();
  Word items = 0, tiles = 0;
  prefetch(maps.query), prefetch(loads_values ? maps.value : maps.key);
  if (kTerms && !kPacked && !kQuantised) prefetch_first_item(a, maps, loads_values);
  __syncwarp();
  await_previous_kernel();
  for (Word count = 0;; c.items.release(count++)) {
    const int number = c.await_number(count);
    if (number == kStop) return;
    Barrier& nearly_loaded = c.nearly_loaded[count % kSlots];
    const Item& item = c.slot(count).item;
    const int batch = item.tile.batch, kv_head = item.tile.kv_head(p);
    if (!loads_values && item.count < kLead) nearly_loaded.arrive_for_warp();
    if (!loads_values && number != kPause) {
      const int first = item.tile.index * kRows;
      load_tile<false>(a, c.queries, items++, maps.query, p.query, batch, item.tile.unit, first,
                       kPacked ? c.slot(count).rows : Run{0, kRows, first, true});
    }
    _Pragma("unroll 1") for (int step = 0; step < item.count; ++step, ++tiles) {
      const Visit visit = item.visit(step);
      const Run run = kPacked ? Run::of<kKeys>(a, batch, visit.key)
                              : Run{0, kLengths ? visit.keys : kKeys, visit.key, true};
      if (loads_values) {
        load_tile<true>(a, c.values, tiles, maps.value, p.value, batch, kv_head, visit.key, run);
      } else {
        if constexpr (kQuantised) share_factors(a, tiles, batch, kv_head, visit);
        load_tile<false>(a, c.keys, tiles, maps.key, p.key, batch, kv_head, visit.key, run);
        if (step == item.count - kLead) nearly_loaded.arrive_for_warp();
      }
    }
  }
}

}  // namespace fusion_pass::cuda
