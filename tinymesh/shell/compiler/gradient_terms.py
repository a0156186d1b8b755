"""Decomposition of a weight's gradient into sums that can be fused with the sum over samples."""

from collections.abc import Iterator

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.ir import Graph, Node
from tinymesh.shell.compiler.ir_builder import ZERO
from tinymesh.shell.compiler.loops import is_separable


@frozen(eq=False)
class GradientTerm:
    """A sum (one operand) or dot product (two) whose `[groups, m, n]` results are added at the gradient's `offsets`."""

    operands: tuple[Int64Array, ...]
    offsets: Int64Array


def split_weight_gradient(graph: Graph, ids: Int64Array, offsets: Int64Array) -> Iterator[GradientTerm]:
    """Yield the terms that add the per-sample gradient `ids` to the gradient buffer at `offsets`."""
    is_zero = np.isin(ids, -1 - np.flatnonzero(graph.constants == 0))
    node_indices = np.where(is_zero, ZERO, graph.find_node_indices(ids))
    unfused_mask = np.zeros(len(ids), bool)
    for node_index in np.unique(node_indices[~is_zero]).tolist():
        node_mask = node_indices == node_index
        terms = None if node_index < 0 else fuse_node(graph, node_index, ids[node_mask], offsets[node_mask])
        if terms is None:
            unfused_mask |= node_mask
        else:
            yield from terms
    if unfused_mask.any():
        yield GradientTerm((ids[unfused_mask].reshape(1, -1, 1),), offsets[unfused_mask].reshape(1, -1, 1))


def fuse_node(graph: Graph, node_index: int, ids: Int64Array, offsets: Int64Array) -> list[GradientTerm] | None:
    """Return terms that replace the node at `node_index`, which defines `ids`, or None if it must be computed."""
    node = graph.nodes[node_index]
    positions = ids - graph.id_offsets[node_index]
    if not np.array_equal(np.sort(positions), np.arange(node.size)):
        return None
    if node.op == "dot" and len(node.operands) == 2:
        dot_offsets = offsets[np.argsort(positions)].reshape(node.dot_shape)
        return [GradientTerm(node.operands, dot_offsets)] if is_separable(dot_offsets) else None
    if node.op == "sum":
        return [GradientTerm((node.operands[0][positions][None],), offsets.reshape(1, -1, 1))]
    if is_sum_of_dots(graph, node):
        return [*split_weight_gradient(graph, operand[positions], offsets) for operand in node.operands]
    return None


def is_sum_of_dots(graph: Graph, node: Node) -> bool:
    """Return whether `node` is an `add` whose operands come only from `dot` and `add` nodes."""
    producers = graph.find_producers(node.operands)
    return node.op == "add" and all(graph.nodes[index].op in ("dot", "add") for index in producers)
