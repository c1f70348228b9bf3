// Shares work between OpenMP's threads, which are torch's too.
#pragma once

#include <algorithm>
#include <exception>

#if defined(_OPENMP)
#include <omp.h>
#include <pthread.h>
#endif

#include "calls/call.h"

namespace normfuse {

constexpr Index kElementsPerThread = 16384;  // less takes about as long as waking a thread

inline int workers_for(Index elements, Index tasks, int threads) {
  return int(std::max<Index>(1, std::min({elements / kElementsPerThread, tasks, Index{threads}})));
}

#if defined(_OPENMP)
// After a fork, libgomp would wait for ever for the threads that the parent had started.
inline bool can_start_threads() {
  static bool forked = false;
  static const bool watching = pthread_atfork(nullptr, nullptr, [] { forked = true; }) == 0;
  return watching && !forked;
}
#endif

// Calls work(worker, begin, end) on even shares of [0, tasks).
template <class Work>
void share(Index tasks, [[maybe_unused]] int workers, [[maybe_unused]] int threads, Work work) {
#if defined(_OPENMP)
  if (workers > 1 && can_start_threads()) {
    std::exception_ptr failure;
    // Always torch's full team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
    try {
      const int worker = omp_get_thread_num(), team = std::min(workers, omp_get_num_threads());
      if (worker < team) work(worker, tasks * worker / team, tasks * (worker + 1) / team);
    } catch (...) {  // out of memory, which would otherwise end the process
#pragma omp critical(normfuse_failure)
      failure = std::current_exception();
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  work(0, 0, tasks);
}

}  // namespace normfuse
