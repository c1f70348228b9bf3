// The build compiles this file once for each instruction set.
#include "kernels/group_norm.h"
#include "kernels/layer_kernels.h"

namespace normfuse::NORMFUSE_ISA {

template <Type storage>
void group_norm(const GroupNorm& call, Step step, Index unit, Index begin, Index end,
                double* partials, float* scratch) {
  GroupNormKernel<Storage<storage>>::run(call, step, unit, begin, end, partials, scratch);
}

#define NORMFUSE_INSTANTIATE(storage) \
  template void group_norm<storage>(const GroupNorm&, Step, Index, Index, Index, double*, float*);
NORMFUSE_INSTANTIATE(Type::float32)
NORMFUSE_INSTANTIATE(Type::bfloat16)
NORMFUSE_INSTANTIATE(Type::float16)
NORMFUSE_INSTANTIATE(Type::mixed)

}  // namespace normfuse::NORMFUSE_ISA
