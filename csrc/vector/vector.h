// The vector type, its arithmetic and its conversions, for each instruction set.
#pragma once

#include <cstring>
#include <utility>

#include "calls/call.h"

#if defined(NORMFUSE_AVX512) || defined(NORMFUSE_AVX2)
#include <immintrin.h>
#elif defined(NORMFUSE_NEON)
#include <arm_neon.h>
#endif

#if defined(__SANITIZE_ADDRESS__)  // checks in every inlined copy are very slow to compile
#define NORMFUSE_LAMBDA
#else
#define NORMFUSE_LAMBDA __attribute__((always_inline))
#endif
#define NORMFUSE_INLINE inline NORMFUSE_LAMBDA
#define NORMFUSE_PASS __attribute__((noinline))  // so that its loop has all the registers

namespace normfuse::NORMFUSE_ISA {

#if defined(NORMFUSE_AVX512)
constexpr int kLanes = 16;
#elif defined(NORMFUSE_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Whether usual calls get loops of their own. The baseline's would double the time of a build.
// For the same reason, it calls one copy of what takes it dozens of instructions.
#if defined(NORMFUSE_BASELINE)
constexpr bool kSpecialised = false;
#define NORMFUSE_SHARED inline __attribute__((noinline))
#else
constexpr bool kSpecialised = true;
#define NORMFUSE_SHARED NORMFUSE_INLINE
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

// ---- Lanes

NORMFUSE_INLINE Vec splat(float value) { return value - Vec{}; }

template <class Pick, int... lane>
NORMFUSE_INLINE Vec shuffle(Vec a, Vec b, Pick pick, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, pick(lane)...);
#else
  return __builtin_shuffle(a, b, Ints{pick(lane)...});
#endif
}

// Lane i of the result is lane pick(i) of a followed by b.
template <class Pick>
NORMFUSE_INLINE Vec shuffle(Vec a, Vec b, Pick pick) {
  return shuffle(a, b, pick, std::make_integer_sequence<int, kLanes>{});
}

NORMFUSE_INLINE Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

