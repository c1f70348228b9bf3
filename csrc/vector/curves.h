// Activations and gates, each with its slope.
#pragma once

#include "vector/normal_tail.h"
#include "vector/pack.h"

namespace normfuse::NORMFUSE_ISA {

template <class... Coefficients>
NORMFUSE_INLINE Vec polynomial(Vec x, float constant, Coefficients... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, higher...), x, splat(constant));
  }
}

// 2 to the power of a number from -1/2 to 1/2, within 2e-7.
NORMFUSE_INLINE Vec power_near_one(Vec x) {
  return polynomial(x, 1, 0.693146978f, 0.24022242f, 0.0555073377f, 0.00967152039f, 0.00132647461f);
}

// 2 to the power x <= 0. It is 0 below -100, well before the slow subnormals.
NORMFUSE_INLINE Vec decay(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves round(x) in the low bits
  const Vec whole = x + kRounder, part = x - (whole - kRounder);
  const Vec power = power_near_one(part);
  return x > -100 ? (Vec)((Bits)power + ((Bits)whole << 23)) : Vec{};
}

struct Curve {
  Vec value, slope;
};

constexpr float kLog2E = 1.44269504f;

NORMFUSE_INLINE Vec magnitude(Vec z) { return (Vec)((Bits)z & 0x7FFFFFFF); }

// sigmoid(-|t|), from -|t| log2(e). It keeps the precision that sigmoid(|t|) would round away.
NORMFUSE_INLINE Vec lesser_share(Vec exponent) {
  const Vec odds = decay(exponent);
  return odds / (1 + odds);
}

// sigmoid(t), from that and t's sign.
NORMFUSE_INLINE Curve logistic(Vec sign, Vec lesser) {
  const Vec greater = 1 - lesser;
  return {sign < 0 ? lesser : greater, lesser * greater};
}

NORMFUSE_INLINE Curve gelu_anywhere(Vec z) {
  const Vec size = magnitude(z);
  // The normal distribution's tail is its density times a polynomial in u: a minimax fit, within
  // 1e-7 of the tail near zero and 5e-5 of it at 12.
  const Vec bell = decay(z * z * (-kLog2E / 2)), u = 1 / fma(size, splat(0.34f), splat(1));
  const Vec tail = bell * u *
                   polynomial(u, 0.136112599f, 0.128868458f, 0.16003004f, -0.0377142818f,
                              0.271808293f, -0.204974035f, 0.0458688981f);
  const Vec share = z < 0 ? tail : 1 - tail;
  return {z * share, fma(z * 0.39894228f, bell, share)};
}

template <Function f>
NORMFUSE_INLINE Curve evaluate(Vec z) {
  const Vec size = magnitude(z);
  if constexpr (f == Function::gelu) {
    if constexpr (kLanes < 16) return gelu_anywhere(z);
    const Vec slope = piecewise(kNormalTail.slope, size);
    const Curve near{fma(-size, piecewise(kNormalTail.tail, size), z < 0 ? Vec{} : z),
                     z < 0 ? slope : 1 - slope};
    const Ints outside = ~(size < kLastPieceEnds);
    if (__builtin_expect(!any(outside), true)) return near;
    const Curve far = gelu_anywhere(z);
    return {outside ? far.value : near.value, outside ? far.slope : near.slope};
  } else if constexpr (f == Function::gelu_tanh) {
    // (1 + tanh(t)) / 2 = sigmoid(2t), with 2t = a z + b z^3.
    constexpr float a = 1.59576912f, b = a * 0.044715f;
    const auto [share, slope] =
        logistic(z, lesser_share(size * polynomial(z * z, -kLog2E * a, -kLog2E * b)));
    return {z * share, fma(z * slope, polynomial(z * z, a, 3 * b), share)};
  } else if constexpr (f == Function::relu) {
    return {z < 0 ? Vec{} : z, z <= 0 ? Vec{} : splat(1)};
  } else {
    return {z, splat(1)};
  }
}

struct Gated {
  Pack value, slope;
};

// The costly part of a gate, which backward works out once for both of its passes.
NORMFUSE_INLINE Pack lesser_share(Function f, Pack z) {
  if (f == Function::one_plus) return z;
  return {lesser_share(magnitude(z.a) * -kLog2E), lesser_share(magnitude(z.b) * -kLog2E)};
}

NORMFUSE_INLINE Gated evaluate(Function f, Pack z, Pack lesser) {
  if (f == Function::one_plus) return {z + both(1), both(1)};
  const Curve a = logistic(z.a, lesser.a), b = logistic(z.b, lesser.b);
  const Pack share{a.value, b.value}, slope{a.slope, b.slope};
  if (f != Function::sigmoid) return {z * share, fma(z, slope, share)};
  // `decay` drops a NaN, which a product with z brings back in the other functions.
  return {{z.a == z.a ? share.a : z.a, z.b == z.b ? share.b : z.b},
          {z.a == z.a ? slope.a : z.a, z.b == z.b ? slope.b : z.b}};
}

NORMFUSE_INLINE Pack factor_of(Function f, Pack z) {
  return evaluate(f, z, lesser_share(f, z)).value;
}

inline void sigmoid(float* prepared, float* slopes, Index width) {
  for (Index column = 0; column < width; column += kPack) {
    const Pack z = get(prepared + column);
    const Gated result = evaluate(Function::sigmoid, z, lesser_share(Function::sigmoid, z));
    put(prepared + column, result.value), put(slopes + column, result.slope);
  }
}

}  // namespace normfuse::NORMFUSE_ISA
