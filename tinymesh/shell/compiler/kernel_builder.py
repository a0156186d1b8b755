"""Construction of a kernel as a linear list of UOps.

tinygrad renders and compiles the list without its graph rewrites. That preserves the order of loads and stores and
the width of vectors, and takes milliseconds instead of seconds.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from tinygrad import dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import MetalRenderer, OpenCLRenderer
from tinygrad.uop.ops import AxisType, KernelInfo, Ops, UOp

from tinymesh.shell.compiler.kernel_values import Index, Operand, Pointer, Value

FLOAT_BYTES = 4
WARP_SIZE = 32
WORK_GROUP_SIZE = 128
"""The number of threads in a GPU work group, for kernels in which each thread is a worker."""

ROW_ALIGNMENT = 4
"""Table rows are padded to a multiple of this many floats, which are loaded and stored as one vector."""

SHAPE_CACHE_KEY = vars(UOp)["_shape"].nm
ADDRESS_SPACE_CACHE_KEY = vars(UOp)["addrspace"].nm

GLOBAL_MEMORY_BARRIERS = frozendict(
    {
        OpenCLRenderer.barrier: "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
        MetalRenderer.barrier: "threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);",
    }
)
"""Replacements for the renderers' barriers that order only shared memory. Kernels also communicate in global memory."""

type InsertionPoint = UOp