NORMFUSE_INLINE bool any(Ints mask) {
#if defined(NORMFUSE_AVX512)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(NORMFUSE_AVX2)
  return _mm256_movemask_ps((__m256)mask);
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// Each lane's entry in a table of 32, by the low five bits of its index. Only AVX-512 is quick.
NORMFUSE_INLINE Vec look_up(const float* table, Bits index) {
#if defined(NORMFUSE_AVX512)
  return _mm512_permutex2var_ps(_mm512_load_ps(table), (__m512i)index, _mm512_load_ps(table + 16));
#else
  Vec found;
  for (int lane = 0; lane < kLanes; ++lane) found[lane] = table[index[lane] % 32];
  return found;
#endif
}

// Lane r of the result is the sum of the lanes of rows[r]. Every row is added up in the same order,
// so its sum does not depend on its place.
template <int count = kLanes>
NORMFUSE_INLINE Vec sum_each(const Vec* rows) {
  if constexpr (count == 1) {
    return rows[0];
  } else {
    constexpr int half = count / 2;
    const Vec a = sum_each<half>(rows), b = sum_each<half>(rows + half);
    if constexpr (half < 4) {  // neighbours, within each four lanes
      return shuffle(a, b, [](int i) { return (i & -4) + i % 2 * 2 + i / 2 % 2 * kLanes; }) +
             shuffle(a, b, [](int i) { return (i & -4) + i % 2 * 2 + i / 2 % 2 * kLanes + 1; });
    } else {
      return shuffle(a, b, [](int i) { return i & half ? i + kLanes : i; }) +
             shuffle(a, b, [](int i) { return (i ^ half) + (i & half ? kLanes : 0); });
    }
  }
}

// The sum of one vector's lanes.
template <int step = kLanes / 2>
NORMFUSE_INLINE float sum_of(Vec x) {
  if constexpr (step == 0) {
    return x[0];
  } else {
    return sum_of<step / 2>(x + shuffle(x, x, [](int i) { return i ^ step; }));
  }
}

NORMFUSE_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

// The float whose bits are the largest of these.
template <int step = kLanes / 2>
NORMFUSE_INLINE float largest_of(Ints bits) {
  const Vec x = (Vec)bits;
  if constexpr (step == 0) {
    return x[0];
  } else {
    return largest_of<step / 2>(larger(bits, (Ints)shuffle(x, x, [](int i) { return i ^ step; })));
  }
}

// ---- Arithmetic

// a * b + c, rounded once except on the baseline.
NORMFUSE_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(NORMFUSE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(NORMFUSE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(NORMFUSE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// These two give b, if either is a NaN.
NORMFUSE_INLINE Vec smaller(Vec a, Vec b) {
#if defined(NORMFUSE_AVX512)
  return _mm512_maskz_min_ps(0xFFFF, a, b);
#elif defined(NORMFUSE_AVX2)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

NORMFUSE_INLINE Vec larger(Vec a, Vec b) {
#if defined(NORMFUSE_AVX512)
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(NORMFUSE_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

NORMFUSE_INLINE Vec sqrt(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);  // one instruction
  return x;
}

// ---- Conversions. Narrowing rounds to nearest even.

template <int which>
NORMFUSE_INLINE Halves half_of(Bits x) {
#if defined(NORMFUSE_AVX512)
  return (Halves)_mm512_maskz_extracti64x4_epi64(0xFF, (__m512i)x, which);
#elif defined(NORMFUSE_AVX2)
  return (Halves)_mm256_extracti128_si256((__m256i)x, which);
#else
  Halves half;
  std::memcpy(&half, (const char*)&x + which * sizeof(half), sizeof(half));
  return half;
#endif
}

NORMFUSE_INLINE Bits joined(Halves low, Halves high) {
#if defined(NORMFUSE_AVX512)
  return (Bits)_mm512_maskz_inserti64x4(0xFF, _mm512_castsi256_si512((__m256i)low), (__m256i)high,
                                        1);
#elif defined(NORMFUSE_AVX2)
  return (Bits)_mm256_set_m128i((__m128i)high, (__m128i)low);
#else
  const Halves both[] = {low, high};
  Bits x;
  std::memcpy(&x, both, sizeof(x));
  return x;
#endif
}

NORMFUSE_INLINE Bits zero_extend(Halves halves) {
#if defined(NORMFUSE_AVX512)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)halves);
#elif defined(NORMFUSE_AVX2)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

// The low byte of each lane of a, and then of b.
NORMFUSE_INLINE Halves low_bytes(Bits a, Bits b) {
#if defined(NORMFUSE_AVX512)
  return (Halves)_mm256_set_m128i(_mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)b),
                                  _mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)a));
#elif defined(NORMFUSE_AVX2)
  const __m256i words = _mm256_packus_epi32((__m256i)(a & 0xFF), (__m256i)(b & 0xFF));
  const __m128i fours =
      _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  return (Halves)_mm_shuffle_epi32(fours, 0b11'01'10'00);
#else
  const Bits even = (Bits)shuffle((Vec)a, (Vec)b, [](int i) { return 2 * i; });
  const Bits odd = (Bits)shuffle((Vec)a, (Vec)b, [](int i) { return 2 * i + 1; });
  return __builtin_convertvector((even & 0xFF) | odd << 8, Halves);
#endif
}

NORMFUSE_SHARED Vec from_float16(Halves halves) {
#if defined(NORMFUSE_AVX512)
  return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)halves);
#elif defined(NORMFUSE_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(NORMFUSE_NEON)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const Ints all = (Ints)zero_extend(halves), size = all & 0x7FFF;
  const Ints normal = (size << 13) + ((127 - 15) << 23);
  const Ints subnormal = (Ints)(__builtin_convertvector(size, Vec) * 0x1p-24f);
  const Ints wide = size < 0x400 ? subnormal : size < 0x7C00 ? normal : normal | 0x7F800000;
  return (Vec)((Bits)wide | ((Bits)(all ^ size) << 16));
#endif
}

NORMFUSE_SHARED Halves to_float16(Vec x) {
#if defined(NORMFUSE_AVX512)
  return (Halves)_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(NORMFUSE_AVX2)
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(NORMFUSE_NEON)
  return (Halves)vcvt_f16_f32(x);
#else
  const Ints size = (Ints)x & 0x7FFFFFFF;
  const Bits odd = ((Bits)x >> 13) & 1;  // unsigned, because a NaN's sum would overflow
  const Ints normal = (Ints)(((Bits)size - ((127 - 15) << 23) + 0xFFF + odd) >> 13);
  // Floats near 0.5 are spaced as float16's subnormals are, so the addition does the rounding.
  const Ints subnormal = (Ints)((Vec)size + 0.5f) - (Ints)splat(0.5f);
  Ints narrow = size < (127 - 14) << 23 ? subnormal : normal;
  narrow = size < (127 + 16) << 23 ? narrow : 0x7C00 | ((size > 0x7F800000) & 0x200);
  return __builtin_convertvector((Bits)narrow | (((Bits)x >> 16) & 0x8000), Halves);
#endif
}

// The high half of each lane is x as a bfloat16. A NaN survives only if its low half is clear.
NORMFUSE_INLINE Bits round_to_high_half(Vec x) { return (Bits)x + 0x7FFF + (((Bits)x >> 16) & 1); }

// The same for two vectors, with `low` as bfloat16 in the low half of each lane and `high` above
// it.
NORMFUSE_INLINE Bits round_to_pairs(Vec low, Vec high) {
  // Both at once: round up where the dropped half, less one for an even result, has its top bit
  // set.
#if defined(NORMFUSE_AVX512)
  const __m512i a = (__m512i)low, b = (__m512i)high;
  const __m512i swap = _mm512_set4_epi32(0x0D0C0F0E, 0x09080B0A, 0x05040706, 0x01000302);
  const __m512i kept = _mm512_mask_shuffle_epi8(b, 0x3333333333333333, a, swap);
  const __m512i dropped = _mm512_mask_shuffle_epi8(a, 0xCCCCCCCCCCCCCCCC, b, swap);
  const __m512i even = (__m512i)(~(Bits)kept & 0x00010001);
  return (Bits)_mm512_add_epi16(kept, _mm512_srli_epi16(_mm512_subs_epu16(dropped, even), 15));
#elif defined(NORMFUSE_AVX2)
  const __m256i a = (__m256i)low, b = (__m256i)high;
  const __m256i kept = _mm256_blend_epi16(_mm256_srli_si256(a, 2), b, 0xAA);
  const __m256i dropped = _mm256_blend_epi16(a, _mm256_slli_si256(b, 2), 0xAA);
  const __m256i even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
  return (Bits)_mm256_add_epi16(kept, _mm256_srli_epi16(_mm256_subs_epu16(dropped, even), 15));
#else
  return (round_to_high_half(low) >> 16) | (round_to_high_half(high) & 0xFFFF0000);
#endif
}

NORMFUSE_INLINE Vec clear_nan_payloads(Vec x) { return x == x ? x : splat(__builtin_nanf("")); }

}  // namespace normfuse::NORMFUSE_ISA
