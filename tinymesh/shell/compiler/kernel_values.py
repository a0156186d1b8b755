"""The values, pointers and accumulators of a kernel. Each operation on them appends UOps to their `KernelBuilder`."""

from typing import TYPE_CHECKING, Self, override

from tinygrad import dtypes
from tinygrad.dtype import AddrSpace
from tinygrad.uop.ops import Ops, UOp

if TYPE_CHECKING:
    from tinymesh.shell.compiler.kernel_builder import KernelBuilder

type Operand = Value | int | float
type Index = Value | int


class Value:
    """A scalar, or a vector of `width` lanes."""

    def __init__(self, builder: KernelBuilder, uop: UOp, width: int = 1) -> None:
        self.builder = builder
        self.uop = uop
        self.width = width

    def apply_binary_op(self, op: Ops, other: Operand, *, reflected: bool = False) -> Value:
        """Return `op(self, other)`, or `op(other, self)` if `reflected`. A scalar is broadcast to a vector."""
        right = self.builder.to_value(other, self.uop.dtype)
        sources = (right, self) if reflected else (self, right)
        dtype = dtypes.long if right.uop.dtype is dtypes.long else self.uop.dtype
        if op in (Ops.CMPLT, Ops.CMPNE):
            # A vector comparison produces an integer mask, because older compilers have no boolean vectors.
            dtype = dtypes.bool if self.width == 1 else dtypes.int
        emit = self.builder.emit_with_cse if dtype is dtypes.long else self.builder.emit_uop
        return emit(op, dtype, *sources, width=max(self.width, right.width))

    def __add__(self, other: Operand) -> Value:
        if isinstance(other, OffsetIndex):
            return other + self
        if isinstance(other, int) and other and self.uop.dtype is dtypes.long:
            return OffsetIndex(self, other)
        return self if other == 0 else self.apply_binary_op(Ops.ADD, other)

    def __mul__(self, other: Operand) -> Value:
        return self if other == 1 else self.apply_binary_op(Ops.MUL, other)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __sub__(self, other: Operand) -> Value:
        return self.apply_binary_op(Ops.SUB, other) if isinstance(other, Value) else self + -other

    def __rsub__(self, other: float) -> Value:
        return self.apply_binary_op(Ops.SUB, other, reflected=True)

    def __floordiv__(self, other: Operand) -> Value:
        return self if other == 1 else self.apply_binary_op(Ops.CDIV, other)

    def __mod__(self, other: Operand) -> Value:
        return self.apply_binary_op(Ops.CMOD, other)

    def __lshift__(self, other: int) -> Value:
        return self.apply_binary_op(Ops.SHL, other)

    def __rshift__(self, other: int) -> Value:
        return self.apply_binary_op(Ops.SHR, other)

    def __rtruediv__(self, other: Operand) -> Value:
        if Ops.FDIV in self.builder.renderer.code_for_op:
            return self.apply_binary_op(Ops.FDIV, other, reflected=True)
        return self.builder.emit_uop(Ops.RECIPROCAL, dtypes.float, self) * other

    def __truediv__(self, other: Value) -> Value:
        return other.__rtruediv__(self)

    def map_lanes(self, op: Ops) -> Value:
        """Apply the scalar float operation `op` to each lane."""
        return self.builder.stack_lanes([self.builder.emit_uop(op, dtypes.float, lane) for lane in self.split_lanes()])

    def select_less(self, bound: Operand, if_true: Operand, if_false: Operand) -> Value:
        """Return `if_true if self < bound else if_false` for each lane."""
        return self._select_lanes(self.apply_binary_op(Ops.CMPLT, bound), if_true, if_false)

    def select_not_equal(self, other: Operand, if_true: Operand, if_false: Operand) -> Value:
        """Return `if_true if self != other else if_false` for each lane."""
        return self._select_lanes(self.apply_binary_op(Ops.CMPNE, other), if_true, if_false)

    def bitcast_pairs(self) -> Value:
        """Reinterpret a float32 vector as float64 with half the lanes, or the reverse."""
        if self.uop.dtype == dtypes.float:
            return self.builder.emit_uop(Ops.BITCAST, dtypes.double, self, arg=dtypes.double, width=self.width // 2)
        return self.builder.emit_uop(Ops.BITCAST, dtypes.float, self, arg=dtypes.float, width=self.width * 2)

    def bitcast_lanes(self) -> Value:
        """Reinterpret float32 lanes as int32, or the reverse."""
        dtype = dtypes.int if self.uop.dtype == dtypes.float else dtypes.float
        return self.builder.emit_uop(Ops.BITCAST, dtype, self, arg=dtype, width=self.width)

    def to_index(self) -> Value:
        """Convert an int32 or an integer-valued float to int64, so that it can be scaled beyond 2**31."""
        return self.builder.emit_uop(Ops.CAST, dtypes.long, self, arg=dtypes.long)

    def to_float(self) -> Value:
        """Convert an index to float32."""
        return self.builder.emit_uop(Ops.CAST, dtypes.float, self, arg=dtypes.float)

    def split_lanes(self) -> list[Value]:
        """Return each lane as a scalar."""
        if self.width == 1:
            return [self]
        builder = self.builder
        return [
            builder.emit_uop(Ops.INDEX, self.uop.dtype, self, builder.to_value(lane, dtypes.int))
            for lane in range(self.width)
        ]

    def _select_lanes(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        builder = self.builder
        dtype = dtypes.float if isinstance(if_true, float) else self.uop.dtype
        if any(isinstance(branch, Value) and branch.uop.dtype is dtypes.long for branch in (if_true, if_false)):
            dtype = dtypes.long
        branches = (
            builder.broadcast_scalar(builder.to_value(branch, dtype), self.width) for branch in (if_true, if_false)
        )
        return builder.emit_uop(Ops.WHERE, dtype, condition, *branches, width=self.width)


class OffsetIndex(Value):
    """The index `base + constant`. The addition is deferred, so that adjacent addresses share the code for `base`."""

    def __init__(self, base: Value, constant: int) -> None:
        self.builder = base.builder
        self.width = 1
        self.base = base
        self.constant = constant

    @property
    @override
    def uop(self) -> UOp:  # type: ignore[override]
        return self.base.apply_binary_op(Ops.ADD, self.constant).uop

    @override
    def __add__(self, other: Operand) -> Value:
        return self.base + (self.constant + other) if isinstance(other, int) else self.base + other + self.constant

    @override
    def __mul__(self, other: Operand) -> Value:
        return self.base * other + self.constant * other if isinstance(other, int) else super().__mul__(other)


class Pointer:
    """A flat array in a kernel."""

    def __init__(self, buffer: Value) -> None:
        self.buffer = buffer
        self.builder = buffer.builder

    def load(self, index: Index, width: int = 1) -> Value:
        """Load `width` consecutive elements at `index`, which must be a multiple of `width`."""
        return self.builder.emit_uop(Ops.LOAD, self.buffer.uop.dtype, self._emit_address(index, width), width=width)

    def store(self, index: Index, value: Operand) -> None:
        """Store `value` at `index`, which must be a multiple of its width."""
        value = self.builder.to_value(value, self.buffer.uop.dtype)
        self.builder.emit_uop(Ops.STORE, dtypes.void, self._emit_address(index, value.width), value)

    def _emit_address(self, index: Index, width: int) -> Value:
        builder = self.builder
        buffer = self.buffer.uop
        sources = [self.buffer, builder.to_value(index, dtypes.long)]
        if width > 1:
            sources.append(builder.to_value(width, dtypes.int))
        op = Ops.INDEX if width == 1 else Ops.SHRINK
        return builder.emit_with_cse(op, buffer.dtype, *sources, width=width, address_space=buffer.addrspace)


class Accumulator:
    """A mutable float register."""

    def __init__(self, initial_value: Value) -> None:
        builder = initial_value.builder
        self.width = initial_value.width
        register = UOp.placeholder((self.width,), dtypes.float, len(builder.uops), AddrSpace.REG)
        self._register = Pointer(builder.append_uop(register))
        self.set_value(initial_value)

    @classmethod
    def create_zeros(cls, builder: KernelBuilder, width: int, count: int) -> list[Self]:
        """Return `count` accumulators of `width` lanes, initialized to zero."""
        zero = builder.broadcast_scalar(0.0, width)
        return [cls(zero) for _ in range(count)]

    def add_value(self, value: Value) -> None:
        """Add `value` to the register."""
        self.set_value(self.get_value() + value)

    def set_value(self, value: Value) -> None:
        """Overwrite the register with `value`."""
        self._register.store(0, value)

    def get_value(self) -> Value:
        """Return the register's value. Use it before the next update: the renderer inlines the read at each use."""
        return self._register.load(0, self.width)
