"""The traced graphs of a model, and the layout of its weights in one flat buffer."""

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import Float32Array
from tinymesh.shell.compiler.ir import Graph
from tinymesh.shell.compiler.kernel_builder import round_up

CACHE_LINE_FLOATS = 16
"""The number of floats in a cache line, and in the widest SIMD vector."""

EMBEDDING = "embedding"
EMBEDDING_INDEX_COUNT = 2
"""The number of embedding indices of an event: one for its node and one for its category."""

type WeightShapes = tuple[tuple[str, tuple[int, ...]], ...]
"""`(name, shape)` for each weight, in buffer order."""


def compute_offsets(shapes: WeightShapes) -> dict[str, int]:
    """Return the buffer offset of each weight in `shapes`."""
    offsets = accumulate((math.prod(shape) for _, shape in shapes), initial=0)
    return {name: offset for (name, _), offset in zip(shapes, offsets, strict=False)}


def compute_buffer_size(shapes: WeightShapes) -> int:
    """Return the number of floats in `shapes`, rounded up to at least one cache line."""
    return round_up(sum(math.prod(shape) for _, shape in shapes) or 1, CACHE_LINE_FLOATS)


def flatten_weights(shapes: WeightShapes, weights: Mapping[str, Float32Array]) -> Float32Array:
    """Copy `weights` into one buffer, in the order of `shapes`."""
    buffer = np.zeros(compute_buffer_size(shapes), np.float32)
    for name, offset in compute_offsets(shapes).items():
        buffer[offset:][: weights[name].size] = weights[name].ravel()
    return buffer


def unflatten_weights(shapes: WeightShapes, buffer: Float32Array) -> dict[str, Float32Array]:
    """Return a copy of each weight in `buffer` by name. This is the inverse of `flatten_weights`."""
    offsets = compute_offsets(shapes)
    return {name: buffer[offsets[name] :][: math.prod(shape)].reshape(shape).copy() for name, shape in shapes}


@frozen
class CellGraph:
    """A traced cell: `step` maps the inputs `x` and `state` to the next state, with weights of `shapes`.

    Queries read the first `hidden_size` of the `state_size` floats. If `embedding_size` is nonzero, an event's
    `input_size` features are followed by `EMBEDDING_INDEX_COUNT` indices, whose embeddings `step` also reads.
    """

    step: Graph
    shapes: WeightShapes
    input_size: int
    hidden_size: int
    state_size: int
    embedding_size: int = 0

    @property
    def row_width(self) -> int:
        """The number of floats in a row of the cell's event table, including padding."""
        return round_up(self.input_size + (EMBEDDING_INDEX_COUNT if self.embedding_size else 0))


@frozen
class Network:
    """A traced model: the cell of each memory (`node`, `actor`), and the `head` graph that reads their states.

    `head` includes any pooling, and `shapes` lists its weights. The embedding table is last in the weight buffer, so
    kernels do not depend on its row count.
    """

    head: Graph
    shapes: WeightShapes
    memories: tuple[tuple[str, CellGraph], ...] = ()
    embedding_size: int = 0

    @cached_property
    def cells(self) -> dict[str, CellGraph]:
        """The cell of each memory, by name."""
        return dict(self.memories)

    @cached_property
    def all_shapes(self) -> WeightShapes:
        """All weights except the embedding table. A cell's weight names are prefixed with its memory's name."""
        cell_shapes = ((f"{memory}.{name}", shape) for memory, cell in self.memories for name, shape in cell.shapes)
        return (*cell_shapes, *self.shapes)

    @property
    def embedding_offset(self) -> int:
        """The buffer offset of the embedding table."""
        return compute_buffer_size(self.all_shapes)

    def get_weight_offset(self, memory: str) -> int:
        """Return the buffer offset of the first weight of the cell of `memory`, or 0 if it has no weights."""
        offsets = compute_offsets(self.all_shapes)
        return next((offset for name, offset in offsets.items() if name.startswith(f"{memory}.")), 0)

    def flatten_weights(self, weights: Mapping[str, Float32Array]) -> Float32Array:
        """Copy `weights`, including the embedding table, into one buffer."""
        table = weights.get(EMBEDDING, np.zeros((0, 0), np.float32))
        padded_table = np.pad(table, ((0, 0), (0, round_up(self.embedding_size) - self.embedding_size))).ravel()
        padding = np.zeros(-len(padded_table) % CACHE_LINE_FLOATS, np.float32)
        return np.concatenate([flatten_weights(self.all_shapes, weights), padded_table, padding])

    def unflatten_weights(self, buffer: Float32Array, embedding_count: int) -> dict[str, Float32Array]:
        """Return a copy of each weight in `buffer`, whose embedding table has `embedding_count` rows."""
        weights = unflatten_weights(self.all_shapes, buffer)
        table_size = embedding_count * round_up(self.embedding_size)
        table = buffer[self.embedding_offset :][:table_size].reshape(embedding_count, -1)
        if table.size:
            weights[EMBEDDING] = table[:, : self.embedding_size].copy()
        return weights


@frozen
class GradientGraphs:
    """The gradient graphs of a network: `head` for the loss, and `steps` for the cell of each trainable memory.

    Gradients are backpropagated through the last `bptt_length` events of each state.
    """

    head: Graph
    steps: tuple[tuple[str, Graph], ...]
    bptt_length: int
