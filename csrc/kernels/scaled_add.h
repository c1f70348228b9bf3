// An addition with a factor on its branch.
//
//   y = residual + scale * (input + bias)
//   dinput = dy * scale        dbias = the sum over rows of that
//   dscale = the sum over rows of dy * (input + bias)
#pragma once

#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

// Rows [begin, end). Backward leaves their shares of dbias and of dscale in `total`.
template <class S, bool backward>
void add_scaled(const ScaledAdd& shared, Index begin, Index end, float* pending, float* total) {
  constexpr Index kRowsPerCarry = 16;
  constexpr Index kAhead = 2048 / (S::kFloat32 ? 4 : 2);  // columns
  const ScaledAdd call = shared;  // to the compiler, any store might change the original
  const Index width = call.options.width, stride = padded(width);
  const float *scale = (const float*)call.scale.data, *bias = (const float*)call.bias.data;
  const bool reads = !backward || call.dscale.data, writes = !backward || call.dinput.data;
  const Index sums = backward && (call.dbias.data || call.dscale.data) ? 2 * stride : 0;
  for (Index column = 0; column < sums; column += kPack) {
    put(pending + column, Pack{}), put(total + column, Pack{});
  }
  for (Index row = begin; row < end; ++row) {
    const Row input = row_of(call.input, row);
    const Row other = row_of(backward ? call.dy : call.residual, row);
    const Row output =
        UsualForm<false, false>::output(row_of(backward ? call.dinput : call.y, row));
    sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
      S::prefetch(other, column + kAhead);
      if (reads) S::prefetch(input, column + kAhead);
      if (writes) S::prefetch(output, column + kAhead);
      Pack z = reads ? S::load(input, column, extent) : Pack{};
      if (bias) z = z + get(bias + column);
      const Pack x = S::load(other, column, extent), factor = get(scale + column);
      const Pack result = backward ? x * factor : fma(z, factor, x);
      if (writes) S::store(output, column, extent, result);
      if (!sums) return;
      put(pending + column, get(pending + column) + result);
      put(pending + stride + column, fma(x, z, get(pending + stride + column)));
    });
    if ((row + 1 - begin) % kRowsPerCarry == 0 || row + 1 == end) {
      for (Index column = 0; column < sums; column += kPack)
        carry(total + column, pending + column);
    }
  }
}

}  // namespace normfuse::NORMFUSE_ISA
