// The backward kernel.
//
//   g = dy * (weight + weight_offset)
//   dh += (g - mean(g) - n * mean(g * n)) * rstd          RMSNorm has no mean(g)
//   dresidual = alpha * dh        dinput = input_scale * dropout(dh)
//   dinput_scale = dropout(dh) * (input + input_bias), summed where input_scale is broadcast
//   dinput_bias, dweight, dbias = the sums over rows of dinput, dy * n and dy
//
// A gate or scale after the norm multiplies dy first, and a gate before it multiplies dh last.
// Where y was saved, n = (y - bias) / (weight + weight_offset).
//
// One pass reads a tile from memory and takes each row's two means. A second, from the cache, goes
// down the tile a pack at a time, so that the sums over rows stay in registers; or along each row,
// in a call that waits for memory.
#pragma once

#include <type_traits>

#include "kernels/norm/input_scale.h"
#include "kernels/norm/tile.h"
#include "vector/curves.h"
#include "vector/dropout.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

// With Source::add, what was saved is n or y. A scaled add norm may have saved those or h.
template <class S, class Width, bool center, Source source>
class BackwardKernel {
  static constexpr bool saves_n = source == Source::add,
                        gates_first = source == Source::factor_before;
  static constexpr bool scaled = source == Source::scaled || source == Source::scaled_factor_after;
  static constexpr bool gated =
      gates_first || source == Source::factor_after || source == Source::scaled_factor_after;
  static constexpr bool may_add = !gated || scaled;
  static constexpr int sum_count = scaled ? kScaledSums : kSums;

 public:
  static void run(const Backward& call, Index begin, Index end, Index tile_rows, float* pending,
                  float* partials) {
    // Sums go from a tile to `pending`, and from there to `partials` before they grow inexact.
    const Index tiles_per_carry = call.by_rows ? 32 / tile_rows : 16;
    const Index width = Width::of(call.options);
    const auto each_sum = [&](auto step) NORMFUSE_LAMBDA {
      for (int sum = 0; sum < sum_count; ++sum) {
        if (!call.sums[sum].data) continue;
        for (Index column = 0; column < width; column += kPack) step(sum * padded(width) + column);
      }
    };
    const bool carries = end - begin > tiles_per_carry * tile_rows;
    if (carries) each_sum([&](Index at) NORMFUSE_LAMBDA { put(partials + at, Pack{}); });

    const Phase phase = call.options.phase;
    const bool needs_dh = call.dinput.data || call.dresidual.data ||
                          call.sums[kInputBiasSum].data || phase == Phase::measure || gated ||
                          scaled;
    // Usually input and residual share one gradient, or else a post-norm block has dropout.
    const bool usual = phase == Phase::measure ||
                       (call.dinput.data && call.options.rounding == Type::float32 &&
                        (scaled ? !call.seed && !call.input_bias.data &&
                                      !call.dinput_scale.elements.data && !call.dinput_scale.scalars
                         : gated     ? dfactors_of(call).data != nullptr
                         : call.seed ? saves_n && call.dresidual.data
                                     : !call.dresidual.data));
    const bool recovers = call.options.saved == Saved::y;
    Gradients tile;
    tile.shares = pending + sum_count * padded(width);
    Index tiles = 0;
    for (tile.start(begin, end, tile_rows, call.far); tile.count; tile.advance()) {
      const bool shifted =
          tile.load(call.stats, call.rows, scaled ? call.options.saves_means : center && !saves_n);
      if (scaled) set_rstds_aside(call, tile);
      for (int r = 0; call.seed && r < tile.count; ++r) {
        tile.masks[r] = RowMask::of(
            call.seed, number_of(scaled ? call.numbering : Numbering{}, tile.first + r));
      }
      const auto passes = [&](auto form) NORMFUSE_LAMBDA {
        using Form = decltype(form);
        if (needs_dh && phase != Phase::apply) take_means<typename Form::Reading>(call, tile);
        if (phase != Phase::whole) exchange_means(call, tile);
        if (phase == Phase::measure) return;
        differentiate<Form>(call, tile, needs_dh, tiles == 0, carries ? pending : partials);
      };
      if constexpr (scaled) {
        with_scaled_form<source>(usual && !shifted && !recovers, passes);
      } else {
        S::template with_form<gated>(
            usual && !shifted && !recovers && (center || !call.sums[kBiasSum].data), call.weight,
            {}, call.dinput.stream, passes);
      }
      ++tiles;
      if (!carries || (tiles % tiles_per_carry != 0 && tile.first + tile.count < end)) continue;
      each_sum([&](Index at) NORMFUSE_LAMBDA { carry(partials + at, pending + at); });
    }
    finish_streams();
  }

