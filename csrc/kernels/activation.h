// The activation kernel.
//
//   z = input + bias
//   forward:   y = dropout(f(z))
//   backward:  dinput = dropout(dy) * f'(z)        dbias = the sum over rows of that
#pragma once

#include "vector/curves.h"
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
    sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
      if (!backward || f != Function::identity) S::prefetch(input, column + kAhead);
      if (backward) S::prefetch(dy, column + kAhead);
      if (!backward || call.dinput.data) S::prefetch(output, column + kAhead);
      Pack z = backward && f == Function::identity ? Pack{} : S::load(input, column, extent);
      if (call.bias.data) z = z + S::load(call.bias, column, extent);
      const Curve a = evaluate<f>(z.a), b = evaluate<f>(z.b);
      Pack result{a.value, b.value};
      if (backward) result = S::load(dy, column, extent) * Pack{a.slope, b.slope};
      if (call.seed) result = result * mask.factors<S>(column, call.options);
      if (!backward || call.dinput.data) S::store(output, column, extent, result);
      if (sums) put(pending + column, get(pending + column) + result);
    });
    if (sums && ((row + 1 - begin) % kRowsPerCarry == 0 || row + 1 == end)) {
      for (Index column = 0; column < width; column += kPack)
        carry(total + column, pending + column);
    }
  }
}

}  // namespace normfuse::NORMFUSE_ISA
