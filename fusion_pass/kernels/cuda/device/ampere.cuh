// Attention for sm_80 and newer, and decoding on all of them. A block takes one item, and one chunk
// of V's features. V arrives during the first product, and the next K during the second.
#pragma once

#include "cuda/device/decoding.cuh"
#include "cuda/device/fetch.cuh"
#include "cuda/device/mma.cuh"
#include "cuda/device/parts.cuh"

namespace fusion_pass::cuda {

constexpr int kSlices = (kHeadSize + kSlice - 1) / kSlice;
constexpr int kChunks = (kValueSize + kChunk - 1) / kChunk;
constexpr bool kSteps = kPath == kDecode && kAligned && !kPacked;
constexpr bool kGuesses = kPath == kAmpere && kBytes == 2 &&
                          !any_term(kVariant.features, [](TermFeatures f) { return f.zeroes(); });

class Block {
 public:
  INLINE Block(const Arguments& a, const DecodingStep& step)
      : a_(a), step_(step), item_(*reinterpret_cast<Item*>(shared_memory + kList - kItemBytes)) {
    if (threadIdx.x < 32) {
      const Item item = plan_item(a, blockIdx.x / kChunks, kList, kLikelyHidden);
      if (!lane()) item_ = item;
    }
    __syncthreads();
    kv_head_ = item_.tile.kv_head(a.problem);
    await_previous_kernel();
  }

  INLINE void run() {
    if (kPacked && !__syncthreads_or(stored(threadIdx.x % kRows) >= 0)) return;
    UNROLL for (int f = 0; f < kFragments; ++f) {
      if (!part()) softmax_[f].start(a_, item_, first_row(f));
    }
    if (kSlices == 1) fetch_queries(0);
    if (kSteps) close_fetch();
    if (kSteps && step_.key) write_new_rows(a_, step_, item_);
    for (bool is_first = true;; is_first = false) {
      fetch_slice(0, 0);
      if (kPath == kDecode) close_fetch(), fetch_values(0);  // the first visit closes that
      if (kSteps && is_first && step_.rotates_queries) {
        rotate_queries(a_, step_.rotation, item_.tile, queries(), kKeyPitch,
                       [] { await_closed_fetches<1>(); });
      }
      _Pragma("unroll 1") for (int step = 0; step < item_.count; ++step) visit(step);
      if (!kTerms || !item_.omission.tiles || omission_is_proved()) break;
      if (!threadIdx.x)
        item_.first += item_.count, item_.count = item_.omission.tiles, item_.omission.tiles = 0;
      __syncthreads();
    }
    const auto stored = [&](int within) { return this->stored(within); };
    if constexpr (kParts > 1) {
      share_part(part(), first_row(0), item_.tile.count(a_.grid), softmax_[0], outputs_[0]);
      write_parts(a_, item_, first_column(), stored);
    } else {
      UNROLL for (int f = 0; f < kFragments; ++f)
        write_outputs(a_, item_, first_row(f), first_column(), softmax_[f], outputs_[f], stored);
    }
  }

 private:
  // The buffer of K or of V. A cache of another type has one more, for the converted tile.
  template <Type T, int Columns, int Size, int Offset>
  struct Buffers {
    static constexpr bool kConverts = T != kOutputType;
    static constexpr int kElement = kConverts ? bytes_of(T) : kBytes;
    static constexpr int kTile = kKeys * (Columns * kElement + kRowPadding);
    static constexpr int kEnd =
        Offset + kTile + kConverts * kKeys * (Columns * kBytes + kRowPadding);

    static INLINE char* fetched() { return shared_memory + Offset; }

    static INLINE void start(const Block& b, const View& view, int step, int first) {
      if (step >= b.item_.count) return;
      const Visit visit = b.item_.visit(step);
      const int batch = b.item_.tile.batch;
      const char* origin = view.row(batch, b.kv_head_, kPacked ? 0 : visit.key) + first * kElement;
      if constexpr (kPacked) {
        fetch<kKeys, Columns, Size>(fetched(), visit.keys, Size - first, [&](int within) {
          const int row = stored_row(b.a_, batch, visit.key + within);
          return row < 0 ? nullptr : origin + row * view.row_stride;
        });
      } else {
        fetch<kKeys, Columns, Size, kElement>(fetched(), visit.keys, Size - first, origin,
                                              view.row_stride);
      }
    }

    static INLINE const char* operands(const Block& b, const View& scales, int first) {
      char* tile = fetched() + kConverts * kTile;
      if constexpr (kConverts) {
        convert_tile<T, Columns>(fetched(), tile, Size - first,
                                 scales.row(0, b.kv_head_, 0) + first * scales.column_stride,
                                 scales.column_stride);
      }
      return tile + part() * kWarpKeys * (Columns * kBytes + kRowPadding);
    }
  };

  using Keys = Buffers<Type(kVariant.features.key_type), kSlice, kHeadSize, kRows * kKeyPitch>;
  using Values = Buffers<Type(kVariant.features.value_type), kChunk, kValueSize, Keys::kEnd>;
  static constexpr int kList = kVariant.tiling.shared_bytes - (kTerms ? kListBytes : 0);
  static_assert(sizeof(Item) <= kItemBytes && Values::kEnd + kItemBytes <= kList);

