#include "binding/dispatch.h"

namespace normfuse {

namespace baseline {
extern const Kernels kernels[];
}
namespace avx2 {
extern const Kernels kernels[];
}
namespace avx512 {
extern const Kernels kernels[];
}
namespace neon {
extern const Kernels kernels[];
}

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // F16C, which not every compiler can ask about, is older than both.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#if defined(NORMFUSE_HAS_AVX512)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", avx512::kernels});
    }
#endif
    sets.push_back({"avx2", avx2::kernels});
  }
#elif defined(__aarch64__)
  sets.push_back({"neon", neon::kernels});
#endif
  sets.push_back({"baseline", baseline::kernels});
  return sets;
}

}  // namespace normfuse
