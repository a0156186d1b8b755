"""Elementary functions on vectors, built only from arithmetic and bit operations."""

import math

from tinymesh.shell.compiler.kernel_values import Value

ROUNDING_OFFSET = 1.5 * 2**23
"""Adding this to a float32 rounds it to the nearest integer, which is then in the low mantissa bits."""

MANTISSA_BITS = 23
EXPONENT_BIAS = 127
SQRT_HALF_BITS = 0x3F3504F3
TWO_POW_23_BITS = 0x4B000000

EXP2_COEFFICIENTS = [1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151297, 0.00132647274]
"""A minimax polynomial for `2**x` on [-0.5, 0.5], exact at 0, with an error below 9e-08."""

EXP2_RATIONAL_COEFFICIENTS = 25.0391067, 8.67783884
"""`(a, b)` such that `(x*x + b*x + a) / (x*x - b*x + a)` is `2**x` on [-0.5, 0.5], with an error below 5e-07."""

SIN_COEFFICIENTS = [(-1) ** n * math.tau ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(9)]
LOG2_COEFFICIENTS = [2 / math.log(2) / (2 * n + 1) for n in range(5)]


def evaluate_polynomial(coefficients: list[float], x: Value) -> Value:
    """Evaluate a polynomial at `x` by Horner's rule. `coefficients` starts with the constant term."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def reduce_exp2_range(x: Value, scale: float = 1.0) -> tuple[Value, Value]:
    """Return `(2**n, scale * x - n)` for the integer `n` nearest `scale * x`. `2**n` saturates at 0 and 2**126."""
    lower_bound, upper_bound = sorted((-EXPONENT_BIAS / scale, (EXPONENT_BIAS - 1) / scale))
    x = x.select_less(lower_bound, lower_bound, x)
    x = x.builder.broadcast_scalar(upper_bound, x.width).select_less(x, upper_bound, x)
    rounded = x * scale + (ROUNDING_OFFSET + EXPONENT_BIAS)
    power = (rounded.bitcast_lanes() << MANTISSA_BITS).bitcast_lanes()
    return power, x * scale - (rounded - (ROUNDING_OFFSET + EXPONENT_BIAS))


def emit_exp2(x: Value) -> Value:
    """Return `2**x`."""
    power, fraction = reduce_exp2_range(x)
    return evaluate_polynomial(EXP2_COEFFICIENTS, fraction) * power


def emit_logistic(x: Value, scale: float) -> Value:
    """Return `1 / (1 + 2**(scale * x))`. The power is a rational approximation that shares the single division."""
    power, fraction = reduce_exp2_range(x, scale)
    constant_term, linear_coefficient = EXP2_RATIONAL_COEFFICIENTS
    even_terms = fraction * fraction + constant_term
    denominator = fraction * -linear_coefficient + even_terms
    return denominator / ((fraction * linear_coefficient + even_terms) * power + denominator)


def emit_log2(x: Value) -> Value:
    """Return `log2(x)`: the exponent of `x`, plus an atanh series for its mantissa in [sqrt(0.5), sqrt(2))."""
    biased_exponent = (x.bitcast_lanes() + ((EXPONENT_BIAS << MANTISSA_BITS) - SQRT_HALF_BITS)) >> MANTISSA_BITS
    mantissa = (x.bitcast_lanes() - ((biased_exponent - EXPONENT_BIAS) << MANTISSA_BITS)).bitcast_lanes()
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    exponent = (biased_exponent + TWO_POW_23_BITS).bitcast_lanes() - float(2**MANTISSA_BITS + EXPONENT_BIAS)
    logarithm = x.select_less(math.inf, exponent + ratio * evaluate_polynomial(LOG2_COEFFICIENTS, ratio * ratio), x)
    return x.select_less(0.0, math.nan, x.select_not_equal(0.0, logarithm, -math.inf))


def emit_sin(x: Value) -> Value:
    """Return `sin(x)`, by a Taylor series in `x / tau` reduced to [-0.5, 0.5]."""
    periods = x * (1 / math.tau)
    phase = periods - ((periods + ROUNDING_OFFSET) - ROUNDING_OFFSET)
    return phase * evaluate_polynomial(SIN_COEFFICIENTS, phase * phase)
