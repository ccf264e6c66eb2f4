// A strip: the query rows that one micro-kernel covers, with their running softmax and output.
#pragma once

#include "cpu/direct.h"
#include "cpu/one_pass.h"
#include "cpu/terms.h"

namespace fusion_pass::cpu {
namespace {

// What all the strips of one call have in common.
struct Shape {
  const Problem& problem;
  bool narrow;   // a KV head has too few rows for the wide products
  bool by_head;  // a block's strips are KV heads that share their rows of K and V
  Products products;
  Index depth, width;  // the head size and V's, in whole vectors

  Shape(const Problem& p, bool is_narrow, bool is_by_head, Products wide)
      : problem(p),
        narrow(is_narrow),
        by_head(is_by_head),
        products(is_narrow ? Products::floats : wide),
        depth(round_up(p.head_size, kLanes)),
        width(round_up(p.value_size, kLanes)) {}

  // The few rows that are left over, such as a class token's, would waste most of a wide product.
  bool is_narrow(int strip_rows) const {
    const bool whole_vectors = depth == problem.head_size && width == problem.value_size;
    return narrow || (strip_rows <= kLanes * 3 / 4 && !pairs_keys() && whole_vectors);
  }
  bool pairs_keys() const { return products != Products::floats; }
  bool is_precise() const { return problem.precision == Precision::fp32; }
  // Integers follow the floats, which a tile may still need.
  Index query_floats() const { return rows() * (depth + is_integer(products) * depth / 2); }
  Index rows() const { return narrow ? kLanes : kStripLanes; }
  Index state_bytes() const { return sizeof(Running) + round_up(rows() * width * 4, 64); }
};

// One worker's buffers for a tile of scores.
struct ScoreBuffers {
  float *scores, *staging;
  Index tile_floats;
};

struct Strip {
  StripRows rows;
  Index length;  // the keys that its batch entry has
  Range hull;    // the keys that probably matter; if V is in pairs, it starts on an even key
  StripTerm* terms;
  StripIndexing* indexings;
  float* queries;
  Running* running;  // the output follows it in memory
  bool opened, finished;
  bool takes_floats;  // known once it is opened

  // Row r of a KV head is query r / group of query head r % group, which keeps a band narrow.
  void start(const Shape& shape, Index batch, Index kv_head, Range range, bool with_sinks) {
    const Problem& p = shape.problem;
    rows.batch = batch;
    rows.count = static_cast<int>(range.size());
    rows.vectors = static_cast<int>(round_up(rows.count, kLanes) / kLanes);
    Index query = range.begin / p.group, member = range.begin % p.group;
    for (int i = 0; i < rows.lanes(); ++i) {
      rows.head[i] = kv_head * p.group + member;
      rows.query[i] = query;
      if (i + 1 < rows.count && ++member == p.group) member = 0, ++query;
      scales_[i] = p.scale * (p.scales ? load_one(rows.in(p.scales, i), p.scales.type) : 1);
      // A sink is one more score, whose value vector is 0.
      running->max[i] =
          p.sinks && with_sinks ? load_one(rows.in(p.sinks, i), p.sinks.type) : -kInfinity;
      running->sum[i] = running->max[i] != -kInfinity;
    }
    opened = finished = false;
    blank_ = true;
    narrow_ = shape.is_narrow(rows.count);
    query_norm_ = -1;

    length = p.keys_of(batch);
    hull = {0, length};
    for (int t = 0; t < p.term_count; ++t) {
      const int own = p.terms[t].indexing;
      if (own >= 0) indexings[own].bind(p.indexings[own], rows);
      terms[t].bind(p.terms[t], rows, own < 0 ? nullptr : indexings + own, p.queries);
      hull = terms[t].trim(hull);
    }
    if (hull.empty()) hull = {0, 0};
    if (shape.pairs_keys()) hull.begin -= hull.begin % 2;
  }

  // Put off until the first tile, so that the queries can be prefetched and stay in L1.
  void open(const Shape& shape) {
    if (opened) return;
    opened = true;
    pack_queries(shape);
    takes_floats = shape.products == Products::floats;
    if (!is_integer(shape.products)) return;
    const auto round = shape.products == Products::bytes ? round_queries<Products::bytes>
                                                         : round_queries<Products::words>;
    takes_floats =
        !round(queries, scales_, rows.lanes(), shape.problem.head_size, integers(shape), steps_);
  }

  // The first tile overwrites the output, and this stands in for it where there was none. The
  // features that pad V to whole vectors may stay unset: they are read, but never stored.
  void clear_if_blank(const Shape& shape) {
    const Index count = narrow_ ? rows.count : kStripLanes;
    if (blank_) std::memset(output(), 0, count * shape.width * sizeof(float));
    blank_ = false;
  }

