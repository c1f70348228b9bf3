// The build compiles this file once for each instruction set.
#include "kernels/layer_kernels.h"

#include "kernels/rotary.h"

namespace normfuse::NORMFUSE_ISA {

template <Type storage>
void rotary(const Rotary& call, Index begin, Index end, float* scratch, float* partials) {
  using S = Storage<storage>;
  const auto run = !call.normalizes      ? RotaryKernel<S, false, false>::run
                   : call.options.center ? RotaryKernel<S, true, true>::run
                                         : RotaryKernel<S, true, false>::run;
  run(call, begin, end, scratch, partials);
}

#define NORMFUSE_INSTANTIATE(storage) \
  template void rotary<storage>(const Rotary&, Index, Index, float*, float*);
NORMFUSE_INSTANTIATE(Type::float32)
NORMFUSE_INSTANTIATE(Type::bfloat16)
NORMFUSE_INSTANTIATE(Type::float16)
NORMFUSE_INSTANTIATE(Type::mixed)

}  // namespace normfuse::NORMFUSE_ISA
