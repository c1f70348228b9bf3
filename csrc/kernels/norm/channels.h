// Both directions for the channels layout, [sample, channel, position], with the formulas of
// forward.h and backward.h. A lane is a position, so a row's sums need no horizontal addition.
//
// The first pass reads a block of positions from memory, and the others find it in L2.
#pragma once

#include "kernels/norm/tile.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

template <class S, bool center>
class ChannelKernel {
 public:
  static void forward(const Forward& call, Index begin, Index end, Index positions) {
    for (Index index = begin; index < end; ++index) {
      Block block(index, positions, call.rows, call.options.width);
      const Rows input = block.of(call.input), y = block.of(call.y);
      block.measure(input, call.options.eps);
      if (call.stats) block.save(call.stats, call.rows);
      normalize(block, input, y, call.weight, call.bias);
    }
  }

  static void backward(const Backward& call, Index begin, Index end, Index positions,
                       float* pending, float* partials) {
    for (Index at = 0; at < kSums * padded(call.options.width); at += kPack) {
      put(pending + at, Pack{}), put(partials + at, Pack{});
    }
    for (Index index = begin; index < end; ++index) {
      Block block(index, positions, call.rows, call.options.width);
      block.load(call.stats, call.rows);
      differentiate(block, call, pending, partials);
    }
  }

 private:
  static constexpr int kPacks = kMostPositions / kPack;
  static constexpr int kStats = center ? 3 : 1;
  static constexpr Index kRun = 8;  // channels that are read side by side

  static NORMFUSE_INLINE Pack value_of(const Columns& parameter, Index channel, float absent) {
    return both(parameter.data ? ((const float*)parameter.data)[S::place_of(channel)] : absent);
  }

  struct Block {
    Index sample, first, count, channels;
    Pack rstd[kPacks], shift[kPacks], offset[kPacks];

    NORMFUSE_INLINE Block(Index index, Index positions, Index all, Index width) : channels(width) {
      const Index each = (all + positions - 1) / positions;
      sample = index / each, first = index % each * positions;
      count = all - first < positions ? all - first : positions;
    }

    // This block of a tensor, with a channel for a row.
    NORMFUSE_INLINE Rows of(Rows tensor) const {
      if (tensor.data) tensor.data += sample * tensor.batch_stride + first * size_of(tensor.type);
      tensor.stream = false;
      return tensor;
    }

    NORMFUSE_INLINE Pack normalized(Pack h, Index at) const {
      return (center ? h - shift[at / kPack] - offset[at / kPack] : h) * rstd[at / kPack];
    }

    // The means over channels of two terms, which step(channel, at, extent, one, two) adds.
    template <class Step>
    NORMFUSE_INLINE void means(Pack* ones, Pack* twos, Step step) const {
      Pack pending_ones[kPacks], pending_twos[kPacks];
      const Index packs = (count + kPack - 1) / kPack, width = channels;
      for (Index i = 0; i < packs; ++i)
        ones[i] = twos[i] = pending_ones[i] = pending_twos[i] = Pack{};
      for (Index run = 0; run < width; run += kRun) {
        const Index end = width - run < kRun ? width : run + kRun;
        const bool carries = end % (8 * kRun) == 0 || end == width;
        sweep(0, count, [&](Index at, auto extent) NORMFUSE_LAMBDA {
          const Index i = at / kPack;
          Pack one{}, two{};
#pragma GCC unroll 1
          for (Index channel = run; channel < end; ++channel) step(channel, at, extent, one, two);
          pending_ones[i] = pending_ones[i] + one, pending_twos[i] = pending_twos[i] + two;
          if (carries) carry(ones[i], pending_ones[i]), carry(twos[i], pending_twos[i]);
        });
      }
      const float size = width;
      for (Index i = 0; i < packs; ++i) {
        ones[i] = {ones[i].a / size, ones[i].b / size};
        twos[i] = {twos[i].a / size, twos[i].b / size};
      }
    }

    // A position whose mean exceeds its spread is measured again, with that mean as its shift.
    NORMFUSE_PASS void measure(const Rows input, float eps) {
      const Index packs = (count + kPack - 1) / kPack;
      for (Index i = 0; i < packs; ++i) shift[i] = Pack{};
      for (int attempt = 0; attempt < 2; ++attempt) {
        means(offset, rstd,
              [&](Index channel, Index at, auto extent, Pack& total, Pack& energy) NORMFUSE_LAMBDA {
                S::prefetch(row_of(input, channel + kRun), at);
                Pack c = S::load(row_of(input, channel), at, extent);
                if (center) c = c - shift[at / kPack], total = total + c;
                energy = fma(c, c, energy);
              });
        bool again = false;
        const auto settle = [&](Vec& scale, Vec& shifts, Vec mean) NORMFUSE_LAMBDA {
          const Vec variance = scale - mean * mean;
          const Ints imprecise = needs_shift(mean, variance);
          if (attempt == 0) shifts = imprecise ? mean : Vec{}, again |= any(imprecise);
          scale = inverse_deviation(variance, eps);
        };
        for (Index i = 0; i < packs; ++i) {
          settle(rstd[i].a, shift[i].a, offset[i].a), settle(rstd[i].b, shift[i].b, offset[i].b);
        }
        if (!again) break;
      }
    }

