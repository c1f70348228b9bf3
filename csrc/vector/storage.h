// Packs to and from memory. This file owns the storage types, the tails and the order of lanes.
#pragma once

#include "vector/pack.h"

namespace normfuse::NORMFUSE_ISA {

constexpr Index kWideRow = 2048;  // columns

// One row of a tensor.
struct Row {
  char* data;
  Type type;
  bool stream;
};

NORMFUSE_INLINE Row row_of(const Rows& rows, Index row) {
  return {rows.data + row * rows.stride, rows.type, rows.stream};
}

NORMFUSE_INLINE Index size_of(Type type) { return type == Type::float32 ? 4 : 2; }

// Each pass is compiled for any call, and for the usual ones, whose loops then test few options.
// All give the same bits. A form restates run-time flags as constants, which the compiler folds.
struct AnyForm {
  using Reading = AnyForm;  // the form of a pass that has no output
  static constexpr bool usual = false, streams = false;
  static NORMFUSE_INLINE Columns parameter(Columns columns) { return columns; }
  static NORMFUSE_INLINE Row output(Row row) { return row; }
};
template <bool prepared, bool streaming>
struct UsualForm {
  using Reading = UsualForm<prepared, false>;
  static constexpr bool usual = true, streams = streaming;
  static NORMFUSE_INLINE Columns parameter(Columns c) { return {c.data, c.step, c.type, prepared}; }
  static NORMFUSE_INLINE Row output(Row row) { return {row.data, row.type, streams}; }
};

// A call with a factor has one usual form, for which the scheduler always prepares a weight.
struct GatedForm : AnyForm {
  using Reading = GatedForm;
  static constexpr bool usual = true;
  static NORMFUSE_INLINE Columns parameter(Columns c) { return {c.data, c.step, c.type, true}; }
};

// A pass that leaves y in scratch, for quantising.
struct QuantizingForm : AnyForm {};

// What a kernel has besides the norm: a residual; a gate on its input; a gate or scale on its
// result; a residual and an input_scale; and those two with a scale on its result.
enum class Source { plain, add, factor_before, factor_after, scaled, scaled_factor_after };

// Calls pass(form) for a scaled add norm. Autocast mixes its types, so those have a usual form too.
template <Source source, class Pass>
NORMFUSE_INLINE void with_scaled_form(bool usual, Pass pass) {
  if constexpr (kSpecialised && source == Source::scaled) {
    if (usual) return pass(GatedForm{});
  }
  pass(AnyForm{});
}

// The tensor whose function is a factor: a call has a gate or a scale, or neither.
template <class Call>
NORMFUSE_INLINE const Rows& factors_of(const Call& call) {
  return call.gate.data ? call.gate : call.scale;
}

// Access to tensors that all have the type `storage`. The mixed form tests each tensor's own type,
// which spares one kernel for each combination.
//
// All-bfloat16 calls keep even columns in a pack's first vector and odd ones in its second, because
// widening is then one shift and one mask. Their NaNs come from bfloat16 values, from arithmetic or
// from prepare(), so none has a payload that rounding could carry into the sign.
template <Type storage>
struct StorageOf {
  static constexpr bool kFloat32 = storage == Type::float32;
  static constexpr bool kHasForms = kSpecialised && storage != Type::mixed;
  static constexpr bool kSplit = storage == Type::bfloat16;

  static NORMFUSE_INLINE Type resolve(Type type) { return storage == Type::mixed ? type : storage; }

  // The column of each lane within its pack.
  static NORMFUSE_INLINE Ints first_columns() { return lane_numbers() * (kSplit ? 2 : 1); }
  static NORMFUSE_INLINE Ints second_columns() { return first_columns() + (kSplit ? 1 : kLanes); }

  // Where a column lies in a prepared row.
  static NORMFUSE_INLINE Index place_of(Index column) {
    return kSplit ? (column & -kPack) + (column & (kPack - 1)) / 2 + (column & 1) * kLanes : column;
  }

