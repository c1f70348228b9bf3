// The table of one instruction set's kernels. The build compiles this file once for each.
#include "kernels/layer_kernels.h"
#include "kernels/norm/backward.h"

namespace normfuse::NORMFUSE_ISA {
namespace {

template <Type storage, class S = Storage<storage>>
constexpr Kernels kernels_for{S::prepare,
                              sigmoid,
                              recoverable<S>,
                              forward<storage>,
                              backward<storage>,
                              scaled_forward<storage>,
                              scaled_backward<storage>,
                              forward_channels<storage>,
                              backward_channels<storage>,
                              activation<storage>,
                              glu<storage>,
                              clamped_glu,
                              scaled_add<storage>,
                              rotary<storage>,
                              group_norm<storage>,
                              cross_entropy<storage>,
                              finish<S>};

}  // namespace

// Indexed by Type.
extern const Kernels kernels[] = {kernels_for<Type::float32>, kernels_for<Type::bfloat16>,
                                  kernels_for<Type::float16>, kernels_for<Type::mixed>};

}  // namespace normfuse::NORMFUSE_ISA
