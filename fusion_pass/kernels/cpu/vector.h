// The thin vector layer: the only file that knows which instruction set it is built for.
//
// Everything that kernel.cpp includes has internal linkage. Otherwise the linker could hand one
// build's copy of an inline function to another build, on a CPU that lacks its instructions.
#pragma once

#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "problem.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace fusion_pass::cpu {
namespace {

// The emulated build has AVX-512's shapes and bf16 pairs, so that tests reach them on any CPU.
#if defined(__AVX512F__) || defined(EMULATE_512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

#if defined(__AVX512BF16__) || defined(EMULATE_512)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

// VNNI is written in assembly and chosen at run time, which saves two more builds.
#if defined(__AVX512F__) || (defined(__AVX2__) && defined(ASSEMBLES_AVX_VNNI)) || \
    defined(EMULATE_512)
constexpr bool kHasBytes = true;
#else
constexpr bool kHasBytes = false;
#endif

constexpr int kMicroRows = 6;
constexpr int kStripVectors = kRegisters / 8;  // with 6 rows, 3/4 of the registers accumulate
constexpr int kStripLanes = kStripVectors * kLanes;

constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
using SignedBytes = std::int8_t __attribute__((vector_size(kLanes)));

template <typename T>
constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
constexpr T larger(T a, T b) {
  return a < b ? b : a;
}
constexpr Index round_up(Index n, Index step) { return (n + step - 1) / step * step; }

template <typename T = Vec>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Vec splat(float x) { return x - Vec{}; }

// Gives `b` if either is NaN.
INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#elif defined(__SSE2__) && !defined(EMULATE_512)
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

// Stops the compiler from finishing one chain of operations before it starts the next.
INLINE Vec in_order(Vec x) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  std::int32_t all = 0;
  for (int i = 0; i < kLanes; ++i) all |= mask[i];
  return all;
#endif
}

// Each 32-bit lane holds two bf16 numbers; adds both products to `sum`.
INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#else
  return sum + Vec(Bits(a) & 0xffff0000u) * Vec(Bits(b) & 0xffff0000u) +
         Vec(Bits(a) << 16) * Vec(Bits(b) << 16);
#endif
}

INLINE Vec add_pair(Vec sum, Vec pair) { return dot_pairs(sum, pair, Vec(Bits{} + 0x3f803f80u)); }

// Each lane of `a` and `b` holds two 16-bit integers; adds both products to `sum`.
INLINE Ints dot_words(Ints sum, Ints a, Ints b) {
#if defined(__AVX2__)
  Ints products;  // with intrinsics, the compiler copies every sum
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(a), "v"(b));
#elif defined(__SSE2__) && !defined(EMULATE_512)
  sum += Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto low = [](Ints x) { return Ints(Bits(x) << 16) >> 16; };
  sum = Ints(Bits(sum) + Bits(low(a) * low(b)) + Bits((a >> 16) * (b >> 16)));
#endif
  return sum;
}

#if defined(__AVX512F__)
#define VNNI(name, sum, a, b) asm(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__AVX2__) && defined(ASSEMBLES_AVX_VNNI)
#define VNNI(name, sum, a, b) asm("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

// The same in one instruction.
INLINE Ints dot_words_at_once(Ints sum, Ints a, Ints b) {
#if defined(VNNI)
  VNNI("vpdpwssd", sum, a, b);
  return sum;
#else
  return dot_words(sum, a, b);
#endif
}

// Each lane holds four bytes, unsigned in `a` and signed in `b`; adds all four products to `sum`.
INLINE Ints dot_bytes(Ints sum, Ints a, Ints b) {
#if defined(VNNI)
  VNNI("vpdpbusd", sum, a, b);
#else
  for (int shift = 0; shift < 32; shift += 8)
    sum += (a >> shift & 255) * (Ints(Bits(b) << (24 - shift)) >> 24);
#endif
  return sum;
}

INLINE Vec nearest_integer(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return abs(x) < 0x1p22f ? (x + 0x1.8p23f) - 0x1.8p23f : x;
#endif
}

// x - n, for the nearest whole n. `power` gets what times_power_of_two takes for that n.
INLINE Vec split_off_whole(Vec x, Vec& power) {
#if defined(__AVX512F__)
  return x - (power = nearest_integer(x));
#else
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves n + 127 in the low bits
  x = min(splat(128), max(splat(-127), x));
  power = x + kRounder;
  return x - (power - kRounder);
#endif
}

// x * 2^n for an x near 1. It overflows to infinity, and underflows to 0.
INLINE Vec times_power_of_two(Vec x, Vec power) {
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xffff, x, power);
#else
  return x * Vec(Bits(power) << 23);
#endif
}

INLINE Vec widen_bytes(Bytes bytes) {
#if defined(__AVX512F__)
  return __builtin_convertvector(Ints(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(bytes))), Vec);
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<long long>(&bytes))));
#else
  return __builtin_convertvector(bytes, Vec);
#endif
}

INLINE Vec widen_i8(SignedBytes bytes) {
#if defined(__AVX512F__)
  return __builtin_convertvector(Ints(_mm512_maskz_cvtepi8_epi32(0xffff, __m128i(bytes))), Vec);
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<long long>(&bytes))));
#else
  return __builtin_convertvector(bytes, Vec);
#endif
}

