// The backward kernel.
//
//   g = dy * (weight + weight_offset)
//   dh += (g - mean(g) - n * mean(g * n)) * rstd          RMSNorm has no mean(g)
//   dresidual = alpha * dh        dinput = dropout(dh)
//   dinput_bias, dweight, dbias = the sums over rows of dinput, dy * n and dy
//
// One pass reads a tile from memory and takes each row's two means. A second, from the cache, goes
// down the tile a pack at a time, so that the sums over rows stay in registers.
#pragma once

#include "dropout.h"
#include "storage.h"

namespace normfuse::NORMFUSE_ISA {

template <class S, bool center, bool keeps_n>
class BackwardKernel {
 public:
  static void run(const Backward& call, Index begin, Index end, Index tile, float* pending,
                  float* partials) {
    // Sums go from a tile to `pending`, and from there to `partials` before they grow inexact.
    constexpr Index kTilesPerCarry = 16;
    const Index stride = padded(call.options.width);
    const bool needs_dh = call.dinput.data || call.dresidual.data || call.sums[kInputBiasSum].data;
    tile = tile < kLanes ? tile : kLanes;
    const auto each_sum = [&](auto step) NORMFUSE_LAMBDA {
      for (int sum = 0; sum < kSums; ++sum) {
        if (!call.sums[sum].data) continue;
        for (Index at = sum * stride; at < (sum + 1) * stride; at += kPack) step(at);
      }
    };
    each_sum([&](Index at) NORMFUSE_LAMBDA { put(pending + at, Pack{}), put(partials + at, Pack{}); });

    Tile rows{};
    for (Index first = begin, tiles = 1; first < end; first += tile, ++tiles) {
      rows.first = first;
      rows.count = end - first < tile ? end - first : tile;
      rows.ahead = call.rows - first >= 2 * tile ? tile : 0;
      const float* stats = call.stats + first;
      bool usual = call.dinput.data && !call.dresidual.data && !call.seed &&
                   call.options.rounding == Type::float32;
      for (int r = 0; r < rows.count; ++r) {
        rows.rstd[r] = stats[r];
        if (!center || keeps_n) continue;
        rows.shift[r] = stats[call.rows + r], rows.offset[r] = stats[2 * call.rows + r];
        usual &= rows.shift[r] == 0;
      }
      S::with_form(usual, call.weight, {}, [&](auto form) NORMFUSE_LAMBDA {
        if (needs_dh) take_means<form>(call, rows);
        differentiate<form>(call, rows, needs_dh, pending);
      });
      if (tiles % kTilesPerCarry != 0 && first + tile < end) continue;
      each_sum([&](Index at) NORMFUSE_LAMBDA {
        Pack total = get(partials + at), rest = get(pending + at);
        carry(total, rest);
        put(partials + at, total), put(pending + at, rest);
      });
    }
    finish_streams();
  }

 private:
  struct Tile {
    Index first, ahead;
    int count;
    Vec rstd, shift, offset, mean_g, minus_mean_gn;  // a lane for each row
    Vec totals[kLanes], dots[kLanes];
    RowMask masks[kLanes];
  };

  // The passes copy what they use out of `call`: to the compiler, any store might change it.

  template <bool usual>
  static NORMFUSE_INLINE Pack normalized(Pack kept, const Tile& tile, int r) {
    if (keeps_n) return kept;
    if (center && !usual) kept = kept - both(tile.shift[r]);
    return (center ? kept - both(tile.offset[r]) : kept) * both(tile.rstd[r]);
  }

  template <Form form>
  static __attribute__((noinline)) void take_means(const Backward& call, Tile& tile) {
    constexpr bool usual = form != Form::any;
    const Columns weight = call.weight;
    const Index width = call.options.width;
    for (int r = 0; r < tile.count; ++r) {
      const Row dy = row_of(call.dy, tile.first + r), kept = row_of(call.kept, tile.first + r);
      const Pack sums = sum_row(width, [&](Index column, auto extent, Pack& total,
                                           Pack& dot) NORMFUSE_LAMBDA {
        Pack g = S::load(dy, column, extent);
        if (usual || weight.data) g = g * S::template load<form>(weight, column, extent);
        if (center) total = total + g;
        dot = fma(g, normalized<usual>(S::load(kept, column, extent), tile, r), dot);
      });
      tile.totals[r] = sums.a, tile.dots[r] = sums.b;
      if (!usual && call.seed) tile.masks[r] = RowMask::of(call.seed, tile.first + r);
    }
    if (center) tile.mean_g = sum_each(tile.totals) / float(width);
    tile.minus_mean_gn = sum_each(tile.dots) / -float(width);
  }

  template <Form form>
  static __attribute__((noinline)) void differentiate(const Backward& call, const Tile& tile,
                                                      bool needs_dh, float* pending) {
    constexpr bool usual = form != Form::any;
    const Options options = call.options;
    const Columns weight = call.weight;
    const Rows dys = call.dy, kepts = call.kept, dhs = call.dh;
    const Rows dinputs = call.dinput, dresiduals = call.dresidual;
    const bool drops = !usual && call.seed;
    const Index stride = padded(options.width), first = tile.first, ahead = tile.ahead;
    const int count = tile.count;
    sweep(0, options.width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
      const Pack gain = usual || weight.data ? S::template load<form>(weight, column, extent) : both(1);
      Pack sums[kSums] = {};
      for (int r = 0; r < count; ++r) {
        const Index row = first + r;
        S::prefetch(row_of(dys, row + ahead), column);
        S::prefetch(row_of(kepts, row + ahead), column);
        const Pack dy = S::load(row_of(dys, row), column, extent);
        const Pack n = normalized<usual>(S::load(row_of(kepts, row), column, extent), tile, r);
        sums[kWeightSum] = fma(dy, usual ? n : S::rounded(n, options.rounding), sums[kWeightSum]);
        if (center) sums[kBiasSum] = sums[kBiasSum] + dy;
        if (!usual && !needs_dh) continue;

        const Pack g = center ? dy * gain - both(tile.mean_g[r]) : dy * gain;
        Pack dh = fma(n, both(tile.minus_mean_gn[r]), g) * both(tile.rstd[r]);
        if (!keeps_n && dhs.data) {
          S::prefetch(row_of(dhs, row + ahead), column);
          dh = dh + S::load(row_of(dhs, row), column, extent);
        }
        if (!usual && dresiduals.data) {
          S::store(row_of(dresiduals, row), column, extent, dh * both(options.alpha));
        }
        if (drops) dh = dh * tile.masks[r].template factors<S>(column, options);
        if (usual || dinputs.data) S::store(row_of(dinputs, row), column, extent, dh);
        sums[kInputBiasSum] = sums[kInputBiasSum] + dh;
      }
      for (int sum = 0; sum < kSums; ++sum) {
        float* at = pending + sum * stride + column;
        if (call.sums[sum].data) put(at, get(at) + sums[sum]);
      }
    });
  }
};

template <class S>
void finish(const Backward& call, const float* partials, Index groups, Index begin, Index end) {
  const Index stride = padded(call.options.width);
  for (int sum = 0; sum < kSums; ++sum) {
    if (!call.sums[sum].data) continue;
    sweep(begin, end, [&](Index column, auto extent) NORMFUSE_LAMBDA {
      Pack total{}, pending{};
      for (Index group = 0; group < groups; ++group) {
        pending = pending + get(partials + (group * kSums + sum) * stride + column);
        carry(total, pending);
      }
      S::store(call.sums[sum], column, extent, total);
    });
  }
}

}  // namespace normfuse::NORMFUSE_ISA