  // Whether every weight in a range of keys must underflow. `key_norm` gives a bound on the keys'
  // norms, and is called only if the answer depends on it.
  template <typename KeyNorm>
  bool negligible(const Problem& p, const Effect* effects, KeyNorm key_norm) {
    float least = kInfinity;
    for (int i = 0; i < rows.count; ++i) least = smaller(least, running->max[i]);
    const auto holds = [&](float ceiling) {
      for (int t = 0; t < p.term_count; ++t) ceiling = terms[t].ceiling(effects[t], ceiling);
      return ceiling == -kInfinity || ceiling - least < kExpZero;
    };
    if (!holds(0)) return false;
    if (holds(p.softcap > 0 ? p.softcap : kAnyScore)) return true;
    const float norm = key_norm();
    return norm < kInfinity && holds(1.02f * query_norm(p) * norm);  // 2% covers bf16's rounding
  }

  // Folds a range of keys into the running softmax and the output.
  void attend(const Shape& shape, Range range, const Keys& keys, const Values& values,
              const Effect* effects, const ScoreBuffers& buffers, Prefetcher& prefetcher) {
    const Problem& p = shape.problem;
    const Index count = range.size();
    with_constant<kStripVectors>(rows.vectors, [&](auto vectors) {
      if (narrow_) {
        narrow_scores(keys.rows, count, {values.rows.address(0), shape.by_head}, rows.count,
                      shape.depth, queries, buffers.scores);
      } else {
        multiply_keys<vectors>(keys, count, queries_for<vectors>(shape, keys, prefetcher),
                               buffers.scores, prefetcher);
      }
      if (p.softcap > 0) soft_cap(buffers.scores, count, vectors, p.softcap);
      const auto apply = [&](bool to_weights) {
        for (int t = 0; t < p.term_count; ++t)
          if ((p.terms[t].action == Action::zero) == to_weights)
            terms[t].apply(effects[t], range, buffers.scores, buffers.staging, buffers.tile_floats);
      };
      apply(false);
      const bool pairs = keys.form == Products::pairs;
      const auto own = pairs                ? weigh<vectors, false, kHasPairs>
                       : shape.is_precise() ? weigh<vectors, true, false>
                                            : weigh<vectors, false, false>;
      Weighed weighed;
      const Range kept = own(buffers.scores, count, *running, weighed);
      if (kept.empty()) return;
      apply(true);
      multiply_values<vectors>(
          shape, values.from(kept.begin), kept.size(), keys.rows.address(count),
          buffers.scores + (kept.begin >> pairs) * kStripLanes, weighed, prefetcher);
    });
  }

  // With 16 registers, floats are faster the usual way.
  bool suits_direct(const Shape& shape) const {
    return !narrow_ && !(shape.problem.softcap > 0) && (kRegisters >= 32 || shape.pairs_keys());
  }

  // The same by the way of direct.h. Returns how many keys it has folded in, from the first.
  Index attend_directly(const Shape& shape, Index count, const Keys& keys, const Values& values,
                        const ScoreBuffers& buffers, Prefetcher& prefetcher) {
    Index done = 0;
    with_constant<kStripVectors>(rows.vectors, [&](auto vectors) {
      const Queries own = queries_for<vectors>(shape, keys, prefetcher);
      Weighed weighed;
      with_products(keys.form, [&](auto products) {
        constexpr bool kMayBePrecise = products == Products::floats;
        const auto weigh = shape.is_precise() ? weigh_directly<vectors, products, kMayBePrecise>
                                              : weigh_directly<vectors, products, false>;
        done = weigh(keys, count, own, *running, buffers.scores, weighed, prefetcher);
      });
      if (done)
        multiply_values<vectors>(shape, values, done, 0, buffers.scores, weighed, prefetcher);
    });
    return done;
  }

  bool suits_one_pass(const Problem& p) const {
    return narrow_ && rows.count <= kNarrowRows && !(p.softcap > 0);
  }

  // The same by the way of one_pass.h.
  void attend_in_one_pass(const Shape& shape, Index count, Rows keys, Rows values) {
    clear_if_blank(shape);
    with_constant<kNarrowRows>(rows.count, [&](auto size) {
      cpu::attend_in_one_pass<size>(keys, values, count, shape.by_head, shape.depth, queries,
                                    *running, shape.width, output());
    });
  }

  // Folds in the state that another worker reached on other keys.
  void merge(const Shape& shape, const Running* other) {
    float ours[kStripLanes], theirs[kStripLanes];
    for (int i = 0; i < rows.lanes(); i += kLanes) {
      const Vec a = load(running->max + i), b = load(other->max + i), most = max(a, b);
      const Vec x = exp(a - origin(most)), y = exp(b - origin(most));
      store(running->max + i, most);
      store(running->sum + i, x * load(running->sum + i) + y * load(other->sum + i));
      store(ours + i, x);
      store(theirs + i, y);
    }
    const float* from = reinterpret_cast<const float*>(other + 1);
    for (int i = 0; i < rows.count; ++i) {
      for (Index c = 0; c < shape.width; ++c) {
        const Index at = narrow_ ? i * shape.width + c : c * kStripLanes + i;
        output()[at] = ours[i] * output()[at] + theirs[i] * from[at];
      }
    }
  }

