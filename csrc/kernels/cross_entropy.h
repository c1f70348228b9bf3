// Cross-entropy, with s for label_smoothing and t for a row's label.
//
//   v = input, gain = scale        or        v = tanh(input * scale / softcap), gain = softcap
//   peak = max(v)        e = exp(gain * (v - peak))        total = sum(e)
//   y = log(total) - gain * ((1 - s) * (v[t] - peak) + s * mean(v - peak))
//   dinput = dy * (e / total - s / width - (1 - s) * [column = t]) * scale * (1 - v^2 if capped)
//
// Each direction reads a row from memory once. Forward does so in chunks that stay in L1.
#pragma once

#include <cfloat>

#include "calls/loss_call.h"
#include "vector/curves.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

// x = whole + part, with 2^whole as a float. It holds from x = -126 to 127.
struct Octave {
  Vec power, part;
};

NORMFUSE_INLINE Octave octave_of(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a float's exponent field in the low bits
  const Vec whole = x + kRounder;
  return {(Vec)((Bits)whole << 23), x - (whole - kRounder)};
}

// As `decay`, but a NaN stays one.
NORMFUSE_INLINE Vec odds_of(Vec x) {
  const auto [power, part] = octave_of(x);
  return x < -100 ? Vec{} : power_near_one(part) * power;
}

// tanh(u) and its slope, where -2 |u| log2(e) = rate * |x|. The cap multiplies any error, so this
// goes through exp(-2 |u|) - 1, which is accurate near zero.
NORMFUSE_INLINE Curve hyperbolic(Vec x, Vec rate) {
  const auto [power, part] = octave_of(larger(splat(-100), magnitude(x) * rate));
  const Vec rise = part * polynomial(part, 0.693147188f, 0.240226496f, 0.0555035752f, 0.00961826322f, 0.00133907002f, 0.000153952528f);  // 2^part - 1
  const Vec less_one = fma(power, rise, power - 1), inverse = -1 / (less_one + 2);
  const Bits sign = (Bits)x & 0x80000000;
  return {(Vec)((Bits)(less_one * inverse) ^ sign),
          fma(power, rise, power) * (4 * inverse) * inverse};
}

template <class S, bool capped>
struct LossKernel {
  static constexpr Index kChunk = 2048;  // columns
  static constexpr Index kAhead = 2048 / (S::kFloat32 ? 4 : 2);

  static void run(const CrossEntropy& call, Index begin, Index end) {
    for (Index row = begin; row < end; ++row) (call.dy ? backward : forward)(call, row);
    if (call.stream) finish_streams();
  }

 private:
  static NORMFUSE_INLINE Row row_at(const CrossEntropy& call, const Strided& tensor, Index row) {
    const Index outer = row / call.sizes[2];
    const Index offset = outer / call.sizes[1] * tensor.strides[0] +
                         outer % call.sizes[1] * tensor.strides[1] +
                         row % call.sizes[2] * tensor.strides[2];
    return {tensor.data + offset, tensor.type, false};
  }

  static NORMFUSE_INLINE float gain_of(const CrossEntropy& call) {
    return capped ? call.softcap : call.scale;
  }
  static NORMFUSE_INLINE Vec rate_of(const CrossEntropy& call) {
    return splat(capped ? -2.885390081777927 * call.scale / call.softcap : 0);
  }

  // v, and its slope.
  static NORMFUSE_INLINE Gated curve_of(Pack x, Vec rate) {
    if constexpr (!capped) return {x, both(1)};
    const Curve a = hyperbolic(x.a, rate), b = hyperbolic(x.b, rate);
    return {{a.value, b.value}, {a.slope, b.slope}};
  }

  static NORMFUSE_INLINE Pack odds(Pack below, Vec steepness) {
    return {odds_of(below.a * steepness), odds_of(below.b * steepness)};
  }

  // The larger of `peak` and a chunk's v. It passes over a NaN, which the total then shows. With a
  // cap it leaves v in `kept`, and fetches ahead because it is then the slower pass.
  static NORMFUSE_PASS float raise(float peak, Row input, Index count, Vec rate, float* kept) {
    Pack peaks[2] = {both(peak), both(peak)};
    sweep_unrolled(count, [&](Index column, auto extent, bool even) NORMFUSE_LAMBDA {
      Pack v = curve_of(S::load(input, column, extent), rate).value;
      if constexpr (capped) put(kept + column, v), S::prefetch(input, column + kAhead, even);
      if constexpr (!extent.whole) {
        v = {S::first_columns() < extent.count ? v.a : splat(peak),
             S::second_columns() < extent.count ? v.b : splat(peak)};
      }
      peaks[even] = {larger(v.a, peaks[even].a), larger(v.b, peaks[even].b)};
    });
    return peak_of(larger(larger(peaks[0].a, peaks[0].b), larger(peaks[1].a, peaks[1].b)));
  }

