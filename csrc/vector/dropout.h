// The dropout mask of normfuse/ops/dropout.py, for one row.
#pragma once

#include "vector/pack.h"

namespace normfuse::NORMFUSE_ISA {

struct RowMask {
  std::uint32_t a, b;

  static NORMFUSE_INLINE RowMask of(const std::uint32_t* seed, Index row) {
    const auto low = std::uint32_t(row);
    return {mix(low + seed[0], seed[1]), mix(low + seed[1], seed[0])};
  }

  // 0 for each dropped element of the pack at `column`, and 1 / (1 - p) for each kept one.
  template <class S>
  NORMFUSE_INLINE Pack factors(Index column, const Options& options) const {
    const auto factor = [&](Ints columns) NORMFUSE_LAMBDA {
      const Bits bits = mix((Bits)columns + (std::uint32_t(column) + a), b);
      return (Ints)bits < options.threshold ? Vec{} : splat(options.keep_scale);
    };
    return {factor(S::first_columns()), factor(S::second_columns())};
  }

  template <class T>
  static NORMFUSE_INLINE T mix(T x, std::uint32_t key) {
    x = (x ^ (x >> 16)) * 0x21F0AAADu;
    return (x ^ (x >> 15) ^ key) * 0x735A2D97u;
  }
};

}  // namespace normfuse::NORMFUSE_ISA
