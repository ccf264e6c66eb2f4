// Attention for sm_90a. One block stays on each multiprocessor. Its first warpgroup plans items and
// feeds the copy engine, and each of the others computes 64 of an item's rows.
#pragma once

#include "cuda/device/hopper_norms.cuh"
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
    Scores s;
    Outputs o = {};  // never read, but without it some releases of ptxas serialise the products
    Weights weights;
    Scorer scorer = open_item();
    c.queries.await_filled(items_);
    c.keys.await_filled(tiles_);
    clear_scores(s);
    await_turn();
    start_next_scores(s);
    pass_turn();
    for (;;) {
      const Item& item = c.slot(slots_).item;
      const int count = uniform(item.count);
      Softmax softmax;
      softmax.start(a_, item, first_row());
      // A warp with no packed token only takes part in the products, and has nothing to prove.
      const Run& rows = c.slot(slots_).rows;
      is_idle_ =
          kPacked && __all_sync(kWarp, rows.end <= first_row() || rows.begin >= first_row() + 16);
      if (is_idle_) softmax.maximum[0] = softmax.maximum[1] = INF;
      const Visit first = visit(item, 0);
      const float factor = key_factor(first);
      await_scores(s);
      weigh(scorer, s, factor, first.keys, softmax, o, false, weights);
      _Pragma("unroll 1") for (int step = 1; step < count; ++step)
          visit_next(item, step, scorer, s, softmax, o, weights);
      c.queries.release_for_warp(items_++);
      if (c.await_number(++slots_) < 0) {
        start_outputs(weights, ValueRing::tile(tiles_ - 1), count > 1, o);
        await_product<0>(o);
        c.values.release_for_warp(tiles_ - 1);
        return finish_item(softmax, o);
      }
      c.queries.await_filled(items_);
      start_both(weights, count > 1, o, s);
      scorer = open_item();
      await_outputs(o);
      finish_item(softmax, o);
    }
  }

  // A tile is looked up while its products run, unless a bias must be asked for before them. 8-bit
  // products leave no time for that, so there it is done only if the guess will not do.
  INLINE void visit_next(const Item& item, int step, Scorer& scorer, Scores& s, Softmax& softmax,
                         Outputs& o, Weights& weights) {
    constexpr bool kIsEarly = early_term() >= 0;
    Visit own{};
    if (kIsEarly) scorer.prepare(own = visit(item, step));
    start_both(weights, step > 1, o, s);
    if (!kIsEarly && !kQuantised) scorer.prepare(own = visit(item, step));
    const float factor = key_factor(own);
    const bool guesses = !kEveryTileHasWork && __all_sync(kWarp, softmax.steady & (factor > 0));
    Exponent exponent = softmax.exponent_of(scorer.bare(factor), kQuantised ? kIntegerBase : 0);
    if (kQuantised) pin(exponent.slope), pin(exponent.start);  // so it is ready before the scores
    await_outputs(o);
    await_scores(s);
    if (guesses && softmax.guess(s, exponent, weights)) return;
    if (!kIsEarly && kQuantised) scorer.prepare(visit(item, step));
    weigh(scorer, s, factor, kKeys, softmax, o, true, weights);
  }

  // What the products of a bare tile are multiplied by, or 0 for any other tile.
  INLINE float key_factor(Visit visit) const {
    const float* factors = control().factors[kQuantised ? KeyRing::stage(tiles_) : 0];
    return kQuantised ? __shfl_sync(kWarp, lane() < 4 ? factors[lane()] : 0, quad_lane())
                      : visit.is_bare();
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
    return scorer;
  }

  INLINE void start_next_scores(Scores& s) const {
    start_scores(QueryRing::tile(items_) + group_ * 64 * 128, KeyRing::tile(tiles_), s);
  }

  // Even a barrier that is open takes time to pass, so K and V are each awaited while a product
  // runs.
  INLINE void start_both(Weights& weights, bool adds, Outputs& o, Scores& s) const {
    await_turn();
    start_outputs(weights, ValueRing::tile(tiles_ - 1), adds, o);
    clear_scores(s);
    control().keys.await_filled(tiles_);
    start_next_scores(s);
    pass_turn();
  }

  INLINE void await_outputs(Outputs& o) const {
    await_product<1>(o);
    control().values.release_for_warp(tiles_ - 1);
  }

  INLINE void await_scores(Scores& s) {
    control().values.await_filled(tiles_);
    await_product<0>(s);
    control().keys.release_for_warp(tiles_++, kKeyReaders);
  }

  INLINE void weigh(Scorer& scorer, Scores& s, float factor, int keys, Softmax& softmax, Outputs& o,
                    bool has_outputs, Weights& weights) {
    if (is_idle_) {
      UNROLL for (Word& pair : weights)
        pair = 0;
      return;
    }
    UNROLL for (int i = 0; i < kKeys / 2 * kQuantised; ++i)
      s[i] -= kIntegerBase;
    const bool is_bare = kQuantised && !kEveryTileHasWork && __all_sync(kWarp, factor > 0);
    softmax.weigh(s, is_bare ? scorer.bare(factor) : scorer.apply(s), keys, o, has_outputs,
                  weights);
  }

  INLINE void finish_item(const Softmax& softmax, Outputs& o) const {
    Slot& slot = control().slot(slots_ - 1);
    if constexpr (kTerms > 0) {
      const float least = -max_across(-fminf(softmax.maximum[0], softmax.maximum[1]));
      if (lane() == 0) slot.maxima[warp_] = least;
    }
    if (!is_idle_)
      write_outputs(a_, slot.item, first_row(), 0, softmax, o, [&](int within) {
        return slot.rows.row(a_, slot.item.tile.batch, slot.item.tile.index * kRows, within);
      });
    control().items.release(slots_ - 1);
  }

  const Arguments& a_;
  const int warp_, group_;
  Word slots_ = 0, items_ = 0, tiles_ = 0;
  bool is_idle_ = false;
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
      measure_norms(a, maps);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    Consumer(a, warp - 4).run();
  }
}

}  // namespace fusion_pass::cuda
