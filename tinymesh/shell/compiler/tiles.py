"""The memory that lowered graphs address: tiles of activations, and the weight buffer.

A table in device memory has one row for each sample. A tile is its transpose in a worker's scratch memory: one row for
each feature, and one lane for each sample.
"""

from collections.abc import Callable
from typing import Protocol

from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.kernel_builder import KernelBuilder
from tinymesh.shell.compiler.kernel_values import Index, Operand, Pointer, Value

type RowLocator = Callable[[Index], Index]
"""Maps a lane to the flat offset of its row in a table."""

MAX_SPAN = 4
"""The maximum number of SIMD vectors that are processed as one wide vector."""

CHUNK_SIZE = 128
"""The lane count of a training tile on a CPU. Tables and batches are padded to a multiple of it."""


@frozen
class Tile:
    """`row_count` rows of `buffer`, starting at `first_row`. The `Backend` defines the layout of a row."""

    buffer: Pointer
    first_row: Index
    row_count: int

    def slice_rows(self, first_row: Index, row_count: int) -> Tile:
        """Return a view of `row_count` rows, starting at `first_row`."""
        return evolve(self, first_row=self.first_row + first_row, row_count=row_count)


class LaneGroup(Protocol):
    """Consecutive lanes that one thread processes as a vector."""

    @property
    def width(self) -> int:
        """The number of lanes."""

    @property
    def first_lane(self) -> Index:
        """The index of the first lane."""

    def load(self, tile: Tile, row: Index) -> Value:
        """Load these lanes of `row` of `tile`."""

    def store(self, tile: Tile, row: Index, value: Operand) -> None:
        """Store `value`, broadcast if it is a scalar, in these lanes of `row` of `tile`."""


@frozen
class WeightBuffer:
    """A graph's weights, which start at `offset` in `values`, and at `shard_offset + offset` in `gradients`."""

    values: Pointer
    offset: Index = 0
    gradients: Pointer | None = None
    shard_offset: Index = 0

    def load(self, index: Index) -> Value:
        """Load the weight at `index`."""
        return self.values.load(self.offset + index)


@frozen
class IntegerSequence:
    """A virtual array whose element at each index equals that index, so that a loop can generate constants."""

    builder: KernelBuilder

    def load(self, index: Index) -> Value:
        """Return `index` as a float."""
        return index.to_float() if isinstance(index, Value) else self.builder.to_value(index)


@frozen(eq=False)
class TensorView:
    """A tensor as `addresses` in `address_space`. In a contraction, their shape is `[groups, rows, terms]`."""

    addresses: Int64Array
    address_space: Tile | WeightBuffer | IntegerSequence

    @property
    def is_weight(self) -> bool:
        """Whether `addresses` are offsets in the weight buffer."""
        return isinstance(self.address_space, WeightBuffer)

    def load(self, address: Index, lanes: LaneGroup) -> Value:
        """Load the element at `address`: a vector of `lanes` from a tile, and otherwise a scalar."""
        if isinstance(self.address_space, Tile):
            return lanes.load(self.address_space, address)
        return self.address_space.load(address)
