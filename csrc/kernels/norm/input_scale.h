// What multiplies an add norm's branch.
#pragma once

#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

// A row's place among all of a call's rows, whatever its sample.
NORMFUSE_INLINE Index number_of(Numbering numbering, Index row) {
  return numbering.first + row * numbering.step;
}

// One pack of input_scale, which is 1 where it is absent. Its columns are prepared.
template <class S, class Extent>
NORMFUSE_INLINE Pack load_input_scale(const InputScale& scale, Numbering numbering, Index row,
                                      Index column, Extent extent) {
  if (scale.columns.data) return get((const float*)scale.columns.data + column);
  if (scale.elements.data) return S::load(row_of(scale.elements, row), column, extent);
  return both(scale.scalars ? scale.scalars[number_of(numbering, row)] : 1);
}

}  // namespace normfuse::NORMFUSE_ISA
