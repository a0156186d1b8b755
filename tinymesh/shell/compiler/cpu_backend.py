"""The `Backend` for CPUs: a worker is one thread, and SIMD vectors run across the lanes of a tile."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import override

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler import cpu_matmul, vector_math
from tinymesh.shell.compiler.backend import Backend
from tinymesh.shell.compiler.cpu_vectors import (
    VectorLanes,
    VectorLayout,
    convert_quads_to_rows,
    convert_rows_to_quads,
)
from tinymesh.shell.compiler.kernel_builder import ROW_ALIGNMENT, KernelBuilder
from tinymesh.shell.compiler.kernel_values import Index, Pointer, Value
from tinymesh.shell.compiler.loops import iterate_row_blocks, iterate_rows
from tinymesh.shell.compiler.tiles import MAX_SPAN, LaneGroup, RowLocator, TensorView, Tile, WeightBuffer


class CpuBackend(Backend):
    """Keeps tiles in the worker's scratch array. `lane_count` must be a multiple of the SIMD width."""

    def __init__(self, builder: KernelBuilder, lane_count: int) -> None:
        self.builder = builder
        self.lane_count = lane_count
        self._layout = VectorLayout(builder, lane_count // builder.vector_width)

    @override
    def allocate_tile(self, row_count: int) -> Tile:
        first_row = self.builder.scratch_size // self._layout.vector_count
        self.builder.scratch_size += self._layout.vector_count * row_count
        return Tile(self.builder.scratch, first_row, row_count)

    @override
    @contextmanager
    def limit_lanes(self, active_count: Value) -> Iterator[None]:
        full_layout = self._layout
        max_width = MAX_SPAN * self.builder.vector_width
        self._layout = evolve(full_layout, active_simd_count=(active_count + (max_width - 1)) // max_width * MAX_SPAN)
        yield
        self._layout = full_layout

    @override
    def overlap_operations(self) -> AbstractContextManager[None]:
        return nullcontext()

    @override
    def keep_weights_resident(self) -> AbstractContextManager[None]:
        return nullcontext()

    @override
    def load_scalar(self, tile: Tile, lane: Index, row: Index) -> Value:
        return tile.buffer.load(self._layout.compute_offset(tile, row, 0) + lane)

    @override
    def store_scalar(self, tile: Tile, lane: Index, row: Index, value: Value) -> None:
        tile.buffer.store(self._layout.compute_offset(tile, row, 0) + lane, value)

    @override
    def fill_row(self, tile: Tile, get_value: Callable[[Index], Value]) -> None:
        with self.builder.emit_loop(self._layout.active_vector_count * self._layout.width) as lane:
            self.store_scalar(tile, lane, 0, get_value(lane))

    @override
    def iterate_tile(self, tile: Tile, max_width: int | None = None) -> Iterator[tuple[LaneGroup, Index]]:
        layout = self._layout.widen_vectors(MAX_SPAN if max_width is None else max_width // self._layout.width)
        with self.builder.emit_loop(tile.row_count) as row:
            for lanes in layout.iterate_vectors():
                yield lanes, row

    @override
    def iterate_addresses(self, table: Int64Array) -> Iterator[tuple[LaneGroup, list[Index]]]:
        for addresses in iterate_rows(self.builder, table):
            for lanes in self._layout.widen_vectors(MAX_SPAN).iterate_vectors():
                yield lanes, addresses

    @override
    def gather_rows(self, tile: Tile, table: Pointer, locate_row: RowLocator, column_count: int | None = None) -> None:
        if column_count is not None and column_count % ROW_ALIGNMENT:
            active_count = self._layout.active_vector_count * self._layout.width
            for lane, row, offset in self._iterate_scalars(locate_row, column_count, active_count):
                self.store_scalar(tile, lane, row, table.load(offset))
            return
        for lanes, first_row, offsets in self._iterate_quads(tile, locate_row, quad_count=1):
            quads = [table.load(offset, ROW_ALIGNMENT) for offset in offsets]
            for row, vector in enumerate(convert_quads_to_rows(quads)):
                lanes.store(tile, first_row + row, vector)

    @override
    def scatter_rows(self, tile: Tile, table: Pointer, locate_row: RowLocator, *, accumulate: bool = False) -> None:
        # Distant table rows may map to one cache set, so write as much of each row at once as registers allow.
        quad_count = math.gcd(tile.row_count // ROW_ALIGNMENT, 2)
        columns = range(0, quad_count * ROW_ALIGNMENT, ROW_ALIGNMENT)
        for lanes, first_row, offsets in self._iterate_quads(tile, locate_row, quad_count):
            blocks = [
                convert_rows_to_quads([lanes.load(tile, first_row + (column + row)) for row in range(ROW_ALIGNMENT)])
                for column in columns
            ]
            for offset, quads in zip(offsets, zip(*blocks, strict=True), strict=True):
                for column, quad in zip(columns, quads, strict=True):
                    address = offset + column
                    table.store(address, table.load(address, ROW_ALIGNMENT) + quad if accumulate else quad)

    @override
    def scatter_unpadded_rows(
        self, tile: Tile, table: Pointer, locate_row: RowLocator, column_count: int, active_count: Index
    ) -> None:
        for lane, row, offset in self._iterate_scalars(locate_row, column_count, active_count):
            table.store(offset, self.load_scalar(tile, lane, row))

    @override
    def clear_array(self, array: Pointer, offset: Value, size: Value) -> None:
        width = self.builder.vector_width
        with self.builder.emit_loop(size // width) as vector_index:
            array.store(offset + vector_index * width, self.builder.broadcast_scalar(0.0, width))

    @override
    def emit_logistic(self, x: Value, scale: float) -> Value:
        return vector_math.emit_logistic(x, scale)

    @override
    def emit_dot(
        self, tile: Tile, output_rows: Int64Array, left: TensorView, right: TensorView, bias: TensorView | None = None
    ) -> None:
        cpu_matmul.emit_dot(self._layout, tile, output_rows, left, right, bias)

    @override
    def accumulate_weight_gradient(
        self, weights: WeightBuffer, offsets: Int64Array, operands: Sequence[TensorView]
    ) -> None:
        cpu_matmul.accumulate_weight_gradient(self._layout, weights, offsets, operands)

    def _iterate_quads(
        self, tile: Tile, locate_row: RowLocator, quad_count: int
    ) -> Iterator[tuple[VectorLanes, Index, list[Index]]]:
        """Yield `(lanes, first row, table offset of each lane)` for each `quad_count` quads of rows of `tile`."""
        block_size = ROW_ALIGNMENT * quad_count
        for lanes in self._layout.iterate_vectors():
            row_offsets = [locate_row(lanes.first_lane + lane) for lane in range(lanes.width)]
            with self.builder.emit_loop(tile.row_count // block_size) as block_index:
                first_row = block_index * block_size
                yield lanes, first_row, [row_offset + first_row for row_offset in row_offsets]

    def _iterate_scalars(
        self, locate_row: RowLocator, column_count: int, active_count: Index
    ) -> Iterator[tuple[Index, Index, Index]]:
        """Yield `(lane, tile row, table offset)` for `column_count` rows of the first `active_count` lanes."""
        with self.builder.emit_loop(active_count) as lane:
            row_offset = locate_row(lane)
            for block in iterate_row_blocks(self.builder, np.arange(column_count)[:, None], ROW_ALIGNMENT):
                yield from ((lane, row, row_offset + row) for (row,) in block)
