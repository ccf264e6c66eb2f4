// The order in which a Hopper warpgroup starts and awaits its products, and frees their buffers.
#pragma once

#include "cuda/device/hopper_control.cuh"

namespace fusion_pass::cuda {

// One tile's product with V and the next tile's scores start together, even across items. The
// warpgroups take turns to do so, and one's softmax runs under another's products.
class Products {
 public:
  INLINE Products(int group) : group_(group) {
    if (group_ == kGroups - 1) pass_turn();
  }

  INLINE void await_queries() const { control().queries.await_filled(items_); }
  INLINE void release_queries() { control().queries.release_for_warp(items_++); }
  INLINE void await_keys() const { control().keys.await_filled(tile_); }

  INLINE void start_first(Scores& s) const {
    await_keys();
    forget(s);
    if (kQuantised) open_products(), control().root.start_square(s);
    await_turn();
    start_next_scores(s);
    pass_turn();
  }

  // Even a barrier that is open takes time to pass, so K and V are each awaited while a product
  // runs. But if the scores start after only `Ahead` keys of V, K must have been awaited before.
  template <int Ahead = kKeys>
  INLINE void start_both(Weights& weights, bool adds, Outputs& o, Scores& s) const {
    const char* values = ValueRing::tile(last_);
    pin(weights), pin(o), forget(s);
    if (!kQuantised) await_turn();
    open_products();
    if (kQuantised) control().root.start_square(s);
    add_values<0, 16>(weights, values, adds, o);
    if (kQuantised) await_turn();  // 8-bit products are so short that this wait would show
    add_values<16, Ahead>(weights, values, adds, o);
    close_products();
    if (Ahead == kKeys) await_keys();
    start_next_scores(s);
    if (Ahead < kKeys) add_values<Ahead, kKeys>(weights, values, adds, o), close_products();
    pass_turn();
  }

  INLINE void start_last(Weights& weights, bool adds, Outputs& o) const {
    pin(weights), pin(o);
    open_products();
    add_values<0, kKeys>(weights, ValueRing::tile(last_), adds, o);
    close_products();
  }

  template <int Running>
  INLINE void await_outputs(Outputs& o) const {
    await_product<Running>(o);
    control().values.release_for_warp(last_);
  }

  INLINE void await_values() const { control().values.await_filled(tile_); }

  template <int Running>
  INLINE void await_scores(Scores& s) const {
    await_product<Running>(s);
    control().keys.release_for_warp(tile_, kKeyReaders);
  }

  INLINE void advance() { last_ = tile_, tile_.advance(); }

  // An 8-bit tile's factors, in the first lanes.
  INLINE float factors() const { return factors_at(tile_); }

  // Awaits the next tile's K too, if there is one, and gives its factors.
  INLINE float await_values_and_next(bool exists) const {
    Place<kStages> next = tile_;
    next.advance(exists);
    const Control& c = control();
    c.values.full[tile_.stage].wait_with(tile_.parity, c.keys.full[next.stage], next.parity);
    return factors_at(next);
  }

 private:
  static INLINE float factors_at(Place<kStages> at) {
    return lane() < kFactorLanes ? control().factors[at.stage][lane()] : 0;
  }

  INLINE void await_turn() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + group_) : "memory"); }

  INLINE void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (group_ + 1) % kGroups) : "memory");
  }

  INLINE void start_next_scores(Scores& s) const {
    start_scores(QueryRing::tile(items_) + group_ * 64 * 128, KeyRing::tile(tile_), s);
  }

  const int group_;
  Word items_ = 0;
  Place<kStages> last_{0}, tile_{0};  // whose V is multiplied, and whose K
};

}  // namespace fusion_pass::cuda
