// Runs a whole call: scratch memory, tile sizes and threads.
#pragma once

#include "calls/call.h"

namespace normfuse {

bool threaded();

// Each group of rows has its own partial sums. Groups depend on the shape alone, so the parameters'
// gradients do not depend on the threads. One costs about as much as a row.
Index groups_for(Index rows, Index width);
// The floats of statistics for one sample's rows.
Index stats_size(const Options& options, Index rows);
// For save_output: see `recoverable` in normfuse/ops/norm.py.
bool recoverable(const Kernels& kernels, const Options& options, Columns weight, Columns bias,
                 float least, float ratio);
// From [samples, width, rows] to [samples, rows, width], both contiguous.
void transpose(const Rows& from, const Rows& to, Index samples, Index width, Index rows,
               int threads);
void run(const Kernels& kernels, Forward& call, int threads);
void run(const Kernels& kernels, Backward& call, int threads);
void run(const Kernels& kernels, Activation call, int threads);
void run(const Kernels& kernels, Glu& call, int threads);
void run(const Kernels& kernels, ClampedGlu& call, int threads);
void run(const Kernels& kernels, ScaledAdd& call, int threads);
void run(const Kernels& kernels, Rotary& call, int threads);
void run(const Kernels& kernels, GroupNorm& call, int threads);
void run(const Kernels& kernels, CrossEntropy& call, int threads);

}  // namespace normfuse
