// GroupNorm. Means run over one group: some neighbouring channels of a sample, at every position.
//
//   n = (input - shift - offset) * rstd        z = n * weight + bias        y = f(z)
//
//   dz = dy * f'(z)        g = dz * weight
//   dinput = (g - mean(g) - n * mean(g * n)) * rstd
//   dweight, dbias = the sums over samples and positions of dz * n and dz
//
// Each direction measures the pieces of a unit in float32, combines them in order in float64, and
// then applies the result to each piece. Only a piece whose mean exceeds its spread is measured
// again, from the cache, with that mean as its shift.
#pragma once

#include "calls/group_call.h"
#include "vector/curves.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

// z / (1 + exp(-z)) as it stands, which takes two thirds of the steps of a gate.
NORMFUSE_INLINE Curve direct_silu(Vec z) {
  constexpr float kFar = 69;                   // past it, exp(-|z|) is under 2^-99
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
  const Vec near = smaller(splat(kFar), z), whole = fma(near, splat(-kLog2E), splat(kRounder));
  const Vec part = fma(near, splat(-kLog2E), kRounder - whole);
  const Vec fraction = power_near_one(part), binade = (Vec)((Bits)whole << 23);
  const Vec divisor = fma(fraction, binade, splat(1)), share = 1 / divisor;
  const Vec rest = fraction * binade * share;  // 1 - share would cancel
  return {z < -kFar ? Vec{} : z / divisor, z < -kFar ? Vec{} : fma(near * share, rest, share)};
}

template <class S>
class GroupNormKernel {
 public:
  static void run(const GroupNorm& call, Step step, Index unit, Index begin, Index end,
                  double* partials, float* scratch) {
    const GroupNormKernel kernel(call, unit, partials, scratch);
    const bool backward = call.dy.data, silu = call.options.function == Function::silu;
    if (step == Step::combine) return backward ? kernel.combine_sums() : kernel.combine_moments();
    if (call.channels_last && (backward || step == Step::apply)) kernel.spread_terms(step);
    for (Index index = begin; index < end; ++index) {
      const Piece piece = kernel.piece_at(index);
      if (step == Step::measure && !backward) {
        call.channels_last ? kernel.measure_groups(piece) : kernel.measure_group(piece);
      } else if (step == Step::measure) {
        silu ? kernel.take_sums<true>(piece) : kernel.take_sums<false>(piece);
      } else if (backward) {
        call.keeps_dz ? kernel.differentiate<false, true>(piece)
        : silu        ? kernel.differentiate<true>(piece)
                      : kernel.differentiate<false>(piece);
      } else {
        silu ? kernel.normalize<true>(piece) : kernel.normalize<false>(piece);
      }
    }
    if (step == Step::apply && (call.y.stream || call.dinput.stream)) finish_streams();
  }

 private:
  static constexpr Index kNear = 2048 / (S::kFloat32 ? 4 : 2);  // elements to fetch ahead

  const GroupNorm& call;
  const Index unit, group_channels;
  const Index sample, first_group, first_channel;  // of the unit
  // Forward has Moments for each piece and group. Backward has the sums of dz and dz * n for each
  // cut and channel.
  double* const partials;
  float* const scratch;

  GroupNormKernel(const GroupNorm& call, Index unit, double* partials, float* scratch)
      : call(call),
        unit(unit),
        group_channels(call.options.width / call.groups),
        sample(unit * call.unit_groups / call.groups),
        first_group(unit * call.unit_groups - sample * call.groups),
        first_channel(first_group * group_channels),
        partials(partials),
        scratch(scratch) {}

  static NORMFUSE_INLINE Index least(Index a, Index b) { return a < b ? a : b; }
  static NORMFUSE_INLINE Row whole(const Rows& tensor) { return row_of(tensor, 0); }

  struct Piece {
    Index index, cut;
    Index channel, channels, positions;  // `channel` counts within the unit
    Index start;                         // its first element in a tensor
  };

  Piece piece_at(Index index) const {
    const Index cut = index % call.cuts, channel = index / call.cuts * call.piece_channels;
    const Index position = cut * call.piece_positions;
    const Index within =
        call.channels_last ? position * call.unit_channels : channel * call.positions + position;
    return {index,
            cut,
            channel,
            least(call.piece_channels, call.unit_channels - channel),
            least(call.piece_positions, call.positions - position),
            unit * call.unit_channels * call.positions + within};
  }

  // ---- What the formulas need to know of a channel

  enum Term { kFactor, kFar, kAfter, kGain, kOrigin, kMinusMeanG, kMinusMeanGN, kTerms };
  static_assert(kTerms + 4 == kGroupScratchRows);

