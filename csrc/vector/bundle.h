// Several vectors that take each step of a long formula together.
//
// An exponential is a chain of a dozen dependent instructions. Written a vector at a time, a few
// chains fill the processor's scheduler with instructions that must wait, and its units idle.
#pragma once

#include "vector/pack.h"

namespace normfuse::NORMFUSE_ISA {

template <int packs>
struct Bundle {
  Pack at[packs];
};

NORMFUSE_INLINE Pack pack_of(Vec x, int) { return {x, x}; }
NORMFUSE_INLINE Pack pack_of(float x, int) { return both(x); }
template <int packs>
NORMFUSE_INLINE Pack pack_of(const Bundle<packs>& x, int index) {
  return x.at[index];
}

// step(...) on each vector of the bundles. A single vector or a float stands for a bundle of them.
template <class Step, int packs, class... Others>
NORMFUSE_INLINE Bundle<packs> each(Step step, const Bundle<packs>& first, const Others&... others) {
  Bundle<packs> result;
#pragma GCC unroll 4
  for (int i = 0; i < packs; ++i) {
    result.at[i] = {step(first.at[i].a, pack_of(others, i).a...),
                    step(first.at[i].b, pack_of(others, i).b...)};
  }
  return result;
}

template <int packs, class Other>
NORMFUSE_INLINE Bundle<packs> operator+(const Bundle<packs>& x, const Other& y) {
  return each([](Vec a, Vec b) NORMFUSE_LAMBDA { return a + b; }, x, y);
}
template <int packs, class Other>
NORMFUSE_INLINE Bundle<packs> operator-(const Bundle<packs>& x, const Other& y) {
  return each([](Vec a, Vec b) NORMFUSE_LAMBDA { return a - b; }, x, y);
}
template <int packs, class Other>
NORMFUSE_INLINE Bundle<packs> operator*(const Bundle<packs>& x, const Other& y) {
  return each([](Vec a, Vec b) NORMFUSE_LAMBDA { return a * b; }, x, y);
}
template <int packs, class Factor, class Term>
NORMFUSE_INLINE Bundle<packs> fma(const Bundle<packs>& x, const Factor& y, const Term& z) {
  return each([](Vec a, Vec b, Vec c) NORMFUSE_LAMBDA { return fma(a, b, c); }, x, y, z);
}

template <int packs, class Term, class... Higher>
NORMFUSE_INLINE Bundle<packs> polynomial(const Bundle<packs>& x, Term constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 1) {
    return fma(x, higher..., constant);
  } else {
    return fma(polynomial(x, higher...), x, constant);
  }
}

// The columns of one step: whole packs, or one pack that may be a tail.
template <int count, class Extent = Whole>
struct Span {
  static constexpr int packs = count;
  Extent extent;
};

// Calls step(column, span) along a row, with as many packs as are left, up to `packs`.
template <int packs, class Step>
NORMFUSE_INLINE void sweep_bundles(Index begin, Index end, Step step) {
  for (; begin + packs * kPack <= end; begin += packs * kPack) step(begin, Span<packs>{});
  for (; begin < end; begin += kPack) {
    step(begin, Span<1, Tail>{{int(end - begin < kPack ? end - begin : kPack)}});
  }
}

}  // namespace normfuse::NORMFUSE_ISA
