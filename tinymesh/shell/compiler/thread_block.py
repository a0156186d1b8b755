"""The threads of one GPU work group: their shared tiles, their parallel loops and their register budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from attrs import Factory, define, frozen

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.kernel_builder import (
    FLOAT_BYTES,
    ROW_ALIGNMENT,
    WARP_SIZE,
    InsertionPoint,
    KernelBuilder,
    round_up,
)
from tinymesh.shell.compiler.kernel_values import Index, Operand, Pointer, Value
from tinymesh.shell.compiler.loops import find_loop_nests
from tinymesh.shell.compiler.tiles import TensorView, Tile

MAX_RESIDENT_WEIGHTS = 72
MAX_RESIDENT_GRADIENTS = 72
"""The registers of one thread, out of 255 on NVIDIA GPUs, that may hold weights, and that may hold gradients."""


@define
class ResidentRegisters:
    """Registers that are initialized at `entry`, before a loop, and stay live until the `epilogues` after it."""

    entry: InsertionPoint
    free_weight_count: int = MAX_RESIDENT_WEIGHTS
    free_gradient_count: int = MAX_RESIDENT_GRADIENTS
    epilogues: list[Callable[[], None]] = Factory(list)


class ThreadBlock:
    """A work group whose tiles have `lane_count` lanes, with consecutive rows `row_stride` floats apart."""

    def __init__(self, builder: KernelBuilder, lane_count: int, row_stride: int) -> None:
        self.builder = builder
        self.lane_count = lane_count
        self.thread_count = builder.threads_per_worker
        self.resident: ResidentRegisters | None = None
        self._row_stride = row_stride
        self._free_shared_floats = builder.renderer.shared_max // FLOAT_BYTES
        self._prologue = builder.mark_insertion_point()
        builder.emit_barrier()
        self._is_deferring = False
        self._deferred_thread_count = 0

    @property
    def next_thread(self) -> int:
        """The thread that takes item 0 of the next loop. Loops between two barriers start on different warps."""
        return self._deferred_thread_count % self.thread_count

    def allocate_tile(self, row_count: int) -> Tile:
        """Allocate a tile in shared memory if it fits, and otherwise in the worker's part of the global scratch."""
        builder = self.builder
        size = row_count * self._row_stride
        if not 0 < size <= self._free_shared_floats:
            allocated_rows = builder.scratch_size // self._row_stride
            builder.scratch_size += size
            with builder.insert_at(self._prologue):
                first_row = builder.worker_count * allocated_rows + builder.worker_index * row_count
            return Tile(builder.scratch, first_row, row_count)
        self._free_shared_floats -= size
        with builder.insert_at(self._prologue):
            buffer = builder.declare_shared_array(size)
            # Padding rows are copied to tables without being computed, so they must not hold arbitrary values.
            for offset in self._assign_items(size, first_thread=0):
                buffer.store(offset, 0.0)
        return Tile(buffer, 0, row_count)

    def compute_offset(self, tile: Tile, row: Index, lane: Index) -> Index:
        """Return the offset of one element of `tile` in `tile.buffer`."""
        return (tile.first_row + row) * self._row_stride + lane

    def load_lanes(self, view: TensorView, address: Index, first_lane: Index, count: int) -> list[Value]:
        """Load `count` lanes of the element of `view` at `address`. `first_lane` must be a multiple of `count`."""
        space = view.address_space
        if not isinstance(space, Tile):
            return [space.load(address)] * count
        return load_floats(space.buffer, self.compute_offset(space, address, first_lane), count)

    def store_lanes(self, tile: Tile, row: Index, first_lane: Index, values: Sequence[Value]) -> None:
        """Store `values` in consecutive lanes of `row`. `first_lane` must be a multiple of their count."""
        offset = self.compute_offset(tile, row, first_lane)
        for start in range(0, len(values), ROW_ALIGNMENT):
            tile.buffer.store(offset + start, self.builder.stack_lanes(values[start : start + ROW_ALIGNMENT]))

    def iterate_items(self, item_count: Index, first_thread: int | None = None) -> Iterator[Value]:
        """Emit a loop over `range(item_count)` and a barrier. Consecutive threads take consecutive items.

        Item 0 goes to `first_thread`, which defaults to `next_thread`.
        """
        yield from self._assign_items(item_count, self.next_thread if first_thread is None else first_thread)
        if self._is_deferring:
            assert isinstance(item_count, int)
            self._deferred_thread_count += round_up(item_count, WARP_SIZE)
        else:
            self.builder.emit_barrier()

    @contextmanager
    def defer_barriers(self) -> Iterator[None]:
        """Replace the barriers of the loops in this context, which must not be nested, with one at its end."""
        assert not self._is_deferring
        self._is_deferring = True
        yield
        if self._deferred_thread_count:
            self.builder.emit_barrier()
        self._is_deferring = False
        self._deferred_thread_count = 0

    def get_next_item(self, item_count: int) -> Value:
        """Return the thread's item in the next loop, of at most `thread_count` items, or 0 if it will have none."""
        item = self._rotate_thread_index(self.next_thread)
        return item.select_less(item_count, item, 0)

    def _rotate_thread_index(self, first_thread: int) -> Value:
        index = self.builder.thread_index
        return (index + (self.thread_count - first_thread)) % self.thread_count if first_thread else index

    def _assign_items(self, item_count: Index, first_thread: int) -> Iterator[Value]:
        with self.builder.emit_loop((item_count + (self.thread_count - 1)) // self.thread_count) as iteration:
            item = self._rotate_thread_index(first_thread) + iteration * self.thread_count
            is_exact = isinstance(item_count, int) and item_count % self.thread_count == 0
            with nullcontext() if is_exact else self.builder.emit_if_less(item, item_count):
                yield item


@frozen
class ThreadLane:
    """The `LaneGroup` of the single lane `first_lane`."""

    block: ThreadBlock
    first_lane: Index
    width: int = 1

    def load(self, tile: Tile, row: Index) -> Value:
        """Load this lane of `row` of `tile`."""
        return tile.buffer.load(self.block.compute_offset(tile, row, self.first_lane))

    def store(self, tile: Tile, row: Index, value: Operand) -> None:
        """Store `value` in this lane of `row` of `tile`."""
        tile.buffer.store(self.block.compute_offset(tile, row, self.first_lane), value)


def load_floats(array: Pointer, offset: Index, count: int) -> list[Value]:
    """Load `count` consecutive floats, a power of two, with vector loads of up to 16 bytes."""
    width = min(count, ROW_ALIGNMENT)
    return [*array.load(offset + start, width).split_lanes() for start in range(0, count, width)]


def unravel_index(index: Index, sizes: Sequence[int]) -> list[Index]:
    """Return the coordinates of `index` in a row-major array of shape `sizes`."""
    coordinates: list[Index] = []
    for size in reversed(sizes[1:]):
        coordinates.append(0 if size == 1 else index % size)
        index //= size
    return [0 if sizes[0] == 1 else index, *reversed(coordinates)]


def look_up_row(table: Int64Array, index: Index) -> list[Index]:
    """Return the addresses in one row of `table`, as arithmetic on `index`. Each index selects a different row."""
    addresses: list[Index] = []
    first_index = 0
    for nest in find_loop_nests(table):
        counts = [count for count, _ in nest.loops]
        iterations = unravel_index(index - first_index, counts) if counts else []
        nest_addresses: list[Index] = list(nest.start)
        for iteration, (_, strides) in zip(iterations, nest.loops, strict=True):
            offsets = (iteration * stride if stride else 0 for stride in strides)
            nest_addresses = [offset + address for offset, address in zip(offsets, nest_addresses, strict=True)]
        if first_index:
            assert isinstance(index, Value)
            pairs = zip(addresses, nest_addresses, strict=True)
            nest_addresses = [index.select_less(first_index, earlier, later) for earlier, later in pairs]
        addresses = nest_addresses
        first_index += math.prod(counts)
    return addresses
