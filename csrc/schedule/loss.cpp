// Runs a whole call of cross-entropy.
#include <algorithm>

#include "calls/loss_call.h"
#include "schedule/buffers.h"
#include "schedule/schedule.h"
#include "schedule/threads.h"

namespace normfuse {
namespace {

constexpr Index kTurns = 8;
constexpr Index kWideBytes = 2048;  // of a row, so that its ragged ends are a small part of it

bool is_contiguous(const Strided& tensor, const CrossEntropy& call) {
  Index bytes = call.width * size_of(tensor.type);
  for (int dim = 2; dim >= 0; bytes *= call.sizes[dim--]) {
    if (call.sizes[dim] > 1 && tensor.strides[dim] != bytes) return false;
  }
  return true;
}

}  // namespace

void run(const Kernels& kernels, CrossEntropy& call, int threads) {
  const Index rows = call.rows, width = call.width, size = size_of(call.input.type);
  // A gradient that replaces its logits finds their lines in the cache.
  if (call.dy && call.dinput.data != call.input.data && is_contiguous(call.dinput, call)) {
    advise({call.dinput.data, width * size, call.dinput.type, false}, rows * width);
    call.stream = 2 * rows * width * size >= kStreamBytes && width * size >= kWideBytes &&
                  reinterpret_cast<std::uintptr_t>(call.dinput.data) % size == 0;
  }
  // Ignored rows cost little and come in runs, so the threads take stretches of rows in turn.
  const int workers = workers_for(rows * width, rows, threads);
  const Index stretches = workers * kTurns;
  share(workers, workers, threads, [&](int, Index begin, Index end) {
    for (Index first = begin; first < end; ++first) {
      for (Index stretch = first; stretch < stretches; stretch += workers) {
        kernels.cross_entropy(call, rows * stretch / stretches, rows * (stretch + 1) / stretches);
      }
    }
  });
}

}  // namespace normfuse