 private:
  struct Gradients : Tile {
    alignas(Vec) float mean_g[kMostTileRows], minus_mean_gn[kMostTileRows];
    float own_rstd[kMostTileRows];  // of a scaled add norm
    RowMask masks[kMostTileRows];
    float* shares;  // with a gate, a padded row of `lesser_share` for each row
  };

  // The passes copy what they use out of `call`: to the compiler, any store might change it.

  static NORMFUSE_INLINE const Rows& dfactors_of(const Backward& call) {
    return call.gate.data ? call.dgate : call.dscale;
  }

  // Statistics of 1, 0 and 0 leave a saved n as it is, which spares compiling a kernel for that.
  static NORMFUSE_INLINE void set_rstds_aside(const Backward& call, Gradients& tile) {
    for (int r = 0; r < tile.count; r += kLanes) {
      write((char*)(tile.own_rstd + r), read<Vec>((const char*)(tile.rstd + r)));
      if (call.options.saved != Saved::h) tile.set_stats(r, splat(1), Vec{}, Vec{});
    }
  }

  template <class Form>
  static NORMFUSE_INLINE auto normalizer(const Tile& tile, int r) {
    if constexpr (saves_n) {
      return [](Pack n) NORMFUSE_LAMBDA { return n; };
    } else {
      return tile.normalizer<center, Form::usual>(r);
    }
  }

  template <class Form>
  static NORMFUSE_PASS void take_means(const Backward& call, Gradients& tile) {
    const auto width = Width::of(call.options);
    const Index first = tile.first;
    const Rows dys = call.dy, saveds = call.saved, dinputs = call.dinput;
    const bool fetches = call.far && dinputs.data && !dinputs.stream;  // the lines to overwrite
    const Columns weight = Form::parameter(call.weight), bias = call.bias;
    const Rows factors = factors_of(call);
    const Function f = call.options.function;
    const bool recovers = call.options.saved == Saved::y;
    float* shares = tile.shares;
    for (int r = 0, count = tile.count; r < count; ++r, shares += padded(width)) {
      const Row dy = row_of(dys, first + r), saved = row_of(saveds, first + r);
      const auto normalized = normalizer<Form>(tile, r);
      const auto step = [&](Index column, auto extent, Pack& total, Pack& dot) NORMFUSE_LAMBDA {
        if (fetches) S::prefetch_tile(row_of(dinputs, first + r), column, width);
        Pack incoming = S::load(dy, column, extent), h = S::load(saved, column, extent);
        if constexpr (gated) {
          const Pack z = S::load(row_of(factors, first + r), column, extent);
          const Pack lesser = lesser_share(f, z);
          put(shares + column, lesser);
          Pack& product = gates_first ? h : incoming;
          product = product * evaluate(f, z, lesser).value;
        }
        const Pack g =
            Form::usual || weight.data ? incoming * S::load(weight, column, extent) : incoming;
        if (center) total = total + g;
        if ((saves_n || scaled) && !Form::usual && recovers) {
          dot = fma(incoming, bias.data ? h - S::load(bias, column, extent) : h, dot);
        } else {
          dot = fma(g, normalized(h), dot);
        }
      };
      tile.template set_sums<center>(r, sum_row(width, step));
    }
    for (int r = 0; r < tile.count; r += kLanes) {
      if (center) write((char*)(tile.mean_g + r), sum_each(tile.totals + r) / float(Index{width}));
      if (scaled && !call.options.center) write((char*)(tile.mean_g + r), Vec{});
      write((char*)(tile.minus_mean_gn + r), sum_each(tile.products + r) / -float(Index{width}));
    }
  }

  // Measuring hands the means of this part of each row over, and applying takes the whole row's.
  static NORMFUSE_PASS void exchange_means(const Backward& call, Gradients& tile) {
    float* mean_g = call.stats + kMeanG * call.rows + tile.first;
    float* mean_gn = call.stats + kMeanGN * call.rows + tile.first;
    for (int r = 0; r < tile.count; ++r) {
      if (call.options.phase == Phase::measure) {
        mean_g[r] = center ? tile.mean_g[r] : 0, mean_gn[r] = -tile.minus_mean_gn[r];
      } else {
        tile.mean_g[r] = mean_g[r], tile.minus_mean_gn[r] = -mean_gn[r];
      }
    }
  }

