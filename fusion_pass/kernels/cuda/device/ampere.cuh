// Attention for sm_80 and newer, and decoding on all of them. A block takes one item, and one chunk
// of V's features. V arrives during the first product, and the next K during the second.
#pragma once

#include "cuda/device/decoding.cuh"
#include "cuda/device/fetch.cuh"
#include "cuda/device/mma.cuh"
#include "cuda/device/output.cuh"

namespace fusion_pass::cuda {

constexpr int kSlices = (kHeadSize + kSlice - 1) / kSlice;
constexpr int kChunks = (kValueSize + kChunk - 1) / kChunk;
constexpr bool kSteps = kPath == kDecode && kAligned && !kPacked;

class Block {
 public:
  INLINE Block(const Arguments& a, const DecodingStep& step)
      : a_(a),
        step_(step),
        item_(plan_item(a, blockIdx.x / kChunks, kList, threadIdx.x < 32, kLikelyHidden)),
        kv_head_(item_.tile.kv_head(a.problem)) {
    if (kTerms) __syncthreads();
  }

  INLINE void run() {
    if (kPacked && !__syncthreads_or(stored(threadIdx.x % kRows) >= 0)) return;
    UNROLL for (int f = 0; f < kFragments; ++f)
      softmax_[f].start(a_, item_, first_row(f));
    if (kSlices == 1) fetch_queries(0);
    if (kSteps) asm volatile("cp.async.commit_group;" ::: "memory");
    if (kSteps && step_.key) write_new_rows(a_, step_, item_);
    for (bool is_first = true;; is_first = false) {
      fetch_slice(item_.visit(0), 0);
      if (kPath == kDecode) fetch_values(item_.visit(0));
      if (kSteps && is_first && step_.rotates_queries) {
        rotate_queries(a_, step_.rotation, item_.tile, queries(), kKeyPitch, [] {
          asm volatile("cp.async.wait_group 0;" ::: "memory");
          __syncthreads();
        });
      }
      for (int step = 0; step < item_.count; ++step) visit(step);
      if (!kTerms || !item_.omission.tiles || __syncthreads_and(omission_is_proved())) break;
      item_.first += item_.count;
      item_.count = item_.omission.tiles;
      item_.omission.tiles = 0;
    }
    UNROLL for (int f = 0; f < kFragments; ++f) {
      write_outputs(a_, item_, first_row(f), first_column(), softmax_[f], outputs_[f],
                    [&](int within) { return stored(within); });
    }
  }

 private:
  static constexpr int kList = (kRows + kKeys) * kKeyPitch + kKeys * kValuePitch;

  static INLINE char* queries() { return shared_memory; }
  static INLINE char* keys() { return queries() + kRows * kKeyPitch; }
  static INLINE char* values() { return keys() + kKeys * kKeyPitch; }
  static INLINE int first_row(int fragment) {
    return 16 * (threadIdx.x / 32 * kFragments + fragment);
  }
  static INLINE int first_column() { return blockIdx.x % kChunks * kChunk; }

  INLINE int stored(int within) const {
    return stored_row(a_, item_.tile.batch, item_.tile.row(a_.grid, within).query);
  }

  INLINE void fetch_queries(int first) const {
    fetch<kRows, kSlice>(queries(), kRows, kHeadSize - first, [&](int within) {
      Row row = item_.tile.row(a_.grid, within);
      row.query = stored(within);
      return kPacked && row.query < 0 ? nullptr : row.in(a_.problem.query) + first * kBytes;
    });
  }

  template <int Columns, Type T>
  INLINE void fetch_keys_of(const View& view, const View& scales, char* tile, Visit visit,
                            int first, int size) const {
    constexpr bool kConverts = T != kOutputType;
    const int batch = item_.tile.batch;
    const char* start = view.row(batch, kv_head_, kPacked ? 0 : visit.key) +
                        first * (kConverts ? bytes_of(T) : kBytes);
    if constexpr (kConverts) {
      fetch_converted<T, kKeys, Columns>(tile, visit.keys, size - first, start, view.row_stride,
                                         scales.row(0, kv_head_, 0) + first * scales.column_stride,
                                         scales.column_stride);
    } else {
      fetch<kKeys, Columns>(tile, visit.keys, size - first, [&](int within) {
        const int row = kPacked ? stored_row(a_, batch, visit.key + within) : within;
        return kPacked && row < 0 ? nullptr : start + row * view.row_stride;
      });
    }
  }

  // A head that is too large for shared memory passes through it in slices, Q's with K's.
  INLINE void fetch_slice(Visit visit, int slice) const {
    if constexpr (kSlices > 1) fetch_queries(slice * kSlice);
    fetch_keys_of<kSlice, Type(kVariant.features.key_type)>(
        a_.problem.key, step_.key_scales, keys(), visit, slice * kSlice, kHeadSize);
  }

  INLINE void fetch_values(Visit visit) const {
    fetch_keys_of<kChunk, Type(kVariant.features.value_type)>(
        a_.problem.value, step_.value_scales, values(), visit, first_column(), kValueSize);
  }

  INLINE void visit(int step) {
    const Visit own = item_.visit(step);
    await_and_start([&] {
      if (kPath != kDecode || step) fetch_values(own);
    });
    Scores s[kFragments] = {};
    _Pragma("unroll 1") for (int slice = 0; slice < kSlices; ++slice) {
      if (slice) {
        __syncthreads();
        fetch_slice(own, slice);
        await_fetches();
      }
      multiply_keys(queries() + first_row(0) * kKeyPitch, keys(), s);
    }
    await_and_start([&] {
      if (step + 1 < item_.count) fetch_slice(item_.visit(step + 1), 0);
    });
    UNROLL for (int f = 0; f < kFragments; ++f) {
      Scorer scorer(a_, item_, first_row(f));
      scorer.prepare(own);
      softmax_[f].weigh(s[f], scorer.apply(s[f]), outputs_[f]);
      scorer.zero(s[f]);
    }
    multiply_values(s, values(), outputs_);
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
                                               softmax_[f].maximum[r]) ||
                  !has_output;
      }
    }
    return proved;
  }

  const Arguments& a_;
  const DecodingStep& step_;
  Item item_;
  const int kv_head_;
  Softmax softmax_[kFragments];
  Outputs outputs_[kFragments] = {};
};

extern "C" __global__ __launch_bounds__(kThreads) void attend(
    const __grid_constant__ Arguments a, const __grid_constant__ DecodingStep step) {
  await_previous_kernel();
  if (a.grid.splits > 1) let_next_kernel_start();
  if constexpr (kSteps) {
    const RowTile tile = row_tile_of(a, blockIdx.x / kChunks / a.grid.splits);
    prefetch_step(step, tile.batch, tile.unit);
  }
  Block(a, step).run();
}

}  // namespace fusion_pass::cuda
