// The forward kernel.
//
//   h = alpha * residual + input_scale * dropout(input + input_bias)
//   c = h - shift                    RMSNorm has shift = offset = 0
//   offset = mean(c)
//   rstd = 1 / sqrt(mean(c * c) - offset * offset + eps)
//   n = (c - offset) * rstd
//   y = n * (weight + weight_offset) + bias
//
// With gate_first, h = input * f(gate). Any other gate gives y = n * weight * f(gate), and a
// scale gives y = n * f(scale) + shift.
//
// One pass reads a tile of rows from memory and measures them with shift = 0; a second, from the
// cache, writes y. Only a row whose mean exceeds its spread is measured again, with that mean as
// its shift.
#pragma once

#include <type_traits>

#include "kernels/norm/input_scale.h"
#include "kernels/norm/quantize.h"
#include "kernels/norm/tile.h"
#include "vector/curves.h"
#include "vector/dropout.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

template <class S, class Width, bool center, Source source>
class ForwardKernel {
  static constexpr bool scaled = source == Source::scaled || source == Source::scaled_factor_after;
  static constexpr bool add = source == Source::add || scaled;
  static constexpr bool gates_first = source == Source::factor_before;
  static constexpr bool gates_last =
      source == Source::factor_after || source == Source::scaled_factor_after;
  static constexpr bool gated = gates_first || gates_last;

