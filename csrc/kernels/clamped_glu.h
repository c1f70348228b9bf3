// A gated linear unit that clamps its factors, which are the two halves of a row or interleaved.
//
//   g = min(gate, limit)        u = clamp(up, -limit, limit) + offset
//   y = f(g) * u                f(g) = g * sigmoid(rate * g)
//   dgate = dy * u * f'(g)      dup = dy * f(g)        and each is 0 where its factor was clamped
#pragma once

#include "vector/activations.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

template <bool interleaved>
struct Factors {
  using S = Storage<Type::mixed>;  // whose lanes are in the columns' order, for any type

  Pack gate, up;

  // Calls part(index, column, extent) for the two packs of the input that y's pack is made from.
  template <class Extent, class Part>
  static NORMFUSE_INLINE void places(Index column, Extent extent, Index width, Part part) {
    if constexpr (interleaved && !Extent::whole) {
      const int count = 2 * extent.count, first = count < kPack ? count : kPack;
      part(0, 2 * column, Tail{first});
      if (count > kPack) part(1, 2 * column + kPack, Tail{count - int{kPack}});
    } else {
      part(0, interleaved ? 2 * column : column, extent);
      part(1, interleaved ? 2 * column + kPack : column + width, extent);
    }
  }

  template <class Extent>
  static NORMFUSE_INLINE Factors load(Row row, Index column, Extent extent, Index width) {
    Pack x[2] = {};
    places(column, extent, width,
           [&](int i, Index at, auto own) NORMFUSE_LAMBDA { x[i] = S::load(row, at, own); });
    if constexpr (!interleaved) return {x[0], x[1]};
    const auto even = [](int i) { return 2 * i; };
    const auto odd = [](int i) { return 2 * i + 1; };
    return {{shuffle(x[0].a, x[0].b, even), shuffle(x[1].a, x[1].b, even)},
            {shuffle(x[0].a, x[0].b, odd), shuffle(x[1].a, x[1].b, odd)}};
  }

  template <class Extent>
  NORMFUSE_INLINE void store(Row row, Index column, Extent extent, Index width) const {
    const auto low = [](int i) { return i / 2 + i % 2 * kLanes; };
    const auto high = [](int i) { return (i + kLanes) / 2 + i % 2 * kLanes; };
    Pack x[2] = {gate, up};
    if constexpr (interleaved) {
      x[0] = {shuffle(gate.a, up.a, low), shuffle(gate.a, up.a, high)};
      x[1] = {shuffle(gate.b, up.b, low), shuffle(gate.b, up.b, high)};
    }
    places(column, extent, width,
           [&](int i, Index at, auto own) NORMFUSE_LAMBDA { S::store(row, at, own, x[i]); });
  }
};

template <bool interleaved, bool backward>
void clamped_glu_rows(const ClampedGlu& shared, Index begin, Index end) {
  using S = Factors<interleaved>::S;
  const ClampedGlu call = shared;  // to the compiler, any store might change the original
  const Index width = call.options.width;
  const Vec limit = splat(call.limit);
  // The largest value that has a gradient.
  const float last = call.closed ? call.limit : __builtin_nextafterf(call.limit, 0);
  // Gives y, or dgate and dup.
  const auto evaluated = [&](Vec gate, Vec up, Vec dy) NORMFUSE_LAMBDA {
    const auto [value, slope] = evaluate<Function::silu>(smaller(limit, gate), call.options.rate);
    const Vec u = smaller(limit, larger(-limit, up)) + call.offset;
    if (!backward) return Pack{value * u, {}};
    return Pack{gate <= last ? dy * u * slope : Vec{}, magnitude(up) <= last ? dy * value : Vec{}};
  };
  for (Index row = begin; row < end; ++row) {
    const Row input = row_of(call.input, row);
    sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
      const auto [gate, up] = Factors<interleaved>::load(input, column, extent, width);
      const Pack dy = backward ? S::load(row_of(call.dy, row), column, extent) : Pack{};
      const Pack first = evaluated(gate.a, up.a, dy.a), second = evaluated(gate.b, up.b, dy.b);
      if constexpr (backward) {
        const Factors<interleaved> gradients{{first.a, second.a}, {first.b, second.b}};
        gradients.store(row_of(call.dinput, row), column, extent, width);
      } else {
        S::store(row_of(call.y, row), column, extent, {first.a, second.a});
      }
    });
  }
}

}  // namespace normfuse::NORMFUSE_ISA
