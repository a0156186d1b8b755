"""The `Backend` protocol: the operations on tiles whose code depends on the kind of device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.kernel_builder import KernelBuilder
from tinymesh.shell.compiler.kernel_values import Index, Operand, Pointer, Value
from tinymesh.shell.compiler.tiles import LaneGroup, RowLocator, TensorView, Tile, WeightBuffer


class Backend(Protocol):
    """Emits operations on one worker's tiles, each of which has `lane_count` lanes.

    Every operation sees the results of all earlier ones. The `iterate_*` methods yield inside the loops that they emit,
    and the iterations of those loops must be independent.
    """

    builder: KernelBuilder
    lane_count: int

    def allocate_tile(self, row_count: int) -> Tile:
        """Allocate a tile of `row_count` rows. Rows that the kernel never writes hold zeros."""

    def limit_lanes(self, active_count: Value) -> AbstractContextManager[None]:
        """Allow operations in this context to skip the lanes from `active_count` on."""

    def overlap_operations(self) -> AbstractContextManager[None]:
        """Allow the operations in this context to run concurrently. None may write what another reads or writes."""

    def keep_weights_resident(self) -> AbstractContextManager[None]:
        """Allow a loop in this context to load weights once before it, and to add their gradients once after it.

        The fields of each `WeightBuffer` in the loop must be computed before the context.
        """

    def load_scalar(self, tile: Tile, lane: Index, row: Index) -> Value:
        """Load one element of `tile`."""

    def store_scalar(self, tile: Tile, lane: Index, row: Index, value: Value) -> None:
        """Store `value` in one element of `tile`."""

    def fill_row(self, tile: Tile, get_value: Callable[[Index], Value]) -> None:
        """Store `get_value(lane)` in each lane of the first row of `tile`."""

    def iterate_tile(self, tile: Tile, max_width: int | None = None) -> Iterator[tuple[LaneGroup, Index]]:
        """Yield `(lanes, row)` for all elements of `tile`, with at most `max_width` lanes in a group."""

    def iterate_addresses(self, table: Int64Array) -> Iterator[tuple[LaneGroup, list[Index]]]:
        """Yield `(lanes, addresses)` for all lanes and each row of the address `table`."""

    def gather_rows(self, tile: Tile, table: Pointer, locate_row: RowLocator, column_count: int | None = None) -> None:
        """Copy each lane's row of `table` into `tile`. Pass `column_count` if the rows of `table` are not padded."""

    def scatter_rows(self, tile: Tile, table: Pointer, locate_row: RowLocator, *, accumulate: bool = False) -> None:
        """Copy each lane of `tile` to its row of `table`. If `accumulate`, add to that row, in lane order."""

    def scatter_unpadded_rows(
        self, tile: Tile, table: Pointer, locate_row: RowLocator, column_count: int, active_count: Index
    ) -> None:
        """Copy the first `active_count` lanes of `tile` to `table`, whose rows have exactly `column_count` floats."""

    def clear_array(self, array: Pointer, offset: Value, size: Value) -> None:
        """Set `size` floats of `array` to zero, starting at `offset`. Both are multiples of a cache line."""

    def emit_logistic(self, x: Value, scale: float) -> Value:
        """Return `1 / (1 + 2**(scale * x))`."""

    def emit_dot(
        self, tile: Tile, output_rows: Int64Array, left: TensorView, right: TensorView, bias: TensorView | None = None
    ) -> None:
        """Compute `tile[output_rows[g, m, n]] = bias[g, m, n] + sum(left[g, m] * right[g, n])`."""

    def accumulate_weight_gradient(
        self, weights: WeightBuffer, offsets: Int64Array, operands: Sequence[TensorView]
    ) -> None:
        """Add the dot product of two `operands`, or the sum of one, over all lanes to the gradient at `offsets`."""


def assign_tile(
    backend: Backend, tile: Tile, source: Tile | float, *, scale: Tile | None = None, addend: Tile | None = None
) -> None:
    """Compute `tile = addend + scale * source`, where `scale` has one row, and a number `source` is broadcast."""
    if not tile.row_count:
        return
    for lanes, row in backend.iterate_tile(tile):
        value: Operand = lanes.load(source, row) if isinstance(source, Tile) else source
        if scale is not None:
            value = lanes.load(scale, 0) * value
        if addend is not None:
            value = lanes.load(addend, row) + value
        lanes.store(tile, row, value)