def round_up(size: int, multiple: int = ROW_ALIGNMENT) -> int:
    """Round `size` up to a multiple of `multiple`."""
    return -(-size // multiple) * multiple


class KernelBuilder:
    """A kernel under construction. Declare its arrays first and then its integers, in argument order.

    Each of `worker_count` workers runs the kernel. A worker is a CPU thread with vectors of `vector_width` floats, or
    on a GPU, where `vector_width` is 1, either one thread or a work group of `threads_per_worker`. `scratch_size`
    counts the vectors of `scratch` that one worker needs.
    """

    def __init__(self, name: str, renderer: Renderer, vector_width: int) -> None:
        self.name = name
        self.renderer = renderer
        self.vector_width = vector_width
        self.uops: list[UOp] = []
        self.parameters: list[UOp] = []
        self.scratch_size = 0
        self.threads_per_worker = 1
        self._constants: dict[tuple[float, DType], Value] = {}
        self._expressions: dict[tuple[object, ...], Value] = {}
        self.scratch = self.declare_array()

    def declare_array(self, dtype: DType = dtypes.float, *, volatile: bool = False) -> Pointer:
        """Declare the next argument as an array of `dtype`. Other workers may write to a `volatile` array."""
        return Pointer(self._declare_parameter(UOp.param(len(self.parameters), dtype, (1,), volatile=volatile)))

    def declare_index_array(self) -> Pointer:
        """Declare the next argument as an array of int32."""
        return self.declare_array(dtypes.int)

    def declare_integers(self, count: int, threads_per_worker: int = 1) -> list[Value]:
        """Declare `count` integer arguments, followed by `worker_count` and `worker_index`. Call it exactly once."""
        *integers, self.worker_count, self.worker_index = (
            self._declare_parameter(UOp.param(len(self.parameters), dtypes.int, (), addrspace=AddrSpace.ALU)).to_index()
            for _ in range(count + 2)
        )
        self.threads_per_worker = threads_per_worker
        if self.renderer.has_local:
            group_size = WORK_GROUP_SIZE if threads_per_worker == 1 else threads_per_worker
            group_index, self.thread_index = (
                self.emit_uop(Ops.SPECIAL, dtypes.int, self.to_value(size, dtypes.int), arg=name)
                for size, name in ((2**16, "gidx0"), (group_size, "lidx0"))
            )
            self.worker_index = group_index.to_index()
            if threads_per_worker == 1:
                self.worker_index = self.worker_index * group_size + self.thread_index
        return integers

    def declare_shared_array(self, size: int) -> Pointer:
        """Declare `size` floats of a work group's shared memory. OpenCL allows this only outside all loops."""
        return Pointer(self.append_uop(UOp.placeholder((size,), dtypes.float, len(self.uops), AddrSpace.LOCAL)))

    def emit_barrier(self) -> None:
        """Wait for all threads of the work group, and make their earlier stores visible to each other."""
        self.emit_uop(Ops.BARRIER, dtypes.void)

    def mark_insertion_point(self) -> InsertionPoint:
        """Return the current position, for `insert_at`."""
        return self.append_uop(UOp(Ops.NOOP, tag=len(self.uops))).uop

    @contextmanager
    def insert_at(self, point: InsertionPoint) -> Iterator[None]:
        """Emit the body at the earlier `point`. It may use only values that are in scope there."""
        caches = self._constants, self._expressions
        self._constants = {}
        self._expressions = {}
        start = len(self.uops)
        yield
        self._constants, self._expressions = caches
        position = self.uops.index(point)
        self.uops[position:] = self.uops[start:] + self.uops[position:start]

    @contextmanager
    def emit_if_less(self, value: Value, bound: Operand) -> Iterator[None]:
        """Run the body if `value < bound`."""
        branch = self.emit_uop(Ops.IF, dtypes.void, value.apply_binary_op(Ops.CMPLT, bound))
        with self._open_scope():
            yield
        self.emit_uop(Ops.ENDIF, dtypes.void, branch)

    @contextmanager
    def emit_loop(self, count: Index) -> Iterator[Index]:
        """Run the body for each index in `range(count)`."""
        if count == 1:
            yield 0
            return
        # GPUs emulate 64-bit arithmetic, so a constant count gets a 32-bit counter there.
        bound = self.to_value(count, dtypes.int if self.renderer.has_local else dtypes.long)
        counter = self.emit_uop(Ops.RANGE, bound.uop.dtype, bound, arg=(len(self.uops), AxisType.LOOP))
        with self._open_scope():
            yield counter
        self._emit_end(counter)

    @contextmanager
    def emit_strided_loop(self, start: Value, stop: Value, stride: Value) -> Iterator[Value]:
        """Run the body for each index in `range(start, stop, stride)`."""
        with self.emit_loop((stop - start + stride - 1) // stride) as iteration:
            yield stride * iteration + start

    def emit_grid_stride_loop(self, job_count: Value) -> AbstractContextManager[Value]:
        """Run the body for this worker's jobs in `range(job_count)`, assigned round-robin."""
        return self.emit_strided_loop(self.worker_index, job_count, self.worker_count)

    def emit_blocked_loop(self, job_count: Value) -> AbstractContextManager[Value]:
        """Like `emit_grid_stride_loop`, but give each CPU thread consecutive jobs to avoid false sharing."""
        if self.vector_width == 1:
            return self.emit_grid_stride_loop(job_count)
        start, stop = (job_count * (self.worker_index + offset) // self.worker_count for offset in range(2))
        return self.emit_strided_loop(start, stop, self.to_value(1, dtypes.long))

    def emit_range_check(self, index: Index, bounds: range) -> Iterator[Index]:
        """Yield `index - bounds.start` once, to a body that runs only if `index` is in `bounds`."""
        if isinstance(index, Value):
            with self.emit_loop(index.select_less(bounds.start, 0, index.select_less(bounds.stop, 1, 0))):
                yield index - bounds.start
        elif index in bounds:
            yield index - bounds.start

    def emit_do_while(self, emit_body: Callable[[], Value]) -> None:
        """Run the code from `emit_body` once, and repeat it while the condition that it returns is true."""
        loop = self.append_uop(UOp.loop(len(self.uops)))
        with self._open_scope():
            condition = emit_body()
        self._emit_end(loop, condition)

    def emit_call(self, address: Value, *arguments: Value) -> None:
        """Call the host function at `address`."""
        self.emit_uop(Ops.CALL, dtypes.void, address, *arguments)

    def to_value(self, operand: Operand, dtype: DType = dtypes.float) -> Value:
        """Convert a Python number to a constant of `dtype`. Return a `Value` unchanged."""
        if isinstance(operand, Value):
            return operand
        if (operand, dtype) not in self._constants:
            number = float(operand) if dtype == dtypes.float else int(operand)
            self._constants[operand, dtype] = self.append_uop(UOp.cconst(number, dtype))
        return self._constants[operand, dtype]

    def stack_lanes(self, lanes: Sequence[Value]) -> Value:
        """Return the vector of the scalars `lanes`."""
        return lanes[0] if len(lanes) == 1 else self.emit_uop(Ops.STACK, lanes[0].uop.dtype, *lanes, width=len(lanes))

    def broadcast_scalar(self, operand: Operand, width: int) -> Value:
        """Broadcast a scalar `operand` to `width` lanes. Return a vector of that width unchanged."""
        value = self.to_value(operand)
        if value.width == width:
            return value
        return self.emit_uop(Ops.CAST, value.uop.dtype, value, arg=value.uop.dtype, width=width)

    def emit_uop(
        self,
        op: Ops,
        dtype: DType,
        *sources: Value,
        arg: object = None,
        width: int = 1,
        address_space: AddrSpace | None = AddrSpace.ALU,
    ) -> Value:
        """Append a UOp. A unique tag stops tinygrad from merging it with an equal UOp elsewhere in the kernel."""
        uop = UOp(op, dtype, tuple([source.uop for source in sources]), arg, len(self.uops))
        # tinygrad would infer these two properties slowly, or not at all.
        vars(uop).update({SHAPE_CACHE_KEY: (width,) if width > 1 else (), ADDRESS_SPACE_CACHE_KEY: address_space})
        return self.append_uop(uop, width)

    def emit_with_cse(
        self, op: Ops, dtype: DType, *sources: Value, width: int, address_space: AddrSpace | None = AddrSpace.ALU
    ) -> Value:
        """Like `emit_uop` for a pure operation, but reuse an equal expression that is in scope."""
        if (key := (op, *[source.uop for source in sources])) not in self._expressions:
            self._expressions[key] = self.emit_uop(op, dtype, *sources, width=width, address_space=address_space)
        return self._expressions[key]

    def append_uop(self, uop: UOp, width: int = 1) -> Value:
        """Append the existing `uop`, whose result has `width` lanes."""
        self.uops.append(uop)
        return Value(self, uop, width)

    def render_source(self) -> str:
        """Return the kernel's source code in the device's language."""
        source: str = self.renderer.render([*self.uops, UOp(Ops.SINK, arg=KernelInfo(self.name))])
        for shared_memory_barrier, global_memory_barrier in GLOBAL_MEMORY_BARRIERS.items():
            source = source.replace(shared_memory_barrier, global_memory_barrier)
        return source

    @contextmanager
    def _open_scope(self) -> Iterator[None]:
        outer_expressions = self._expressions.copy()
        yield
        self._expressions = outer_expressions

    def _emit_end(self, *sources: Value) -> None:
        source_uops = (UOp(Ops.NOOP), *(source.uop for source in sources))
        self.uops.append(UOp(Ops.END, dtypes.void, source_uops, tag=len(self.uops)))

    def _declare_parameter(self, uop: UOp) -> Value:
        self.parameters.append(uop)
        return self.append_uop(uop)
