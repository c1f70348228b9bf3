#pragma once

#include <vector>

#include "calls/call.h"

namespace normfuse {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // indexed by Type
};

// Those that this processor can run, best first.
std::vector<InstructionSet> instruction_sets();

}  // namespace normfuse
