// The kernels that are compiled apart from kernels.cpp.
#pragma once

#include "calls/call.h"

namespace normfuse::NORMFUSE_ISA {

template <Type storage>
void forward(const Forward& call, Index begin, Index end, Index tile, float* scratch);
template <Type storage>
void backward(const Backward& call, Index begin, Index end, Index tile, float* scratch,
              float* partials);
template <Type storage>
void forward_channels(const Forward& call, Index begin, Index end, Index block);
template <Type storage>
void backward_channels(const Backward& call, Index begin, Index end, Index block, float* scratch,
                       float* partials);
template <Type storage>
void scaled_forward(const Forward& call, Index begin, Index end, Index tile, float* scratch);
template <Type storage>
void scaled_backward(const Backward& call, Index begin, Index end, Index tile, float* scratch,
                     float* partials);
template <Type storage>
void activation(const Activation& call, Index begin, Index end, float* scratch, float* partials);
template <Type storage>
void glu(const Glu& call, Index begin, Index end);
void clamped_glu(const ClampedGlu& call, Index begin, Index end);
template <Type storage>
void scaled_add(const ScaledAdd& call, Index begin, Index end, float* scratch, float* partials);
template <Type storage>
void rotary(const Rotary& call, Index begin, Index end, float* scratch, float* partials);
template <Type storage>
void group_norm(const GroupNorm& call, Step step, Index unit, Index begin, Index end,
                double* partials, float* scratch);
template <Type storage>
void cross_entropy(const CrossEntropy& call, Index begin, Index end);

}  // namespace normfuse::NORMFUSE_ISA
