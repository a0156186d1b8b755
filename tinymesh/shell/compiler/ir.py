"""The intermediate representation: the computation of a traced function for one sample.

Every scalar has an integer id and a tensor is an array of ids, so reshape, slice and concatenation only reorder ids.
The IR has no batch axis, so it cannot express a dependence between samples. Operation and input names are stored in
model files and must not change.
"""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np
from attrs import field, frozen

from tinymesh.fold.common.array_ops import FloatArray, Int64Array

OUTPUT = "output"
"""The name of a traced function's result."""

UPSTREAM = "upstream"
"""The name of the input that holds the gradient with respect to `OUTPUT`."""

SOURCE_OPS = ("input", "weight", "noise")
ELEMENTWISE_ARITY = {
    **dict.fromkeys(("exp2", "log2", "sin", "sqrt", "reciprocal", "trunc"), 1),
    **dict.fromkeys(("add", "mul", "max", "less", "differs"), 2),
    "where": 3,
}
"""The operand count of each elementwise operation. Booleans are represented as 1.0 and 0.0."""

REDUCTION_OPS = {"sum": "add", "product": "mul", "maximum": "max"}
"""The elementwise operation that each reduction applies."""


@frozen(eq=False)
class Node:
    """One operation, which defines the next `size` ids.

    Elementwise operands have shape `[size]`, and a reduction's operand `[size, terms]`. A `dot` takes
    `[groups, m, terms]`, `[groups, n, terms]` and an optional bias, and produces `[groups, m, n]`.
    """

    op: str
    size: int
    operands: tuple[Int64Array, ...] = ()
    name: str = ""

    @property
    def is_elementwise(self) -> bool:
        """Whether each result depends on one scalar of each operand."""
        return self.op not in (*SOURCE_OPS, *REDUCTION_OPS, "dot")

    @property
    def dot_shape(self) -> tuple[int, int, int]:
        """The result shape of a `dot`, `[groups, m, n]`."""
        left, right, *_ = self.operands
        return len(left), left.shape[1], right.shape[1]

    @property
    def is_well_formed(self) -> bool:
        """Whether the operand shapes are valid for `op` and `size`."""
        shapes = [operand.shape for operand in self.operands]
        if self.op == "dot":
            is_compatible = [len(shape) for shape in shapes] == [3, 3] and shapes[0][::2] == shapes[1][::2]
            return is_compatible and bool(np.prod(self.dot_shape) == self.size)
        if self.op in REDUCTION_OPS:
            return len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][0] == self.size
        is_supported = self.op in (*SOURCE_OPS, *ELEMENTWISE_ARITY)
        return is_supported and shapes == [(self.size,)] * ELEMENTWISE_ARITY.get(self.op, 0)

    @property
    def flop_count(self) -> int:
        """The approximate number of multiply-adds for one sample."""
        if self.op in SOURCE_OPS:
            return 0
        return self.size * (2 if self.is_elementwise else int(self.operands[0].shape[-1]))


@frozen(eq=False, repr=False)
class Graph:
    """Nodes in topological order. The id `-1 - k` refers to `constants[k]`. Graphs are compared by `digest`.

    `gradients` maps a weight name to the ids of one sample's contribution to that weight's gradient.
    """

    nodes: tuple[Node, ...]
    constants: FloatArray
    outputs: Mapping[str, Int64Array]
    gradients: Mapping[str, Int64Array] = field(factory=dict)

    def __repr__(self) -> str:
        return f"Graph({self.digest})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def digest(self) -> str:
        """A hash of the nodes, constants, outputs and gradients."""
        results = [*self.outputs.items(), *self.gradients.items()]
        structure = [(node.op, node.size, node.name) for node in self.nodes], [name for name, _ in results]
        hasher = hashlib.sha256(repr(structure).encode() + self.constants.tobytes())
        for ids in (*(*node.operands for node in self.nodes), *(ids for _, ids in results)):
            hasher.update(repr(ids.shape).encode() + ids.tobytes())
        return hasher.hexdigest()[:32]

    @cached_property
    def id_offsets(self) -> Int64Array:
        """The first id of each node, followed by `id_count`."""
        return np.cumsum([0, *(node.size for node in self.nodes)])

    @property
    def id_count(self) -> int:
        """The number of ids, excluding constants."""
        return int(self.id_offsets[-1])

    @cached_property
    def flop_count(self) -> int:
        """The approximate number of multiply-adds for one sample."""
        return sum(node.flop_count for node in self.nodes)

    @property
    def is_well_formed(self) -> bool:
        """Whether every node is well formed and reads only constants and ids of earlier nodes."""
        uses = [(ids, end) for node, end in zip(self.nodes, self.id_offsets, strict=False) for ids in node.operands]
        uses += [(ids, self.id_count) for ids in self.outputs.values()]
        return all(node.is_well_formed and node.size > 0 for node in self.nodes) and all(
            ids.size and -len(self.constants) <= ids.min() and ids.max() < end for ids, end in uses
        )

    def get_source_sizes(self, op: str) -> dict[str, int]:
        """Return the sizes of the nodes whose operation is `op`, one of `SOURCE_OPS`, by name."""
        return {node.name: node.size for node in self.nodes if node.op == op}

    def get_node_ids(self, node_index: int) -> Int64Array:
        """Return the ids that the node at `node_index` defines."""
        return np.arange(self.id_offsets[node_index], self.id_offsets[node_index + 1])

    def get_operand_ids(self, node_index: int, ids: Int64Array) -> list[Int64Array]:
        """Return the ids from which the elementwise node at `node_index` computes `ids`, for each operand."""
        return [operand[ids - self.id_offsets[node_index]] for operand in self.nodes[node_index].operands]

    def find_node_indices(self, ids: Int64Array) -> Int64Array:
        """Return the index of the node that defines each of `ids`, or -1 for a constant."""
        return self.id_offsets.searchsorted(ids, "right") - 1

    def find_producers(self, tensors: Iterable[Int64Array]) -> list[int]:
        """Return the sorted, distinct indices of the nodes that define the ids in `tensors`."""
        return sorted({*np.unique(self.find_node_indices(ids)).tolist() for ids in tensors} - {-1})
