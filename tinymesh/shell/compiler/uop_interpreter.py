"""An interpreter for tinygrad's lazy tensors: constants evaluate to NumPy arrays, and all other values to IR ids."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray
from tinygrad import Tensor, dtypes
from tinygrad.uop.ops import GroupOp, Ops, UOp

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.shell.compiler.ir_builder import ONE, ZERO, GraphBuilder

MAX_UNROLLED_EXPONENT = 16
IDENTITY_OPS = (Ops.CONTIGUOUS, Ops.CONTIGUOUS_BACKWARD, Ops.DETACH, Ops.COPY)
NUMPY_OPS: dict[Ops, Callable[..., Any]] = {
    Ops.ADD: np.add, Ops.MUL: np.multiply, Ops.MAX: np.maximum, Ops.CMPLT: np.less, Ops.CMPNE: np.not_equal,
    Ops.EXP2: np.exp2, Ops.LOG2: np.log2, Ops.SIN: np.sin, Ops.SQRT: np.sqrt, Ops.RECIPROCAL: np.reciprocal,
    Ops.TRUNC: np.trunc, Ops.POW: np.power, Ops.WHERE: np.where, Ops.AND: np.bitwise_and, Ops.OR: np.bitwise_or,
    Ops.XOR: np.bitwise_xor, Ops.FLOORDIV: np.floor_divide, Ops.FLOORMOD: np.mod,
}  # fmt: skip
NUMERIC_IR_OPS = {
    Ops.ADD: "add", Ops.MUL: "mul", Ops.MAX: "max", Ops.CMPLT: "less", Ops.CMPNE: "differs", Ops.EXP2: "exp2",
    Ops.LOG2: "log2", Ops.SIN: "sin", Ops.SQRT: "sqrt", Ops.RECIPROCAL: "reciprocal", Ops.TRUNC: "trunc",
    Ops.WHERE: "where",
}  # fmt: skip
BOOLEAN_IR_OPS = {**NUMERIC_IR_OPS, Ops.ADD: "max", Ops.OR: "max", Ops.AND: "mul", Ops.XOR: "differs"}
IR_REDUCTIONS = {"add": "sum", "mul": "product", "max": "maximum"}


@frozen(eq=False)
class SymbolicTensor:
    """A tensor that depends on a placeholder."""

    ids: Int64Array


@frozen(eq=False)
class DeferredProduct:
    """An elementwise product that is not yet in the graph, so that a following sum can become a `dot`."""

    builder: GraphBuilder
    factors: tuple[Int64Array, ...]

    @cached_property
    def ids(self) -> Int64Array:
        """The ids of the product, added to the graph on first access."""
        return self.builder.add_elementwise("mul", *self.factors)


type AbstractValue = NDArray[Any] | SymbolicTensor | DeferredProduct


class UOpInterpreter:
    """Interprets tensors that were created under `isolate_context`.

    Random numbers are drawn from `rng`. If it is None, those created in the current context become `noise` nodes.
    """

    def __init__(self, rng: np.random.Generator | None = None) -> None:
        self.builder = GraphBuilder()
        self._rng = rng
        self._values: dict[UOp, AbstractValue] = {}

    def bind_placeholder(self, placeholder: Tensor, ids: Int64Array) -> None:
        """Assign `ids` to `placeholder`, a tensor from `Tensor.empty`."""
        self._values[placeholder.uop.base] = SymbolicTensor(ids.ravel())

    def trace_tensor(self, tensor: Tensor) -> Int64Array:
        """Add the computation of `tensor` to the graph and return its ids."""
        return self._to_ids(self._interpret_graph(tensor.uop))

    def evaluate_tensor(self, tensor: Tensor) -> NDArray[Any]:
        """Return the value of `tensor`, which must not depend on a placeholder."""
        value = self._interpret_graph(tensor.uop)
        assert isinstance(value, np.ndarray)
        return value

    def _interpret_graph(self, root: UOp) -> AbstractValue:
        stack = [root]
        with np.errstate(all="ignore"):
            while stack:
                if (uop := stack.pop()) in self._values:
                    continue
                sources = get_data_sources(uop)
                if pending_sources := [source for source in sources if source not in self._values]:
                    stack += [uop, *pending_sources]
                else:
                    self._values[uop] = self._interpret_uop(uop, [self._values[source] for source in sources])
        return self._values[root]

    def _interpret_uop(self, uop: UOp, operands: list[AbstractValue]) -> AbstractValue:
        if uop.op in IDENTITY_OPS or is_copy(uop):
            return np.broadcast_to(operands[0], get_shape(uop)) if isinstance(operands[0], np.ndarray) else operands[0]
        if is_uniform_sample(uop) and self._rng is not None:
            return 1 + self._rng.random(get_shape(uop))
        if is_uniform_sample(uop) and any(seed.uop in uop.backward_slice for seed in Tensor._device_seeds.values()):
            noise = self.builder.add_source("noise", "", get_shape(uop))
            return SymbolicTensor(self.builder.add_elementwise("add", noise, np.array(ONE)))
        constants = [operand for operand in operands if isinstance(operand, np.ndarray)]
        if len(constants) == len(operands):
            return fold_constants(uop, constants)
        if uop.op is Ops.PERMUTE and isinstance(product := operands[0], DeferredProduct):
            return DeferredProduct(self.builder, tuple(apply_movement(uop, ids, ZERO) for ids in product.factors))
        if uop.op is Ops.REDUCE:
            return SymbolicTensor(self._trace_reduction(uop, operands[0]))
        if uop.op is Ops.POW:
            power = self._trace_power(self._to_ids(operands[0]), operands[1])
            return SymbolicTensor(np.broadcast_to(power, get_shape(uop)))
        operand_ids = list(map(self._to_ids, operands))
        if uop.op is Ops.MUL:
            return DeferredProduct(self.builder, tuple(np.broadcast_arrays(*operand_ids)))
        return SymbolicTensor(self._trace_operation(uop, operand_ids))

    def _trace_operation(self, uop: UOp, operands: list[Int64Array]) -> Int64Array:
        add_elementwise = self.builder.add_elementwise
        if uop.op in GroupOp.Movement:
            return apply_movement(uop, operands[0], ZERO)
        if uop.op is Ops.STACK:
            return np.stack(np.broadcast_arrays(*operands))
        if uop.op is Ops.CAST and uop.dtype == dtypes.bool:
            return add_elementwise("differs", operands[0], np.array(ZERO))
        if uop.op is Ops.CAST and (dtypes.is_int(uop.dtype) or uop.dtype.itemsize >= 4):
            is_truncating = dtypes.is_int(uop.dtype) and dtypes.is_float(uop.src[0].dtype)
            return add_elementwise("trunc", operands[0]) if is_truncating else operands[0]
        if (op := get_ir_ops(uop).get(uop.op)) is None:
            name = {Ops.AFTER: "assign", Ops.CAST: f"cast to {uop.dtype.name}"}.get(uop.op, uop.op.name)
            raise InputError(f"the fused kernels have no {name} operation: remove it from the model")
        return add_elementwise(op, *operands)

    def _trace_reduction(self, uop: UOp, terms: AbstractValue) -> Int64Array:
        op = IR_REDUCTIONS[get_ir_ops(uop)[uop.arg[0]]]
        shape = (-1, *get_shape(uop))
        if op == "sum" and isinstance(terms, DeferredProduct):
            return self.builder.add_dot(*(ids.reshape(shape) for ids in terms.factors))
        return self.builder.add_reduction(op, self._to_ids(terms).reshape(shape))

    def _trace_power(self, base: Int64Array, exponent: AbstractValue) -> Int64Array:
        """Expand a small constant multiple of 0.5 into products and a square root; otherwise use `exp2` and `log2`."""
        add_elementwise = self.builder.add_elementwise
        exponents = np.unique(exponent).tolist() if isinstance(exponent, np.ndarray) else []
        if len(exponents) != 1 or exponents[0] % 0.5 or abs(exponents[0]) > MAX_UNROLLED_EXPONENT:
            logarithm = add_elementwise("log2", base)
            return add_elementwise("exp2", add_elementwise("mul", logarithm, self._to_ids(exponent)))
        result = add_elementwise("sqrt", base) if exponents[0] % 1 else np.full_like(base, ONE)
        for _ in range(int(abs(exponents[0]))):
            result = add_elementwise("mul", result, base)
        return add_elementwise("reciprocal", result) if exponents[0] < 0 else result

    def _to_ids(self, value: AbstractValue) -> Int64Array:
        return self.builder.add_constants(value) if isinstance(value, np.ndarray) else value.ids


def get_shape(uop: UOp) -> tuple[int, ...]:
    """Return the shape of `uop` as Python integers."""
    return tuple(map(int, uop.shape))


def get_ir_ops(uop: UOp) -> dict[Ops, str]:
    """Return the mapping from tinygrad operations to IR operations for the dtype of `uop`."""
    return BOOLEAN_IR_OPS if uop.dtype == dtypes.bool else NUMERIC_IR_OPS


def is_uniform_sample(uop: UOp) -> bool:
    """Return whether `uop` is the bitcast in `Tensor.rand` from random bits to floats in [1, 2)."""
    return uop.op is Ops.BITCAST and any(source.op is Ops.THREEFRY for source in uop.backward_slice)


def is_copy(uop: UOp) -> bool:
    """Return whether `uop` overwrites an entire tensor, as `clone` and `Tensor.zeros` do."""
    return uop.op is Ops.AFTER and len(uop.src) == 2 and uop.src[1].op is Ops.STORE and uop.src[1].src[0] is uop.src[0]


def get_data_sources(uop: UOp) -> tuple[UOp, ...]:
    """Return the tensors from which `uop` is computed, excluding shape arguments and random bits."""
    if is_copy(uop):
        return uop.src[1].src[1:2]
    if uop.op is Ops.AFTER:
        stored_values = (store.src[1] for store in uop.backward_slice if store.op is Ops.STORE)
        call_arguments = (*call.src[1:] for call in uop.src[1:] if call.op is Ops.CALL)
        return (uop.src[0], *stored_values, *call_arguments)
    if uop.op is Ops.BUFFER or is_uniform_sample(uop):
        return ()
    return uop.src[:1] if uop.op in GroupOp.Movement else uop.src


def apply_movement(uop: UOp, array: NDArray[Any], pad_value: int) -> NDArray[Any]:
    """Apply the movement operation `uop` to `array`."""
    match uop.op:
        case Ops.RESHAPE:
            return array.reshape(get_shape(uop))
        case Ops.EXPAND:
            return np.broadcast_to(array, get_shape(uop))
        case Ops.PERMUTE:
            return array.transpose(uop.arg)
        case Ops.FLIP:
            return np.flip(array, tuple(np.flatnonzero(uop.arg).tolist()))
        case Ops.SHRINK:
            return array[tuple(slice(start, start + size) for start, size in uop.marg)]
    padding = [(start, size - start - length) for (start, size), length in zip(uop.marg, array.shape, strict=True)]
    return np.pad(array, padding, constant_values=pad_value)


def fold_constants(uop: UOp, operands: list[NDArray[Any]]) -> NDArray[Any]:
    """Evaluate `uop` on constant `operands`, with NumPy if possible, because tinygrad would compile a kernel."""
    dtype = bool if uop.dtype == dtypes.bool else np.float64 if dtypes.is_float(uop.dtype) else np.int64
    if uop.op in GroupOp.Movement:
        return apply_movement(uop, operands[0], 0)
    if uop.op in (Ops.CONST, Ops.CAST):
        return np.array(operands[0] if operands else uop.arg).astype(dtype)
    if uop.op is Ops.STACK:
        return np.stack(np.broadcast_arrays(*operands))
    if uop.op is Ops.REDUCE:
        op, axis_count = uop.arg[:2]
        return np.asarray(NUMPY_OPS[op].reduce(operands[0], tuple(range(axis_count))), dtype)  # type: ignore[attr-defined]
    if uop.op in NUMPY_OPS:
        arguments = [operand.astype(dtype) for operand in operands] if uop.op in GroupOp.Unary else operands
        return np.asarray(NUMPY_OPS[uop.op](*arguments), dtype)
    return np.asarray(Tensor(uop).numpy(), dtype)
