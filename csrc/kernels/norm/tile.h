// The rows that a kernel has in the cache, and their statistics. Those are worked out a vector of
// rows at a time, which hides the latency of the horizontal sum, the square root and the division.
#pragma once

#include "vector/pack.h"

namespace normfuse::NORMFUSE_ISA {

// A row of one pack costs less than the loops around it, so 16 columns are compiled on their own.
struct AnyWidth {
  static NORMFUSE_INLINE Index of(const Options& options) { return options.width; }
};
struct Width16 {
  static NORMFUSE_INLINE Fixed<16> of(const Options&) { return {}; }
};

// Whether subtracting the offset squared has cancelled too much of the variance.
NORMFUSE_INLINE Ints needs_shift(Vec offset, Vec variance) {
  return ~(offset * offset < variance) & (offset != 0);
}

NORMFUSE_INLINE Vec inverse_deviation(Vec variance, float eps) {
  const Vec rstd = 1 / sqrt((variance > 0 ? variance : Vec{}) + eps);
  // An infinite variance would give zeros, and hide the overflow.
  return variance < __builtin_inff() ? rstd : splat(__builtin_nanf(""));
}

class Tile {
 public:
  Index first;  // row
  int count;
  Index ahead;  // rows from here to the ones worth fetching

  // Two sums for each row, spread over lanes: of h and h * h, or of g and g * n.
  Vec totals[kMostTileRows], products[kMostTileRows];
  alignas(Vec) float rstd[kMostTileRows], shift[kMostTileRows], offset[kMostTileRows];

  NORMFUSE_INLINE void start(Index begin, Index end, Index rows, bool far) {
    first = begin, count = 0, end_ = end, rows_ = rows, far_ = far;
    advance();
    for (int r = count; r % kLanes; ++r) totals[r] = products[r] = Vec{};  // lanes with no row
  }

  NORMFUSE_INLINE void advance() {
    first += count;
    count = end_ - first < rows_ ? end_ - first : rows_;
    ahead = far_ && first + count < end_ ? rows_ : 0;
  }

  template <bool center>
  NORMFUSE_INLINE void set_sums(int r, Pack sums) {
    if (center) totals[r] = sums.a;
    products[r] = sums.b;
  }

  NORMFUSE_INLINE void set_stats(int r, Vec rstds, Vec shifts, Vec offsets) {
    write((char*)(rstd + r), rstds);
    write((char*)(shift + r), shifts);
    write((char*)(offset + r), offsets);
    // n = (h - shift - offset) * rstd. Without a shift the offset is small, and one fused
    // multiply-add is as accurate. With one, subtracting first keeps a constant row exactly zero.
    write((char*)(before_ + r), shifts == 0 ? Vec{} : offsets);
    write((char*)(after_ + r), shifts == 0 ? -offsets * rstds : Vec{});
  }

  // The function from h to n for row r. A usual tile has no shifts.
  template <bool center, bool usual>
  NORMFUSE_INLINE auto normalizer(int r) const {
    const Pack factor = both(rstd[r]), after = both(after_[r]);
    const Pack far = both(shift[r]), near = both(before_[r]);
    return [=](Pack h) NORMFUSE_LAMBDA {
      return center ? fma(usual ? h : h - far - near, factor, after) : h * factor;
    };
  }

  // `stats` is planes of `rows` floats: rstd, and with `means` also shift and offset.
  NORMFUSE_INLINE void save(float* stats, Index rows, bool means) const {
    const float* planes[] = {rstd, shift, offset};
    for (int plane = 0; plane < (means ? 3 : 1); ++plane) {
      for (int r = 0; r < count; r += kLanes) {
        const Vec values = read<Vec>((const char*)(planes[plane] + r));
        char* to = (char*)(stats + plane * rows + first + r);
        count - r < kLanes ? write_floats(to, values, count - r) : write(to, values);
      }
    }
  }

  // Returns whether any row has a shift.
  NORMFUSE_INLINE bool load(const float* stats, Index rows, bool means) {
    bool shifted = false;
    for (int r = 0; r < count; r += kLanes) {
      const auto plane = [&](int index) NORMFUSE_LAMBDA {
        if (index > 0 && !means) return Vec{};
        return read_floats((const char*)(stats + index * rows + first + r), count - r);
      };
      const Vec shifts = plane(1);
      set_stats(r, plane(0), shifts, plane(2));
      shifted |= any(shifts != 0);
    }
    return shifted;
  }

 private:
  alignas(Vec) float before_[kMostTileRows], after_[kMostTileRows];
  Index end_, rows_;
  bool far_;
};

}  // namespace normfuse::NORMFUSE_ISA
