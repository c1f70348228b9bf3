// An MLP's activations, each with its slope.
#pragma once

#include "vector/curves.h"
#include "vector/normal_tail.h"

namespace normfuse::NORMFUSE_ISA {

// Either GELU, or z * sigmoid(rate * z) for a positive rate, as the steps around its exponential.
template <Function f>
struct Smooth {
  // (1 + tanh(t)) / 2 = sigmoid(2t), with 2t = a z + b z^3.
  static constexpr float a = 1.59576912f, b = a * 0.044715f;

  float rate;

  NORMFUSE_INLINE Vec exponent(Vec z) const {
    if constexpr (f == Function::gelu) return z * z * (-kLog2E / 2);
    if constexpr (f == Function::silu) return magnitude(z) * (-kLog2E * rate);
    return magnitude(z) * polynomial(z * z, -kLog2E * a, -kLog2E * b);
  }

  // u, which only the exact GELU needs.
  static NORMFUSE_INLINE Vec inverse(Vec z) {
    return 1 / fma(magnitude(z), splat(0.34f), splat(1));
  }

  NORMFUSE_INLINE Curve from(Vec z, Vec power, [[maybe_unused]] Vec u) const {
    if constexpr (f == Function::gelu) {
      // The normal distribution's tail is its density times a polynomial in u: a minimax fit,
      // within 1e-7 of the tail near zero and 5e-5 of it at 12.
      const Vec tail = power * u *
                       polynomial(u, 0.136112599f, 0.128868458f, 0.16003004f, -0.0377142818f,
                                  0.271808293f, -0.204974035f, 0.0458688981f);
      const Vec share = z < 0 ? tail : 1 - tail;
      return {z * share, fma(z * 0.39894228f, power, share)};
    }
    const auto [share, slope] = logistic(z, power / (1 + power));
    const Vec steepness = f == Function::silu ? splat(rate) : polynomial(z * z, a, 3 * b);
    return {z * share, fma(z * slope, steepness, share)};
  }

  NORMFUSE_INLINE Curve at(Vec z) const { return from(z, decay(exponent(z)), inverse(z)); }
};

template <Function f>
NORMFUSE_INLINE Curve evaluate(Vec z, [[maybe_unused]] float rate = 1) {
  if constexpr (f == Function::gelu && kLanes == 16) {
    const Vec size = magnitude(z), slope = piecewise(kNormalTail.slope, size);
    const Curve near{fma(-size, piecewise(kNormalTail.tail, size), z < 0 ? Vec{} : z),
                     z < 0 ? slope : 1 - slope};
    const Ints outside = ~(size < kLastPieceEnds);
    if (__builtin_expect(!any(outside), true)) return near;
    const Curve far = Smooth<f>{}.at(z);
    return {outside ? far.value : near.value, outside ? far.slope : near.slope};
  } else if constexpr (f == Function::relu) {
    return {z < 0 ? Vec{} : z, z <= 0 ? Vec{} : splat(1)};
  } else if constexpr (f == Function::identity) {
    return {z, splat(1)};
  } else {
    return Smooth<f>{rate}.at(z);
  }
}

}  // namespace normfuse::NORMFUSE_ISA
