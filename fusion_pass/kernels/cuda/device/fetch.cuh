// Brings tiles into shared memory for mma.sync.
#pragma once

#include "cuda/device/common.cuh"

namespace fusion_pass::cuda {

// Starts to copy a tile, with zeros past `rows` and `columns`. row_at(r) is a row's address,
// or null for a packed token that is absent.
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
    const char* from = row_at(row);
    const bool real = row < rows && byte < columns * kBytes && (!kPacked || from);
    from += byte;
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

// The same from a cache of another type, whose rows are `pitch` bytes apart. An int8 one has
// scales.
template <Type T, int Rows, int Columns>
INLINE void fetch_converted(char* tile, int rows, int columns, const char* start, Index pitch,
                            const char* scales, Index scale_pitch) {
  constexpr int kPitch = Columns * kBytes + kRowPadding, kCount = 16 / kBytes;
  // A thread keeps to one column, and asks for 64 registers' worth of it at once.
  constexpr int kLanes = Columns <= 4 * kCount ? 4 : Columns <= 8 * kCount ? 8 : 16;
  constexpr int kStep = kThreads / kLanes, kRounds = ceil_div(Rows, kStep);
  constexpr int kMost = 64 / Piece<T, kCount>::kWords, kAtOnce = kRounds < kMost ? kRounds : kMost;
  _Pragma("unroll 1") for (int column = threadIdx.x % kLanes * kCount; column < Columns;
                           column += kLanes * kCount) {
    float factors[kCount];
    UNROLL for (int c = 0; c < kCount; ++c) {
      factors[c] =
          T == Type::i8 ? load<Type::f32>(scales + min(column + c, columns - 1) * scale_pitch) : 1;
    }
    _Pragma("unroll 1") for (int first = threadIdx.x / kLanes; first < Rows;
                             first += kAtOnce * kStep) {
      Piece<T, kCount> pieces[kAtOnce];
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const int row = first + i * kStep;
        if (row < rows && column < columns)
          pieces[i].read(start + row * pitch + column * bytes_of(T));
      }
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const auto word = [&](int w) {
          const auto x = [&](int c) { return pieces[i][c] * factors[c]; };
          return kBytes == 4 ? __float_as_uint(x(w))
                             : pack<kOperandType>(x(2 * w % kCount), x((2 * w + 1) % kCount));
        };
        *reinterpret_cast<uint4*>(tile + (first + i * kStep) * kPitch + column * kBytes) = {
            word(0), word(1), word(2), word(3)};
      }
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

}  // namespace fusion_pass::cuda
