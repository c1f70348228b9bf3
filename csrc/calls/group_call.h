// A call of GroupNorm, and how it is cut up. Plain data only, as in call.h.
#pragma once

#include "calls/call.h"

namespace normfuse {

// Either direction. Its width is the number of channels, and its tensors are contiguous.
struct GroupNorm {
  Options options;
  Index samples, positions, groups;
  Rows input, y, dy, dinput;
  Columns weight, bias, dweight, dbias;
  float* stats;  // for each sample, planes of `groups` floats: rstd, shift and offset

  // A unit is the shortest stretch of memory with whole groups: a sample where the channels are
  // innermost, and otherwise one group.
  bool channels_last;
  Index unit_groups, unit_channels;
  // A piece is some channels of a unit, or else one of the `cuts` along their positions.
  Index pieces, cuts, piece_channels, piece_positions;
  Index span;   // with channels last, the elements of the few positions that make one row
  Index ahead;  // elements from those that are written to the ones worth fetching

  bool keeps_dz;  // in a thread's scratch, after its rows, which spares working SiLU out twice

  float* means;  // for each sample, planes of mean(g) and mean(g * n)
  float* sums;   // for each sample, prepared rows with its share of dweight and dbias
};

// Measuring a unit's pieces fills its partials, and combining those gives what applying needs.
enum class Step { measure, combine, apply };

// The rows of scratch, each a padded span, that a thread needs with channels last.
constexpr Index kGroupScratchRows = 11;

}  // namespace normfuse
