// Quantises rows of y that the forward kernel has left, unrounded, in scratch.
//
//   scale = max(|y|) / limit        q = round(y / scale)        limit is 127, or 448 for float8
//
// A row whose scale is zero or not finite has q = 0.
#pragma once

#include "kernels/norm/input_scale.h"
#include "vector/curves.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

// The low byte of each lane is y * inverse, rounded to nearest even. That product is within range.
template <Quantization to>
NORMFUSE_INLINE Bits encode(Vec y, Vec inverse) {
  if constexpr (to == Quantization::int8) {
    return (Bits)fma(y, inverse, splat(0x1.8p23f));
  } else {
    // Floats near 2^20 times a value's binade are spaced as float8 is there, so an addition does
    // the rounding, and leaves the count of steps in the low bits. Subnormals share one binade.
    const Vec size = magnitude(y) * inverse;
    const Bits binade = (Bits)larger((Ints)size & 0x7F800000, (Ints)splat(0x1p-6f));
    const Bits steps = (Bits)fma((Vec)binade, splat(0x1p20f), size);
    return (steps + (binade >> 20) - ((127 - 6) << 3)) | ((Bits)y >> 24 & 0x80);
  }
}

// The largest |y|. Compared as integers, a NaN is larger than any number.
template <class S>
NORMFUSE_INLINE float peak_of(const float* y, Index width) {
  Ints first{}, second{};
  sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
    const Pack values = S::zero_outside(get(y + column), extent);
    first = larger(first, (Ints)magnitude(values.a));
    second = larger(second, (Ints)magnitude(values.b));
  });
  return largest_of(larger(first, second));
}

template <class S, Quantization to>
NORMFUSE_PASS void quantize_rows(const Forward& call, Index first, int count, float* scratch) {
  constexpr float kLimit = to == Quantization::int8 ? 127 : 448;
  constexpr float kBoost = 0x1p64f;  // for a row so small that the inverse could overflow
  const Index width = call.options.width;
  float peaks[kMostTileRows];
  for (int r = 0; r < count; ++r) peaks[r] = peak_of<S>(scratch + r * padded(width), width);
  for (int r = 0; r < count; ++r, scratch += padded(width)) {
    char* const q = row_of(call.q, first + r).data;
    float peak = peaks[r];
    call.scales[number_of(call.numbering, first + r)] = peak / kLimit;
    if (!(peak / kLimit > 0 && peak < __builtin_inff())) {
      std::memset(q, 0, width);
      continue;
    }
    if (peak < 1 / kBoost) {
      for (Index at = 0; at < width; at += kPack)
        put(scratch + at, get(scratch + at) * both(kBoost));
      peak *= kBoost;
    }
    const Vec inverse = splat(kLimit / peak);
    sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
      const Pack y = get(scratch + column);
      S::store_bytes(q + column, extent, encode<to>(y.a, inverse), encode<to>(y.b, inverse));
    });
  }
}

template <class S>
NORMFUSE_INLINE void quantize(const Forward& call, Index first, int count, float* scratch) {
  const bool integers = call.options.quantization == Quantization::int8;
  const auto run =
      integers ? quantize_rows<S, Quantization::int8> : quantize_rows<S, Quantization::float8>;
  run(call, first, count, scratch);
}

}  // namespace normfuse::NORMFUSE_ISA
