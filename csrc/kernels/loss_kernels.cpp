// The build compiles this file once for each instruction set.
#include "kernels/cross_entropy.h"
#include "kernels/layer_kernels.h"

namespace normfuse::NORMFUSE_ISA {

template <Type storage>
void cross_entropy(const CrossEntropy& call, Index begin, Index end) {
  if constexpr (storage != Type::mixed) {  // which the binding refuses
    using S = Storage<storage>;
    (call.softcap ? LossKernel<S, true>::run : LossKernel<S, false>::run)(call, begin, end);
  }
}

template void cross_entropy<Type::float32>(const CrossEntropy&, Index, Index);
template void cross_entropy<Type::bfloat16>(const CrossEntropy&, Index, Index);
template void cross_entropy<Type::float16>(const CrossEntropy&, Index, Index);
template void cross_entropy<Type::mixed>(const CrossEntropy&, Index, Index);

}  // namespace normfuse::NORMFUSE_ISA