 public:
  static void run(const Forward& call, Index begin, Index end, Index tile_rows, float* scratch) {
    const Options& options = call.options;
    Tile tile;
    for (tile.start(begin, end, tile_rows, call.far); tile.count; tile.advance()) {
      if constexpr (scaled) {
        with_scaled_form<source>(
            !call.input_bias.data && !call.seed,
            [&](auto form) NORMFUSE_LAMBDA { measure<decltype(form)>(call, tile, scratch); });
      } else if constexpr (add) {
        const Columns& parameter = call.input_bias.data ? call.input_bias : call.weight;
        // Usually a post-norm block with a bias and no sum returned, or else a bare addition.
        const bool usual = call.input_bias.data ? !call.h.data : !call.seed;
        S::with_form(usual, parameter, {}, call.h.stream, [&](auto form) NORMFUSE_LAMBDA {
          measure<decltype(form)>(call, tile, scratch);
        });
      } else if (options.phase != Phase::apply) {
        measure<AnyForm>(call, tile, scratch);
      }

      bool shifted = false;
      if (options.phase == Phase::apply) {
        shifted = tile.load(call.stats, call.rows, center);
      } else {
        for (int r = 0; r < tile.count; r += kLanes) shifted |= take_stats(call, tile, r, scratch);
        const bool means = options.saves_means || (center && options.phase == Phase::measure);
        if (call.stats) tile.save(call.stats, call.rows, means);
      }
      if (!call.y.data) {
        if constexpr (std::is_same_v<Width, AnyWidth>) {
          if (!call.q.data) continue;
          normalize<QuantizingForm>(call, tile, scratch);
          quantize<S>(call, tile.first, tile.count, scratch);
        }
        continue;
      }

      const bool usual =
          !shifted && options.rounding == Type::float32 && (center || !call.bias.data);
      const auto pass = [&](auto form)
                            NORMFUSE_LAMBDA { normalize<decltype(form)>(call, tile, scratch); };
      if constexpr (scaled) {
        with_scaled_form<source>(usual, pass);
      } else {
        S::template with_form<gated>(usual, call.weight, call.bias, call.y.stream, pass);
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

  // Whether the second pass finds h in a tensor, and not in scratch. A wide sum that is returned
  // would outgrow L1 if it were kept twice.
  static NORMFUSE_INLINE bool rereads(const Forward& call) {
    if (!add) return !gates_first;
    return call.h.data && !call.h.stream && Width::of(call.options) >= kWideRow;
  }

  template <class Extent>
  static NORMFUSE_INLINE Pack reload(bool rereads, Row h, const float* scratch, Index column,
                                     Extent extent) {
    return rereads ? S::load(h, column, extent) : get(scratch + column);
  }

  // The sums of h and h * h for each row. Unless it is read again, h is left in scratch.
  template <class Form>
  static NORMFUSE_PASS void measure(const Forward& call, Tile& tile, float* scratch) {
    const Options options = call.options;
    const auto width = Width::of(options);
    const Index first = tile.first;
    const Rows inputs = call.input, residuals = call.residual, gates = call.gate, hs = call.h;
    const Columns input_bias = Form::parameter(call.input_bias);
    const InputScale input_scale = call.input_scale;
    const bool reread = rereads(call);
    const Numbering numbering = scaled ? call.numbering : Numbering{};
    // The input is mostly cached already, so float32, which waits for memory and not for
    // arithmetic, fetches the lines that y will overwrite.
    const Rows fetched = call.far && call.y.data && !call.y.stream ? call.y : inputs;

    const auto rows = [&](bool has_bias, bool drops, bool returns_sum) NORMFUSE_LAMBDA {
      for (int r = 0, count = tile.count; r < count; ++r, scratch += padded(width)) {
        const Row input = row_of(inputs, first + r), residual = row_of(residuals, first + r);
        const Row gate = row_of(gates, first + r), sum = Form::output(row_of(hs, first + r));
        const RowMask mask =
            drops ? RowMask::of(call.seed, number_of(numbering, first + r)) : RowMask{};
        const auto step = [&](Index column, auto extent, Pack& total,
                              Pack& energy) NORMFUSE_LAMBDA {
          if (S::kFloat32) S::prefetch_tile(row_of(fetched, first + r), column, width);
          Pack h = S::load(input, column, extent);
          if constexpr (add) {
            if (has_bias) h = h + S::load(input_bias, column, extent);
            if (drops) h = h * mask.factors<S>(column, options);
            if (scaled)
              h = h * load_input_scale<S>(input_scale, numbering, first + r, column, extent);
            h = fma(both(options.alpha), S::load(residual, column, extent), h);
            if (returns_sum) h = S::store(sum, column, extent, h);
          }
          if (gates_first) h = h * factor_of(options.function, S::load(gate, column, extent));
          if (!reread || (add && !returns_sum)) put(scratch + column, h);
          accumulate(h, total, energy);
        };
        tile.template set_sums<center>(r, sum_row(width, step));
      }
    };
    const bool returns_sum = hs.data;
    if constexpr (!Form::usual) {
      rows(input_bias.data, add && call.seed, returns_sum);
    } else if constexpr (scaled) {
      rows(false, false, returns_sum);
    } else if (Form::streams || returns_sum) {
      rows(false, false, true);
    } else if (!input_bias.data) {
      rows(false, false, false);
    } else {
      call.seed ? rows(true, true, false) : rows(true, false, false);
    }
  }

  // Statistics for the kLanes rows from `r` on, a lane each. Returns whether any row has a shift.
  static NORMFUSE_INLINE bool take_stats(const Forward& call, Tile& tile, int r,
                                         const float* scratch) {
    const float width = Index{Width::of(call.options)};
    Vec shift{}, offset{}, variance;
    // True division keeps the offset and the variance exact for a constant row.
    const auto take_moments = [&]() NORMFUSE_LAMBDA {
      if (scaled ? call.options.center : center) offset = sum_each(tile.totals + r) / width;
      variance = sum_each(tile.products + r) / width - offset * offset;
    };
    take_moments();
    const Ints imprecise = needs_shift(offset, variance) & (lane_numbers() < tile.count - r);
    const bool shifted = center && any(imprecise);
    if (__builtin_expect(shifted, false)) {
      shift = imprecise ? offset : Vec{};
      for (int lane = 0; lane < kLanes; ++lane) {
        if (imprecise[lane]) measure_shifted(call, tile, r + lane, scratch, shift[lane]);
      }
      take_moments();
    }
    const Vec rstd = inverse_deviation(variance, call.options.eps);
    tile.set_stats(r, call.options.phase == Phase::measure ? variance : rstd, shift, offset);
    return shifted;
  }

  static NORMFUSE_PASS void measure_shifted(const Forward& call, Tile& tile, int r,
                                            const float* scratch, float shift) {
    const auto width = Width::of(call.options);
    const Row h = row_of(add ? call.h : call.input, tile.first + r);
    const auto step = [&](Index column, auto extent, Pack& total, Pack& energy) NORMFUSE_LAMBDA {
      const Pack c =
          reload(rereads(call), h, scratch + r * padded(width), column, extent) - both(shift);
      accumulate(S::zero_outside(c, extent), total, energy);
    };
    tile.template set_sums<center>(r, sum_row(width, step));
  }

  // Writes y. Meanwhile nothing else reads memory, so it fetches the next tile.
  template <class Form>
  static NORMFUSE_PASS void normalize(const Forward& call, const Tile& tile, float* scratch) {
    constexpr bool quantizes = std::is_same_v<Form, QuantizingForm>;
    const Options options = call.options;
    const auto width = Width::of(options);
    const Index first = tile.first, ahead = tile.ahead;
    const Rows inputs = call.input, residuals = call.residual, ns = call.n, ys = call.y;
    const Columns weight = Form::parameter(call.weight), bias = Form::parameter(call.bias);
    const Rows factors = factors_of(call), shifts = call.shift;
    const Rows hs = add ? call.h : call.input;
    const bool saves_n = add && ns.data, reread = rereads(call);
    for (int r = 0, count = tile.count; r < count; ++r, scratch += padded(width)) {
      const Index row = first + r;
      const Row h = row_of(hs, row), y = Form::output(row_of(ys, row));
      const Row saved = row_of(ns, row);
      const auto normalized = tile.template normalizer<center, Form::usual>(r);
      const auto step = [&](Index column, auto extent, bool even = true) NORMFUSE_LAMBDA {
        const auto emit = [&](Pack result) NORMFUSE_LAMBDA {
          if constexpr (quantizes) {
            put(scratch + column, result);
          } else {
            S::store(y, column, extent, result);
          }
        };
        S::prefetch_tile(row_of(inputs, row + ahead), column, width, even);
        if (add) S::prefetch_tile(row_of(residuals, row + ahead), column, width, even);
        if (gated) S::prefetch_tile(row_of(factors, row + ahead), column, width, even);
        Pack n = normalized(reload(reread, h, scratch, column, extent));
        if (saves_n) S::store(saved, column, extent, n);
        if (!Form::usual) n = S::rounded(n, options.rounding);
        const Pack gain = Form::usual || weight.data ? S::load(weight, column, extent) : both(1);
        if constexpr (gates_last) {
          Pack result = n * gain;
          if (!Form::usual) result = S::rounded(result, options.rounding);
          const Pack z = S::load(row_of(factors, row), column, extent);
          const Pack factor = factor_of(options.function, z);
          if (shifts.data) {  // rounded once, as it is where a sample has one scale
            S::prefetch_tile(row_of(shifts, row + ahead), column, width, even);
            result = fma(result, factor, S::load(row_of(shifts, row), column, extent));
          } else {
            result = result * factor;
          }
          emit(result);
        } else if ((center || !Form::usual) && __builtin_expect(bias.data != nullptr, true)) {
          emit(fma(n, gain, S::load(bias, column, extent)));
        } else {
          emit(n * gain);
        }
      };
      if constexpr (quantizes || scaled) {
        sweep(0, width, step);
      } else {
        sweep_unrolled(width, step);
      }
    }
  }
};

}  // namespace normfuse::NORMFUSE_ISA
