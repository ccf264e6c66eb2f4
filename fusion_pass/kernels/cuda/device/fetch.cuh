// Brings tiles into shared memory for mma.sync.
#pragma once

#include "cuda/device/common.cuh"

namespace fusion_pass::cuda {

// It takes no cache policy: many releases of ptxas turn one into an illegal instruction.
template <int Bytes>
INLINE void start_copy(char* to, const char* from, bool real) {
  const Word address = shared_address(to), size = real ? Bytes : 0;
  if constexpr (Bytes < 16) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from),
                 "r"(size), "n"(Bytes));
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(size));
  }
}

// Starts to copy a tile of a matrix that is `Size` wide, with zeros past `rows` and `columns`.
// row_at(r) is a row's address, or null for a packed token that is absent.
template <int Rows, int Columns, int Size, int Bytes = kBytes, typename RowAt>
INLINE void fetch(char* tile, int rows, int columns, RowAt row_at) {
  constexpr int kPitch = Columns * Bytes + kRowPadding, kRowBytes = Size * Bytes;
  constexpr int kPiece = !kAligned ? Bytes : kRowBytes % 16 == 0 ? 16 : kRowBytes % 8 == 0 ? 8 : 4;
  constexpr int kPieces = Columns * Bytes / kPiece;
  constexpr bool kIsRare = kAligned && !kPacked && Size % Columns == 0 && kThreads % kPieces == 0;
  constexpr int kUnroll = kAligned && kThreads % kPieces == 0 && !kIsRare ? 32 : 4;
#pragma unroll kUnroll
  for (int base = 0; base < Rows * kPieces; base += kThreads) {
    // Written so that a lane's column is plainly the same in every round, where it is.
    const int rest = base % kPieces + threadIdx.x;
    const int row = base / kPieces + rest / kPieces, byte = rest % kPieces * kPiece;
    if (Rows * kPieces % kThreads && row >= Rows) break;
    const char* from = row_at(row);
    const bool real = row < rows && byte < columns * Bytes && (!kPacked || from);
    from += byte;
    char* to = tile + row * kPitch + byte;
    if constexpr (kAligned) {
      start_copy<kPiece>(to, from, real);
    } else if constexpr (Bytes == 2) {
      *reinterpret_cast<short*>(to) = real ? __ldg(reinterpret_cast<const short*>(from)) : 0;
    } else {
      *reinterpret_cast<int*>(to) = real ? __ldg(reinterpret_cast<const int*>(from)) : 0;
    }
  }
}

// The same for rows that are `pitch` bytes apart. Most tiles are whole, and need no tests.
template <int Rows, int Columns, int Size, int Bytes>
INLINE void fetch(char* tile, int rows, int columns, const char* from, Index pitch) {
  constexpr int kPieces = Columns * Bytes / 16, kStep = ceil_div(kThreads, kPieces);
  if constexpr (kAligned && Size % Columns == 0 && kThreads % kPieces == 0 && Rows % kStep == 0) {
    if (rows >= Rows) {
      constexpr int kPitch = Columns * Bytes + kRowPadding;
      const int first = threadIdx.x / kPieces, byte = threadIdx.x % kPieces * 16;
      from += first * pitch + byte, tile += first * kPitch + byte;
      UNROLL for (int row = 0; row < Rows; row += kStep, from += kStep * pitch)
        start_copy<16>(tile + row * kPitch, from, true);
      return;
    }
  }
  fetch<Rows, Columns, Size, Bytes>(tile, rows, columns,
                                    [&](int row) { return from + row * pitch; });
}

// Turns a fetched tile of a cache into operands. An int8 one has a scale for each of `columns`.
template <Type T, int Columns>
INLINE void convert_tile(const char* from, char* to, int columns, const char* scales,
                         int scale_pitch) {
  constexpr int kFromPitch = Columns * bytes_of(T) + kRowPadding;
  constexpr int kToPitch = Columns * kBytes + kRowPadding, kCount = 16 / kBytes;
  constexpr int kLanes = Columns <= 8 * kCount ? 8 : 16;  // so that a thread keeps to its scales
  _Pragma("unroll 1") for (int column = threadIdx.x % kLanes * kCount; column < Columns;
                           column += kLanes * kCount) {
    float factors[kCount];
    UNROLL for (int c = 0; c < kCount; ++c)
      factors[c] =
          T == Type::i8 ? load<Type::f32>(scales + min(column + c, columns - 1) * scale_pitch) : 1;
    Piece<T, kCount> pieces[kKeys * kLanes / kThreads];
    int row = threadIdx.x / kLanes;
    UNROLL for (auto& piece : pieces) {
      piece.read(from + row * kFromPitch + column * bytes_of(T));
      row += kThreads / kLanes;
    }
    row = threadIdx.x / kLanes;
    UNROLL for (const auto& piece : pieces) {
      const auto x = [&](int c) { return piece[c % kCount] * factors[c % kCount]; };
      const auto word = [&](int w) {
        return kBytes == 4 ? __float_as_uint(x(w)) : pack<kOperandType>(x(2 * w), x(2 * w + 1));
      };
      *reinterpret_cast<uint4*>(to + row * kToPitch + column * kBytes) = {word(0), word(1), word(2),
                                                                          word(3)};
      row += kThreads / kLanes;
    }
  }
  __syncthreads();
}

INLINE void await_fetches() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

INLINE void close_fetch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only the last `Running` of the closed fetches may be unfinished.
template <int Running>
INLINE void await_closed_fetches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Running) : "memory");
  __syncthreads();
}

// Waits for the oldest fetch, and starts one into the buffer that the block has just finished with.
// Decoding does little but wait, so there the new one starts first, at the cost of a barrier.
template <typename Fetch>
INLINE void await_and_start(Fetch fetch_next) {
  if constexpr (kPath == kDecode) {
    __syncthreads();
    fetch_next();
    close_fetch();
    await_closed_fetches<1>();
  } else {
    await_fetches();
    fetch_next();
  }
}

}  // namespace fusion_pass::cuda