  static NORMFUSE_INLINE float value_of(const Columns& prepared, Index channel, float absent) {
    return prepared.data ? ((const float*)prepared.data)[S::place_of(channel)] : absent;
  }

  struct Scalars {
    float values[kTerms];
    NORMFUSE_INLINE Pack operator[](Term term) const { return both(values[term]); }
  };

  NORMFUSE_INLINE Scalars terms_of(Index group, Index channel, bool with_means) const {
    const Index groups = call.groups;
    const float* stats = call.stats + 3 * sample * groups + group;
    const float* means = with_means ? call.means + 2 * sample * groups + group : nullptr;
    return {{stats[0], stats[groups], -stats[2 * groups] * stats[0],
             value_of(call.weight, channel, 1), value_of(call.bias, channel, 0),
             means ? -means[0] : 0, means ? -means[groups] : 0}};
  }

  // With channels last each lane has its own. Scratch holds all the terms of one pack together, and
  // after them four packs of running sums.
  struct Lanes {
    float* packs;
    NORMFUSE_INLINE Lanes(float* scratch, Index column)
        : packs(scratch + column * kGroupScratchRows) {}
    NORMFUSE_INLINE Pack operator[](Term term) const { return get(packs + term * kPack); }
    NORMFUSE_INLINE float* total(int sum) const { return packs + (kTerms + sum) * kPack; }
    NORMFUSE_INLINE float* pending(int sum) const { return total(2 + sum); }
  };

  // Calls visit(lane) for each place that a channel has in a span. Its packs are kPack apart.
  template <class Visit>
  NORMFUSE_INLINE void each_lane(Index channel, Visit visit) const {
    for (Index column = channel; column < call.span; column += call.unit_channels) {
      visit(Lanes(scratch, column & -kPack).packs + S::place_of(column & (kPack - 1)));
    }
  }

  void spread_terms(Step step) const {
    const Lanes last(scratch, (call.span - 1) & -kPack);  // which may have lanes to spare
    for (int term = 0; term < kTerms; ++term) put(last.packs + term * kPack, Pack{});
    for (Index group = 0, channel = 0; group < call.groups; ++group) {
      for (const Index end = channel + group_channels; channel < end; ++channel) {
        const Scalars terms = terms_of(group, channel, call.dy.data && step == Step::apply);
        each_lane(channel, [&](float* lane) NORMFUSE_LAMBDA {
          for (int term = 0; term < kTerms; ++term) lane[term * kPack] = terms.values[term];
        });
      }
    }
  }

  template <class Terms>
  static NORMFUSE_INLINE Pack normalized(const Terms& terms, Pack x) {
    return fma(x - terms[kFar], terms[kFactor], terms[kAfter]);
  }

  template <bool silu, class Terms>
  static NORMFUSE_INLINE Gated activated(const Terms& terms, Pack n) {
    const Pack z = fma(n, terms[kGain], terms[kOrigin]);
    if constexpr (!silu) return {z, both(1)};
    const Curve a = direct_silu(z.a), b = direct_silu(z.b);
    return {{a.value, b.value}, {a.slope, b.slope}};
  }

  // ---- The loops over a piece

  // Calls step(terms, element, extent) for each pack, in the order of memory.
  template <class Visit>
  NORMFUSE_INLINE void each_pack(const Piece& piece, Visit step) const {
    if (call.channels_last) {
      const Index span = call.span, end = piece.start + piece.positions * piece.channels;
      float* const terms = scratch;
      for (Index row = piece.start; row < end; row += span) {
        sweep(0, least(span, end - row), [&](Index column, auto extent) NORMFUSE_LAMBDA {
          step(Lanes(terms, column), row + column, extent);
        });
      }
      return;
    }
    for (Index index = 0; index < piece.channels; ++index) {
      const Scalars terms =
          terms_of(first_group, first_channel + piece.channel + index, call.dy.data);
      const Index start = piece.start + index * piece.positions;
      sweep(start, start + piece.positions,
            [&](Index at, auto extent) NORMFUSE_LAMBDA { step(terms, at, extent); });
    }
  }

