// The add norms that have an input_scale or a scale. The build compiles this file once for each
// instruction set.
#include "kernels/layer_kernels.h"
#include "kernels/norm/backward.h"
#include "kernels/norm/forward.h"

namespace normfuse::NORMFUSE_ISA {
namespace {

// These wait for memory, so few are compiled. RMSNorm is LayerNorm's code with means of zero, and
// the rarer calls take the mixed storage, where that has the same order of lanes.
template <template <class, class, bool, Source> class Kernel, Type storage, class Call>
auto variant(const Call& call) {
  using Usual = Storage<storage == Type::float16 ? Type::mixed : storage>;
  using Rare = Storage<Storage<storage>::kSplit ? storage : Type::mixed>;
  return call.scale.data ? Kernel<Rare, AnyWidth, true, Source::scaled_factor_after>::run
                         : Kernel<Usual, AnyWidth, true, Source::scaled>::run;
}

}  // namespace

template <Type storage>
void scaled_forward(const Forward& call, Index begin, Index end, Index tile, float* scratch) {
  variant<ForwardKernel, storage>(call)(call, begin, end, tile, scratch);
}

template <Type storage>
void scaled_backward(const Backward& call, Index begin, Index end, Index tile, float* scratch,
                     float* partials) {
  variant<BackwardKernel, storage>(call)(call, begin, end, tile, scratch, partials);
}

#define NORMFUSE_INSTANTIATE(storage)                                                 \
  template void scaled_forward<storage>(const Forward&, Index, Index, Index, float*); \
  template void scaled_backward<storage>(const Backward&, Index, Index, Index, float*, float*);
NORMFUSE_INSTANTIATE(Type::float32)
NORMFUSE_INSTANTIATE(Type::bfloat16)
NORMFUSE_INSTANTIATE(Type::float16)
NORMFUSE_INSTANTIATE(Type::mixed)

}  // namespace normfuse::NORMFUSE_ISA
