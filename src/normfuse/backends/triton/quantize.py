"""Quantising a tile of y, for the forward kernel.

    scales = max(|y|) / limit        q = round(y / scales)        limit is 127, or 448 for float8

A row whose scale is zero or not finite has q = 0. Both types are written as int8, with their bits
made here, because older GPUs cannot convert to float8.
"""

import triton
import triton.language as tl

_BOOST = tl.constexpr(2.0**64)  # for a row so small that the inverse could overflow


@triton.jit
def peak_bits(y, mask):
    """Each row's largest |y|. Compared as integers, a NaN is larger than any number."""
    return tl.max(tl.where(mask, y.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0), 1)


@triton.jit
def scales_of(bits, TO: tl.constexpr):
    return tl.div_rn(bits.to(tl.float32, bitcast=True), 127.0 if TO == "torch.int8" else 448.0)


@triton.jit
def store(rows, column, mask, y, bits, TO: tl.constexpr):
    peak = bits.to(tl.float32, bitcast=True)
    boost = tl.where(peak < 1 / _BOOST, _BOOST, 1.0)
    inverse = tl.div_rn(127.0 if TO == "torch.int8" else 448.0, peak * boost)
    usable = (scales_of(bits, TO) > 0) & (peak < float("inf"))
    value = tl.where(usable[:, None], y * boost[:, None] * inverse[:, None], 0.0)
    if TO == "torch.int8":
        code = (value + 12582912.0).to(tl.int32, bitcast=True)  # 1.5 * 2^23 leaves round(value)
    else:
        # Floats near 2^20 times a value's binade are spaced as float8 is there, so an addition does
        # the rounding, and leaves the count of steps in the low bits. Subnormals share one binade.
        pattern = value.to(tl.int32, bitcast=True)
        binade = tl.maximum(pattern & 0x7F800000, (127 - 6) << 23)
        steps = tl.fma(binade.to(tl.float32, bitcast=True), 1048576.0, tl.abs(value))
        code = steps.to(tl.int32, bitcast=True) + (binade >> 20) - ((127 - 6) << 3)
        code |= (pattern >> 24) & 0x80
    tl.store(rows[:, None] + column[None, :], code.to(tl.int8), mask)
