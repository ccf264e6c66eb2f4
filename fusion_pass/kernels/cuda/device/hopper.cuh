// Attention for sm_90a. One block stays on each multiprocessor. Its first warpgroup plans items and
// feeds the copy engine, and each of the others computes 64 of an item's rows.
#pragma once

#include "cuda/device/hopper_norms.cuh"
#include "cuda/device/hopper_producers.cuh"
#include "cuda/device/hopper_products.cuh"
#include "cuda/device/output.cuh"

namespace fusion_pass::cuda {

class Consumer {
 public:
  INLINE Consumer(const Arguments& a, int warp) : a_(a), warp_(warp), products_(warp / 4) {}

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
  INLINE void run_until_pause() {
    Control& c = control();
    Scores s;
    Outputs o = {};  // never read, but without it some releases of ptxas serialise the products
    Weights weights;
    Scorer scorer = open_item();
    products_.await_queries();
    products_.start_first(s);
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
      const float factor = kQuantised ? own_factor(products_.factors()) : 0;
      await_scores(s);
      if (kQuantised) remove_base(s);
      weigh(scorer, s, factor, first.keys, softmax, o, false, weights);
      _Pragma("unroll 1") for (int step = 1; step < count; ++step) {
        if constexpr (kQuantised) {
          visit_integers(item, step, count, scorer, s, softmax, o, weights);
        } else {
          visit_floats(item, step, count, scorer, s, softmax, o, weights);
        }
      }
      products_.release_queries();
      if (c.await_number(++slots_) < 0) {
        products_.start_last(weights, count > 1, o);
        products_.await_outputs<0>(o);
        return finish_item(softmax, o);
      }
      products_.await_queries();
      products_.start_both(weights, count > 1, o, s);
      scorer = open_item();
      products_.await_outputs<1>(o);
      finish_item(softmax, o);
    }
  }

  // Goes on from `step` while guesses hold, and leaves it at the last tile that it took. A tile is
  // looked up while its products run, unless a bias must be asked for before them.
  INLINE void visit_floats(const Item& item, int& step, int count, Scorer& scorer, Scores& s,
                           Softmax& softmax, Outputs& o, Weights& weights) {
    constexpr bool kIsEarly = early_term() >= 0;
    _Pragma("unroll 1") for (;; ++step) {
      Visit own{};
      if (kIsEarly) scorer.prepare(own = visit(item, step));
      products_.start_both(weights, step > 1, o, s);
      if (!kIsEarly) scorer.prepare(own = visit(item, step));
      const bool guesses = !kEveryTileHasWork && __all_sync(kWarp, softmax.steady & own.is_bare());
      const Exponent exponent = softmax.exponent_of(scorer.bare(1));
      products_.await_outputs<1>(o);
      await_scores(s);
      if (!guesses) break;
      const bool holds = softmax.guess(s, exponent, weights);
      if (holds & (step + 1 < count)) continue;
      if (holds) return;
      break;
    }
    weigh(scorer, s, 0, kKeys, softmax, o, true, weights);
  }

  // The same for 8-bit Q and K, whose products are too short to hide another warpgroup's softmax.
  // So most of the product with V comes after the scores, and runs under this one's own. It still
  // reads the old weights then, so two sets of them take turns. An item's last tile is not guessed.
  INLINE void visit_integers(const Item& item, int& step, int count, Scorer& scorer, Scores& s,
                             Softmax& softmax, Outputs& o, Weights& weights) {
    constexpr int kAhead = 32;
    Exponent unit = softmax.exponent_of(scorer.bare(1));
    UNROLL for (int r = 0; r < 2; ++r) {
      unit.slope[r] = kept(unit.slope[r]);
      unit.start[r] = kept(softmax.steady ? unit.start[r] : INF);  // which stops any guess
    }
    products_.await_keys();
    float factor, factors = products_.factors();
    const auto guess = [&](Weights& old, Weights& fresh) INLINE_LAMBDA {
      const bool has_next = step + 1 < count;
      factor = own_factor(factors);
      products_.start_both<kAhead>(old, step > 1, o, s);
      const Exponent exponent = unit.for_integers(factor);
      const bool guesses =
          !kEveryTileHasWork && __all_sync(kWarp, has_next & (factor > 0) & exponent.is_finite());
      factors = products_.await_values_and_next(has_next);
      products_.await_scores<1>(s);
      const bool holds = guesses && softmax.guess(s, exponent, fresh);
      products_.await_outputs<0>(o);
      products_.advance();
      if (!holds) return remove_base(s), false;
      return ++step, true;
    };
    // Each warp may leave this loop and come back, but all must start a tile's products at the same
    // instruction, so the step picks it. After a plain copy ptxas may give both sets of weights the
    // same registers. So the copy multiplies by a 1 that it cannot see.
    const Word one = a_.grid.pack;
    _Pragma("unroll 1") for (Weights others;;) {
      if (step % 2) {
        if (!guess(weights, others)) break;
      } else {
        UNROLL for (int i = 0; i < kKeys / 4; ++i)
          others[i] = weights[i] * one;
      }
      if (!guess(others, weights)) break;
    }
    scorer.prepare(visit(item, step));
    weigh(scorer, s, factor, kKeys, softmax, o, true, weights);
  }

  static INLINE void remove_base(Scores& s) {
    UNROLL for (int i = 0; i < kKeys / 2; ++i)
      s[i] -= kIntegerBase;
    pin(s);  // or the loop above copies the scores for every tile
  }

  // ptxas would otherwise compute the number again wherever it is used.
  static INLINE float kept(float x) { return __shfl_sync(kWarp, x, lane()); }

  static INLINE float own_factor(float factors) { return __shfl_sync(kWarp, factors, quad_lane()); }

  INLINE int first_row() const { return 16 * warp_; }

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

  INLINE void await_scores(Scores& s) {
    products_.await_values();
    products_.await_scores<0>(s);
    products_.advance();
  }

  INLINE void weigh(Scorer& scorer, Scores& s, float factor, int keys, Softmax& softmax, Outputs& o,
                    bool has_outputs, Weights& weights) {
    if (is_idle_) {
      UNROLL for (Word& pair : weights)
        pair = 0;
      return;
    }
    const bool is_bare = kQuantised && !kEveryTileHasWork && __all_sync(kWarp, factor > 0);
    softmax.weigh(s, is_bare ? scorer.bare(factor) : scorer.apply(s, fabsf(factor)), keys, o,
                  has_outputs, weights);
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
  const int warp_;
  Products products_;
  Word slots_ = 0;
  bool is_idle_ = false;
};

// The first warpgroup hands most of its registers to the others.
static_assert(!kQuantised || kGroups == 2);
constexpr int kProducerRegisters = kQuantised ? 24 : kGroups == 2 ? 40 : 32;
constexpr int kConsumerRegisters = kQuantised ? 240 : kGroups == 2 ? 232 : kGroups == 3 ? 160 : 112;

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