  // The one division, and the way back to the output's own layout and type.
  void finish(const Shape& shape) {
    if (finished) return;
    finished = true;
    clear_if_blank(shape);
    const Problem& p = shape.problem;
    const Type type = p.output.type;
    const Index columns = p.value_size;
    for (int lane = 0; lane < rows.count; lane += kLanes) {
      const Vec sum = load(running->sum + lane), inverse = 1.f / sum;
      const Ints live = p.nan_guard ? sum > 0 : sum != 0;
      const int count = smaller(kLanes, rows.count - lane);
      char* to[kLanes];
      for (int i = 0; i < count; ++i) to[i] = const_cast<char*>(rows.in(p.output, lane + i));
      const float* sums = output();
      const auto finished_block = [&](Index c, Vec(&block)[kLanes]) {
        UNROLL for (int i = 0; i < kLanes; ++i)
          block[i] = Vec(live & Ints(load(sums + (c + i) * kStripLanes + lane) * inverse));
        transpose(block);
      };
      Index c = 0;
      if (!narrow_ && type == Type::f32 && count == kLanes) {  // stays in registers
        for (; c + kLanes <= columns; c += kLanes) {
          Vec block[kLanes];
          finished_block(c, block);
          UNROLL for (int i = 0; i < kLanes; ++i)
            store(to[i] + c * sizeof(float), block[i]);
        }
      }
      for (; c < columns; c += kLanes) {
        Vec block[kLanes];
        if (narrow_) {
          for (int i = 0; i < count; ++i)
            block[i] = live[i] ? load(sums + i * shape.width + c) * inverse[i] : Vec{};
        } else {
          finished_block(c, block);
        }
        for (int i = 0; i < count; ++i) store_to(to[i], type, c, columns, block[i]);
      }
    }
  }

 private:
  float* output() const { return reinterpret_cast<float*>(running + 1); }

  float* integers(const Shape& shape) const { return queries + kStripLanes * shape.depth; }

  Rows query_row(const Problem& p, int lane) const {
    return {rows.in(p.query, lane), 0, p.query.type, p.head_size};
  }

  // The scale goes into the queries, unless they are about to be rounded to bf16.
  void pack_queries(const Shape& shape) {
    const Problem& p = shape.problem;
    if (narrow_) {
      for (int i = 0; i < rows.count; ++i) {
        float* row = queries + i * shape.depth;
        pack_rows(query_row(p, i), 1, row, 0);
        for (Index c = 0; c < shape.depth; c += kLanes) store(row + c, load(row + c) * scales_[i]);
      }
      return;
    }
    const char* sources[kStripLanes];
    for (int i = 0; i < rows.lanes(); ++i) sources[i] = rows.in(p.query, i);
    const Type type = p.query.type;
    if (kHasPairs && shape.products == Products::pairs)
      return pack_transposed_pairs(sources, rows.lanes(), type, p.head_size, queries, kStripLanes);
    pack_transposed(sources, rows.lanes(), type, 0, p.head_size, queries, kStripLanes, scales_);
  }

  float query_norm(const Problem& p) {
    if (query_norm_ < 0)
      for (int i = 0; i < rows.count; ++i)
        query_norm_ =
            larger(query_norm_, __builtin_fabsf(scales_[i]) * largest_norm(query_row(p, i), 1));
    return query_norm_;
  }

  template <int V>
  Queries queries_for(const Shape& shape, const Keys& keys, Prefetcher& prefetcher) {
    if (!is_integer(keys.form)) return {queries, scales_, nullptr, nullptr};
    micro_kernel<1, V, Products::floats, false>(keys.steps.mean, 0, 1, queries, keys.rows.columns,
                                                nullptr, prefetcher, [&](int, int v, Vec sum) {
                                                  store(with_mean_ + v * kLanes,
                                                        sum / load(steps_.steps + v * kLanes));
                                                });
    return {integers(shape), steps_.steps, steps_.starts, with_mean_};
  }

  template <int V>
  static void multiply_keys(const Keys& keys, Index count, const Queries& own, float* scores,
                            Prefetcher& prefetcher) {
    with_products(keys.form, [&](auto products) {
      wide_scores<V, products>(keys, count, own, scores, prefetcher);
    });
  }

  // The narrow product prefetches the start of `then`, the tile that follows its own.
  template <int V>
  void multiply_values(const Shape& shape, const Values& values, Index count, std::uintptr_t then,
                       float* weights, Weighed& weighed, Prefetcher& prefetcher) {
    const float* rescale = blank_ ? nullptr : weighed.rescale;
    blank_ = false;
    if (narrow_)
      return narrow_output(values.rows, count, {then, shape.by_head}, rows.count, shape.width,
                           weights, rescale, output());
    if (is_integer(values.form)) round_weights<V>(weights, count, weighed.sum);
    with_products(values.form, [&](auto products) {
      wide_output<V, products>(values, count, weights, weighed.sum, rescale, output(), prefetcher);
    });
  }

  bool narrow_;  // queries and output are [row][feature]; otherwise [feature][row]
  bool blank_;   // nothing has been written to the output
  float scales_[kStripLanes];
  QuerySteps steps_;
  float with_mean_[kStripLanes];
  float query_norm_;  // the largest |scale| * ‖q‖, or -1 until it is needed
};

}  // namespace
}  // namespace fusion_pass::cpu
