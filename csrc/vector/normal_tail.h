// The normal distribution's tail, in 32 pieces whose coefficients AVX-512 picks from registers.
// That takes half the instructions of one formula for the whole range.
#pragma once

#include "vector/vector.h"

namespace normfuse::NORMFUSE_ISA {

constexpr int kPieces = 32, kTerms = 5;
constexpr float kPiecesPerUnit = 5.25f;  // piece i is centred on i / kPiecesPerUnit
constexpr float kLastPieceEnds = (kPieces - 0.5f) / kPiecesPerUnit;

// Polynomials in t, which goes from -1/2 to 1/2 across a piece: of tail(z), and of GELU's slope at
// -z, which is tail(z) - z * density(z).
struct NormalTail {
  alignas(64) float tail[kTerms][kPieces], slope[kTerms][kPieces];
};

consteval NormalTail normal_tail() {
  constexpr int kOrder = 24;
  constexpr double kStep = 1 / double{kPiecesPerUnit};
  NormalTail table{};
  double tail = 0.5, density = 0.3989422804014326779;
  for (int piece = 0; piece < kPieces; ++piece) {
    // Taylor's series in t, from density' = -z * density and tail' = -density.
    const double z = piece * kStep;
    double densities[kOrder] = {density}, tails[kOrder] = {tail}, slopes[kOrder] = {};
    for (int k = 0; k < kOrder; ++k) {
      const double moment = z * densities[k] + (k ? kStep * densities[k - 1] : 0);
      slopes[k] = tails[k] - moment;
      if (k + 1 == kOrder) break;
      densities[k + 1] = -moment * kStep / (k + 1), tails[k + 1] = -densities[k] * kStep / (k + 1);
    }
    // Chebyshev's polynomials move the fifth and sixth powers into the lower ones.
    const auto fit = [&](const double* c, float (&to)[kTerms][kPieces]) {
      to[0][piece] = c[0] + c[6] / 2048;
      to[1][piece] = c[1] - c[5] * 5 / 256;
      to[2][piece] = c[2] - c[6] * 9 / 256;
      to[3][piece] = c[3] + c[5] * 5 / 16;
      to[4][piece] = c[4] + c[6] * 3 / 8;
    };
    fit(tails, table.tail), fit(slopes, table.slope);
    tail = density = 0;
    for (int k = kOrder - 1; k >= 0; --k) tail += tails[k], density += densities[k];
  }
  return table;
}

inline constexpr NormalTail kNormalTail = normal_tail();

// At `size`, which is from 0 to kLastPieceEnds.
NORMFUSE_INLINE Vec piecewise(const float (&terms)[kTerms][kPieces], Vec size) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the piece's number in the low bits
  const Vec piece = fma(size, splat(kPiecesPerUnit), splat(kRounder));
  const Vec t = fma(size, splat(kPiecesPerUnit), kRounder - piece);
  Vec sum = look_up(terms[kTerms - 1], (Bits)piece);
#pragma GCC unroll 4
  for (int k = kTerms - 2; k >= 0; --k) sum = fma(sum, t, look_up(terms[k], (Bits)piece));
  return sum;
}

}  // namespace normfuse::NORMFUSE_ISA
