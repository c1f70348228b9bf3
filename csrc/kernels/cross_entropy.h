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
#include "vector/bundle.h"
#include "vector/curves.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

// How many times an exponential doubles for each unit of its argument, and the argument below which
// it is taken for constant.
struct Slope {
  NORMFUSE_INLINE Slope(float doublings, float fewest)
      : steepness(splat(doublings)), least(splat(fewest / doublings)) {}
  const Vec steepness, least;
};

// x * steepness <= 0 as whole + part, with |part| <= 1/2. A NaN stays one.
template <int bias, int packs>
struct Octave {
  static constexpr float kRounder = 0x1.8p23f + bias;  // leaves an exponent field in the low bits

  NORMFUSE_INLINE Octave(const Bundle<packs>& x, const Slope& slope)
      : raised(each([](Vec v, Vec to) NORMFUSE_LAMBDA { return larger(to, v); }, x, slope.least)),
        whole(fma(raised, slope.steepness, kRounder)),
        part(fma(raised, slope.steepness,
                 each([](Vec v) NORMFUSE_LAMBDA { return kRounder - v; }, whole))) {}

  // 2^(whole + bias - 127), but 0 where whole is -bias.
  NORMFUSE_INLINE Bundle<packs> power() const {
    return each([](Vec v) NORMFUSE_LAMBDA { return (Vec)((Bits)v << 23); }, whole);
  }

  const Bundle<packs> raised, whole, part;
};

// factor * exp(gain * x) for x <= 0, within 2e-7. From 2^-100 down it takes the exponential for 0,
// well before the slow subnormals.
class Odds {
 public:
  NORMFUSE_INLINE Odds(float gain, float factor) : slope_(gain * kLog2E, -kBias) {
    // `power_near_one`'s, and what an Octave's power lacks.
    constexpr float kTerms[] = {
        1, 0.693146978f, 0.24022242f, 0.0555073377f, 0.00967152039f, 0.00132647461f};
    for (int i = 0; i < 6; ++i) k_[i] = clear_nan_payloads(splat(kTerms[i] * 0x1p27f * factor));
  }

  // Gives each pack of it to use(index, a, b), as the product of a and b.
  template <int packs, class Use>
  NORMFUSE_INLINE void of(const Bundle<packs>& x, Use use) const {
    const Octave<kBias, packs> octave(x, slope_);
    const auto rest = polynomial(octave.part, k_[0], k_[1], k_[2], k_[3], k_[4], k_[5]);
    const auto power = octave.power();
    for (int i = 0; i < packs; ++i) use(i, rest.at[i], power.at[i]);
  }

 private:
  static constexpr int kBias = 100;
  const Slope slope_;
  Vec k_[6];
};

template <int packs>
struct Bent {
  Bundle<packs> value, slope;
};

// tanh(u) and its slope, where `rate` takes -|x| to -2 |u| log2(e). The cap multiplies any error,
// so this goes through exp(-2 |u|) - 1, which is accurate near zero.
template <int packs>
NORMFUSE_INLINE Bent<packs> hyperbolic(const Bundle<packs>& x, const Slope& rate) {
  const auto below = [](Vec v) NORMFUSE_LAMBDA { return (Vec)((Bits)v | 0x80000000); };
  const Octave<127, packs> octave(each(below, x), rate);
  const auto& part = octave.part;
  const auto rise =
      part * polynomial(part, 0.693147188f, 0.240226496f, 0.0555035752f, 0.00961826322f,
                        0.00133907002f, 0.000153952528f);  // 2^part - 1
  const auto power = octave.power(), less_one = fma(power, rise, power - 1.0f);
  const auto inverse = each([](Vec v) NORMFUSE_LAMBDA { return -1 / (v + 2); }, less_one);
  const auto with_sign = [](Vec size, Vec like) NORMFUSE_LAMBDA {
    return (Vec)((Bits)size ^ ((Bits)like & 0x80000000));
  };
  return {each(with_sign, less_one * inverse, x),
          fma(power, rise, power) * (inverse * 4.0f) * inverse};
}

