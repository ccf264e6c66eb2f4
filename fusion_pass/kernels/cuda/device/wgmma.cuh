// A warpgroup's two products. They run in the background until they are awaited.
// An instruction names each of its accumulators, so the generated prelude spells the two out.
#pragma once

#include "cuda/device/softmax.cuh"

namespace fusion_pass::cuda {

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

// Waits until only the last `Running` products may be unfinished.
template <int Running, typename Result>
INLINE void await_product(Result& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
  pin(result);
}

// 8-bit products are added to the bits of kIntegerBase. The 256 of the widest head stay under 2^22,
// so their sum is a float with no conversion. Any other product ignores the old values, but its
// operands do not tell the compiler that.
INLINE void clear_scores(Scores& s) {
  UNROLL for (float& score : s) {
    if constexpr (kQuantised) {
      score = kIntegerBase;
    } else {
      asm volatile("" : "=f"(score));
    }
  }
  if (kQuantised) pin(s);
}

// `queries` is the warpgroup's first row.
INLINE void start_scores(const char* queries, const char* keys, Scores& s) {
  const Descriptor q(queries, 16), k(keys, 16);
  open_products();
  UNROLL for (int column = 0; column < kKeyColumns; column += 16) {
    const int panel = column / kPanel, byte = column % kPanel * 2;
    wgmma_scores(s, q.at(panel * kRows * 128 + byte), k.at(panel * kKeys * 128 + byte),
                 kQuantised || column);
  }
  close_products();
}

INLINE void start_outputs(Word (&weights)[kKeys / 4], const char* values, bool adds, Outputs& o) {
  const Descriptor v(values, kKeys * 128);
  pin(weights), pin(o);
  open_products();
  UNROLL for (int key = 0; key < kKeys; key += 16)
    wgmma_outputs(o, weights + key / 4, v.at(key * 128), adds || key);
  close_products();
}

}  // namespace fusion_pass::cuda