  template <class Extent>
  static NORMFUSE_INLINE Pack load(Row row, Index column, Extent extent) {
    const char* at = row.data + column * size_of(resolve(row.type));
    if (resolve(row.type) == Type::float32) {
      if constexpr (Extent::whole) return {read<Vec>(at), read<Vec>(at + sizeof(Vec))};
      return {read_floats(at, extent.count), read_floats(at + sizeof(Vec), extent.count - kLanes)};
    }
    if constexpr (!Extent::whole) {
      const Bits all = read_halves(at, extent.count);
      if constexpr (kSplit) return widen_pairs(all);
      return {widen(half_of<0>(all), row.type), widen(half_of<1>(all), row.type)};
    } else if constexpr (kSplit) {
      return widen_pairs(read<Bits>(at));
    } else {
      return {widen(read<Halves>(at), row.type),
              widen(read<Halves>(at + sizeof(Halves)), row.type)};
    }
  }

  // Returns the values as they were stored.
  template <class Extent>
  static NORMFUSE_INLINE Pack store(Row row, Index column, Extent extent, Pack x) {
    char* at = row.data + column * size_of(resolve(row.type));
    const auto emit = [&](auto... parts) NORMFUSE_LAMBDA {
      if (row.stream) {
        ((stream(at, parts), at += sizeof(parts)), ...);
      } else {
        ((write(at, parts), at += sizeof(parts)), ...);
      }
    };
    if constexpr (kSplit) {
      const Bits pairs = round_to_pairs(x.a, x.b);
      Extent::whole ? emit(pairs) : write_halves(at, pairs, extent.count);
      return widen_pairs(pairs);
    }
    if (resolve(row.type) != Type::float32) {
      const Halves a = narrow(x.a, row.type), b = narrow(x.b, row.type);
      Extent::whole ? emit(a, b) : write_halves(at, joined(a, b), extent.count);
      return {widen(a, row.type), widen(b, row.type)};
    }
    if (Extent::whole) {
      emit(x.a, x.b);
    } else if (extent.count <= kLanes) {  // a masked store is slow on some processors
      write_floats(at, x.a, extent.count);
    } else {
      write(at, x.a), write_floats(at + sizeof(Vec), x.b, extent.count - kLanes);
    }
    return x;
  }

  // Stores the low byte of each of a pack's lanes.
  template <class Extent>
  static NORMFUSE_INLINE void store_bytes(char* to, Extent extent, Bits a, Bits b) {
    char buffer[kPack], *at = Extent::whole ? to : buffer;
    if constexpr (kSplit) {
      write(at, __builtin_convertvector((a & 0xFF) | b << 8, Halves));
    } else {
      write(at, low_bytes(a, b));
    }
    if (!Extent::whole) std::memcpy(to, buffer, extent.count);
  }

  template <class Extent>
  static NORMFUSE_INLINE Pack load(const Columns& parameter, Index column, Extent extent) {
    if (parameter.prepared) return get((const float*)parameter.data + column);
    return load(Row{parameter.data, parameter.type, false}, column, extent);
  }

  // Calls pass(form). A usual call has a weight, and any other parameter is stored as that is.
  template <bool gated = false, class Pass>
  static NORMFUSE_INLINE void with_form(bool usual, const Columns& weight, const Columns& other,
                                        bool streams, Pass pass) {
    if constexpr (kHasForms && gated) {
      if (usual) return pass(GatedForm{});
    } else if constexpr (kHasForms) {
      if (usual && weight.data && (!other.data || other.prepared == weight.prepared)) {
        constexpr bool converts = !kFloat32;
        if (converts && !weight.prepared) {
          if (!streams) return pass(UsualForm<false, false>{});
        } else {
          return streams ? pass(UsualForm<converts, true>{}) : pass(UsualForm<converts, false>{});
        }
      }
    }
    pass(AnyForm{});
  }

  // Asks for a pack's cache lines ahead of their use. Where two packs share one, the even pack
  // asks.
  static NORMFUSE_INLINE void prefetch(Row row, Index column, bool even = true) {
    const Index size = size_of(resolve(row.type));
    if (even || kPack * size >= 64) __builtin_prefetch(row.data + column * size);
    if (kPack * size > 64) __builtin_prefetch(row.data + column * size + 64);
  }

