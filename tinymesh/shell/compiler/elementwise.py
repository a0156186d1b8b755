"""Code for the IR's elementwise operations. Constant factors are deferred, so that consecutive ones are folded."""

import math
import operator
from collections.abc import Callable

from attrs import frozen
from tinygrad.uop.ops import Ops

from tinymesh.shell.compiler import vector_math
from tinymesh.shell.compiler.backend import Backend
from tinymesh.shell.compiler.kernel_values import Value

ELEMENTWISE_EMITTERS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": lambda left, right: left.select_less(right, right, left),
    "less": lambda left, right: left.select_less(right, 1.0, 0.0),
    "differs": lambda left, right: left.select_not_equal(right, 1.0, 0.0),
    "where": lambda condition, if_true, if_false: condition.select_not_equal(0.0, if_true, if_false),
    "reciprocal": lambda x: 1.0 / x,
    "sqrt": lambda x: x.map_lanes(Ops.SQRT),
    "trunc": lambda x: x.map_lanes(Ops.TRUNC),
    "exp2": vector_math.emit_exp2,
    "log2": vector_math.emit_log2,
    "sin": vector_math.emit_sin,
}
MAX_DEFERRED_SCALE = 16.0
"""A factor above this, or below its reciprocal, is applied immediately, because it may prevent an overflow."""


@frozen
class ScaledValue:
    """The product `vector * scale`. If `is_constant`, the value is `vector` itself, and `scale` is that constant."""

    vector: Value
    scale: float = 1.0
    is_constant: bool = False

    def emit_product(self) -> Value:
        """Return the value. The product is emitted at each use, where the compiler can fuse it with an addition."""
        if self.is_constant or math.isclose(self.scale, 1, rel_tol=1e-7):
            return self.vector
        return self.vector * self.scale


def emit_elementwise(backend: Backend, op: str, *operands: ScaledValue) -> ScaledValue:
    """Apply the IR operation `op` to `operands`."""
    first, last = operands[0], operands[-1]
    if op == "logistic":
        return ScaledValue(backend.emit_logistic(first.vector, 1.0 if first.is_constant else first.scale))
    if op == "mul_complement":
        return emit_elementwise(backend, "mul", first, ScaledValue(1.0 - last.emit_product()))
    variables = [operand.vector for operand in operands if not operand.is_constant]
    scale = first.scale * last.scale
    if op == "mul" and variables and 1 / MAX_DEFERRED_SCALE <= abs(scale) <= MAX_DEFERRED_SCALE:
        return ScaledValue(variables[0] if len(variables) == 1 else variables[0] * variables[1], scale)
    return ScaledValue(ELEMENTWISE_EMITTERS[op](*(operand.emit_product() for operand in operands)))
