// The vector exponential and hyperbolic tangent.
#pragma once

#include "cpu/vector.h"

namespace fusion_pass::cpu {
namespace {

// At and below this, exp() gives exactly 0, so a masked key never touches the output.
constexpr float kExpZero = -88.f;
constexpr float kLog2e = 1.44269504f;

// 2^f for |f| <= 1/2, by a minimax polynomial. The relative error is about 2e-7 if Precise and 1e-4
// if not. Each step is a long chain of latencies, so N vectors take it together.
template <bool Precise, int N>
INLINE void small_powers(const Vec (&f)[N], Vec (&result)[N]) {
  constexpr float kFine[] = {0.00132647288f, 0.00967151318f, 0.0555073374f,
                             0.240222421f,   0.693146978f,   1};
  constexpr float kCoarse[] = {0.0550089512f, 0.24221101f, 0.69328293f, 1};
  UNROLL for (int i = 0; i < N; ++i)
    result[i] = splat(Precise ? kFine[0] : kCoarse[0]);
  UNROLL for (int k = 1; k < (Precise ? 6 : 4); ++k) {
    UNROLL for (int i = 0; i < N; ++i)
      result[i] = in_order(result[i] * f[i] + (Precise ? kFine : kCoarse)[k]);
  }
}

// e^x for x <= 0, as 2^n times 2^f. NaN stays NaN.
template <bool Precise, int N>
INLINE void exp_each(Vec (&x)[N]) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves n + 127 in the low bits
  Vec power[N], f[N];
  UNROLL for (int i = 0; i < N; ++i)
    x[i] = max(splat(kExpZero), x[i]);
  UNROLL for (int i = 0; i < N; ++i)
    power[i] = x[i] * kLog2e + kRounder;
  UNROLL for (int i = 0; i < N; ++i)
    f[i] = x[i] * kLog2e - (power[i] - kRounder);
  small_powers<Precise>(f, x);
  UNROLL for (int i = 0; i < N; ++i)
    x[i] *= Vec(Bits(power[i]) << 23);
}

// 2^x for any finite x. Any other x may give NaN.
template <bool Precise, int N>
INLINE void exp2_each(Vec (&x)[N]) {
  Vec power[N], f[N];
  UNROLL for (int i = 0; i < N; ++i)
    f[i] = split_off_whole(x[i], power[i]);
  small_powers<Precise>(f, x);
  UNROLL for (int i = 0; i < N; ++i)
    x[i] = times_power_of_two(x[i], power[i]);
}

INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  exp_each<true>(one);
  return one[0];
}

INLINE Vec tanh(Vec x) {
  const Vec size = abs(x), e = exp(-2.f * size), y = x * x;
  const Vec far = Vec(Bits((1.f - e) / (1.f + e)) | (Bits(x) & 0x80000000u));
  // Near 0 the difference 1 - e cancels, so the Taylor series takes over.
  const Vec near = x + x * y * (-1.f / 3 + y * (2.f / 15 + y * (-17.f / 315 + y * (62.f / 2835))));
  return size < 0.3f ? near : far;
}

}  // namespace
}  // namespace fusion_pass::cpu
