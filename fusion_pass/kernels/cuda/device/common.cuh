// Numbers, warps and shared memory. NVRTC has no headers, so what they would bring is PTX here.
// The generated prelude defines kVariant.
#pragma once

#include "cuda/arguments.h"
#include "prelude.cuh"

#define INLINE __forceinline__
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define INF __int_as_float(0x7f800000)

namespace fusion_pass::cuda {

using Word = unsigned;

constexpr Word kWarp = 0xffffffff;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kIntegerBase = 0x1.8p23f;  // within 2^22 of it, a float's last bit counts 1

constexpr int kOperands = kVariant.features.operands, kBytes = operand_bytes(kOperands);
constexpr int kHeadSize = kVariant.features.head_size, kValueSize = kVariant.features.value_size;
constexpr int kTerms = kVariant.features.term_count, kPath = kVariant.tiling.path;
constexpr int kThreads = kVariant.tiling.threads;
constexpr int kRows = kVariant.tiling.rows, kKeys = kVariant.tiling.keys;
constexpr int kSlice = kVariant.tiling.slice, kChunk = kVariant.tiling.chunk;
// In decoding there are few rows, so the warps share out a tile's keys too.
constexpr int kParts = kPath == kDecode ? kThreads / (2 * kRows) : 1, kWarpKeys = kKeys / kParts;
constexpr int kStages = kVariant.tiling.stages, kResident = kVariant.tiling.resident;
constexpr bool kAligned = kVariant.features.aligned, kSoftcap = kVariant.features.softcap;
constexpr bool kLengths = kVariant.features.lengths, kQuantised = kVariant.features.quantised;
constexpr int kKeyColumns = kQuantised ? kSlice / 2 : kSlice;  // of 16 bits, on Hopper
constexpr bool kPacked = any_term(kVariant.features, [](TermFeatures f) { return f.slots; });
constexpr bool kExact = kOperands == kSplitTf32;
constexpr Type kOutputType = static_cast<Type>(kVariant.features.output_type);
constexpr Type kOperandType = kOperands == kHalf     ? Type::f16
                              : kOperands == kBfloat ? Type::bf16
                                                     : Type::f32;

template <int N>
struct Int {
  static constexpr int value = N;
};

// Calls body(Int<t>) for each term t.
template <int First = 0, typename Body>
INLINE void for_terms(Body body) {
  if constexpr (First < kTerms) {
    body(Int<First>{});
    for_terms<First + 1>(body);
  }
}

#define FEATURES_OF(term) kVariant.features.terms[decltype(term)::value]

INLINE int lane() { return threadIdx.x % 32; }

// A fragment of a product gives each quad of lanes two rows, and each lane pairs of columns.
INLINE int quad() { return lane() / 4; }
INLINE int quad_lane() { return threadIdx.x % 4; }

// Tells the compiler that a number is the same in every lane.
INLINE int uniform(int value) { return __shfl_sync(kWarp, value, 0); }

template <int Lanes, typename T, typename Combine>
INLINE T across(T value, Combine combine) {
  UNROLL for (int step = 1; step < Lanes; step *= 2) {
    value = combine(value, __shfl_xor_sync(kWarp, value, step));
  }
  return value;
}

template <int Lanes = 32>
INLINE float max_across(float value) {
  return across<Lanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

template <int Lanes = 32>
INLINE float sum_across(float value) {
  return across<Lanes>(value, [](float a, float b) { return a + b; });
}

// Of four words, word w of lane l becomes word l of lane w, within each quad.
INLINE void transpose_in_quad(Word* words) {
  UNROLL for (int step = 1; step <= 2; ++step) {
    const bool upper = quad_lane() & step;
    UNROLL for (int low = 0; low < 4; ++low) {
      if (low & step) continue;
      Word &a = words[low], &b = words[low + step];
      const Word got = __shfl_xor_sync(kWarp, upper ? a : b, step);
      a = upper ? got : a, b = upper ? b : got;
    }
  }
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <Type T>
INLINE float widen(unsigned short bits) {
  if constexpr (T == Type::bf16) return __uint_as_float(Word{bits} << 16);
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

template <Type T>
INLINE Word pack(float low, float high) {
  Word pair;
  if constexpr (T == Type::bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <Type T>
INLINE float load(const char* row, int index = 0) {
  if constexpr (T == Type::f32) {
    return __ldg(reinterpret_cast<const float*>(row) + index);
  } else if constexpr (T == Type::boolean) {
    return __ldg(row + index) ? 1 : 0;
  } else if constexpr (T == Type::i64) {  // a slot, as a mask
    return __ldg(reinterpret_cast<const Index*>(row) + index) >= 0 ? 1 : 0;
  } else {
    return widen<T>(__ldg(reinterpret_cast<const unsigned short*>(row) + index));
  }
}

template <Type T>
INLINE void store(char* row, int index, float x) {
  if constexpr (T == Type::f32) {
    reinterpret_cast<float*>(row)[index] = x;
  } else {
    reinterpret_cast<unsigned short*>(row)[index] = pack<T>(x, 0);
  }
}

// N elements of any type, which lie on a multiple of their size or of 16 bytes.
template <Type T, int N>
struct Piece {
  static constexpr int kWords = N * bytes_of(T) / 4;
  Word words[kWords] = {};

  INLINE void read(const char* from) {
    if constexpr (kWords == 1) {
      words[0] = *reinterpret_cast<const Word*>(from);
    } else if constexpr (kWords == 2) {
      const uint2 x = *reinterpret_cast<const uint2*>(from);
      words[0] = x.x, words[1] = x.y;
    } else {
      UNROLL for (int i = 0; i < kWords; i += 4) {
        const uint4 x = *reinterpret_cast<const uint4*>(from + 4 * i);
        words[i] = x.x, words[i + 1] = x.y, words[i + 2] = x.z, words[i + 3] = x.w;
      }
    }
  }

  INLINE float operator[](int i) const {
    if constexpr (T == Type::f32) {
      return __uint_as_float(words[i]);
    } else if constexpr (T == Type::i8) {  // as the last bits of a float, which beats a conversion
      const Word bits = __byte_perm(words[i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4);
      return __uint_as_float(bits) - (0x1p23f + 128);
    } else {
      return widen<T>(words[i / 2] >> 16 * (i % 2));
    }
  }
};

// Of the operands in 16 bytes.
INLINE float sum_of_squares(uint4 bits) {
  const Word words[] = {bits.x, bits.y, bits.z, bits.w};
  float sum = 0;
  UNROLL for (const Word word : words) {
    if constexpr (kBytes == 4) {
      sum += __uint_as_float(word) * __uint_as_float(word);
    } else {
      const float low = widen<kOperandType>(word), high = widen<kOperandType>(word >> 16);
      sum = fmaf(high, high, fmaf(low, low, sum));
    }
  }
  return sum;
}

extern __shared__ __align__(1024) char shared_memory[];

INLINE Word shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// From sm_90 on, a kernel is launched before the one ahead of it has quite ended, so it must wait
// before it touches global memory.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace fusion_pass::cuda
