// The kernels of a transformer layer's other work, which layer_kernels.cpp compiles on their own.
#pragma once

#include "call.h"

namespace normfuse::NORMFUSE_ISA {

template <Type storage>
void glu(const Glu& call, Index begin, Index end);
template <Type storage>
void rotary(const Rotary& call, Index begin, Index end, float* scratch, float* partials);

}  // namespace normfuse::NORMFUSE_ISA
