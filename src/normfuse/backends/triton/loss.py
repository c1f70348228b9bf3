"""Cross-entropy's kernels, with s for SMOOTHING and t for a row's label.

    v = input, gain = scale        or        v = tanh(input * scale / softcap), gain = softcap
    peak = max(v)        e = exp(gain * (v - peak))        total = sum(e)
    y = log(total) - gain * ((1 - s) * (v[t] - peak) + s * mean(v - peak))
    dinput = dy * (e / total - s / width - (1 - s) * [column = t]) * scale * (1 - v^2 if capped)

Each reads the logits once, and not at all in an ignored row. A label that is no class reads nothing
outside its row. launcher.py says how arguments are named.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import tiles

_LOWEST = tl.constexpr(-3.4028234e38)  # a finite peak, so that minus infinity lies below it
_LOG2_E = tl.constexpr(1.44269504)


@tiles.kernel
def loss_forward(
    input_ptr, target_ptr, y_ptr, normalizer_ptr, rows: tl.int64, size_1: tl.int64,
    size_2: tl.int64, input_0_stride, input_1_stride, input_2_stride, label_smoothing, gain, rate,
    UNIT: tl.constexpr, IGNORE_INDEX: tl.constexpr, SMOOTHS: tl.constexpr, CAPPED: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS whole rows, four blocks a step.

    Each place in a block has its own peak and total, so threads only meet at the end of a row.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    label, live = _labels(target_ptr, row, rows, IGNORE_INDEX)
    input_ptr += _starts(row, size_1, size_2, input_0_stride, input_1_stride, input_2_stride, UNIT)
    chosen = tl.load(input_ptr + label, live & (label >= 0) & (label < WIDTH), other=0.0)
    chosen = _curve(chosen.to(tl.float32), rate, CAPPED)[0]
    # Smoothing adds up differences from this, because the logits may all be far from zero.
    pivot = tl.where(tl.abs(chosen) < 1e30, chosen, 0.0)

    zeros = tl.zeros((ROWS, BLOCK), tl.float32)
    state = zeros + _LOWEST, zeros, zeros
    STEPS: tl.constexpr = WIDTH // (4 * BLOCK)
    if STEPS > 0:
        for step in range(STEPS * tl.max(live.to(tl.int32), 0)):
            first = tiles.first_column(4 * step, WIDTH, BLOCK)
            state = _step(
                state, input_ptr + first, live, pivot, gain, rate, CAPPED, 4 * BLOCK, BLOCK
            )
    if WIDTH % (4 * BLOCK) > 0:
        rest = input_ptr + STEPS * 4 * BLOCK
        state = _step(state, rest, live, pivot, gain, rate, CAPPED, WIDTH % (4 * BLOCK), BLOCK)

    peaks, totals, sums = state
    peak = tl.max(peaks, 1)
    total = tiles.row_sum(totals * _odds(peaks, peak[:, None], gain))
    below = chosen - peak
    if SMOOTHS:
        mean = tiles.row_sum(sums) / WIDTH + (pivot - peak)
        below = (1 - label_smoothing) * below + label_smoothing * mean
    total = tl.where(live, total, 1.0)
    tl.store(y_ptr + row, tl.where(live, tl.log(total) - gain * below, 0.0), row < rows)
    if normalizer_ptr is not None:
        normalizer_ptr += 2 * row.to(tl.int64)
        tl.store(normalizer_ptr, tl.where(live, peak, 0.0), row < rows)
        tl.store(normalizer_ptr + 1, total, row < rows)


@tiles.kernel
def loss_backward(
    dy_ptr, input_ptr, target_ptr, normalizer_ptr, dinput_ptr, rows: tl.int64, size_1: tl.int64,
    size_2: tl.int64, input_0_stride, input_1_stride, input_2_stride,
    dinput_0_stride, dinput_1_stride, dinput_2_stride, label_smoothing, scale, gain, rate,
    UNIT: tl.constexpr, IGNORE_INDEX: tl.constexpr, CAPPED: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS rows of BLOCK columns. dinput may be the input."""
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, chunk = tl.program_id(0) // CHUNKS * ROWS + tl.arange(0, ROWS), tl.program_id(0) % CHUNKS
    label, live = _labels(target_ptr, row, rows, IGNORE_INDEX)
    first = tiles.first_column(chunk, WIDTH, BLOCK)
    at = _starts(row, size_1, size_2, input_0_stride, input_1_stride, input_2_stride, UNIT)
    to = _starts(row, size_1, size_2, dinput_0_stride, dinput_1_stride, dinput_2_stride, UNIT)
    ends = input_ptr + at + first, dinput_ptr + to + first, live, row < rows

    # An ignored row has zeros for its logits, its peak and its factor, and so for its gradient.
    normalizer_ptr += 2 * row.to(tl.int64)
    factor = tl.load(dy_ptr + row, live, other=0.0) * scale
    peak = tl.load(normalizer_ptr, live, other=0.0)
    share = factor / tl.load(normalizer_ptr + 1, live, other=1.0)
    others = -factor * (label_smoothing / WIDTH)
    chosen = others - factor * (1 - label_smoothing)
    place = tl.where((label >= first) & (label - first < BLOCK), label - first, -1).to(tl.int32)
    terms = peak, share, others, chosen, place
    if chunk < WIDTH // BLOCK:
        _write(ends, terms, gain, rate, CAPPED, BLOCK, BLOCK)
    else:
        _write(ends, terms, gain, rate, CAPPED, WIDTH % BLOCK, BLOCK)


