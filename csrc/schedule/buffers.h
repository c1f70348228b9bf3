// A call's memory: scratch space, and how its outputs are best written.
#pragma once

#include <initializer_list>
#include <memory>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "calls/call.h"

namespace normfuse {

constexpr Index kCacheLine = 64;
// The bytes of a whole call past which it outgrows L2, and a typical L3.
constexpr Index kFarBytes = Index{2} << 20;
constexpr Index kStreamBytes = Index{24} << 20;

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index padded(Index width) { return ceil_div(width, kPadding) * kPadding; }
inline Index size_of(Type type) { return type == Type::float32 ? 4 : 2; }

// Each worker's own floats.
struct PerWorker {
  float* first;
  Index stride;

  float* operator[](int worker) const { return first + worker * stride; }
};

// Uninitialised floats, aligned to a cache line, that last as long as this object.
class Scratch {
 public:
  float* take(Index floats) {
    if (floats == 0) return nullptr;
    pieces_[count_].reset(static_cast<float*>(operator new(floats * sizeof(float), kAlignment)));
    return pieces_[count_++].get();
  }

  // With gaps, or a core's prefetcher would run on into the lines that the next worker writes.
  PerWorker take(int workers, Index floats) {
    const Index stride = floats && workers > 1 ? floats + kGap : floats;
    return {take(workers * stride), stride};
  }

 private:
  static constexpr Index kGap = 2048;
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(float* piece) const { operator delete(piece, kAlignment); }
  };
  std::unique_ptr<float, Free> pieces_[8];  // the most that any call takes
  int count_ = 0;
};

// Replaces a parameter with a prepared copy.
inline void convert(const Kernels& kernels, Columns& parameter, float offset, Index width,
                    Scratch& scratch) {
  if (!parameter.data) return;
  float* prepared = scratch.take(padded(width));
  kernels.prepare(parameter, offset, width, prepared);
  parameter = {reinterpret_cast<char*>(prepared), sizeof(float), Type::float32, true};
}

template <class... Tensors>
void move_to(Index sample, Tensors&... tensors) {
  ((tensors.data += tensors.data ? sample * tensors.batch_stride : 0), ...);
}

inline Index bytes_of(std::initializer_list<const Rows*> tensors, Index elements) {
  Index bytes = 0;
  for (const Rows* tensor : tensors) bytes += tensor->data ? elements * size_of(tensor->type) : 0;
  return bytes;
}

// A large, dense output is usually fresh memory, whose page faults cost more than the norm.
inline void advise([[maybe_unused]] const Rows& output, [[maybe_unused]] Index elements) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePage = Index{2} << 20;
  const Index bytes = elements * size_of(output.type);
  if (!output.data || bytes < 2 * kHugePage) return;
  const Index skipped = -reinterpret_cast<std::uintptr_t>(output.data) % kHugePage;
  madvise(output.data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

inline void prepare_output(Rows& output, Index rows, Index width, bool stream) {
  const Index row_bytes = width * size_of(output.type);
  if (!output.data || output.stride != row_bytes) return;
  const auto address = reinterpret_cast<std::uintptr_t>(output.data);
  advise(output, rows * width);
  output.stream = stream && (address | row_bytes) % kCacheLine == 0;
}

}  // namespace normfuse