template <class S, bool capped>
struct LossKernel {
  static constexpr int kPacks = kSpecialised ? 3 : 1;  // in a step
  static constexpr Index kChunk = 2112;      // columns: whole runs on every instruction set
  static constexpr Index kRun = 33 * kPack;  // columns that are added in one run, as in `sum_row`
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
  static NORMFUSE_INLINE Slope rate_of(const CrossEntropy& call) {
    return Slope(capped ? 2.885390081777927 * call.scale / call.softcap : 1, -60);
  }

  // v and its slope. It asks for the input that lies `ahead` columns on, if that is not zero.
  template <Index ahead, class Span>
  static NORMFUSE_INLINE auto curve_at(Row input, Index column, Span span, const Slope& rate) {
    Bundle<Span::packs> x;
    for (int i = 0; i < Span::packs; ++i) {
      if constexpr (ahead != 0) S::prefetch(input, column + i * kPack + ahead, i % 2 == 0);
      x.at[i] = S::load(input, column + i * kPack, span.extent);
    }
    if constexpr (capped) return hyperbolic(x, rate);
    return Bent<Span::packs>{x, {}};
  }

  template <int step = kLanes / 2>
  static NORMFUSE_INLINE float peak_of(Vec x) {
    if constexpr (step == 0) {
      return x[0];
    } else {
      return peak_of<step / 2>(larger(x, shuffle(x, x, [](int i) { return i ^ step; })));
    }
  }

  // The larger of `peak` and a chunk's v. It passes over a NaN, which the total then shows. With a
  // cap it leaves v in `kept`, and fetches ahead because it is then the slower pass.
  static NORMFUSE_PASS float raise(float peak, Row input, Index count, const Slope& rate,
                                   float* kept) {
    Pack peaks[2] = {both(peak), both(peak)};
    sweep_bundles<kPacks>(0, count, [&](Index column, auto span) NORMFUSE_LAMBDA {
      const auto v = curve_at<capped ? kAhead : 0>(input, column, span, rate).value;
      for (int i = 0; i < span.packs; ++i) {
        Pack own = v.at[i], &most = peaks[capped ? 0 : i % 2];
        if constexpr (capped) put(kept + column + i * kPack, own);
        if constexpr (!span.extent.whole) {
          own = {S::first_columns() < span.extent.count ? own.a : most.a,
                 S::second_columns() < span.extent.count ? own.b : most.b};
        }
        most = {larger(own.a, most.a), larger(own.b, most.b)};
      }
    });
    return peak_of(larger(larger(peaks[0].a, peaks[0].b), larger(peaks[1].a, peaks[1].b)));
  }

  // A chunk's sums of e and of v - peak, spread over lanes.
  template <bool smooths>
  static NORMFUSE_PASS Pack sums(float peak, Row input, Index count, float gain,
                                 const float* kept) {
    const Odds odds(gain, 1);
    Pack found{};
    for (Index start = 0; start < count; start += kRun) {
      Pack total{};
      Vec sum{};
      const Index end = count - start < kRun ? count : start + kRun;
      sweep_bundles<kPacks>(start, end, [&](Index column, auto span) NORMFUSE_LAMBDA {
        Bundle<span.packs> v;
        if constexpr (capped) {
          for (int i = 0; i < span.packs; ++i) v.at[i] = get(kept + column + i * kPack);
        } else {
          v = curve_at<kChunk>(input, column, span, Slope(1, 0)).value;
        }
        const auto below = v - peak;
        for (int i = 0; smooths && i < span.packs; ++i) {
          const Pack inside = S::zero_outside(below.at[i], span.extent);
          sum += inside.a + inside.b;
        }
        odds.of(below, [&](int, Pack a, Pack b) NORMFUSE_LAMBDA {
          total = fma(S::zero_outside(a, span.extent), S::zero_outside(b, span.extent), total);
        });
      });
      found = found + Pack{total.a + total.b, sum};
    }
    return found;
  }