    // A sample's statistics are planes of `all` floats, in the order of its positions.
    NORMFUSE_INLINE Columns plane(float* stats, int index, Index all) const {
      float* start = stats + (sample * kStats + index) * all + first;
      return {(char*)start, sizeof(float), Type::float32, false};
    }

    NORMFUSE_PASS void save(float* stats, Index all) const {
      const Pack* planes[] = {rstd, shift, offset};
      for (int index = 0; index < kStats; ++index) {
        sweep(0, count, [&](Index at, auto extent) NORMFUSE_LAMBDA {
          S::store(plane(stats, index, all), at, extent, planes[index][at / kPack]);
        });
      }
    }

    NORMFUSE_PASS void load(float* stats, Index all) {
      Pack* planes[] = {rstd, shift, offset};
      for (int index = 0; index < kStats; ++index) {
        S::prepare(plane(stats, index, all), 0, count, (float*)planes[index]);
      }
    }
  };

  static NORMFUSE_PASS void normalize(const Block& block, const Rows input, const Rows y,
                                      const Columns weight, const Columns bias) {
    const Index count = block.count;
    for (Index channel = 0, width = block.channels; channel < width; ++channel) {
      const Pack gain = value_of(weight, channel, 1), offset = value_of(bias, channel, 0);
      sweep(0, count, [&](Index at, auto extent) NORMFUSE_LAMBDA {
        S::prefetch(row_of(y, channel + 4), at);
        const Pack n = block.normalized(S::load(row_of(input, channel), at, extent), at);
        S::store(row_of(y, channel), at, extent, fma(n, gain, offset));
      });
    }
  }

  static NORMFUSE_PASS void differentiate(const Block& block, const Backward& call, float* pending,
                                          float* partials) {
    const Rows dys = block.of(call.dy), input = block.of(call.saved),
               dinput = block.of(call.dinput);
    const Columns weight = call.weight;
    const Index count = block.count, width = block.channels;
    Pack mean_g[kPacks], mean_gn[kPacks];
    block.means(
        mean_g, mean_gn,
        [&](Index channel, Index at, auto extent, Pack& total, Pack& dot) NORMFUSE_LAMBDA {
          S::prefetch(row_of(dys, channel + kRun), at);
          S::prefetch(row_of(input, channel + kRun), at);
          const Pack g = S::load(row_of(dys, channel), at, extent) * value_of(weight, channel, 1);
          if (center) total = total + g;
          dot = fma(g, block.normalized(S::load(row_of(input, channel), at, extent), at), dot);
        });

    for (Index base = 0; base < width; base += kPack) {
      Vec dweights[kPack] = {}, dbiases[kPack] = {};  // for each channel, spread over lanes
      for (Index channel = base; channel < width && channel < base + kPack; ++channel) {
        const Pack gain = value_of(weight, channel, 1);
        Pack dweight{}, dbias{};
        sweep(0, count, [&](Index at, auto extent) NORMFUSE_LAMBDA {
          const Pack dy = S::load(row_of(dys, channel), at, extent);
          const Pack n = block.normalized(S::load(row_of(input, channel), at, extent), at);
          dweight = fma(dy, n, dweight), dbias = dbias + dy;
          if (!dinput.data) return;
          S::prefetch(row_of(dinput, channel + 4), at);
          const Pack g = dy * gain - mean_g[at / kPack] - n * mean_gn[at / kPack];
          S::store(row_of(dinput, channel), at, extent, g * block.rstd[at / kPack]);
        });
        const Index place = S::place_of(channel) - base;
        dweights[place] = dweight.a + dweight.b, dbiases[place] = dbias.a + dbias.b;
      }
      const auto add = [&](Sum sum, const Vec* terms) NORMFUSE_LAMBDA {
        const Index at = sum * padded(width) + base;
        put(pending + at, get(pending + at) + Pack{sum_each(terms), sum_each(terms + kLanes)});
        carry(partials + at, pending + at);
      };
      add(kWeightSum, dweights), add(kBiasSum, dbiases);
    }
  }
};

}  // namespace normfuse::NORMFUSE_ISA