// The nearest int8. NaN gives the least.
INLINE SignedBytes narrow_i8(Vec x) {
  x = max(x, splat(-128));
  const Ints whole = __builtin_convertvector(nearest_integer(x < 127.f ? x : splat(127)), Ints);
  return __builtin_convertvector(whole, SignedBytes);
}

INLINE Shorts low_halves(Bits x) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x)));
#else
  return __builtin_convertvector(x, Shorts);
#endif
}

INLINE Bytes low_bytes(Bits x) {
#if defined(__AVX512F__)
  return Bytes(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x)));
#elif defined(__AVX2__)
  const __m256i picked = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  const __m128i low = _mm256_castsi256_si128(picked), high = _mm256_extracti128_si256(picked, 1);
  return Bytes(_mm_cvtsi128_si64(_mm_unpacklo_epi32(low, high)));
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

INLINE Vec widen_f16(Shorts halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(halves));
#else
  const Ints bits = __builtin_convertvector(halves, Ints), size = bits & 0x7fff;
  const Ints normal = (size << 13) + (112 << 23);
  const Ints tiny = Ints(__builtin_convertvector(size, Vec) * 0x1p-24f);
  const Ints magnitude = size < 0x400 ? tiny : size < 0x7c00 ? normal : normal | 0x7f800000;
  return Vec(Bits(magnitude) | Bits(bits & 0x8000) << 16);
#endif
}

INLINE Vec widen_bf16(Shorts halves) {
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves))) << 16);
#elif defined(__AVX2__)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(halves))) << 16);
#else
  return Vec(__builtin_convertvector(halves, Bits) << 16);
#endif
}

INLINE Shorts narrow_f16(Vec x) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Vec size = abs(x);
  const Bits bits = Bits(size);
  const Bits normal = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
  const Bits tiny = Bits(size + 0.5f) - Bits(splat(0.5f));  // the sum's last place is 2^-24
  const Bits huge = size == size ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
  const Bits magnitude = size < 0x1p-14f ? tiny : size < 65520.f ? normal : huge;
  return __builtin_convertvector(magnitude | (Bits(x) >> 16 & 0x8000u), Shorts);
#endif
}

// The nearest bf16, in the upper half of each lane.
INLINE Bits round_bf16(Vec x) {
  const Bits bits = Bits(x);
  return (x == x ? bits + 0x7fffu + (bits >> 16 & 1u) : bits | 0x400000u) & 0xffff0000u;
}

// Lane i is lane Pick::at(i) of `a` and `b` laid end to end.
template <typename Pick, int... Lane>
INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::at(Lane)...});
#endif
}

template <typename Pick>
INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// One stage of a transposition: the first (Half = 0) or second (Half = 1) of every two runs of
// `Run` lanes, from a and b in turn. Within four lanes, two stages that take every other lane do
// the same, and each is one instruction on every CPU.
template <int Run, int Half>
struct Interleave {
  static constexpr int at(int lane) {
    if (Run < 4) return (lane & 2 ? kLanes : 0) + lane / 4 * 4 + lane % 2 * 2 + Half;
    return (lane & Run ? kLanes + lane - Run : lane) + Half * Run;
  }
};

template <int Parity>
struct EveryOther {
  static constexpr int at(int lane) { return 2 * lane + Parity; }
};

// The nearest bf16 numbers, two in each lane as dot_pairs takes them: those of `a`, then of `b`.
INLINE Vec pair_neighbours(Vec a, Vec b) {
#if defined(__AVX512BF16__)
  return Vec(_mm512_cvtne2ps_pbh(b, a));
#else
  const Vec low = shuffle<EveryOther<0>>(a, b), high = shuffle<EveryOther<1>>(a, b);
  return Vec(round_bf16(low) >> 16 | round_bf16(high));
#endif
}

// The same, but each lane pairs that lane of `low` and of `high`.
INLINE Vec pair_lanes(Vec low, Vec high) {
#if defined(__AVX512BF16__)
  constexpr Bits kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Bits halves = kLane | (kLane + kLanes) << 16;
  return Vec(_mm512_permutexvar_epi16(__m512i(halves), __m512i(pair_neighbours(low, high))));
#else
  return Vec(round_bf16(low) >> 16 | round_bf16(high));
#endif
}

template <int Run = 1>
INLINE void transpose(Vec (&rows)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & Run) continue;
    const Vec a = rows[i], b = rows[i + Run];
    rows[i] = shuffle<Interleave<Run, 0>>(a, b);
    rows[i + Run] = shuffle<Interleave<Run, 1>>(a, b);
  }
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(rows);
}

// Lane i is all the lanes of rows[i], joined. Overwrites `rows`.
template <int Run = 1, typename Join>
INLINE Vec join_each(Vec (&rows)[kLanes], Join join) {
  UNROLL for (int i = 0; i < kLanes; i += 2 * Run) {
    const Vec a = rows[i], b = rows[i + Run];
    rows[i] = join(shuffle<Interleave<Run, 0>>(a, b), shuffle<Interleave<Run, 1>>(a, b));
  }
  if constexpr (2 * Run < kLanes) return join_each<2 * Run>(rows, join);
  return rows[0];
}

INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  return join_each(rows, [](Vec a, Vec b) { return a + b; });
}

INLINE float largest_lane(Vec x) {
  float most = x[0];
  UNROLL for (int i = 1; i < kLanes; ++i)
    most = larger(most, float{x[i]});
  return most;
}

}  // namespace
}  // namespace fusion_pass::cpu
