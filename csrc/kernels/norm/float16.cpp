// With the mixed storage, whose code the baseline shares.
#include "kernels/norm/variants.h"

namespace normfuse::NORMFUSE_ISA {
NORMFUSE_INSTANTIATE(Type::float16)
NORMFUSE_INSTANTIATE(Type::mixed)
}  // namespace normfuse::NORMFUSE_ISA
