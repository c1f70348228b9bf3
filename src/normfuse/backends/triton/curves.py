"""Activations and gates, each with its slope."""

import triton
import triton.language as tl


@triton.jit
def curve(z, FUNCTION: tl.constexpr):
    """f(z) and f'(z), for an activation, a gate or a scale."""
    if FUNCTION == "gelu":
        share = tl.fma(tl.erf(z * 0.70710678), 0.5, 0.5)
        value, slope = z * share, tl.fma(z * 0.39894228, tl.exp(-0.5 * z * z), share)
    elif FUNCTION == "gelu_tanh":
        # (1 + tanh(t)) / 2 = sigmoid(2t)
        share, rate = logistic(z * tl.fma(z * z, 0.07135482, 1.59576912))
        steepness = tl.fma(z * z, 0.21406445, 1.59576912)
        value, slope = z * share, tl.fma(z * rate, steepness, share)
    elif FUNCTION == "silu":
        value, slope = swish(z, 1.0)
    elif FUNCTION == "quick_gelu":
        value, slope = swish(z, 1.702)
    elif FUNCTION == "sigmoid":
        value, slope = logistic(z)
    elif FUNCTION == "relu":
        value, slope = tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)
    elif FUNCTION == "one_plus":
        value, slope = z + 1, 1.0
    else:
        value, slope = z, 1.0
    return value, slope


@triton.jit
def swish(z, RATE: tl.constexpr):
    """z * sigmoid(RATE * z) and its slope."""
    t = z if RATE == 1 else z * RATE
    share, rate = logistic(t)
    return z * share, tl.fma(t, rate, share)


@triton.jit
def logistic(t):
    """sigmoid(t) and its slope."""
    # `exp` and a division would each spend four more instructions on ranges that do not occur.
    odds = tl.exp2(tl.abs(t) * -1.44269504)
    larger = tl.rsqrt(tl.fma(odds, odds + 2, 1.0))
    smaller = odds * larger
    return tl.where(t < 0, smaller, larger), smaller * larger
