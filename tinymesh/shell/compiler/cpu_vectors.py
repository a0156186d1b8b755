"""The layout of tiles on a CPU, and the SIMD shuffles that transpose between tiles and tables.

A quad is `ROW_ALIGNMENT` consecutive floats of a table row.
"""

import math
import operator
from collections.abc import Iterator, Sequence

from attrs import evolve, frozen
from toolz import interleave, partition

from tinymesh.shell.compiler.kernel_builder import ROW_ALIGNMENT, KernelBuilder
from tinymesh.shell.compiler.kernel_values import Index, Operand, Value
from tinymesh.shell.compiler.tiles import Tile

SHUFFLE_BYTES = 16


@frozen
class VectorLayout:
    """A tile row as `vector_count` vectors, each of which is `span` SIMD vectors wide.

    The compiler interleaves the `span` instructions of a wide operation, which hides their latency. If
    `active_simd_count` is set, loops cover only that many SIMD vectors.
    """

    builder: KernelBuilder
    vector_count: int
    span: int = 1
    active_simd_count: Value | None = None

    @property
    def width(self) -> int:
        """The number of lanes in a vector."""
        return self.span * self.builder.vector_width

    @property
    def active_vector_count(self) -> Index:
        """The number of vectors that loops cover."""
        return self.vector_count if self.active_simd_count is None else self.active_simd_count // self.span

    def widen_vectors(self, max_span: int) -> VectorLayout:
        """Return the layout with vectors up to `max_span` times as wide. `max_span` must be a power of two."""
        factor = math.gcd(self.vector_count, max_span)
        return evolve(self, vector_count=self.vector_count // factor, span=self.span * factor)

    def iterate_vectors(self) -> Iterator[VectorLanes]:
        """Emit a loop over the active vectors of a row."""
        with self.builder.emit_loop(self.active_vector_count) as vector_index:
            yield VectorLanes(self, vector_index)

    def compute_offset(self, tile: Tile, row: Index, vector_index: Index) -> Index:
        """Return the offset in `tile.buffer` of the vector at `vector_index` of `row`."""
        simd_index = ((tile.first_row + row) * self.vector_count + vector_index) * self.span
        return simd_index * self.builder.vector_width


@frozen
class VectorLanes:
    """The `LaneGroup` of the vector at `vector_index` of `layout`."""

    layout: VectorLayout
    vector_index: Index

    @property
    def width(self) -> int:
        """The number of lanes."""
        return self.layout.width

    @property
    def first_lane(self) -> Index:
        """The index of the first lane."""
        return self.vector_index * self.width

    def load(self, tile: Tile, row: Index) -> Value:
        """Load these lanes of `row` of `tile`."""
        return tile.buffer.load(self.layout.compute_offset(tile, row, self.vector_index), self.width)

    def store(self, tile: Tile, row: Index, value: Operand) -> None:
        """Store `value`, broadcast if it is a scalar, in these lanes of `row` of `tile`."""
        offset = self.layout.compute_offset(tile, row, self.vector_index)
        tile.buffer.store(offset, self.layout.builder.broadcast_scalar(value, self.width))


def interleave_lanes(left: Value, right: Value) -> tuple[Value, Value]:
    """Interleave the low halves, and the high halves, of each 128 bits of two vectors, like x86's `unpck`."""
    lanes_per_shuffle = SHUFFLE_BYTES // left.uop.dtype.itemsize
    halves = list(partition(lanes_per_shuffle, interleave([left.split_lanes(), right.split_lanes()])))
    low, high = (left.builder.stack_lanes([*half for half in halves[side::2]]) for side in range(2))
    return low, high


def interleave_lane_pairs(left: Value, right: Value) -> list[Value]:
    """Apply `interleave_lanes` to pairs of lanes. The bitcast also stops clang from merging the shuffles badly."""
    return [vector.bitcast_pairs() for vector in interleave_lanes(left.bitcast_pairs(), right.bitcast_pairs())]


def transpose_quads(vectors: Sequence[Value]) -> list[Value]:
    """Transpose each 4 x 4 block of four `vectors`."""
    pairs = zip(interleave_lanes(*vectors[:2]), interleave_lanes(*vectors[2:]), strict=True)
    return [*interleave_lane_pairs(*pair) for pair in pairs]


def convert_quads_to_rows(quads: Sequence[Value]) -> list[Value]:
    """Transpose one quad for each lane to four tile rows."""
    builder = quads[0].builder
    lane_pairs = [
        [*quad.bitcast_pairs().split_lanes() for quad in quads[first::ROW_ALIGNMENT]] for first in range(ROW_ALIGNMENT)
    ]
    return transpose_quads([builder.stack_lanes(pairs).bitcast_pairs() for pairs in lane_pairs])


def convert_rows_to_quads(rows: Sequence[Value]) -> list[Value]:
    """Transpose four tile `rows` to one quad for each lane."""
    blocks = [partition(ROW_ALIGNMENT, vector.split_lanes()) for vector in transpose_quads(rows)]
    return [rows[0].builder.stack_lanes(lanes) for lanes in interleave(blocks)]


def sum_lanes(vectors: Sequence[Value]) -> Value:
    """Return the quad of the horizontal sums of four `vectors`."""
    builder = vectors[0].builder
    pair_sums = (operator.add(*interleave_lanes(*pair)) for pair in partition(2, vectors))
    total: Value = operator.add(*interleave_lane_pairs(*pair_sums))
    while total.width > ROW_ALIGNMENT:
        low, high = map(builder.stack_lanes, partition(total.width // 2, total.split_lanes()))
        total = low + high
    return total
