// The build compiles this file once for each instruction set.
#include "kernels/layer_kernels.h"

#include "kernels/glu.h"
#include "kernels/rotary.h"

namespace normfuse::NORMFUSE_ISA {
namespace {

template <class S, Function... f>
void glu_of(const Glu& call, Index begin, Index end) {
  const auto run = [&](auto forward, auto backward) {
    (call.dy.data ? backward : forward)(call, begin, end);
  };
  ((call.options.function == f ? run(glu_rows<S, f, false>, glu_rows<S, f, true>) : void()), ...);
}

}  // namespace

template <Type storage>
void glu(const Glu& call, Index begin, Index end) {
  glu_of<Storage<storage>, Function::silu, Function::gelu, Function::gelu_tanh, Function::sigmoid>(
      call, begin, end);
}

template <Type storage>
void rotary(const Rotary& call, Index begin, Index end, float* scratch, float* partials) {
  using S = Storage<storage>;
  const auto run = !call.normalizes      ? RotaryKernel<S, false, false>::run
                   : call.options.center ? RotaryKernel<S, true, true>::run
                                         : RotaryKernel<S, true, false>::run;
  run(call, begin, end, scratch, partials);
}

#define NORMFUSE_INSTANTIATE(storage)                   \
  template void glu<storage>(const Glu&, Index, Index); \
  template void rotary<storage>(const Rotary&, Index, Index, float*, float*);
NORMFUSE_INSTANTIATE(Type::float32)
NORMFUSE_INSTANTIATE(Type::bfloat16)
NORMFUSE_INSTANTIATE(Type::float16)
NORMFUSE_INSTANTIATE(Type::mixed)

}  // namespace normfuse::NORMFUSE_ISA
