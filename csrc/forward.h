// The forward kernel.
//
//   h = alpha * residual + dropout(input + input_bias)
//   c = h - shift                    RMSNorm has shift = offset = 0
//   offset = mean(c)
//   rstd = 1 / sqrt(mean(c * c) - offset * offset + eps)
//   n = (c - offset) * rstd
//   y = n * (weight + weight_offset) + bias
//
// One pass reads a row from memory and measures it with shift = 0; a second, from the cache, writes
// y. Only a row whose mean exceeds its spread is measured again, with that mean as its shift.
// A tile's rows share one vector of statistics, a lane each, which hides the latency of the
// horizontal sum, the square root and the division.
#pragma once

#include "dropout.h"
#include "storage.h"

namespace normfuse::NORMFUSE_ISA {

template <class S, bool center, bool add>
class ForwardKernel {
 public:
  static void run(const Forward& call, Index begin, Index end, Index tile, float* scratch) {
    const Options& options = call.options;
    const Index stride = padded(options.width);
    const float width = options.width;
    tile = tile < kLanes ? tile : kLanes;
    Vec totals[kLanes] = {}, energies[kLanes] = {};

    for (Index first = begin; first < end; first += tile) {
      const int count = end - first < tile ? end - first : tile;
      Vec shift{}, offset{}, variance;
      // True division keeps the offset and the variance exact for a constant row.
      const auto take_moments = [&]() NORMFUSE_LAMBDA {
        if (center) offset = sum_each(totals) / width;
        variance = sum_each(energies) / width - offset * offset;
      };

      if constexpr (add) {
        const Columns& parameter = call.input_bias.data ? call.input_bias : call.weight;
        S::with_form(!call.seed, parameter, {}, [&](auto form) NORMFUSE_LAMBDA {
          measure<form>(call, first, count, scratch, totals, energies);
        });
      } else {
        measure<Form::any>(call, first, count, scratch, totals, energies);
      }
      take_moments();
      bool shifted = false;
      if constexpr (center) {
        const Ints precise = offset * offset <= variance;
        for (int r = 0; r < count; ++r) {
          if (__builtin_expect(precise[r], -1)) continue;
          shift[r] = offset[r];
          const Pack sums = measure_shifted(call, first + r, scratch + r * stride, shift[r]);
          totals[r] = sums.a, energies[r] = sums.b, shifted = true;
        }
        if (shifted) take_moments();
      }
      // An infinite variance would give zeros, and hide the overflow.
      Vec rstd = 1 / sqrt((variance > 0 ? variance : Vec{}) + options.eps);
      rstd = variance < __builtin_inff() ? rstd : splat(__builtin_nanf(""));

      const Vec stats[] = {rstd, shift, offset};
      const Index ahead = end - first >= 2 * tile ? tile : 0;
      const bool usual = !shifted && options.rounding == Type::float32;
      S::with_form(usual, call.weight, call.bias, [&](auto form) NORMFUSE_LAMBDA {
        normalize<form>(call, first, count, ahead, scratch, stats);
      });
      for (int plane = 0; call.stats && plane < (center && !options.keeps_n ? 3 : 1); ++plane) {
        write((char*)(call.stats + plane * call.rows + first), stats[plane], 4 * count);
      }
    }
    finish_streams();
  }

 private:
  // The passes copy what they use out of `call`: to the compiler, any store might change it.

  static NORMFUSE_INLINE void accumulate(Pack c, Pack& total, Pack& energy) {
    if (center) total = total + c;
    energy = fma(c, c, energy);
  }

  // The sums of h and h * h for each row. With a residual, h is left in scratch.
  template <Form form>
  static __attribute__((noinline)) void measure(const Forward& call, Index first, int count,
                                                float* scratch, Vec* totals, Vec* energies) {
    const Options options = call.options;
    const Columns input_bias = call.input_bias;
    const bool drops = form == Form::any && call.seed;
    const bool returns_sum = call.kept.data && !options.keeps_n;
    for (int r = 0; r < count; ++r, scratch += padded(options.width)) {
      const Index row = first + r;
      const Row input = row_of(call.input, row), residual = row_of(call.residual, row);
      const Row kept = row_of(call.kept, row);
      const RowMask mask = add && drops ? RowMask::of(call.seed, row) : RowMask{};
      const Pack sums = sum_row(options.width, [&](Index column, auto extent, Pack& total,
                                                   Pack& energy) NORMFUSE_LAMBDA {
        Pack h = S::load(input, column, extent);
        if constexpr (add) {
          if (input_bias.data) h = h + S::template load<form>(input_bias, column, extent);
          if (drops) h = h * mask.factors<S>(column, options);
          h = fma(both(options.alpha), S::load(residual, column, extent), h);
          if (returns_sum) h = S::store(kept, column, extent, h);
          put(scratch + column, h);
        }
        accumulate(h, total, energy);
      });
      totals[r] = sums.a, energies[r] = sums.b;
    }
  }

  template <class Extent>
  static NORMFUSE_INLINE Pack reload(Row input, const float* scratch, Index column, Extent extent) {
    return add ? get(scratch + column) : S::load(input, column, extent);
  }

  static __attribute__((noinline)) Pack measure_shifted(const Forward& call, Index row,
                                                        const float* scratch, float shift) {
    const Row input = row_of(call.input, row);
    return sum_row(call.options.width, [&](Index column, auto extent, Pack& total,
                                           Pack& energy) NORMFUSE_LAMBDA {
      const Pack c = reload(input, scratch, column, extent) - both(shift);
      accumulate(S::zero_outside(c, extent), total, energy);
    });
  }

  // Writes y. Meanwhile nothing else reads memory, so it fetches the rows `ahead` of these.
  template <Form form>
  static __attribute__((noinline)) void normalize(const Forward& call, Index first, int count,
                                                  Index ahead, const float* scratch,
                                                  const Vec* stats) {
    const Options options = call.options;
    constexpr bool usual = form != Form::any;
    const Columns weight = call.weight, bias = call.bias;
    const bool keeps_n = add && call.kept.data && options.keeps_n;
    for (int r = 0; r < count; ++r, scratch += padded(options.width)) {
      const Index row = first + r;
      const Row input = row_of(call.input, row), y = row_of(call.y, row);
      const Row kept = row_of(call.kept, row);
      const Row next_input = row_of(call.input, row + ahead);
      const Row next_residual = row_of(call.residual, row + ahead);
      const Pack rstd = both(stats[0][r]), shift = both(stats[1][r]), offset = both(stats[2][r]);
      sweep(0, options.width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
        S::prefetch(next_input, column);
        if (add) S::prefetch(next_residual, column);
        Pack c = reload(input, scratch, column, extent);
        if (center && !usual) c = c - shift;
        Pack n = (center ? c - offset : c) * rstd;
        if (keeps_n) S::store(kept, column, extent, n);
        if (!usual) n = S::rounded(n, options.rounding);
        const Pack gain = usual || weight.data ? S::template load<form>(weight, column, extent) : both(1);
        if (center && __builtin_expect(bias.data != nullptr, true)) {
          S::store(y, column, extent, fma(n, gain, S::template load<form>(bias, column, extent)));
        } else {
          S::store(y, column, extent, n * gain);
        }
      });
    }
  }
};

}  // namespace normfuse::NORMFUSE_ISA
