// Exponentials, and the gates that are made of them, each with its slope.
#pragma once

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