@triton.jit
def _labels(target, row, rows, IGNORE_INDEX: tl.constexpr):
    label = tl.load(target + row, row < rows, other=0)
    return label, (row < rows) & (label != IGNORE_INDEX)


@triton.jit
def _starts(row, size_1, size_2, stride_0, stride_1, stride_2, UNIT: tl.constexpr):
    size_1, size_2 = size_1.to(tl.int32), size_2.to(tl.int32)  # a 64-bit division is slow
    outer = row // size_2
    start = (outer // size_1).to(tl.int64) * stride_0 + (outer % size_1).to(tl.int64) * stride_1
    return (start + (row % size_2).to(tl.int64) * stride_2) * UNIT


@triton.jit
def _mask(live, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Of a block's first COUNT columns. A whole block tests none of them."""
    mask = live[:, None]
    if COUNT < BLOCK:
        mask = tiles.inside(live, tl.arange(0, BLOCK), COUNT)
    return mask


@triton.jit
def _step(
    state, input, live, pivot, gain, rate, CAPPED: tl.constexpr, COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Takes COUNT columns, in up to four blocks, into each place's peak, total and sum."""
    before, totals, sums = state
    peaks, blocks = before, ()
    for start in tl.static_range(0, COUNT, BLOCK):
        column = tl.arange(0, BLOCK)
        x = tiles.load(input + start, column, _mask(live, COUNT - start, BLOCK))
        v = _curve(x, rate, CAPPED)[0]
        above = v - pivot[:, None]
        if COUNT - start < BLOCK:
            v = tl.where(column[None, :] < COUNT - start, v, float("-inf"))
            above = tl.where(column[None, :] < COUNT - start, above, 0.0)
        peaks, sums = tl.maximum(peaks, v), sums + above
        blocks += (v,)  # type: ignore[assignment]
    added = _odds(blocks[0], peaks, gain)  # type: ignore[misc]
    for index in tl.static_range(1, len(blocks)):
        added += _odds(blocks[index], peaks, gain)
    return peaks, tl.fma(totals, _odds(before, peaks, gain), added), sums


@triton.jit
def _write(ends, terms, gain, rate, CAPPED: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    input, dinput, live, present = ends
    peak, share, others, chosen, place = terms
    column = tl.arange(0, BLOCK)
    v, slope = _curve(tiles.load(input, column, _mask(live, COUNT, BLOCK)), rate, CAPPED)
    wanted = tl.where(column[None, :] == place[:, None], chosen[:, None], others[:, None])
    dz = tl.fma(_odds(v, peak[:, None], gain), share[:, None], wanted)
    tiles.store(dinput, column, _mask(present, COUNT, BLOCK), dz * slope)


@triton.jit
def _odds(v, peak, gain):
    return tl.exp2((v - peak) * (gain * _LOG2_E))


@triton.jit
def _curve(x, rate, CAPPED: tl.constexpr):
    """v and its slope. The cap multiplies any error, so near zero tanh is a polynomial."""
    v, slope = x, 1.0
    if CAPPED:
        u = x * rate
        odds = tl.exp2(tl.abs(u) * (-2 * _LOG2_E))
        larger = 1 / (1 + odds)
        smaller, square = odds * larger, u * u
        far = tl.fma(smaller, -2.0, 1.0)
        near = tl.fma(tl.fma(square, -0.00573421318, 0.0206672792), square, -0.0537491756)
        near = tl.fma(
            tl.fma(tl.fma(near, square, 0.133315692), square, -0.333332874), square * u, u
        )
        v = tl.where(square < 0.39, near, tl.where(u < 0, -far, far))
        slope = 4 * smaller * larger
    return v, slope