  template <class Form>
  static NORMFUSE_PASS void differentiate(const Backward& call, Gradients& tile, bool needs_dh,
                                          bool fresh, float* totals) {
    constexpr bool usual = Form::usual;
    const Options options = call.options;
    const auto width = Width::of(options);
    const Index first = tile.first, ahead = tile.ahead;
    const Columns weight = Form::parameter(call.weight), bias = call.bias;
    const float* shares = tile.shares;
    const bool recovers = (saves_n || scaled) && !usual && options.saved == Saved::y;
    const Rows dys = call.dy, saveds = call.saved, dhs = call.dh, factors = factors_of(call);
    const Rows dinputs = call.dinput, dresiduals = call.dresidual, dfactors = dfactors_of(call);
    const bool wanted[] = {!!call.sums[0].data, !!call.sums[1].data,
                           (center || !usual) && call.sums[2].data, !!call.sums[3].data};
    const InputScale input_scale = call.input_scale, dinput_scale = call.dinput_scale;
    const Rows inputs = call.input;
    const Columns input_bias = call.input_bias;
    const Numbering numbering = call.numbering;
    // A gradient for each row is summed where the means were.
    const bool sums_rows = scaled && !usual && dinput_scale.scalars;
    for (int r = 0; sums_rows && r < tile.count; ++r) tile.totals[r] = tile.products[r] = Vec{};

    // One pack of `count` rows. A loop in which the flags are constant keeps all in registers.
    const auto step = [&](int from, int count, Index column, auto extent, bool drops,
                          bool has_dresidual, bool has_dh, bool sums_dinput) NORMFUSE_LAMBDA {
      const Pack gain = usual || weight.data ? S::load(weight, column, extent) : both(1);
      Pack sums[kScaledSums] = {}, origin{}, inverse{};
      if (recovers) inverse = {1 / gain.a, 1 / gain.b};
      if (recovers && bias.data) origin = S::load(bias, column, extent);
#pragma GCC unroll 1
      for (int r = from; r < from + count; ++r) {
        const Index row = first + r;
        S::prefetch_tile(row_of(dys, row + ahead), column, width);
        S::prefetch_tile(row_of(saveds, row + ahead), column, width);
        const Pack incoming = S::load(row_of(dys, row), column, extent);
        const Pack saved = S::load(row_of(saveds, row), column, extent);
        Gated gate{};
        if constexpr (gated) {
          S::prefetch_tile(row_of(factors, row + ahead), column, width);
          gate = evaluate(options.function, S::load(row_of(factors, row), column, extent),
                          get(shares + r * padded(width) + column));
        }
        const Pack dy = gated && !gates_first ? incoming * gate.value : incoming;
        Pack n = normalizer<Form>(tile, r)(gates_first ? saved * gate.value : saved);
        if (recovers) n = (n - origin) * inverse;
        sums[kWeightSum] = fma(dy, usual ? n : S::rounded(n, options.rounding), sums[kWeightSum]);
        if (center || !usual) sums[kBiasSum] = sums[kBiasSum] + dy;
        if (!usual && !needs_dh) continue;

        const Pack g = center ? dy * gain - both(tile.mean_g[r]) : dy * gain;
        Pack dh =
            fma(n, both(tile.minus_mean_gn[r]), g) * both(scaled ? tile.own_rstd[r] : tile.rstd[r]);
        if (has_dh) {
          S::prefetch_tile(row_of(dhs, row + ahead), column, width);
          dh = dh + S::load(row_of(dhs, row), column, extent);
        }
        if (may_add && has_dresidual) {
          S::store(row_of(dresiduals, row), column, extent, dh * both(options.alpha));
        }
        if (gated && (usual || dfactors.data)) {
          const Pack dfactor = gates_first ? dh * saved : incoming * gain * n;
          S::store(row_of(dfactors, row), column, extent, dfactor * gate.slope);
        }
        if (gates_first) dh = dh * gate.value;
        if (drops) dh = dh * tile.masks[r].template factors<S>(column, options);
        if (scaled && inputs.data) {
          S::prefetch_tile(row_of(inputs, row + ahead), column, width);
          Pack branch = S::load(row_of(inputs, row), column, extent);
          if (!usual && input_bias.data)
            branch = branch + get((const float*)input_bias.data + column);
          sums[kInputScaleSum] = fma(dh, branch, sums[kInputScaleSum]);
          if (!usual && dinput_scale.elements.data) {
            S::store(row_of(dinput_scale.elements, row), column, extent, dh * branch);
          } else if (sums_rows) {
            tile.products[r] += fma(dh.a, branch.a, dh.b * branch.b);
            carry(tile.totals[r], tile.products[r]);
          }
        }
        if (scaled) dh = dh * load_input_scale<S>(input_scale, numbering, row, column, extent);
        if (usual || dinputs.data) S::store(Form::output(row_of(dinputs, row)), column, extent, dh);
        if (sums_dinput) sums[kInputBiasSum] = sums[kInputBiasSum] + dh;
      }
      for (int sum = 0; sum < sum_count; ++sum) {
        float* at = totals + sum * padded(width) + column;
        if (sum == kInputBiasSum ? sums_dinput && wanted[sum] : wanted[sum])
          put(at, fresh ? sums[sum] : get(at) + sums[sum]);
      }
    };
    const bool drops = may_add && !(usual && !saves_n) && call.seed;
    const bool has_dresidual = usual && !scaled ? drops : may_add && dresiduals.data;
    const bool has_dh = may_add && !(saves_n && usual) && dhs.data;
    const bool sums_dinput = may_add && wanted[kInputBiasSum];
    const Index whole = width & -kPack;
    const int count = call.by_rows ? 1 : tile.count;
    for (int from = 0, end = tile.count; from < end; from += count, fresh = false) {
      const auto packs = [&](int count, auto... flags) NORMFUSE_LAMBDA {
        for (Index at = 0; at < whole; at += kPack) step(from, count, at, Whole{}, flags...);
      };
      if constexpr (!usual || scaled || gated) {
        packs(count, drops, has_dresidual, has_dh, sums_dinput);
      } else if (saves_n && drops) {
        packs(count, true, true, false, true);
      } else if (std::is_same_v<Width, AnyWidth> && count == 1) {
        packs(1, false, false, has_dh, true);  // with no loop over rows
      } else if (!saves_n && !has_dh && !sums_dinput) {
        packs(count, false, false, false, false);
      } else {
        packs(count, false, false, has_dh, true);
      }
      if constexpr (std::is_same_v<Width, AnyWidth>) {
        const Tail tail{int(width - whole)};
        if (tail.count) step(from, count, whole, tail, drops, has_dresidual, has_dh, sums_dinput);
      }
    }
    for (int r = 0; sums_rows && r < tile.count; ++r) {
      dinput_scale.scalars[number_of(numbering, first + r)] = sum_of(tile.totals[r]);
    }
  }
};

