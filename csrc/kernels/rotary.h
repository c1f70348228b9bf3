// Rotary embeddings, of z = the input or its norm, with the formulas of forward.h and backward.h.
//
//   y = z * cos + turn(z) * sin        turn maps (a, b) to (-b, a)
//   dz = dy * cos - turn(dy * sin)
//
// A row is three segments: a and b, or else the interleaved pairs and nothing; and then the columns
// that pass through. A head's row is short, so backward measures it again from the cache.
#pragma once

#include "kernels/norm/tile.h"
#include "vector/storage.h"

namespace normfuse::NORMFUSE_ISA {

template <class S, bool normalizes, bool center>
class RotaryKernel {
 public:
  static void run(const Rotary& shared, Index begin, Index end, float* scratch, float* partials) {
    const Rotary call = shared;  // to the compiler, any store might change the original
    const Index length = call.segments[kSegments].place;
    for (Index at = 0; partials && at < 2 * length; at += kPack) {
      put(scratch + at, Pack{}), put(partials + at, Pack{});
    }
    for (Heads heads(call, begin); heads.next(end);) {
      if constexpr (normalizes) heads.measure(call);
      if (!call.dy.data) {
        forward(call, heads);
      } else if constexpr (normalizes) {
        backward(call, heads, partials ? scratch : nullptr, scratch + 2 * length);
        for (Index at = 0; partials && at < 2 * length; at += kPack)
          carry(partials + at, scratch + at);
      } else {
        turn_back(call, heads);
      }
    }
  }

 private:
  // Up to kLanes rows, with a lane of statistics each.
  struct Heads {
    int count = 0;
    Index indices[kLanes][3];
    Vec rstd, shift, offset;

    NORMFUSE_INLINE Heads(const Rotary& call, Index begin) : row_(begin), sizes_(call.sizes) {
      next_[2] = begin % sizes_[2], begin /= sizes_[2];
      next_[1] = begin % sizes_[1], next_[0] = begin / sizes_[1];
    }

    NORMFUSE_INLINE bool next(Index end) {
      for (count = 0; count < kLanes && row_ < end; ++count, ++row_) {
        for (int dim = 0; dim < 3; ++dim) indices[count][dim] = next_[dim];
        if (++next_[2] < sizes_[2]) continue;
        next_[2] = 0;
        if (++next_[1] == sizes_[1]) next_[1] = 0, ++next_[0];
      }
      return count;
    }

    NORMFUSE_INLINE Row row(const Strided& tensor, int r) const {
      const Index *at = indices[r], *strides = tensor.strides;
      return {tensor.data + at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2],
              tensor.type, false};
    }

    NORMFUSE_PASS void measure(const Rotary& call) {
      const Index width = call.options.width;
      Vec totals[kLanes] = {}, energies[kLanes] = {};
      shift = offset = Vec{};
      for (int pass = center ? 0 : 1; pass < 2; ++pass) {
        for (int r = 0; r < count; ++r) {
          const Row input = row(call.input, r);
          const Pack origin = both(shift[r]);
          const Pack sums = sum_row(
              width, [&](Index column, auto extent, Pack& total, Pack& energy) NORMFUSE_LAMBDA {
                Pack c = S::load(input, column, extent);
                if (center) c = S::zero_outside(c - origin, extent), total = total + c;
                energy = fma(c, c, energy);
              });
          totals[r] = sums.a, energies[r] = sums.b;
        }
        if (center) (pass == 0 ? shift : offset) = sum_each(totals) / float(width);
      }
      rstd =
          inverse_deviation(sum_each(energies) / float(width) - offset * offset, call.options.eps);
    }

    NORMFUSE_INLINE auto normalizer(int r) const {
      const Pack factor = both(rstd[r]), far = both(shift[r]), near = both(offset[r]);
      return [=](Pack h) NORMFUSE_LAMBDA { return (center ? h - far - near : h) * factor; };
    }

   private:
    Index row_, next_[3];
    const Index* sizes_;
  };

  // Of interleaved pairs. All-bfloat16 packs have them apart already.
  static NORMFUSE_INLINE Pack turn(Pack x) {
    if constexpr (S::kSplit) return {-x.b, x.a};
    const auto each = [](Vec v) NORMFUSE_LAMBDA {
      return shuffle(-v, v, [](int i) { return i % 2 ? kLanes + i - 1 : i + 1; });
    };
    return {each(x.a), each(x.b)};
  }

  // Turns one row: read(segment, column, extent) gives a pack, and write(..., pack) takes one.
  template <bool back, class Read, class Write>
  static NORMFUSE_INLINE void rotate(const Rotary& call, Row cos, Row sin, Read read, Write write) {
    const Segment first = call.segments[0], second = call.segments[1], rest = call.segments[2];
    if (call.interleaved) {
      sweep(0, first.count, [&](Index at, auto extent) NORMFUSE_LAMBDA {
        const Pack x = read(first, at, extent), s = S::load(sin, at, extent);
        const Pack other = back ? Pack{} - turn(x * s) : turn(x) * s;
        write(first, at, extent, fma(x, S::load(cos, at, extent), other));
      });
    } else {
      sweep(0, first.count, [&](Index at, auto extent) NORMFUSE_LAMBDA {
        const Pack a = read(first, at, extent), b = read(second, at, extent);
        const Pack sin_a = S::load(sin, at, extent),
                   sin_b = S::load(sin, second.start + at, extent);
        const Pack of_b = back ? b * sin_b : Pack{} - b * sin_a;
        const Pack of_a = back ? Pack{} - a * sin_a : a * sin_b;
        write(first, at, extent, fma(a, S::load(cos, at, extent), of_b));
        write(second, at, extent, fma(b, S::load(cos, second.start + at, extent), of_a));
      });
    }
    sweep(0, rest.count, [&](Index at, auto extent) NORMFUSE_LAMBDA {
      write(rest, at, extent, read(rest, at, extent));
    });
  }

