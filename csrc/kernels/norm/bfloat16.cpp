#include "kernels/norm/variants.h"

namespace normfuse::NORMFUSE_ISA {
NORMFUSE_INSTANTIATE(Type::bfloat16)
}  // namespace normfuse::NORMFUSE_ISA
