// A warp's two products on mma.sync, with their operands in padded rows of shared memory.
#pragma once

#include "cuda/device/softmax.cuh"

namespace fusion_pass::cuda {

constexpr int kFragments = kRows * kParts / (kThreads / 32) / 16;  // of 16 rows, in each warp
constexpr int kKeyPitch = kSlice * kBytes + kRowPadding,
              kValuePitch = kChunk * kBytes + kRowPadding;

INLINE Word to_tf32(float x) {
  Word rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

// Four registers of one side of a product: a left operand, or two right ones.
struct Operand {
  Word high[4], low[4];

  Operand() = default;
  INLINE Operand(const Word (&words)[4]) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const float x = __uint_as_float(words[i]);
      high[i] = kBytes == 2 ? words[i] : to_tf32(x);
      if constexpr (kExact) low[i] = to_tf32(x - __uint_as_float(high[i]));
    }
  }
};

template <bool Transposed = false>
INLINE Operand load_matrices(const char* row) {
  Word w[4];
#define LDMATRIX(suffix)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])                      \
               : "r"(shared_address(row)))
  if constexpr (Transposed) {
    LDMATRIX(".trans.shared");
  } else {
    LDMATRIX(".shared");
  }
  return w;
}

INLINE void mma(float* d, const Word* a, const Word* b) {
#define MMA(shape, type)                                                     \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kOperands == kHalf) {
    MMA("m16n8k16", "f16");
  } else if constexpr (kOperands == kBfloat) {
    MMA("m16n8k16", "bf16");
  } else {
    MMA("m16n8k8", "tf32");
  }
}

// Adds to 16 rows by 16 columns.
INLINE void multiply(float* d, const Operand& a, const Operand& b) {
  UNROLL for (int half = 0; half < 2; ++half) {
    if constexpr (kExact) {
      // The tensor cores' own additions truncate, which would add up over a long row.
      float part[4] = {};
      mma(part, a.low, b.high + 2 * half);
      mma(part, a.high, b.low + 2 * half);
      mma(part, a.high, b.high + 2 * half);
      UNROLL for (int i = 0; i < 4; ++i)
        d[4 * half + i] += part[i];
    } else {
      mma(d + 4 * half, a.high, b.high + 2 * half);
    }
  }
}

// `queries` is the warp's first row.
INLINE void multiply_keys(const char* queries, const char* keys, Scores (&s)[kFragments]) {
  queries += lane() % 16 * kKeyPitch + lane() / 16 * 16;
  keys += (lane() % 8 + lane() / 16 * 8) * kKeyPitch + lane() / 8 % 2 * 16;
  constexpr int kUnroll = kExact ? 2 : 8;
#pragma unroll kUnroll
  for (int byte = 0; byte < kSlice * kBytes; byte += 32) {
    Operand q[kFragments];
    UNROLL for (int f = 0; f < kFragments; ++f) {
      q[f] = load_matrices(queries + 16 * f * kKeyPitch + byte);
    }
    UNROLL for (int key = 0; key < kWarpKeys; key += 16) {
      const Operand k = load_matrices(keys + key * kKeyPitch + byte);
      UNROLL for (int f = 0; f < kFragments; ++f)
        multiply(s[f] + key / 2, q[f], k);
    }
  }
}

using Weights = Word[kWarpKeys * kBytes / 8];  // as the left operands of the second product

// A lane's weights are for keys 2t and 2t + 1, where TF32 wants t and t + 4. The order of a sum is
// free, so V's rows are read in the weights' order.
INLINE void as_operands(const Scores& s, Weights& weights) {
  UNROLL for (int i = 0; i < kWarpKeys * kBytes / 8; ++i) {
    if constexpr (kBytes == 2) {
      weights[i] = pack<kOperandType>(s[2 * i], s[2 * i + 1]);
    } else {
      weights[i] = __float_as_uint(s[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
    }
  }
}

INLINE void multiply_values(const Weights (&all)[kFragments], const char* values,
                            Outputs (&o)[kFragments]) {
  constexpr int kStep = 32 / kBytes;
  values += kBytes == 2 ? lane() % 16 * kValuePitch + lane() / 16 * 16
                        : 2 * quad_lane() * kValuePitch + 4 * quad();
  UNROLL for (int key = 0; key < kWarpKeys; key += kStep) {
    Operand weights[kFragments];
    UNROLL for (int f = 0; f < kFragments; ++f) {
      const Word* own = all[f] + key / kStep * 4;
      weights[f] = Operand({own[0], own[1], own[2], own[3]});
    }
    UNROLL for (int column = 0; column < kChunk; column += 16) {
      const char* at = values + key * kValuePitch + column * kBytes;
      const auto word = [&](int byte) { return *reinterpret_cast<const Word*>(at + byte); };
      const Operand v =
          kBytes == 2 ? load_matrices<true>(at)
                      : Operand({word(0), word(kValuePitch), word(32), word(kValuePitch + 32)});
      UNROLL for (int f = 0; f < kFragments; ++f)
        multiply(o[f] + column / 2, weights[f], v);
    }
  }
}

}  // namespace fusion_pass::cuda