  static void forward(const CrossEntropy& call, Index row) {
    const Index label = call.target[row], width = call.width;
    const double gain = gain_of(call), s = call.label_smoothing;
    float peak = 0;
    double total = 1, loss = 0;
    if (label != call.ignore_index) {
      const Row input = row_at(call, call.input, row);
      const Slope rate = rate_of(call);
      alignas(64) float kept[capped ? kChunk : 1];
      double sum = 0;
      peak = -FLT_MAX, total = 0;  // a finite peak, so that minus infinity lies below it
      for (Index start = 0; start < width; start += kChunk) {
        const Index count = width - start < kChunk ? width - start : kChunk;
        const Row chunk{input.data + start * size_of(input.type), input.type, false};
        const double before = peak;
        peak = raise(peak, chunk, count, rate, kept);
        if (start && peak != before) {
          total *= __builtin_exp(gain * (before - peak)), sum += start * (before - peak);
        }
        const Pack found = (s ? sums<true> : sums<false>)(peak, chunk, count, gain, kept);
        total += sum_of(found.a), sum += sum_of(found.b);
      }
      const double chosen = curve_at<0>(input, label, kOne, rate).value.at[0].a[0];
      loss = __builtin_log(total) - gain * ((1 - s) * (chosen - peak) + s * sum / width);
    }
    call.y[row] = loss;
    if (call.normalizer) call.normalizer[2 * row] = peak, call.normalizer[2 * row + 1] = total;
  }

  static void backward(const CrossEntropy& call, Index row) {
    const Index label = call.target[row], width = call.width;
    const Row input = row_at(call, call.input, row), dinput = row_at(call, call.dinput, row);
    const Row output{dinput.data, dinput.type, call.stream};
    // Only whole steps stream, and they must start on a cache line. Few vocabularies' rows do.
    const Index ragged = -reinterpret_cast<std::uintptr_t>(dinput.data) % 64 / size_of(dinput.type);
    const Index cuts[] = {0, call.stream ? ragged : 0, width};
    const auto along = [&](auto step) NORMFUSE_LAMBDA {
#pragma GCC unroll 1
      for (int part = 0; part < 2; ++part) sweep_bundles<kPacks>(cuts[part], cuts[part + 1], step);
    };
    if (label == call.ignore_index) {
      return along([&](Index column, auto span) NORMFUSE_LAMBDA {
        for (int i = 0; i < span.packs; ++i)
          S::store(output, column + i * kPack, span.extent, Pack{});
      });
    }
    const double factor = double{call.dy[row]} * call.scale, s = call.label_smoothing;
    const float peak = call.normalizer[2 * row];
    const Slope rate = rate_of(call);
    const Odds odds(gain_of(call), factor / call.normalizer[2 * row + 1]);
    const auto gradient = [&](Index column, auto span, Vec wanted, auto use) NORMFUSE_LAMBDA {
      const auto v = curve_at<kAhead>(input, column, span, rate);
      odds.of(v.value - peak, [&](int i, Pack a, Pack b) NORMFUSE_LAMBDA {
        const Pack dz = fma(a, b, {wanted, wanted});
        use(column + i * kPack, capped ? dz * v.slope.at[i] : dz);
      });
    };
    const Vec own = clear_nan_payloads(splat(-factor * (s / width + 1 - s)));
    const Vec others = clear_nan_payloads(splat(-factor * s / width));
    // The label's column comes first, because the others' formula may overwrite its logit.
    Pack chosen;
    gradient(label, kOne, own, [&](Index, Pack dx) NORMFUSE_LAMBDA { chosen = dx; });
    along([&](Index column, auto span) NORMFUSE_LAMBDA {
      gradient(column, span, others,
               [&](Index at, Pack dx) NORMFUSE_LAMBDA { S::store(output, at, span.extent, dx); });
    });
    S::store(dinput, label, kOne.extent, chosen);
  }

  static constexpr Span<1, Tail> kOne{{1}};
};

}  // namespace normfuse::NORMFUSE_ISA
