// The vector exponential and hyperbolic tangent.
#pragma once

#include "cpu/vector.h"

namespace fusion_pass::cpu {
namespace {

// At and below this, exp() gives exactly 0, so a masked key never touches the output.
constexpr float kExpZero = -88.0296919f;  // -127 ln 2

// e^x for x <= 0, as 2^n times a minimax polynomial for 2^f with |f| <= 1/2. NaN stays NaN.
// The relative error is about 2e-7 if Precise and 1e-4 if not.
template <bool Precise = true>
INLINE Vec exp(Vec x) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves n + 127 in the low bits
  x = max(splat(kExpZero), x);
  const Vec shifted = x * kLog2E + kRounder;
  const Vec f = x * kLog2E - (shifted - kRounder);
  const Vec slope =
      Precise ? 0.693146978f + f * (0.240222421f +
                                    f * (0.0555073374f + f * (0.00967151318f + f * 0.00132647288f)))
              : 0.69328293f + f * (0.24221101f + f * 0.0550089512f);
  return (slope * f + 1.f) * Vec(Bits(shifted) << 23);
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
