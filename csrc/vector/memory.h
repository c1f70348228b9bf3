// Vectors to and from memory: whole, past the cache, or only their first lanes.
//
// Every pass has a copy of these for each tensor's tail, so their branches decide a build's time.
#pragma once

#include "vector/vector.h"

namespace normfuse::NORMFUSE_ISA {

template <class V>
NORMFUSE_INLINE V read(const char* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
NORMFUSE_INLINE void write(char* to, V value) {
  std::memcpy(to, &value, sizeof(V));
}

// An aligned write that does not first read the cache line. finish_streams() must follow.
template <class V>
NORMFUSE_INLINE void stream(char* to, V value) {
#if defined(NORMFUSE_AVX512) || defined(NORMFUSE_AVX2)
  if constexpr (sizeof(V) == 16) _mm_stream_si128((__m128i*)to, (__m128i)value);
  if constexpr (sizeof(V) == 32) _mm256_stream_si256((__m256i*)to, (__m256i)value);
#else
  write(to, value);
#endif
#if defined(NORMFUSE_AVX512)
  if constexpr (sizeof(V) == 64) _mm512_stream_si512((__m512i*)to, (__m512i)value);
#endif
}

NORMFUSE_INLINE void finish_streams() {
#if defined(NORMFUSE_AVX512) || defined(NORMFUSE_AVX2)
  _mm_sfence();
#endif
}

// ---- The first `count` floats or halves of a vector. They touch no memory after those, and read
// zeros there. A count of halves is from 1 to 2 * kLanes; one of floats may be under or over.

#if defined(NORMFUSE_AVX512)

NORMFUSE_INLINE __mmask16 first_lanes(int count) {
  return _mm512_cmplt_epi32_mask((__m512i)lane_numbers(), _mm512_set1_epi32(count));
}
NORMFUSE_INLINE Vec read_floats(const char* from, int count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
NORMFUSE_INLINE void write_floats(char* to, Vec x, int count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), x);
}
NORMFUSE_INLINE Bits read_halves(const char* from, int count) {
  return (Bits)_mm512_maskz_loadu_epi16((1ull << count) - 1, from);
}
NORMFUSE_INLINE void write_halves(char* to, Bits x, int count) {
  _mm512_mask_storeu_epi16(to, (1ull << count) - 1, (__m512i)x);
}

#elif defined(NORMFUSE_AVX2)

NORMFUSE_INLINE Vec read_floats(const char* from, int count) {
  return _mm256_maskload_ps((const float*)from, (__m256i)(lane_numbers() < count));
}
NORMFUSE_INLINE void write_floats(char* to, Vec x, int count) {
  _mm256_maskstore_ps((float*)to, (__m256i)(lane_numbers() < count), x);
}
// A mask takes halves in pairs, so the last one also moves by itself.
NORMFUSE_INLINE Bits read_halves(const char* from, int count) {
  const Bits last = (Bits)_mm256_set1_epi16(read<std::int16_t>(from + 2 * count - 2));
  const Bits alone = (Bits)(2 * lane_numbers() == count - 1) & 0xFFFF;
  return (Bits)read_floats(from, count >> 1) | (last & alone);
}
NORMFUSE_INLINE void write_halves(char* to, Bits x, int count) {
  const int last = count - 1;
  const Bits pair = (Bits)_mm256_permutevar8x32_epi32((__m256i)x, _mm256_set1_epi32(last >> 1));
  write_floats(to, (Vec)x, count >> 1);
  write(to + 2 * last, std::uint16_t(pair[0] >> (last & 1) * 16));
}

#else

// Copies an even number of bytes under `size`, in a few moves where memcpy would be a call.
template <int size>
NORMFUSE_INLINE void copy_under(char* to, const char* from, int bytes) {
  if constexpr (size > 2) {
    if (bytes & (size / 2)) {
      std::memcpy(to, from, size / 2);
      to += size / 2, from += size / 2;
    }
    copy_under<size / 2>(to, from, bytes);
  }
}

NORMFUSE_SHARED Bits read_halves(const char* from, int count) {
  if (count >= 2 * kLanes) return read<Bits>(from);
  char buffer[sizeof(Bits)] = {};
  if (count > 0) copy_under<sizeof(Bits)>(buffer, from, 2 * count);
  return read<Bits>(buffer);
}
NORMFUSE_SHARED void write_halves(char* to, Bits x, int count) {
  if (count >= 2 * kLanes) return write(to, x);
  char buffer[sizeof(Bits)];
  write(buffer, x);
  if (count > 0) copy_under<sizeof(Bits)>(to, buffer, 2 * count);
}
NORMFUSE_INLINE Vec read_floats(const char* from, int count) {
  return (Vec)read_halves(from, 2 * count);
}
NORMFUSE_INLINE void write_floats(char* to, Vec x, int count) {
  write_halves(to, (Bits)x, 2 * count);
}

#endif

}  // namespace normfuse::NORMFUSE_ISA
