// Makes rows of a tensor that has its channels first in memory. torch's copy takes an element at a
// time from lines that evict each other, and can take ten times as long as the norm that follows.
#include <cstring>
#include <utility>

#include "schedule/buffers.h"
#include "schedule/schedule.h"
#include "schedule/threads.h"

namespace normfuse {
namespace {

constexpr Index kRun = 256;  // the positions of one task

// A square of one 16-byte vector to a side, which every processor has.
template <class T, int... lane>
inline void transpose_square(const T* from, T* to, Index width, Index rows,
                             std::integer_sequence<int, lane...>) {
  constexpr int n = sizeof...(lane);
  typedef T Vector __attribute__((vector_size(16)));
  Vector v[n];
  (std::memcpy(&v[lane], from + lane * rows, 16), ...);
  const auto zip = [](Vector a, Vector b, int half) {
    return half ? Vector{(lane % 2 ? b : a)[(n + lane) / 2]...}
                : Vector{(lane % 2 ? b : a)[lane / 2]...};
  };
#pragma GCC unroll 3
  for (int done = 1; done < n; done *= 2) {
    const Vector zipped[] = {zip(v[lane / 2], v[(n + lane) / 2], lane % 2)...};
    ((v[lane] = zipped[lane]), ...);
  }
  (std::memcpy(to + lane * width, &v[lane], 16), ...);
}

template <class T>
void transpose_run(const T* from, T* to, Index count, Index width, Index rows) {
  constexpr int n = 16 / sizeof(T), kAhead = 16;
  const Index columns = width / n * n, positions = count / n * n;
  for (Index column = 0; column < columns; column += n) {
    for (Index row = 0; row < positions; row += n) {
      const T* source = from + column * rows + row;
      for (int i = row / n % 4; i < n; i += 4)
        __builtin_prefetch(source + (kAhead + i) * rows, 0, 2);
      transpose_square(source, to + row * width + column, width, rows,
                       std::make_integer_sequence<int, n>{});
    }
  }
  for (Index row = 0; row < count; ++row) {
    for (Index column = row < positions ? columns : 0; column < width; ++column) {
      to[row * width + column] = from[column * rows + row];
    }
  }
}

}  // namespace

void transpose(const Rows& from, const Rows& to, Index samples, Index width, Index rows,
               int threads) {
  const Index runs = ceil_div(rows, kRun), elements = samples * rows * width;
  const auto copy = [&]<class T>(T, Index task) {
    const Index before = task / runs * rows * width, first = task % runs * kRun;
    transpose_run((const T*)from.data + before + first, (T*)to.data + before + first * width,
                  std::min(kRun, rows - first), width, rows);
  };
  advise(to, elements);
  share(samples * runs, workers_for(elements, samples * runs, threads), threads,
        [&](int, Index begin, Index end) {
          for (Index task = begin; task < end; ++task) {
            to.type == Type::float32 ? copy(std::uint32_t{}, task) : copy(std::uint16_t{}, task);
          }
        });
}

}  // namespace normfuse
