// The activation kernel.
//
//   z = input + bias
//   forward:   y = dropout(f(z))
//   backward:  dinput = dropout(dy) * f'(z)        dbias = the sum over rows of that
#pragma once

#include "vector/activations.h"
#include "vector/dropout.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

// Rows [begin, end). Backward leaves their share of dbias in `total`; both buffers are padded rows.
template <class S, Function f, bool backward>
void activate(const Activation& shared, Index begin, Index end, float* pending, float* total) {
  constexpr Index kRowsPerCarry = 16;
  const Activation call = shared;  // to the compiler, any store might change the original
  constexpr Index kAhead = 2048 / (S::kFloat32 ? 4 : 2);  // columns
  const Index width = call.options.width;
  const bool sums = backward && call.dbias.data;
  for (Index column = 0; sums && column < width; column += kPack) {
    put(pending + column, Pack{}), put(total + column, Pack{});
  }
  for (Index row = begin; row < end; ++row) {
    const Row input = row_of(call.input, row), dy = row_of(call.dy, row);
    const Row output =
        UsualForm<false, false>::output(row_of(backward ? call.dinput : call.y, row));
    const RowMask mask = call.seed ? RowMask::of(call.seed, row) : RowMask{};
    const auto load = [&](Index column, auto extent) NORMFUSE_LAMBDA {
      if (backward && f == Function::identity) return Pack{};
      const Pack z = S::load(input, column, extent);
      return call.bias.data ? z + S::load(call.bias, column, extent) : z;
    };
    const auto store = [&](Index column, auto extent, Curve a, Curve b) NORMFUSE_LAMBDA {
      Pack result{a.value, b.value};
      if (backward) result = S::load(dy, column, extent) * Pack{a.slope, b.slope};
      if (call.seed) result = result * mask.factors<S>(column, call.options);
      if (!backward || call.dinput.data) S::store(output, column, extent, result);
      if (sums) put(pending + column, get(pending + column) + result);
    };
    if constexpr (f > Function::relu && kLanes < 16) {
      // In one loop, the formula's long chain would fill the processor's scheduler with
      // instructions that must wait. So each of its three steps has a loop over a few packs.
      // Each loop fetches one tensor ahead, which keeps the memory busy throughout.
      constexpr Index kRun = 128;  // columns
      constexpr bool exact = f == Function::gelu;
      const Smooth<f> curve{call.options.rate};
      alignas(64) float inputs[kRun], powers[kRun], inverses[kRun];
      for (Index first = 0; first < width; first += kRun) {
        const Index count = width - first < kRun ? width - first : kRun;
        sweep(0, count, [&](Index at, auto extent) NORMFUSE_LAMBDA {
          if (backward) S::prefetch(dy, first + at + kAhead);
          const Pack z = load(first + at, extent);
          put(inputs + at, z), put(powers + at, {curve.exponent(z.a), curve.exponent(z.b)});
          if (exact) put(inverses + at, {curve.inverse(z.a), curve.inverse(z.b)});
        });
        for (Index at = 0; at < count; at += kPack) {
          const Pack exponent = get(powers + at);
          S::prefetch(input, first + at + kAhead);
          put(powers + at, {decay(exponent.a), decay(exponent.b)});
        }
        sweep(0, count, [&](Index at, auto extent) NORMFUSE_LAMBDA {
          if (!backward || call.dinput.data) S::prefetch(output, first + at + kAhead);
          const Pack z = get(inputs + at), power = get(powers + at);
          const Pack u = get((exact ? inverses : powers) + at);
          store(first + at, extent, curve.from(z.a, power.a, u.a), curve.from(z.b, power.b, u.b));
        });
      }
    } else {
      sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
        if (!backward || f != Function::identity) S::prefetch(input, column + kAhead);
        if (backward) S::prefetch(dy, column + kAhead);
        if (!backward || call.dinput.data) S::prefetch(output, column + kAhead);
        const Pack z = load(column, extent);
        store(column, extent, evaluate<f>(z.a, call.options.rate),
              evaluate<f>(z.b, call.options.rate));
      });
    }
    if (sums && ((row + 1 - begin) % kRowsPerCarry == 0 || row + 1 == end)) {
      for (Index column = 0; column < width; column += kPack)
        carry(total + column, pending + column);
    }
  }
}

}  // namespace normfuse::NORMFUSE_ISA
