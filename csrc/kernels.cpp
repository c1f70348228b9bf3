// The kernels of one instruction set. The build compiles this file once for each.
#include "backward.h"
#include "forward.h"

namespace normfuse::NORMFUSE_ISA {
namespace {

template <template <class, bool, bool> class Kernel, class S>
auto variant(bool first, bool second) {
  if (first) return second ? Kernel<S, true, true>::run : Kernel<S, true, false>::run;
  return second ? Kernel<S, false, true>::run : Kernel<S, false, false>::run;
}

template <class S>
void forward(const Forward& call, Index begin, Index end, Index tile, float* scratch) {
  const auto run = variant<ForwardKernel, S>(call.options.center, call.residual.data);
  run(call, begin, end, tile, scratch);
}

template <class S>
void backward(const Backward& call, Index begin, Index end, Index tile, float* scratch,
              float* partials) {
  const auto run = variant<BackwardKernel, S>(call.options.center, call.options.keeps_n);
  run(call, begin, end, tile, scratch, partials);
}

template <Type storage, class S = Storage<storage>>
constexpr Kernels kernels_for{S::prepare, forward<S>, backward<S>, finish<S>};

}  // namespace

// Indexed by Type.
extern const Kernels kernels[] = {kernels_for<Type::float32>, kernels_for<Type::bfloat16>,
                                  kernels_for<Type::float16>, kernels_for<Type::mixed>};

}  // namespace normfuse::NORMFUSE_ISA
