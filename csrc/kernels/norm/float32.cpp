#include "kernels/norm/variants.h"

namespace normfuse::NORMFUSE_ISA {
NORMFUSE_INSTANTIATE(Type::float32)
}  // namespace normfuse::NORMFUSE_ISA
