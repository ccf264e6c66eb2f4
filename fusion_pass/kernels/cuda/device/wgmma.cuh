// A warpgroup's two products. They run in the background until they are awaited.
// An instruction names each of its accumulators, so the generated prelude spells them out.
#pragma once

#include "cuda/device/softmax.cuh"

namespace fusion_pass::cuda {

using Weights = Word[kKeys / 4];

// A matrix in swizzled panels: groups of 8 rows are 1024 bytes apart.
struct Descriptor {
  Word low;

  INLINE Descriptor(const char* start, int panel_bytes)
      : low(shared_address(start) / 16 | panel_bytes / 16 << 16) {}

  INLINE unsigned long long at(int byte) const {
    constexpr unsigned long long kSwizzle128 = 1ull << 62, kRowGroups = (1024ull / 16) << 32;
    return kSwizzle128 | kRowGroups | (low + byte / 16);
  }
};

// Keeps the compiler from moving a use of the registers across this point.
template <int N>
INLINE void pin(float (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i)
    asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
INLINE void pin(Word (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i)
    asm volatile("" : "+r"(registers[i])::"memory");
}

INLINE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only what the last `Running` calls of close_products closed may be unfinished.
template <int Running, typename Result>
INLINE void await_product(Result& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
  pin(result);
}

// 8-bit products are added to the bits of kIntegerBase. The 256 of the widest head stay under 2^22,
// so their sum is a float with no conversion. To set each accumulator would take an instruction, so
// the tensor cores do it: a row of this matrix, taken twice, has that base as its square.
struct alignas(128) RootOfBase {
  uint4 rows[8];

  INLINE void initialise() {
    static_assert(2 * (2048 * 2048 + 2 * 1024 * 1024) == kIntegerBase);
    UNROLL for (uint4& row : rows)
      row = {pack<kOperandType>(2048, 0), pack<kOperandType>(1024, 1024), 0, 0};
  }

  // Between open_products and close_products.
  INLINE void start_square(Scores& s) const {
    const Word repeated = shared_address(rows) / 16;  // a descriptor whose strides are 0
    wgmma_scores(s, repeated, repeated, false);
  }
};

// A first product ignores the old values, but its operands do not tell the compiler that.
INLINE void forget(Scores& s) {
  UNROLL for (float& score : s)
    asm volatile("" : "=f"(score));
}

// `queries` is the warpgroup's first row.
INLINE void start_scores(const char* queries, const char* keys, Scores& s) {
  const Descriptor q(queries, 16), k(keys, 16);
  open_products();
  UNROLL for (int column = 0; column < kKeyColumns; column += 16) {
    const int panel = column / kPanel, byte = column % kPanel * 2;
    const auto left = q.at(panel * kRows * 128 + byte), right = k.at(panel * kKeys * 128 + byte);
    kQuantised ? wgmma_integers(s, left, right, true) : wgmma_scores(s, left, right, column);
  }
  close_products();
}

// Part of a product with V, between open_products and close_products.
template <int FirstKey, int EndKey>
INLINE void add_values(Weights& weights, const char* values, bool adds, Outputs& o) {
  const Descriptor v(values, kKeys * 128);
  UNROLL for (int key = FirstKey; key < EndKey; key += 16)
    wgmma_outputs(o, weights + key / 4, v.at(key * 128), adds || key);
}

}  // namespace fusion_pass::cuda
