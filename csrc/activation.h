// The activation kernel.
//
//   z = input + bias
//   forward:   output = dropout(f(z))
//   backward:  output = dropout(dy) * f'(z)        dbias = the sum over rows of that
#pragma once

#include "dropout.h"
#include "storage.h"

namespace normfuse::NORMFUSE_ISA {

template <class... Coefficients>
NORMFUSE_INLINE Vec polynomial(Vec x, float constant, Coefficients... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, higher...), x, splat(constant));
  }
}

// 2 to the power x <= 0, within 2e-7. It is 0 below -100, well before the slow subnormals.
NORMFUSE_INLINE Vec decay(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves round(x) in the low bits
  const Vec whole = x + kRounder, part = x - (whole - kRounder);
  const Vec power =
      polynomial(part, 1, 0.693146978f, 0.24022242f, 0.0555073377f, 0.00967152039f, 0.00132647461f);
  return x > -100 ? (Vec)((Bits)power + ((Bits)whole << 23)) : Vec{};
}

struct Curve {
  Vec value, slope;
};

template <Function f>
NORMFUSE_INLINE Curve evaluate(Vec z) {
  constexpr float kLog2E = 1.44269504f;
  const Vec size = (Vec)((Bits)z & 0x7FFFFFFF);
  if constexpr (f == Function::gelu) {
    // The normal distribution's tail is its density times a polynomial in u: a minimax fit, within
    // 1e-7 of the tail near zero and 5e-5 of it at 12.
    const Vec bell = decay(z * z * (-kLog2E / 2)), u = 1 / fma(size, splat(0.34f), splat(1));
    const Vec tail = bell * u *
                     polynomial(u, 0.136112599f, 0.128868458f, 0.16003004f, -0.0377142818f,
                                0.271808293f, -0.204974035f, 0.0458688981f);
    const Vec share = z < 0 ? tail : 1 - tail;
    return {z * share, fma(z * 0.39894228f, bell, share)};
  } else if constexpr (f == Function::gelu_tanh) {
    // (1 + tanh(t)) / 2 = sigmoid(2t), with 2t = a z + b z^3.
    constexpr float a = 1.59576912f, b = a * 0.044715f;
    const Vec odds = decay(size * polynomial(z * z, -kLog2E * a, -kLog2E * b));
    const Vec larger = 1 / (1 + odds), smaller = odds * larger, share = z < 0 ? smaller : larger;
    return {z * share, fma(z * smaller * larger, polynomial(z * z, a, 3 * b), share)};
  } else if constexpr (f == Function::relu) {
    return {z < 0 ? Vec{} : z, z <= 0 ? Vec{} : splat(1)};
  } else {
    return {z, splat(1)};
  }
}

// Rows [begin, end). Backward leaves their share of dbias in `total`; both buffers are padded rows.
template <class S, Function f, bool backward>
void activate(const Activation& shared, Index begin, Index end, float* pending, float* total) {
  constexpr Index kRowsPerCarry = 16;
  const Activation call = shared;  // to the compiler, any store might change the original
  const Index width = call.options.width;
  const bool sums = backward && call.dbias.data;
  for (Index column = 0; sums && column < width; column += kPack) {
    put(pending + column, Pack{}), put(total + column, Pack{});
  }
  for (Index row = begin; row < end; ++row) {
    const Row input = row_of(call.input, row), dy = row_of(call.dy, row);
    const Row output = UsualForm<false, false>::output(row_of(call.output, row));
    const RowMask mask = call.seed ? RowMask::of(call.seed, row) : RowMask{};
    sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
      Pack z = backward && f == Function::identity ? Pack{} : S::load(input, column, extent);
      if (call.bias.data) z = z + S::load(call.bias, column, extent);
      const Curve a = evaluate<f>(z.a), b = evaluate<f>(z.b);
      Pack result{a.value, b.value};
      if (backward) result = S::load(dy, column, extent) * Pack{a.slope, b.slope};
      if (call.seed) result = result * mask.factors<S>(column, call.options);
      S::store(output, column, extent, result);
      if (sums) put(pending + column, get(pending + column) + result);
    });
    if (sums && ((row + 1 - begin) % kRowsPerCarry == 0 || row + 1 == end)) {
      for (Index column = 0; column < width; column += kPack)
        carry(total + column, pending + column);
    }
  }
}

}  // namespace normfuse::NORMFUSE_ISA
