// The kernels of one instruction set. The build compiles this file once for each.
#include "activation.h"
#include "backward.h"
#include "forward.h"

namespace normfuse::NORMFUSE_ISA {
namespace {

template <template <class, class, bool, bool> class Kernel, class S, class W>
auto variant(bool center, bool flag) {
  if (center) return flag ? Kernel<S, W, true, true>::run : Kernel<S, W, true, false>::run;
  return flag ? Kernel<S, W, false, true>::run : Kernel<S, W, false, false>::run;
}

template <template <class, class, bool, bool> class Kernel, class S>
auto variant(const Options& options, bool flag) {
  if constexpr (S::kHasForms) {
    if (options.width == Width16::of(options))
      return variant<Kernel, S, Width16>(options.center, flag);
  }
  return variant<Kernel, S, AnyWidth>(options.center, flag);
}

template <class S>
void forward(const Forward& call, Index begin, Index end, Index tile, float* scratch) {
  const auto run = variant<ForwardKernel, S>(call.options, call.residual.data);
  run(call, begin, end, tile, scratch);
}

template <class S>
void backward(const Backward& call, Index begin, Index end, Index tile, float* scratch,
              float* partials) {
  const auto run = variant<BackwardKernel, S>(call.options, call.options.keeps_n);
  run(call, begin, end, tile, scratch, partials);
}

template <class S, Function... f>
void activate_any(const Activation& call, Index begin, Index end, float* scratch, float* partials) {
  static constexpr decltype(Kernels::activate) variants[][2] = {
      {activate<S, f, false>, activate<S, f, true>}...};
  variants[int(call.function)][call.dy.data != nullptr](call, begin, end, scratch, partials);
}

template <class S>
constexpr auto activations =
    activate_any<S, Function::identity, Function::relu, Function::gelu, Function::gelu_tanh>;
template <>
constexpr decltype(Kernels::activate) activations<Storage<Type::mixed>> = nullptr;

template <Type storage, class S = Storage<storage>>
constexpr Kernels kernels_for{S::prepare, forward<S>, backward<S>, activations<S>, finish<S>};

}  // namespace

// Indexed by Type.
extern const Kernels kernels[] = {kernels_for<Type::float32>, kernels_for<Type::bfloat16>,
                                  kernels_for<Type::float16>, kernels_for<Type::mixed>};

}  // namespace normfuse::NORMFUSE_ISA