  // The same for the next tile of rows this wide. Wide ones would push the present tile and the
  // parameters out of L1, so they stop in L2. With short vectors all do: the test costs more.
  static NORMFUSE_INLINE void prefetch_tile(Row row, Index column, Index width, bool even = true) {
    const Index size = size_of(resolve(row.type));
    if (kLanes > 8 && width < kWideRow) return prefetch(row, column, even);
    if (even || kPack * size >= 64) __builtin_prefetch(row.data + column * size, 0, 2);
    if (kPack * size > 64) __builtin_prefetch(row.data + column * size + 64, 0, 2);
  }

  // x with the precision of `type`.
  static NORMFUSE_INLINE Pack rounded(Pack x, Type type) {
    if (kFloat32 || type == Type::float32) return x;
    if constexpr (kSplit) {
      return {(Vec)(round_to_high_half(x.a) & 0xFFFF0000),
              (Vec)(round_to_high_half(x.b) & 0xFFFF0000)};
    }
    return {widen(narrow(x.a, type), type), widen(narrow(x.b, type), type)};
  }

  template <class Extent>
  static NORMFUSE_INLINE Pack zero_outside(Pack x, Extent extent) {
    if constexpr (Extent::whole) return x;
    return {first_columns() < extent.count ? x.a : Vec{},
            second_columns() < extent.count ? x.b : Vec{}};
  }

  // Turns a parameter of any type and stride into float32 in this storage's lane order.
  static void prepare(const Columns& parameter, float offset, Index width, float* prepared) {
    const Index size = size_of(parameter.type);
    sweep(0, width, [&](Index column, auto extent) NORMFUSE_LAMBDA {
      char gathered[4 * kPack], *at = parameter.data + column * parameter.step;
      if (parameter.step != size) {
        for (int i = 0; i < extent.count; ++i) {
          std::memcpy(gathered + i * size, at + i * parameter.step, size);
        }
        at = gathered;
      }
      const Row row{at, parameter.type, false};
      Pack x;
      if (parameter.type == storage) {
        x = load(row, 0, extent);
      } else {
        x = StorageOf<Type::mixed>::load(row, 0, extent);
        x = {clear_nan_payloads(x.a), clear_nan_payloads(x.b)};
        if constexpr (kSplit) {
          x = {shuffle(x.a, x.b, [](int i) { return 2 * i; }),
               shuffle(x.a, x.b, [](int i) { return 2 * i + 1; })};
        }
      }
      put(prepared + column, offset == 0 ? x : x + both(offset));
    });
  }

  // Stores a pack, in this storage's lane order, into a dense gradient of any type.
  template <class Extent>
  static NORMFUSE_INLINE void store(const Columns& gradient, Index column, Extent extent, Pack x) {
    if constexpr (kSplit) {
      x = {shuffle(x.a, x.b, [](int i) { return i / 2 + i % 2 * kLanes; }),
           shuffle(x.a, x.b, [](int i) { return (i + kLanes) / 2 + i % 2 * kLanes; })};
    }
    StorageOf<Type::mixed>::store(Row{gradient.data, gradient.type, false}, column, extent, x);
  }

 private:
  static NORMFUSE_INLINE Pack widen_pairs(Bits pairs) {
    return {(Vec)(pairs << 16), (Vec)(pairs & 0xFFFF0000)};
  }
  static NORMFUSE_INLINE Vec widen(Halves halves, Type type) {
    return resolve(type) == Type::float16 ? from_float16(halves) : (Vec)(zero_extend(halves) << 16);
  }
  static NORMFUSE_INLINE Halves narrow(Vec x, Type type) {
    if (resolve(type) == Type::float16) return to_float16(x);
    return __builtin_convertvector(round_to_high_half(clear_nan_payloads(x)) >> 16, Halves);
  }
};

// Beside the baseline's conversion of float16, testing a type costs nothing.
template <Type storage>
using Storage = StorageOf<!kSpecialised && storage == Type::float16 ? Type::mixed : storage>;

}  // namespace normfuse::NORMFUSE_ISA
