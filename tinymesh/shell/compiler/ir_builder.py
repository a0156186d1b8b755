"""Construction of one sample's `Graph` from operations on a batch.

Only the traced sample's inputs get ids. Inputs of other samples, and all values that depend on them, have the id
`OTHER_SAMPLE`, so cross-sample dependence is visible in the outputs. The upstream gradients of other samples are
`ZERO`, which removes them from every sum over the batch.
"""

from collections.abc import Mapping

import numpy as np
from attrs import evolve
from numpy.typing import ArrayLike
from toolz import valmap

from tinymesh.fold.common.array_ops import BoolArray, Int64Array
from tinymesh.fold.index.columns import compute_sort_key
from tinymesh.shell.compiler.ir import Graph, Node

OTHER_SAMPLE = -1
ZERO = -2
ONE = -3
UNRESOLVED = np.iinfo(np.int64).min

GROUP_AXIS, LEFT_AXIS, RIGHT_AXIS = range(3)
"""The roles of a result axis of a `dot`: both operands vary along it, or only one."""


class GraphBuilder:
    """Appends nodes to a graph. The `add_*` methods take tensors of ids and return the ids of the result."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._id_count = 0
        self._constant_ids = {"other_sample": OTHER_SAMPLE, "0.0": ZERO, "1.0": ONE}

    def add_source(self, op: str, name: str, shape: tuple[int, ...]) -> Int64Array:
        """Add an `input`, `weight` or `noise` node of `shape`."""
        return self._append_node(Node(op, int(np.prod(shape)), name=name)).reshape(shape)

    def add_constants(self, values: ArrayLike) -> Int64Array:
        """Intern `values` as float32 constants."""
        distinct_values, inverse = np.unique(np.asarray(values, np.float32) + 0.0, return_inverse=True)
        ids = [
            self._constant_ids.setdefault(repr(value), -1 - len(self._constant_ids))
            for value in distinct_values.tolist()
        ]
        return np.asarray(np.array(ids, np.int64)[inverse])

    def add_elementwise(self, op: str, *operands: Int64Array) -> Int64Array:
        """Apply `op` to the broadcast `operands`, once for each distinct combination of operand ids."""
        broadcast_operands = np.broadcast_arrays(*operands)
        flat_operands = [ids.ravel() for ids in broadcast_operands]
        reads_other_sample = np.logical_or.reduce([ids == OTHER_SAMPLE for ids in flat_operands])
        rules = [*get_simplifications(op, *flat_operands), (reads_other_sample, OTHER_SAMPLE)]
        result = np.select([mask for mask, _ in rules], [ids for _, ids in rules], UNRESOLVED)
        if len(unresolved := np.flatnonzero(result == UNRESOLVED)):
            keys = compute_sort_key(*(ids[unresolved] for ids in flat_operands))
            _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
            distinct = unresolved[np.sort(first_indices)]
            new_ids = self._append_node(Node(op, len(distinct), tuple(ids[distinct] for ids in flat_operands)))
            result[unresolved] = new_ids[np.argsort(np.argsort(first_indices))][inverse]
        return result.reshape(broadcast_operands[0].shape)

    def add_reduction(self, op: str, terms: Int64Array) -> Int64Array:
        """Reduce `terms` along the first axis."""
        rows = terms.reshape(len(terms), -1).T
        if op == "sum":
            nonzero_columns = (rows != ZERO).any(0)
            rows = rows[:, nonzero_columns] if nonzero_columns.any() else rows[:, :1]
        result = np.where((rows == OTHER_SAMPLE).any(1), OTHER_SAMPLE, rows[:, 0])
        compute_mask = (result != OTHER_SAMPLE) & (rows != ZERO).any(1)
        if rows.shape[1] > 1 and compute_mask.any():
            result[compute_mask] = self._append_node(Node(op, int(compute_mask.sum()), (rows[compute_mask],)))
        return result.reshape(terms.shape[1:])

    def add_dot(self, left: Int64Array, right: Int64Array) -> Int64Array:
        """Sum `left * right`, which have equal shapes, along the first axis."""
        shape = left.shape[1:]
        roles = [get_axis_role(left, right, axis) for axis in range(1, left.ndim)]
        axis_order = np.argsort(roles, kind="stable")
        role_sizes = [int(np.prod(np.compress(np.equal(roles, role), shape))) for role in range(3)]

        def reshape_operand(ids: Int64Array, operand_role: int) -> Int64Array:
            slices = (slice(None if role in (GROUP_AXIS, operand_role) else 1) for role in roles)
            terms_last = ids[(slice(None), *slices)].transpose(*(axis_order + 1), 0)
            return terms_last.reshape(role_sizes[GROUP_AXIS], role_sizes[operand_role], -1)

        result = self._add_grouped_dot(reshape_operand(left, LEFT_AXIS), reshape_operand(right, RIGHT_AXIS))
        return result.reshape([shape[axis] for axis in axis_order]).transpose(np.argsort(axis_order).tolist())

    def build_graph(self, outputs: Mapping[str, Int64Array], gradients: Mapping[str, Int64Array]) -> Graph:
        """Return the smallest graph that computes `outputs` and `gradients`, which must not contain `OTHER_SAMPLE`."""
        constants = np.array([np.nan, *map(float, list(self._constant_ids)[1:])])
        return eliminate_dead_code(Graph(tuple(self._nodes), constants, outputs, gradients))

    def _add_grouped_dot(self, left: Int64Array, right: Int64Array) -> Int64Array:
        nonzero_terms = ((left != ZERO).any(1) & (right != ZERO).any(1)).any(0)
        left = left[..., nonzero_terms]
        right = right[..., nonzero_terms]
        reads_other_sample = multiply_masks(left == OTHER_SAMPLE, right != ZERO)
        reads_other_sample |= multiply_masks(left != ZERO, right == OTHER_SAMPLE)
        result = np.where(reads_other_sample, OTHER_SAMPLE, ZERO)
        compute_mask = multiply_masks(left != ZERO, right != ZERO) & ~reads_other_sample
        if compute_mask.any():
            block, node = crop_dot(Node("dot", 0, (left, right)), compute_mask)
            operands = tuple(np.where(ids == OTHER_SAMPLE, ZERO, ids) for ids in node.operands)
            new_ids = self._append_node(evolve(node, operands=operands)).reshape(node.dot_shape)
            result[block] = np.where(compute_mask[block], new_ids, result[block])
        return result

    def _append_node(self, node: Node) -> Int64Array:
        self._nodes.append(node)
        self._id_count += node.size
        return np.arange(self._id_count - node.size, self._id_count)


def get_simplifications(op: str, *operands: Int64Array) -> list[tuple[BoolArray, Int64Array | int]]:
    """Return `(mask, result ids)` for each algebraic identity of `op`, in order of precedence."""
    match op, operands:
        case "mul", (left, right):
            return [((left == ZERO) | (right == ZERO), ZERO), (left == ONE, right), (right == ONE, left)]
        case "add", (left, right):
            return [(left == ZERO, right), (right == ZERO, left)]
        case "where", (condition, if_true, if_false):
            return [(condition == ZERO, if_false), (condition < ZERO, if_true), (if_true == if_false, if_true)]
    return []


def is_broadcast(ids: Int64Array, axis: int) -> bool:
    """Return whether `ids` is constant along `axis`."""
    return not ids.strides[axis] or bool((ids == ids.take([0], axis)).all())


def get_axis_role(left: Int64Array, right: Int64Array, axis: int) -> int:
    """Return the role of `axis` in the dot product of `left` and `right`."""
    if is_broadcast(right, axis):
        return LEFT_AXIS
    return RIGHT_AXIS if is_broadcast(left, axis) else GROUP_AXIS


def multiply_masks(left: BoolArray, right: BoolArray) -> BoolArray:
    """Return the boolean matrix product `[groups, m, n]` of `[groups, m, terms]` and `[groups, n, terms]`."""
    return np.asarray(left.astype(np.float32) @ right.astype(np.float32).transpose(0, 2, 1) > 0)


def crop_dot(dot: Node, keep_mask: BoolArray) -> tuple[tuple[Int64Array, ...], Node]:
    """Return the index of the smallest block of results of `dot` that covers `keep_mask`, and the node for it."""
    groups, rows, columns = (np.flatnonzero(keep_mask.any(axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    left, right = dot.operands
    size = len(groups) * len(rows) * len(columns)
    return np.ix_(groups, rows, columns), Node("dot", size, (left[groups][:, rows], right[groups][:, columns]))


def crop_node(node: Node, live_mask: BoolArray) -> Node:
    """Return `node` restricted to the results in `live_mask`. Mark in `live_mask` any others that it must keep."""
    if node.op in ("input", "weight"):
        live_mask[:] = True
        return node
    if node.op == "dot":
        block, cropped_node = crop_dot(node, live_mask.reshape(node.dot_shape))
        live_mask.reshape(node.dot_shape)[block] = True
        return cropped_node
    return evolve(node, size=int(live_mask.sum()), operands=tuple(ids[live_mask] for ids in node.operands))


def eliminate_dead_code(graph: Graph) -> Graph:
    """Remove the scalars and constants that no output or gradient depends on, and renumber the rest."""
    # The ids of constants are negative, so they index `live_mask` from its end.
    live_mask = np.zeros(graph.id_count + len(graph.constants), bool)
    for ids in (*graph.outputs.values(), *graph.gradients.values()):
        live_mask[ids] = True
    live_nodes = []
    for node, offset in zip(graph.nodes[::-1], graph.id_offsets[-2::-1], strict=True):
        if (node_mask := live_mask[offset : offset + node.size]).any():
            live_nodes.append(crop_node(node, node_mask))
            for ids in live_nodes[-1].operands:
                live_mask[ids] = True
    live_constants = np.flatnonzero(live_mask[graph.id_count :][::-1])
    live_constants = live_constants[np.argsort(graph.constants[live_constants])]
    new_ids = np.cumsum(live_mask) - 1
    new_ids[-1 - live_constants] = -1 - np.arange(len(live_constants))
    return remap_ids(evolve(graph, nodes=tuple(live_nodes[::-1]), constants=graph.constants[live_constants]), new_ids)


def remap_ids(graph: Graph, new_ids: Int64Array) -> Graph:
    """Replace each id `i` in the operands, outputs and gradients of `graph` with `new_ids[i]`."""
    return Graph(
        tuple(evolve(node, operands=tuple(new_ids[ids] for ids in node.operands)) for node in graph.nodes),
        graph.constants,
        valmap(lambda ids: new_ids[ids].ravel(), graph.outputs),
        valmap(lambda ids: new_ids[ids].ravel(), graph.gradients),
    )
