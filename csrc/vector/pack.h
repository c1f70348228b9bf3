// A pack is the two vectors that a kernel handles in one step; and the loops over a row of packs.
#pragma once

#include "vector/memory.h"

namespace normfuse::NORMFUSE_ISA {

constexpr Index kPack = 2 * kLanes;
static_assert(kPadding % kPack == 0 && kMostTileRows % kLanes == 0);

struct Pack {
  Vec a, b;
};

NORMFUSE_INLINE Pack both(float value) { return {splat(value), splat(value)}; }
NORMFUSE_INLINE Pack operator+(Pack x, Pack y) { return {x.a + y.a, x.b + y.b}; }
NORMFUSE_INLINE Pack operator-(Pack x, Pack y) { return {x.a - y.a, x.b - y.b}; }
NORMFUSE_INLINE Pack operator*(Pack x, Pack y) { return {x.a * y.a, x.b * y.b}; }
NORMFUSE_INLINE Pack fma(Pack x, Pack y, Pack z) {
  return {fma(x.a, y.a, z.a), fma(x.b, y.b, z.b)};
}

// Scratch rows are padded, so they are read and written in whole packs.
NORMFUSE_INLINE Pack get(const float* scratch) {
  return {read<Vec>((const char*)scratch), read<Vec>((const char*)(scratch + kLanes))};
}
NORMFUSE_INLINE void put(float* scratch, Pack x) {
  write((char*)scratch, x.a);
  write((char*)(scratch + kLanes), x.b);
}
NORMFUSE_INLINE Index padded(Index width) { return (width + kPadding - 1) / kPadding * kPadding; }

// How many columns of a pack lie inside the row. A tail's other lanes load as zero.
struct Whole {
  static constexpr bool whole = true;
  static constexpr int count = kPack;
};
struct Tail {
  static constexpr bool whole = false;
  int count;  // from 1 to kPack
};

// Calls step(column, extent) for each pack of [begin, end).
template <class Step>
NORMFUSE_INLINE void sweep(Index begin, Index end, Step step) {
  Index column = begin;
  for (; column + kPack <= end; column += kPack) step(column, Whole{});
  if (column < end) step(column, Tail{int(end - column)});
}

// The same from column 0, two packs a turn: step(column, extent, even).
template <class Step>
NORMFUSE_INLINE void sweep_unrolled(Index width, Step step) {
  Index column = 0;
  for (; column + 2 * kPack <= width; column += 2 * kPack) {
    step(column, Whole{}, true);
    step(column + kPack, Whole{}, false);
  }
  if (column + kPack <= width) step(column, Whole{}, true), column += kPack;
  if (column < width) step(column, Tail{int(width - column)}, true);
}

// A width that is known to the compiler. Its loops are written out, and have no tail.
template <Index width>
struct Fixed {
  constexpr operator Index() const { return width; }
};

template <Index width, class Step>
NORMFUSE_INLINE void sweep(Index, Fixed<width>, Step step) {
  for (Index column = 0; column < width; column += kPack) step(column, Whole{});
}

template <Index width, class Step>
NORMFUSE_INLINE void sweep_unrolled(Fixed<width> end, Step step) {
  sweep(0, end, step);
}

// Moves `pending` into `total` and leaves behind what that rounded away, as in Kahan's summation.
NORMFUSE_INLINE void carry(Vec& total, Vec& pending) {
  const Vec updated = total + pending;
  pending = updated - updated == 0 ? pending - (updated - total) : Vec{};  // infinity stays itself
  total = updated;
}
NORMFUSE_INLINE void carry(Pack& total, Pack& pending) {
  carry(total.a, pending.a);
  carry(total.b, pending.b);
}

NORMFUSE_INLINE void carry(float* total, float* pending) {
  Pack sum = get(total), rest = get(pending);
  carry(sum, rest);
  put(total, sum), put(pending, rest);
}

// Two sums over a row, each left spread over the lanes of one vector: `a` and `b` of the result.
// step(column, extent, first, second) adds one pack to both.
template <class Step>
NORMFUSE_INLINE Pack sum_row(Index width, Step step) {
  // Adding k equal terms errs by up to k / 4 roundings, so no lane adds more than 32 in a run.
  constexpr Index kRun = 32 * 2 * kPack;
  Pack total{}, pending{};
  for (Index column = 0;;) {
    const Index end = width - column < kRun ? width : column + kRun;
    Pack first{}, second{};
    if (column + 2 * kPack <= end) {
      Pack first_odd{}, second_odd{};  // more chains, to hide the latency of an addition
      for (; column + 2 * kPack <= end; column += 2 * kPack) {
        step(column, Whole{}, first, second);
        step(column + kPack, Whole{}, first_odd, second_odd);
      }
      first = first + first_odd, second = second + second_odd;
    }
    if (column + kPack <= end) step(column, Whole{}, first, second), column += kPack;
    if (column < end) step(column, Tail{int(end - column)}, first, second);
    const Pack run{first.a + first.b, second.a + second.b};
    if (width <= kRun) return run;
    pending = pending + run;
    carry(total, pending);
    if (end == width) return total;
  }
}

template <Index width, class Step>
NORMFUSE_INLINE Pack sum_row(Fixed<width>, Step step) {
  static_assert(width == kPack || width == 2 * kPack);
  Pack first{}, second{};
  step(0, Whole{}, first, second);
  if constexpr (width > kPack) {
    Pack first_odd{}, second_odd{};
    step(kPack, Whole{}, first_odd, second_odd);
    first = first + first_odd, second = second + second_odd;
  }
  return {first.a + first.b, second.a + second.b};
}

}  // namespace normfuse::NORMFUSE_ISA
