// Attention for sm_80 and newer, and decoding on all of them. A block takes one item, and one chunk
// of V's features. V arrives during the first product, and the next K during the second.
#pragma once

#include "cuda/device/mma.cuh"
#include "cuda/device/output.cuh"

namespace fusion_pass::cuda {

constexpr int kSlices = (kHeadSize + kSlice - 1) / kSlice;
constexpr int kChunks = (kValueSize + kChunk - 1) / kChunk;

// Starts to copy a tile, with zeros past `rows` and `columns`. row_at(r) is a row's address.
template <int Rows, int Columns, typename RowAt>
INLINE void fetch(char* tile, int rows, int columns, RowAt row_at) {
  constexpr int kPitch = Columns * kBytes + kRowPadding;
  constexpr int kPiece = kAligned ? 16 : kBytes, kPieces = Columns * kBytes / kPiece;
  constexpr int kUnroll = kAligned && kThreads % kPieces == 0 ? 32 : 4;
#pragma unroll kUnroll
  for (int base = 0; base < Rows * kPieces; base += kThreads) {
    // Written so that a lane's column is plainly the same in every round, where it is.
    const int rest = base % kPieces + threadIdx.x;
    const int row = base / kPieces + rest / kPieces, byte = rest % kPieces * kPiece;
    if (Rows * kPieces % kThreads && row >= Rows) break;
    const bool real = row < rows && byte < columns * kBytes;
    const char* from = row_at(row) + byte;
    char* to = tile + row * kPitch + byte;
    if constexpr (kAligned) {
      asm volatile(
          "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
          "l"(from), "r"(real ? 16 : 0));
    } else if constexpr (kBytes == 2) {
      *reinterpret_cast<short*>(to) = real ? __ldg(reinterpret_cast<const short*>(from)) : 0;
    } else {
      *reinterpret_cast<int*>(to) = real ? __ldg(reinterpret_cast<const int*>(from)) : 0;
    }
  }
}

INLINE void await_fetches() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Waits for the last fetch, and starts one into the tile that the block has just finished with.
// Decoding does little but wait, so there the two overlap, at the cost of a barrier.
template <typename Fetch>
INLINE void await_and_start(Fetch fetch_next) {
  if constexpr (kPath == kDecode) {
    asm volatile("cp.async.commit_group;" ::: "memory");
    __syncthreads();
    fetch_next();
    asm volatile("cp.async.commit_group;\ncp.async.wait_group 1;" ::: "memory");
    __syncthreads();
  } else {
    await_fetches();
    fetch_next();
  }
}

class Block {
 public:
  INLINE Block(const Arguments& a)
      : a_(a), item_(plan_item(a, blockIdx.x / kChunks)), kv_head_(item_.tile.kv_head(a.problem)) {}

  INLINE void run() {
    UNROLL for (int f = 0; f < kFragments; ++f)
      softmax_[f].start(a_, item_, first_row(f));
    if (kSlices == 1) fetch_queries(0);
    for (;;) {
      fetch_slice(item_.key_tile(a_.grid, 0), 0);
      for (int step = 0; step < item_.count; ++step) visit(step);
      if (!kTerms || !item_.omission.tiles || __syncthreads_and(omission_is_proved())) break;
      item_.first += item_.count;
      item_.count = item_.omission.tiles;
      item_.omission.tiles = 0;
    }
    UNROLL for (int f = 0; f < kFragments; ++f) {
      write_outputs(a_, item_, first_row(f), first_column(), softmax_[f], outputs_[f]);
    }
  }

 private:
  static INLINE char* queries() { return shared_memory; }
  static INLINE char* keys() { return queries() + kRows * kKeyPitch; }
  static INLINE char* values() { return keys() + kKeys * kKeyPitch; }
  static INLINE int first_row(int fragment) {
    return 16 * (threadIdx.x / 32 * kFragments + fragment);
  }
  static INLINE int first_column() { return blockIdx.x % kChunks * kChunk; }

  INLINE void fetch_queries(int first) const {
    fetch<kRows, kSlice>(queries(), kRows, kHeadSize - first, [&](int row) {
      return item_.tile.row(a_.grid, row).in(a_.problem.query) + first * kBytes;
    });
  }

  template <int Columns>
  INLINE void fetch_keys_of(const View& view, char* tile, int key_tile, int first, int size) const {
    const char* start = view.row(item_.tile.batch, kv_head_, key_tile * kKeys) + first * kBytes;
    fetch<kKeys, Columns>(tile, int(a_.problem.keys) - key_tile * kKeys, size - first,
                          [&](int row) { return start + row * view.row_stride; });
  }

  // A head that is too large for shared memory passes through it in slices, Q's with K's.
  INLINE void fetch_slice(int key_tile, int slice) const {
    if constexpr (kSlices > 1) fetch_queries(slice * kSlice);
    fetch_keys_of<kSlice>(a_.problem.key, keys(), key_tile, slice * kSlice, kHeadSize);
  }

  INLINE void visit(int step) {
    const int key_tile = item_.key_tile(a_.grid, step);
    await_and_start([&] {
      fetch_keys_of<kChunk>(a_.problem.value, values(), key_tile, first_column(), kValueSize);
    });
    Scores s[kFragments] = {};
    _Pragma("unroll 1") for (int slice = 0; slice < kSlices; ++slice) {
      if (slice) {
        __syncthreads();
        fetch_slice(key_tile, slice);
        await_fetches();
      }
      multiply_keys(queries() + first_row(0) * kKeyPitch, keys(), s);
    }
    await_and_start([&] {
      if (step + 1 < item_.count) fetch_slice(item_.key_tile(a_.grid, step + 1), 0);
    });
    UNROLL for (int f = 0; f < kFragments; ++f) {
      Scorer scorer(a_, item_, first_row(f));
      scorer.prepare(item_.visit(a_.grid, step));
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
        proved &= item_.omission.is_negligible(scale * norm_of(sum_across<4>(squares)),
                                               softmax_[f].maximum[r]);
      }
    }
    return proved;
  }

  const Arguments& a_;
  Item item_;
  const int kv_head_;
  Softmax softmax_[kFragments];
  Outputs outputs_[kFragments] = {};
};

extern "C" __global__ __launch_bounds__(kThreads) void attend(const __grid_constant__ Arguments a) {
  await_previous_kernel();
  if (a.grid.splits > 1) let_next_kernel_start();
  Block(a).run();
}

}  // namespace fusion_pass::cuda
