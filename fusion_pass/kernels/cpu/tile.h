// A tile of K and V, put into the form that the products read when a strip first asks for it.
#pragma once

#include <optional>

#include "cpu/carver.h"
#include "cpu/integers.h"

namespace fusion_pass::cpu {
namespace {

constexpr int kKeysAtOnce = 8;  // the most in one micro-kernel; so many are read past the last key

struct Keys {
  Rows rows;
  Products form = Products::floats;
  KeySteps steps{};

  Keys from(Index key) const {
    return {rows.from(key), form, is_integer(form) ? steps.from(key) : steps};
  }
};

struct Values {
  Rows rows;
  Products form = Products::floats;  // any other pairs two keys in a row
  const float* steps = nullptr;      // for each column

  Values from(Index key) const {
    return {rows.from(form == Products::floats ? key : key / 2), form, steps};
  }
};

// Rows that are an odd number of cache lines apart spread over all the sets of the cache.
constexpr Index packed_stride(Index floats) { return round_up(floats, 16) | 16; }

class Tile {
 public:
  Tile(const Problem& p, Products products, Index most_keys, Carver& scratch)
      : products_(products),
        key_stride_(
            packed_stride(ceil_div(round_up(p.head_size, 32), features_per_lane(products)))),
        value_stride_(packed_stride(p.value_size)) {
    const Index rows = round_up(most_keys + kKeysAtOnce, kLanes);
    const Index plain = products == Products::pairs ? 0 : rows;
    const Index packed = products == Products::floats ? 0 : rows;
    float_keys_ = scratch.take<float>(plain * packed_stride(p.head_size));
    float_values_ = scratch.take<float>(plain * value_stride_);
    packed_keys_ = scratch.take<float>(packed * key_stride_);
    packed_values_ = scratch.take<float>(packed / 2 * value_stride_);
    key_steps_ = {scratch.take<float>(packed), scratch.take<float>(packed),
                  scratch.take<float>(p.head_size)};
    value_steps_ = scratch.take<float>(p.value_size);
  }

  // How the floats are read: in any type; in place if they are float32; the same if the rows are
  // also close, since those that lie far apart evict each other between strips; or from a copy.
  enum class Reading { streamed, in_place, if_compact, copied };

  void reset(Rows keys, Rows values, Index count, Reading reading) {
    stored_keys_ = keys, stored_values_ = values, count_ = count, reading_ = reading;
    for (const int own : {0, 1}) keys_[own].reset(), values_[own].reset();
    moderate_.reset();
  }

  // In floats, or else in the call's own form if the numbers allow it.
  const Keys& keys(bool as_floats) {
    std::optional<Keys>& known = keys_[as_floats];
    if (!known) known = as_floats ? Keys{floats(stored_keys_, float_keys_)} : pack_keys();
    return *known;
  }

  const Values& values(bool as_floats) {
    std::optional<Values>& known = values_[as_floats];
    if (!known) known = as_floats ? Values{floats(stored_values_, float_values_)} : pack_values();
    return *known;
  }

  // Whether each of these values, which it has given, is below 2^65 in size.
  bool is_moderate(const Values& values) {
    if (!moderate_) moderate_ = is_integer(values.form) || are_moderate(values.rows, count_);
    return *moderate_;
  }

 private:
  static Rows rows_in(const float* buffer, Index stride, Index columns) {
    return {reinterpret_cast<const char*>(buffer), stride * 4, Type::f32, columns};
  }

  Rows floats(Rows rows, float* buffer) const {
    const bool compact = rows.stride == rows.columns * 4 && rows.stride <= 512;
    const bool stays =
        reading_ == Reading::in_place || (reading_ == Reading::if_compact && compact);
    const bool suits = rows.type == Type::f32 && !(is_integer(products_) && rows.columns % kLanes);
    if (reading_ == Reading::streamed || (stays && suits)) return rows;
    pack_rows(rows, count_, buffer, packed_stride(rows.columns));
    return rows_in(buffer, packed_stride(rows.columns), rows.columns);
  }

  Keys pack_keys() {
    const Keys packed{rows_in(packed_keys_, key_stride_, stored_keys_.columns), products_,
                      key_steps_};
    if (kHasPairs && products_ == Products::pairs) {
      pack_column_pairs(stored_keys_, count_, packed_keys_, key_stride_);
      return packed;
    }
    const auto round =
        products_ == Products::bytes ? round_keys<Products::bytes> : round_keys<Products::words>;
    const Keys& plain = keys(true);
    return round(plain.rows, count_, packed_keys_, key_stride_, key_steps_) ? packed : plain;
  }

  Values pack_values() {
    const Values packed{rows_in(packed_values_, value_stride_, stored_values_.columns), products_,
                        value_steps_};
    if (kHasPairs && products_ == Products::pairs) {
      moderate_ = pack_row_pairs(stored_values_, count_, packed_values_, value_stride_);
      return packed;
    }
    const Rows plain = floats(stored_values_, float_values_);
    return round_values(plain, count_, packed_values_, value_stride_, value_steps_) ? packed
                                                                                    : values(true);
  }

  const Products products_;
  const Index key_stride_, value_stride_;
  float *float_keys_, *float_values_, *packed_keys_, *packed_values_, *value_steps_;
  KeySteps key_steps_;

  Rows stored_keys_, stored_values_;
  Index count_;
  Reading reading_;
  std::optional<Keys> keys_[2];
  std::optional<Values> values_[2];
  std::optional<bool> moderate_;
};

}  // namespace
}  // namespace fusion_pass::cpu
