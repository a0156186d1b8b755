"""The `Backend` for GPUs: a worker is a work group, whose threads divide each operation and then synchronize."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import override

from tinygrad.uop.ops import Ops

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.backend import Backend
from tinymesh.shell.compiler.block_matmul import BlockDot, BlockWeightGradient
from tinymesh.shell.compiler.kernel_builder import ROW_ALIGNMENT, KernelBuilder
from tinymesh.shell.compiler.kernel_values import Accumulator, Index, Pointer, Value
from tinymesh.shell.compiler.thread_block import (
    ResidentRegisters,
    ThreadBlock,
    ThreadLane,
    load_floats,
    look_up_row,
    unravel_index,
)
from tinymesh.shell.compiler.tiles import LaneGroup, RowLocator, TensorView, Tile, WeightBuffer


class BlockBackend(Backend):
    """Keeps tiles in shared memory as far as they fit. `lane_count` must be a power of two, and at least 4."""

    def __init__(self, builder: KernelBuilder, lane_count: int, row_stride: int) -> None:
        self.builder = builder
        self.lane_count = lane_count
        self._block = ThreadBlock(builder, lane_count, row_stride)

    @override
    def allocate_tile(self, row_count: int) -> Tile:
        return self._block.allocate_tile(row_count)

    @override
    def limit_lanes(self, active_count: Value) -> AbstractContextManager[None]:
        return nullcontext()

    @override
    def overlap_operations(self) -> AbstractContextManager[None]:
        return self._block.defer_barriers()

    @override
    @contextmanager
    def keep_weights_resident(self) -> Iterator[None]:
        self._block.resident = resident = ResidentRegisters(self.builder.mark_insertion_point())
        yield
        self._block.resident = None
        for emit_epilogue in resident.epilogues:
            emit_epilogue()

    @override
    def load_scalar(self, tile: Tile, lane: Index, row: Index) -> Value:
        return ThreadLane(self._block, lane).load(tile, row)

    @override
    def store_scalar(self, tile: Tile, lane: Index, row: Index, value: Value) -> None:
        for _ in self._block.iterate_items(1):
            ThreadLane(self._block, lane).store(tile, row, value)

    @override
    def fill_row(self, tile: Tile, get_value: Callable[[Index], Value]) -> None:
        for lane in self._block.iterate_items(self.lane_count):
            ThreadLane(self._block, lane).store(tile, 0, get_value(lane))

    @override
    def iterate_tile(self, tile: Tile, max_width: int | None = None) -> Iterator[tuple[LaneGroup, Index]]:
        for row, lane in self._iterate_grid(tile.row_count, self.lane_count):
            yield ThreadLane(self._block, lane), row

    @override
    def iterate_addresses(self, table: Int64Array) -> Iterator[tuple[LaneGroup, list[Index]]]:
        for row, lane in self._iterate_grid(len(table), self.lane_count):
            yield ThreadLane(self._block, lane), look_up_row(table, row)

    @override
    def gather_rows(self, tile: Tile, table: Pointer, locate_row: RowLocator, column_count: int | None = None) -> None:
        if column_count is not None and column_count % ROW_ALIGNMENT:
            for lane, column in self._iterate_grid(self.lane_count, column_count):
                ThreadLane(self._block, lane).store(tile, column, table.load(locate_row(lane) + column))
            return
        for lane, first_row in self._iterate_quads(tile):
            for row, value in enumerate(load_floats(table, locate_row(lane) + first_row, ROW_ALIGNMENT)):
                ThreadLane(self._block, lane).store(tile, first_row + row, value)

    @override
    def scatter_rows(self, tile: Tile, table: Pointer, locate_row: RowLocator, *, accumulate: bool = False) -> None:
        if accumulate:
            for lane, row in self._iterate_grid(self.lane_count, tile.row_count):
                self._accumulate_element(tile, table, locate_row, lane, row)
            return
        for lane, first_row in self._iterate_quads(tile):
            quad = [self.load_scalar(tile, lane, first_row + row) for row in range(ROW_ALIGNMENT)]
            table.store(locate_row(lane) + first_row, self.builder.stack_lanes(quad))

    @override
    def scatter_unpadded_rows(
        self, tile: Tile, table: Pointer, locate_row: RowLocator, column_count: int, active_count: Index
    ) -> None:
        for lane, column in self._iterate_grid(self.lane_count, column_count):
            assert isinstance(lane, Value)
            with self.builder.emit_if_less(lane, active_count):
                table.store(locate_row(lane) + column, self.load_scalar(tile, lane, column))

    @override
    def clear_array(self, array: Pointer, offset: Value, size: Value) -> None:
        for quad_index in self._block.iterate_items(size // ROW_ALIGNMENT):
            zeros = self.builder.stack_lanes([self.builder.to_value(0.0)] * ROW_ALIGNMENT)
            array.store(offset + quad_index * ROW_ALIGNMENT, zeros)

    @override
    def emit_logistic(self, x: Value, scale: float) -> Value:
        return 1.0 / ((x * scale).map_lanes(Ops.EXP2) + 1.0)

    @override
    def emit_dot(
        self, tile: Tile, output_rows: Int64Array, left: TensorView, right: TensorView, bias: TensorView | None = None
    ) -> None:
        BlockDot(self._block, output_rows, left, right, bias).emit_product(tile)

    @override
    def accumulate_weight_gradient(
        self, weights: WeightBuffer, offsets: Int64Array, operands: Sequence[TensorView]
    ) -> None:
        BlockWeightGradient(self._block, offsets, operands).emit_accumulation(weights)

    def _iterate_grid(self, *sizes: int) -> Iterator[list[Index]]:
        """Yield the coordinates of each element of shape `sizes`. Consecutive threads move along the last axis."""
        if item_count := math.prod(sizes):
            for item in self._block.iterate_items(item_count):
                yield unravel_index(item, sizes)

    def _iterate_quads(self, tile: Tile) -> Iterator[tuple[Index, Index]]:
        """Yield `(lane, first row)` for each four rows. Two adjacent threads cover one 32-byte sector of a table."""
        quad_count = tile.row_count // ROW_ALIGNMENT
        sector_size = math.gcd(quad_count, 2)
        for sector, lane, quad in self._iterate_grid(quad_count // sector_size, self.lane_count, sector_size):
            yield lane, (sector * sector_size + quad) * ROW_ALIGNMENT

    def _accumulate_element(self, tile: Tile, table: Pointer, locate_row: RowLocator, lane: Index, row: Index) -> None:
        """Add `row` of all lanes that share the table row of `lane`, in lane order, if `lane` is the first of them."""
        builder = self.builder
        row_offset = builder.to_value(locate_row(lane))
        total, earlier_count = Accumulator.create_zeros(builder, 1, 2)
        with builder.emit_loop(self.lane_count) as other_lane:
            assert isinstance(other_lane, Value)
            other_offset = locate_row(other_lane)
            total.add_value(row_offset.select_not_equal(other_offset, 0.0, self.load_scalar(tile, other_lane, row)))
            is_earlier = other_lane.select_less(lane, 1.0, 0.0)
            earlier_count.add_value(row_offset.select_not_equal(other_offset, 0.0, is_earlier))
        with builder.emit_if_less(earlier_count.get_value(), 1.0):
            table.store(row_offset + row, table.load(row_offset + row) + total.get_value())
