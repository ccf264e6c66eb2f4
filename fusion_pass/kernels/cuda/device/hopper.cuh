// Attention for sm_90a. One block stays on each multiprocessor. Its first warpgroup plans items and
// feeds the copy engine, and each of the others computes 64 of an item's rows.
#pragma once

#include "cuda/device/hopper_producers.cuh"
#include "cuda/device/output.cuh"
#include "cuda/device/wgmma.cuh"

namespace fusion_pass::cuda {

// A warpgroup starts one tile's product with V and the next tile's scores together, even across
// items. The warpgroups take turns to do so, and one's softmax runs under another's products.
class Consumer {
 public:
  INLINE Consumer(const Arguments& a, int warp) : a_(a), warp_(warp), group_(warp / 4) {
    if (group_ == kGroups - 1) pass_turn();
  }

  INLINE void run() {
    for (int number; (number = control().await_number(slots_)) != kStop;) {
      if (number == kPause) {
        control().items.release(slots_++);
      } else {
        run_until_pause();
      }
    }
  }

 private:
  using Weights = Word[kKeys / 4];

  INLINE void run_until_pause() {
    Control& c = control();
    Products s;
    Outputs o = {};  // never read, but without it some releases of ptxas serialise the products
    Weights weights;
    Scorer scorer = open_item();
    c.keys.await_filled(tiles_);
    await_turn();
    start_next_scores(s);
    pass_turn();
    for (;;) {
      const Item& item = c.slot(slots_).item;
      const int count = uniform(item.count);
      Softmax softmax;
      softmax.start(a_, item, first_row());
      weigh(scorer, s, visit(item, 0).keys, softmax, o, false, weights);
      _Pragma("unroll 1") for (int step = 1; step < count; ++step) {
        scorer.prepare(visit(item, step));
        start_both(weights, step > 1, o, s);
        weigh(scorer, s, kKeys, softmax, o, true, weights);
      }
      c.queries.release_for_warp(items_++);
      if (c.await_number(++slots_) < 0) {
        start_outputs(weights, ValueRing::tile(tiles_ - 1), count > 1, o);
        await_product<0>(o);
        c.values.release_for_warp(tiles_ - 1);
        return finish_item(softmax, o);
      }
      scorer = open_item();
      start_both(weights, count > 1, o, s);
      finish_item(softmax, o);
    }
  }

  INLINE int first_row() const { return 16 * warp_; }

  INLINE void await_turn() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + group_) : "memory"); }

  INLINE void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (group_ + 1) % kGroups) : "memory");
  }

  INLINE Visit visit(const Item& item, int step) const {
    Visit visit = item.visit(step);
    if (kTerms) visit.plain = __all_sync(kWarp, visit.plain);  // tells the compiler it is uniform
    return visit;
  }

  INLINE Scorer open_item() const {
    const Item& item = control().slot(slots_).item;
    Scorer scorer(a_, item, first_row());
    scorer.prepare(visit(item, 0));
    control().queries.await_filled(items_);
    return scorer;
  }

  INLINE void start_next_scores(Products& s) const {
    start_scores(QueryRing::tile(items_) + group_ * 64 * 128, KeyRing::tile(tiles_), s);
  }

  // Returns once the outputs are ready, while the scores may not be. Even a barrier that is open
  // takes time to pass, so K and V are each awaited while a product runs.
  INLINE void start_both(Weights& weights, bool adds, Outputs& o, Products& s) const {
    await_turn();
    start_outputs(weights, ValueRing::tile(tiles_ - 1), adds, o);
    control().keys.await_filled(tiles_);
    start_next_scores(s);
    pass_turn();
    await_product<1>(o);
    control().values.release_for_warp(tiles_ - 1);
  }

  INLINE void weigh(Scorer& scorer, Products& products, int keys, Softmax& softmax, Outputs& o,
                    bool has_outputs, Weights& weights) {
    control().values.await_filled(tiles_);
    await_product<0>(products);
    control().keys.release_for_warp(tiles_++);
    Scores room;
    Scores& s = as_floats(products, room);
    softmax.weigh(s, scorer.apply(s), keys, o, has_outputs, weights);
  }

  INLINE void finish_item(const Softmax& softmax, Outputs& o) const {
    Slot& slot = control().slot(slots_ - 1);
    if constexpr (kTerms > 0) {
      const float least = -max_across(-fminf(softmax.maximum[0], softmax.maximum[1]));
      if (lane() == 0) slot.maxima[warp_] = least;
    }
    write_outputs(a_, slot.item, first_row(), 0, softmax, o, [&](int within) {
      return slot.rows.row(a_, slot.item.tile.batch, slot.item.tile.index * kRows, within);
    });
    control().items.release(slots_ - 1);
  }

  const Arguments& a_;
  const int warp_, group_;
  Word slots_ = 0, items_ = 0, tiles_ = 0;
};

// The first warpgroup hands most of its registers to the others.
constexpr int kProducerRegisters = kGroups == 2 ? 40 : 32;
constexpr int kConsumerRegisters = kGroups == 2 ? 232 : kGroups == 3 ? 160 : 112;

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attend(const __grid_constant__ Arguments a, const __grid_constant__ TensorMaps maps) {
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) control().initialise();
  __syncthreads();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warp == 0) {
      Planner(a).run();
    } else if (warp < 3) {
      load_tiles(a, maps, warp == 2);
    } else if constexpr (kTerms > 0) {
      measure_queries(a);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    Consumer(a, warp - 4).run();
  }
}

}  // namespace fusion_pass::cuda
