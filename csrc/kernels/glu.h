// The gated linear unit.
//
//   y = f(gate) * up
//   dgate = dy * up * f'(gate)        dup = dy * f(gate)
#pragma once

#include "vector/activations.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

template <Function f>
NORMFUSE_INLINE Gated evaluate(Pack z) {
  if constexpr (f == Function::silu || f == Function::sigmoid) {
    return evaluate(f, z, lesser_share(f, z));
  } else {
    const Curve a = evaluate<f>(z.a), b = evaluate<f>(z.b);
    return {{a.value, b.value}, {a.slope, b.slope}};
  }
}

template <class S, Function f, bool backward>
void glu_rows(const Glu& shared, Index begin, Index end) {
  const Glu call = shared;  // to the compiler, any store might change the original
  constexpr Index kAhead = 2048 / (S::kFloat32 ? 4 : 2);  // columns
  for (Index row = begin; row < end; ++row) {
    const Row gate = row_of(call.gate, row), up = row_of(call.up, row), dy = row_of(call.dy, row);
    sweep(0, call.options.width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
      S::prefetch(gate, column + kAhead), S::prefetch(up, column + kAhead);
      const Gated curve = evaluate<f>(S::load(gate, column, extent));
      const Pack factor = S::load(up, column, extent);
      if constexpr (backward) {
        S::prefetch(dy, column + kAhead);
        const Pack incoming = S::load(dy, column, extent);
        if (call.dgate.data) {
          S::store(row_of(call.dgate, row), column, extent, incoming * factor * curve.slope);
        }
        if (call.dup.data) S::store(row_of(call.dup, row), column, extent, incoming * curve.value);
      } else {
        S::store(row_of(call.y, row), column, extent, curve.value * factor);
      }
    });
  }
  finish_streams();
}

}  // namespace normfuse::NORMFUSE_ISA