  static INLINE char* queries() { return shared_memory; }
  static INLINE int part() { return threadIdx.x / 32 % kParts; }
  static INLINE int first_row(int fragment) {
    return 16 * (threadIdx.x / 32 / kParts * kFragments + fragment);
  }
  static INLINE int first_column() { return blockIdx.x % kChunks * kChunk; }

  INLINE int stored(int within) const {
    return stored_row(a_, item_.tile.batch, item_.tile.row(a_.grid, within).query);
  }

  INLINE void fetch_queries(int first) const {
    fetch<kRows, kSlice, kHeadSize>(queries(), kRows, kHeadSize - first, [&](int within) {
      Row row = item_.tile.row(a_.grid, within);
      row.query = stored(within);
      return kPacked && row.query < 0 ? nullptr : row.in(a_.problem.query) + first * kBytes;
    });
  }

  // A head that is too large for shared memory passes through it in slices, Q's with K's.
  INLINE void fetch_slice(int step, int slice) const {
    if (kSlices > 1 && step < item_.count) fetch_queries(slice * kSlice);
    Keys::start(*this, a_.problem.key, step, slice * kSlice);
  }

  INLINE void fetch_values(int step) const {
    Values::start(*this, a_.problem.value, step, first_column());
  }

  INLINE void visit(int step) {
    await_and_start([&] {
      if (kPath != kDecode || step) fetch_values(step);
    });
    const int skipped = part() * kWarpKeys;
    Scores s[kFragments] = {};
    _Pragma("unroll 1") for (int slice = 0; slice < kSlices; ++slice) {
      if (slice) {
        __syncthreads();
        fetch_slice(step, slice);
        await_fetches();
      }
      multiply_keys(queries() + first_row(0) * kKeyPitch,
                    Keys::operands(*this, step_.key_scales, slice * kSlice), s);
    }
    await_and_start([&] { fetch_slice(step + 1, 0); });
    const Visit whole = item_.visit(step);
    Weights weights[kFragments];
    UNROLL for (int f = 0; f < kFragments; ++f) {
      Scorer scorer(a_, item_, first_row(f));
      scorer.prepare({whole.key + skipped, whole.keys - skipped, whole.plain});
      const Remainder rest = scorer.apply(s[f]);
      if constexpr (kGuesses) {
        softmax_[f].weigh(s[f], rest, kWarpKeys, outputs_[f], true, weights[f]);
      } else {
        softmax_[f].weigh(s[f], rest, outputs_[f]);
        scorer.zero(s[f]);
        as_operands(s[f], weights[f]);
      }
    }
    multiply_values(weights, Values::operands(*this, step_.value_scales, first_column()), outputs_);
  }

  // A row's maximum over all the parts of the keys. K's buffer is free by then.
  INLINE float maximum_of(int within, float own) const {
    if constexpr (kParts > 1) {
      float* maxima = reinterpret_cast<float*>(Keys::fetched()) + within * kParts;
      if (!quad_lane()) maxima[part()] = own;
      __syncthreads();
      UNROLL for (int i = 0; i < kParts; ++i)
        own = fmaxf(own, maxima[i]);
    }
    return own;
  }

  INLINE bool omission_is_proved() const {
    bool proved = true;
    UNROLL for (int f = 0; f < kFragments; ++f) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const int within = first_row(f) + quad() + 8 * r;
        float squares = kSlices == 1 ? 0 : INF;
        if (kSlices == 1 && item_.omission.needs_query_norm()) {
          const uint4* row = reinterpret_cast<const uint4*>(queries() + within * kKeyPitch);
          _Pragma("unroll 1") for (int at = quad_lane(); at < kSlice * kBytes / 16; at += 4) {
            squares += sum_of_squares(row[at]);
          }
        }
        const float scale = fabsf(item_.tile.row(a_.grid, within).scale(a_.problem));
        const bool has_output = item_.tile.row(a_.grid, within).real && stored(within) >= 0;
        proved &= item_.omission.is_negligible(scale * norm_of(sum_across<4>(squares)),
                                               maximum_of(within, softmax_[f].maximum[r])) ||
                  !has_output;
      }
    }
    return __syncthreads_and(proved);
  }

  const Arguments& a_;
  const DecodingStep& step_;
  Item& item_;  // in shared memory, to spare the registers
  int kv_head_;
  Softmax softmax_[kFragments];
  Outputs outputs_[kFragments] = {};
};

extern "C" __global__ __launch_bounds__(kThreads, kResident) void attend(
    const __grid_constant__ Arguments a, const __grid_constant__ DecodingStep step) {
  if constexpr (kLengths || kTerms) await_previous_kernel();  // or planning need not wait
  if constexpr (kSteps && kLengths) {
    const RowTile tile = row_tile_of(a, blockIdx.x / kChunks / a.grid.splits);
    prefetch_step(step, tile.batch, tile.unit);
  }
  Block(a, step).run();
}

}  // namespace fusion_pass::cuda