  // With channels last, leaves two sums for each lane in scratch. It goes down a few rows at a
  // time, which keeps them in registers, and fetches the next rows in the order of memory.
  template <class Fetch, class Visit>
  NORMFUSE_INLINE void sum_lanes(const Piece& piece, Fetch fetch, Visit step) const {
    constexpr Index kRun = 16;
    const Index span = call.span, end = piece.start + piece.positions * piece.channels;
    for (Index column = 0; column < span; column += kPack) {
      for (int sum = 0; sum < 4; ++sum) put(Lanes(scratch, column).total(sum), Pack{});
    }
    for (Index row = piece.start; row < end;) {
      const Index width = least(span, end - row), rows = least(kRun, (end - row) / width);
      Index ahead = row + rows * width;
      sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
        const Lanes lanes(scratch, column);
        Pack sums[2] = {};
#pragma GCC unroll 1
        for (Index r = 0; r < rows; ++r, ahead += kPack) {
          fetch(ahead);
          step(lanes, row + r * span + column, extent, sums[0], sums[1]);
        }
        for (int sum = 0; sum < 2; ++sum) {
          put(lanes.pending(sum), get(lanes.pending(sum)) + sums[sum]);
          carry(lanes.total(sum), lanes.pending(sum));
        }
      });
      row += rows * width;
    }
  }

  NORMFUSE_INLINE void add_lanes(Index channel, double& first, double& second) const {
    each_lane(channel, [&](const float* lane) NORMFUSE_LAMBDA {
      first += lane[kTerms * kPack], second += lane[(kTerms + 1) * kPack];
    });
  }

  // ---- Forward

  struct Moments {
    double count, mean, squares;  // of the deviations from that mean

    // From the sums of c and c * c. Returns whether too much has cancelled.
    NORMFUSE_INLINE bool take(double elements, float shift, double total, double energy) {
      const double offset = total / elements;
      count = elements, mean = shift + offset, squares = energy - total * offset;
      return offset != 0 && !(total * offset < squares);
    }
  };

  NORMFUSE_INLINE Moments& moments_of(Index piece, Index group) const {
    return reinterpret_cast<Moments*>(partials)[piece * call.unit_groups + group];
  }

  template <class Extent>
  static NORMFUSE_INLINE void accumulate(Pack c, Extent extent, Pack& total, Pack& energy) {
    c = S::zero_outside(c, extent);
    total = total + c, energy = fma(c, c, energy);
  }

  NORMFUSE_PASS void measure_group(const Piece& piece) const {
    const Index count = piece.channels * piece.positions, start = piece.start;
    const Row input = whole(call.input);
    Moments& moments = moments_of(piece.index, 0);
    float shift = 0;
    for (int look = 0; look < 2; ++look, shift = moments.mean) {
      const auto step = [&](Index at, auto extent, Pack& total, Pack& energy) NORMFUSE_LAMBDA {
        S::prefetch(input, start + at + kNear);
        accumulate(S::load(input, start + at, extent) - both(shift), extent, total, energy);
      };
      const Pack sums = sum_row(count, step);
      if (!moments.take(count, shift, sum_of(sums.a), sum_of(sums.b))) return;
    }
  }

  NORMFUSE_PASS void measure_groups(const Piece& piece) const {
    const Row input = whole(call.input);
    for (Index column = 0; column < call.span; column += kPack) {
      put(Lanes(scratch, column).packs + kFar * kPack, Pack{});
    }
    for (bool again = true, first = true; again; first = false) {
      sum_lanes(
          piece, [&](Index at) NORMFUSE_LAMBDA { S::prefetch(input, at); },
          [&](Lanes terms, Index at, auto extent, Pack& total, Pack& energy) NORMFUSE_LAMBDA {
            accumulate(S::load(input, at, extent) - terms[kFar], extent, total, energy);
          });
      again = false;
      for (Index group = 0; group < call.groups; ++group) {
        const Index begin = group * group_channels, end = begin + group_channels;
        double total = 0, energy = 0;
        float shift = 0;
        for (Index channel = begin; channel < end; ++channel) add_lanes(channel, total, energy);
        each_lane(begin, [&](const float* lane) NORMFUSE_LAMBDA { shift = lane[kFar * kPack]; });
        Moments& moments = moments_of(piece.index, group);
        if (!moments.take(group_channels * piece.positions, shift, total, energy) || !first)
          continue;
        again = true;
        for (Index channel = begin; channel < end; ++channel) {
          each_lane(channel,
                    [&](float* lane) NORMFUSE_LAMBDA { lane[kFar * kPack] = moments.mean; });
        }
      }
    }
  }

  void combine_moments() const {
    const double count = group_channels * call.positions;
    for (Index group = 0; group < call.unit_groups; ++group) {
      // Measured from the first piece's, the mean of a constant group is exact.
      const double origin = moments_of(0, group).mean;
      double total = 0, squares = 0;
      for (Index piece = 0; piece < call.pieces; ++piece) {
        const Moments& part = moments_of(piece, group);
        const double away = part.mean - origin;
        total += part.count * away, squares += part.squares + part.count * away * away;
      }
      const double offset = total / count, mean = origin + offset;
      const double variance = squares / count - offset * offset;
      float* stats = call.stats + 3 * sample * call.groups + first_group + group;
      // An infinite variance would give zeros, and hide the overflow.
      stats[0] = variance < __FLT_MAX__
                     ? 1 / __builtin_sqrt((variance > 0 ? variance : 0) + call.options.eps)
                     : __builtin_nan("");
      stats[call.groups] = mean, stats[2 * call.groups] = mean - float(mean);
    }
  }

  template <bool silu>
  NORMFUSE_PASS void normalize(const Piece& piece) const {
    const Row input = whole(call.input), y = whole(call.y);
    const Index ahead = call.ahead;
    each_pack(piece, [&](const auto& terms, Index at, auto extent) NORMFUSE_LAMBDA {
      S::prefetch(input, at + ahead);
      const Pack n = normalized(terms, S::load(input, at, extent));
      S::store(y, at, extent, activated<silu>(terms, n).value);
    });
  }

  // ---- Backward

  // Where dz waits between the passes, in the order of the unit's elements.
  struct Kept {
    float* values;
    Index first;
    NORMFUSE_INLINE float* at(Index element) const { return values + (element - first); }
  };

  NORMFUSE_INLINE Kept kept_dz() const {
    return {call.keeps_dz ? scratch + kGroupScratchRows * padded(call.span) : nullptr,
            unit * call.unit_channels * call.positions};
  }

  template <bool silu>
  NORMFUSE_PASS void take_sums(const Piece& piece) const {
    const Kept kept = kept_dz();
    const Row input = whole(call.input), dy = whole(call.dy);
    const auto fetch = [&](Index at)
                           NORMFUSE_LAMBDA { S::prefetch(input, at), S::prefetch(dy, at); };
    const auto step = [&](const auto& terms, Index at, auto extent, Pack& total,
                          Pack& dot) NORMFUSE_LAMBDA {
      const Pack n = S::zero_outside(normalized(terms, S::load(input, at, extent)), extent);
      const Pack dz = S::load(dy, at, extent) * activated<silu>(terms, n).slope;
      if (silu && kept.values) put(kept.at(at), dz);
      total = total + dz, dot = fma(dz, n, dot);
    };
    if (call.channels_last) sum_lanes(piece, fetch, step);
    for (Index index = 0; index < piece.channels; ++index) {
      const Index channel = piece.channel + index, start = piece.start + index * piece.positions;
      double total = 0, dot = 0;
      if (call.channels_last) {
        add_lanes(channel, total, dot);
      } else {
        const Scalars terms = terms_of(first_group, first_channel + channel, false);
        const Pack sums =
            sum_row(piece.positions, [&](Index at, auto extent, Pack& a, Pack& b) NORMFUSE_LAMBDA {
              fetch(start + at + kNear);
              step(terms, start + at, extent, a, b);
            });
        total = sum_of(sums.a), dot = sum_of(sums.b);
      }
      double* sums = partials + 2 * (piece.cut * call.unit_channels + channel);
      sums[0] = total, sums[1] = dot;
    }
  }

  void combine_sums() const {
    const Index stride = padded(call.options.width);
    const double count = group_channels * call.positions;
    for (Index group = 0, channel = 0; group < call.unit_groups; ++group) {
      double g = 0, gn = 0;
      for (const Index end = channel + group_channels; channel < end; ++channel) {
        double total = 0, dot = 0;
        for (Index cut = 0; cut < call.cuts; ++cut) {
          const double* sums = partials + 2 * (cut * call.unit_channels + channel);
          total += sums[0], dot += sums[1];
        }
        const float gain = value_of(call.weight, first_channel + channel, 1);
        g += gain * total, gn += gain * dot;
        if (!call.sums) continue;
        float* sums = call.sums + 2 * sample * stride + S::place_of(first_channel + channel);
        sums[0] = dot, sums[stride] = total;
      }
      float* means = call.means + 2 * sample * call.groups + first_group + group;
      means[0] = g / count, means[call.groups] = gn / count;
    }
  }

  template <bool silu, bool keeps = false>
  NORMFUSE_PASS void differentiate(const Piece& piece) const {
    const Kept kept = kept_dz();
    const Row input = whole(call.input), dy = whole(call.dy), dinput = whole(call.dinput);
    const Index ahead = call.ahead;
    each_pack(piece, [&](const auto& terms, Index at, auto extent) NORMFUSE_LAMBDA {
      S::prefetch(input, at + ahead);
      if (!keeps) S::prefetch(dy, at + ahead);
      const Pack n = normalized(terms, S::load(input, at, extent));
      const Pack dz =
          keeps ? get(kept.at(at)) : S::load(dy, at, extent) * activated<silu>(terms, n).slope;
      const Pack g = dz * terms[kGain];
      const Pack dc = fma(n, terms[kMinusMeanGN], g + terms[kMinusMeanG]);
      S::store(dinput, at, extent, dc * terms[kFactor]);
    });
  }
};

}  // namespace normfuse::NORMFUSE_ISA
