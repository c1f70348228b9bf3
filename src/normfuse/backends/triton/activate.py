"""The activation kernel, for both directions.

    z = input + bias
    forward:   output = dropout(f(z))
    backward:  output = dropout(dy) * f'(z)        dbias = the sum over rows of that

Each program owns BLOCK columns and loops over tiles of ROWS rows. For dbias it writes one float32
partial, and `backward.finish` adds those up. An operand that is None is compiled out.
"""

import triton
import triton.language as tl

from normfuse.backends.triton import tiles


@triton.jit(do_not_specialize=["rows", "threshold"])
def activate(
    input, bias, seed, dy, output, partials, rows: tl.int64, threshold, scale,
    FUNCTION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = (tl.program_id(0) // CHUNKS).to(tl.int64)
    column = tiles.first_column(tl.program_id(0) % CHUNKS, WIDTH, BLOCK) + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    excess = total
    for first in range(program * ROWS, rows, tl.num_programs(0) // CHUNKS * ROWS):
        row = first + tl.arange(0, ROWS)
        mask = tiles.inside(row < rows, column, WIDTH)
        z = tiles.load(input, row * WIDTH, column, mask)
        if bias is not None:
            z += tiles.load_parameter(bias, column, WIDTH)
        result, slope = _evaluate(z, FUNCTION)
        if dy is not None:
            result = tiles.load(dy, row * WIDTH, column, mask) * slope
        if seed is not None:
            result *= tiles.dropout_factors(seed, row, column, threshold, scale)
        tiles.store(output, row * WIDTH, column, mask, result)
        if partials is not None:
            total, excess = tiles.add_compensated(total, excess, result)
    if partials is not None:
        tiles.store_partial(partials, program, column, total, WIDTH)


@triton.jit
def _evaluate(z, FUNCTION: tl.constexpr):
    """f(z) and f'(z)."""
    if FUNCTION == "gelu":
        share = tl.fma(tl.erf(z * 0.70710678), 0.5, 0.5)
        value, slope = z * share, tl.fma(z * 0.39894228, tl.exp(-0.5 * z * z), share)
    elif FUNCTION == "gelu_tanh":
        # (1 + tanh(t)) / 2 = sigmoid(2t)
        share, rate = tiles.logistic(z * tl.fma(z * z, 0.07135482, 1.59576912))
        steepness = tl.fma(z * z, 0.21406445, 1.59576912)
        value, slope = z * share, tl.fma(z * rate, steepness, share)
    elif FUNCTION == "relu":
        value, slope = tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)
    else:
        value, slope = z, 1.0
    return value, slope