template <class S>
void finish(const Columns& gradient, const float* partials, Index stride, Index groups,
            const float* slopes, Index begin, Index end) {
  sweep(begin, end, [&](Index column, auto extent) NORMFUSE_LAMBDA {
    Pack total{}, pending{};
    if (groups) total = get(partials + column);
    for (Index group = 1; group < groups; ++group) {
      pending = pending + get(partials + group * stride + column);
      carry(total, pending);
    }
    if (gradient.prepared) return put((float*)gradient.data + column, total);
    S::store(gradient, column, extent, slopes ? total * get(slopes + column) : total);
  });
}

// Whether y determines n well enough, in every column.
template <class S>
bool recoverable(const Columns& weight, const Columns& bias, Index width, float least,
                 float ratio) {
  Ints failed{};
  sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
    const Pack gain = weight.data ? get((const float*)weight.data + column) : both(1);
    const Pack origin = bias.data ? get((const float*)bias.data + column) : Pack{};
    const auto fails = [&](Vec g, Vec b) NORMFUSE_LAMBDA {
      return ~((magnitude(g) >= least) & (magnitude(g) >= magnitude(b) / ratio));
    };
    failed |= fails(gain.a, origin.a) & (S::first_columns() < extent.count);
    failed |= fails(gain.b, origin.b) & (S::second_columns() < extent.count);
  });
  return !any(failed);
}

}  // namespace normfuse::NORMFUSE_ISA