  template <int step = kLanes / 2>
  static NORMFUSE_INLINE float peak_of(Vec x) {
    if constexpr (step == 0) {
      return x[0];
    } else {
      return peak_of<step / 2>(larger(x, shuffle(x, x, [](int i) { return i ^ step; })));
    }
  }

  // A chunk's sums of e and of v - peak, spread over lanes.
  template <bool smooths>
  static NORMFUSE_PASS Pack sums(float peak, Row input, Index count, Vec steepness,
                                 const float* kept) {
    return sum_row(count, [&](Index column, auto extent, Pack& total, Pack& sum) NORMFUSE_LAMBDA {
      if constexpr (!capped) S::prefetch(input, column + kChunk);
      const Pack below = (capped ? get(kept + column) : S::load(input, column, extent)) - both(peak);
      total = total + S::zero_outside(odds(below, steepness), extent);
      if constexpr (smooths) sum = sum + S::zero_outside(below, extent);
    });
  }

  static void forward(const CrossEntropy& call, Index row) {
    const Index label = call.target[row], width = call.width;
    const double gain = gain_of(call), smoothing = call.label_smoothing;
    float peak = 0;
    double total = 1, loss = 0;
    if (label != call.ignore_index) {
      const Row input = row_at(call, call.input, row);
      const Vec rate = rate_of(call), steepness = splat(gain_of(call) * kLog2E);
      alignas(64) float kept[capped ? kChunk : 1];
      double sum = 0;
      peak = -FLT_MAX, total = 0;  // a finite peak, so that minus infinity lies below it
      for (Index start = 0; start < width; start += kChunk) {
        const Index count = width - start < kChunk ? width - start : kChunk;
        const Row chunk{input.data + start * size_of(input.type), input.type, false};
        const float before = std::exchange(peak, raise(peak, chunk, count, rate, kept));
        if (start && peak != before) {
          const double drop = double{before} - peak;
          total *= __builtin_exp(gain * drop), sum += start * drop;
        }
        const Pack found = (smoothing ? sums<true> : sums<false>)(peak, chunk, count, steepness, kept);
        total += sum_of(found.a), sum += sum_of(found.b);
      }
      const double chosen = curve_of(S::load(input, label, Tail{1}), rate).value.a[0];
      loss = __builtin_log(total) - gain * ((1 - smoothing) * (chosen - peak) + smoothing * sum / width);
    }
    call.y[row] = loss;
    if (call.normalizer) call.normalizer[2 * row] = peak, call.normalizer[2 * row + 1] = total;
  }

  static void backward(const CrossEntropy& call, Index row) {
    const Index label = call.target[row], width = call.width;
    const Row input = row_at(call, call.input, row), dinput = row_at(call, call.dinput, row);
    const auto fill = [&](auto gradient) NORMFUSE_LAMBDA {
      const auto pass = [&](bool stream) NORMFUSE_LAMBDA {
        sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
          S::store(Row{dinput.data, dinput.type, stream}, column, extent, gradient(column, extent));
        });
      };
      kSpecialised && call.stream ? pass(true) : pass(false);
    };
    if (label == call.ignore_index) return fill([](Index, auto) NORMFUSE_LAMBDA { return Pack{}; });

    const Vec rate = rate_of(call), steepness = splat(gain_of(call) * kLog2E);
    const double factor = double{call.dy[row]} * call.scale, smoothing = call.label_smoothing;
    const auto spread = [](double value) NORMFUSE_LAMBDA {
      const Vec lanes = clear_nan_payloads(splat(value));
      return Pack{lanes, lanes};
    };
    const Pack peak = both(call.normalizer[2 * row]);
    const Pack share = spread(factor / call.normalizer[2 * row + 1]);
    const auto gradient = [&](Index column, auto extent, Pack wanted) NORMFUSE_LAMBDA {
      const Gated v = curve_of(S::load(input, column, extent), rate);
      const Pack dz = fma(odds(v.value - peak, steepness), share, wanted);
      return capped ? dz * v.slope : dz;
    };
    // The label's column comes first, because the others' formula overwrites its logit.
    const Pack chosen = gradient(label, Tail{1}, spread(-factor * (smoothing / width + 1 - smoothing)));
    const Pack others = spread(-factor * smoothing / width);
    fill([&](Index column, auto extent) NORMFUSE_LAMBDA {
      S::prefetch(input, column + kAhead);
      return gradient(column, extent, others);
    });
    S::store(dinput, label, Tail{1}, chosen);
  }
};

}  // namespace normfuse::NORMFUSE_ISA
