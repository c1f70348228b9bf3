// Picks a call's norm kernel. The files beside this one compile it, side by side, for each storage.
#pragma once

#include "kernels/layer_kernels.h"
#include "kernels/norm/backward.h"
#include "kernels/norm/channels.h"
#include "kernels/norm/forward.h"

namespace normfuse::NORMFUSE_ISA {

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

template <Type storage>
void forward(const Forward& call, Index begin, Index end, Index tile, float* scratch) {
  const auto run = variant<ForwardKernel, Storage<storage>>(call, call.residual.data);
  run(call, begin, end, tile, scratch);
}

template <Type storage>
void backward(const Backward& call, Index begin, Index end, Index tile, float* scratch,
              float* partials) {
  const Saved saved = call.options.saved;
  const auto run =
      variant<BackwardKernel, Storage<storage>>(call, saved == Saved::n || saved == Saved::y);
  run(call, begin, end, tile, scratch, partials);
}

template <Type storage>
void forward_channels(const Forward& call, Index begin, Index end, Index block) {
  using S = Storage<storage>;
  const auto run =
      call.options.center ? ChannelKernel<S, true>::forward : ChannelKernel<S, false>::forward;
  run(call, begin, end, block);
}

template <Type storage>
void backward_channels(const Backward& call, Index begin, Index end, Index block, float* scratch,
                       float* partials) {
  using S = Storage<storage>;
  const auto run =
      call.options.center ? ChannelKernel<S, true>::backward : ChannelKernel<S, false>::backward;
  run(call, begin, end, block, scratch, partials);
}

#define NORMFUSE_INSTANTIATE(storage)                                                    \
  template void forward<storage>(const Forward&, Index, Index, Index, float*);           \
  template void backward<storage>(const Backward&, Index, Index, Index, float*, float*); \
  template void forward_channels<storage>(const Forward&, Index, Index, Index);          \
  template void backward_channels<storage>(const Backward&, Index, Index, Index, float*, float*);

}  // namespace normfuse::NORMFUSE_ISA