  // Rows mostly follow each other in memory, so what lies this far on is soon needed.
  static NORMFUSE_INLINE void fetch(Row row, Index column) {
    S::prefetch({row.data + 4096, row.type, false}, column);
  }

  static NORMFUSE_INLINE auto reader(Row row) {
    return [=](Segment segment, Index at, auto extent) NORMFUSE_LAMBDA {
      fetch(row, segment.start + at);
      return S::load(row, segment.start + at, extent);
    };
  }

  static NORMFUSE_INLINE auto writer(Row row) {
    return [=](Segment segment, Index at, auto extent, Pack x) NORMFUSE_LAMBDA {
      fetch(row, segment.start + at);
      S::store(row, segment.start + at, extent, x);
    };
  }

  static NORMFUSE_PASS void forward(const Rotary& shared, const Heads& heads) {
    const Rotary call = shared;
    for (int r = 0, count = heads.count; r < count; ++r) {
      const auto input = reader(heads.row(call.input, r));
      const auto normalized = heads.normalizer(r);
      const auto read = [&](Segment segment, Index at, auto extent) NORMFUSE_LAMBDA {
        const Pack x = input(segment, at, extent);
        if constexpr (!normalizes) return x;
        const Pack n = S::rounded(normalized(x), call.options.rounding);
        const Pack gain = get(call.gain + segment.place + at);
        return center ? fma(n, gain, get(call.origin + segment.place + at)) : n * gain;
      };
      rotate<false>(call, heads.row(call.cos, r), heads.row(call.sin, r), read,
                    writer(heads.row(call.y, r)));
    }
  }

  static NORMFUSE_PASS void turn_back(const Rotary& shared, const Heads& heads) {
    const Rotary call = shared;
    for (int r = 0, count = heads.count; r < count; ++r) {
      rotate<true>(call, heads.row(call.cos, r), heads.row(call.sin, r),
                   reader(heads.row(call.dy, r)), writer(heads.row(call.dinput, r)));
    }
  }

  // `pending` has dweight's sums and then dbias's, if they are wanted. `gs` takes a g for each row.
  static NORMFUSE_PASS void backward(const Rotary& shared, const Heads& heads, float* pending,
                                     float* gs) {
    const Rotary call = shared;
    const Index length = call.segments[kSegments].place;
    const int count = heads.count;
    Vec totals[kLanes] = {}, dots[kLanes] = {};
    for (int r = 0; r < count; ++r) {
      const auto input = reader(heads.row(call.input, r));
      const auto normalized = heads.normalizer(r);
      Pack total{}, dot{};
      const auto take = [&](Segment segment, Index at, auto extent, Pack dz) NORMFUSE_LAMBDA {
        const Index place = segment.place + at;
        const Pack n = S::zero_outside(normalized(input(segment, at, extent)), extent);
        const Pack g = dz * get(call.gain + place);
        put(gs + r * length + place, g);
        if (center) total = total + g;
        dot = fma(g, n, dot);
        if (!pending) return;
        put(pending + place, fma(dz, S::rounded(n, call.options.rounding), get(pending + place)));
        if (center) put(pending + length + place, get(pending + length + place) + dz);
      };
      rotate<true>(call, heads.row(call.cos, r), heads.row(call.sin, r),
                   reader(heads.row(call.dy, r)), take);
      totals[r] = total.a + total.b, dots[r] = dot.a + dot.b;
    }
    if (!call.dinput.data) return;
    const float width = call.options.width;
    const Vec mean_g = center ? sum_each(totals) / width : Vec{};
    const Vec minus_mean_gn = sum_each(dots) / -width;
    for (int r = 0; r < count; ++r) {
      const Row input = heads.row(call.input, r);
      const auto dinput = writer(heads.row(call.dinput, r));
      const auto normalized = heads.normalizer(r);
      const Pack mean = both(mean_g[r]), slope = both(minus_mean_gn[r]), rstd = both(heads.rstd[r]);
      for (int index = 0; index < kSegments; ++index) {
        const Segment segment = call.segments[index];
        sweep(0, segment.count, [&](Index at, auto extent) NORMFUSE_LAMBDA {
          const Pack n = normalized(S::load(input, segment.start + at, extent));
          const Pack g = get(gs + r * length + segment.place + at);
          dinput(segment, at, extent, fma(n, slope, center ? g - mean : g) * rstd);
        });
      }
    }
  }
};

}  // namespace normfuse::NORMFUSE_ISA
