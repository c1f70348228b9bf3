// The kernels of one instruction set. The build compiles this file once for each.
#include "kernels/layer_kernels.h"
#include "kernels/norm/backward.h"
#include "kernels/norm/channels.h"
#include "kernels/norm/forward.h"

namespace normfuse::NORMFUSE_ISA {
namespace {

template <template <class, class, bool, Source> class Kernel, class S, class Width, Source source>
auto centering(bool center) {
  return center ? Kernel<S, Width, true, source>::run : Kernel<S, Width, false, source>::run;
}

template <template <class, class, bool, Source> class Kernel, class S, class Width>
auto ungated(bool center, bool add) {
  if (add) return centering<Kernel, S, Width, Source::add>(center);
  return centering<Kernel, S, Width, Source::plain>(center);
}

template <template <class, class, bool, Source> class Kernel, class S, class Call>
auto variant(const Call& call, bool add) {
  const Options& options = call.options;
  if (options.gate_first) return Kernel<S, AnyWidth, false, Source::factor_before>::run;
  if (factors_of(call).data) {
    return centering<Kernel, S, AnyWidth, Source::factor_after>(options.center);
  }
  if constexpr (S::kHasForms && kPack <= 16) {  // a wider pack leaves such rows to AVX2
    if (options.width == Width16::of(options) && options.quantization == Quantization::none)
      return ungated<Kernel, S, Width16>(options.center, add);
  }
  return ungated<Kernel, S, AnyWidth>(options.center, add);
}

template <class S>
void forward(const Forward& call, Index begin, Index end, Index tile, float* scratch) {
  const auto run = variant<ForwardKernel, S>(call, call.residual.data);
  run(call, begin, end, tile, scratch);
}

template <class S>
void backward(const Backward& call, Index begin, Index end, Index tile, float* scratch,
              float* partials) {
  const Saved saved = call.options.saved;
  const auto run = variant<BackwardKernel, S>(call, saved == Saved::n || saved == Saved::y);
  run(call, begin, end, tile, scratch, partials);
}

template <class S>
void forward_channels(const Forward& call, Index begin, Index end, Index block) {
  const auto run =
      call.options.center ? ChannelKernel<S, true>::forward : ChannelKernel<S, false>::forward;
  run(call, begin, end, block);
}

template <class S>
void backward_channels(const Backward& call, Index begin, Index end, Index block, float* scratch,
                       float* partials) {
  const auto run =
      call.options.center ? ChannelKernel<S, true>::backward : ChannelKernel<S, false>::backward;
  run(call, begin, end, block, scratch, partials);
}

template <Type storage, class S = Storage<storage>>
constexpr Kernels kernels_for{S::prepare,
                              sigmoid,
                              recoverable<S>,
                              forward<S>,
                              backward<S>,
                              scaled_forward<storage>,
                              scaled_backward<storage>,
                              forward_channels<S>,
                              backward_channels<S>,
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
