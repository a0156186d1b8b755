"""Graph rewrites that fuse operations before scheduling.

They preserve every id. The nodes that they create (`dot` with a bias, `logistic` and `mul_complement`) are never
stored in a model file.
"""

from collections.abc import Iterator
from itertools import permutations

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.ir import Graph, Node
from tinymesh.shell.compiler.ir_builder import remap_ids
from tinymesh.shell.compiler.loops import is_separable


def fuse_biases(graph: Graph) -> Graph:
    """Rewrite `dot + weight` as a `dot` whose accumulators start at the weight, if the `dot` has no other use."""
    nodes = list(graph.nodes)
    uses = [*(*node.operands for node in nodes), *graph.outputs.values(), *graph.gradients.values()]
    used_ids = np.concatenate(uses, axis=None)
    used_ids = used_ids[used_ids >= 0]
    use_counts = np.bincount(used_ids, minlength=graph.id_count)
    new_ids = np.append(np.arange(graph.id_count), np.arange(-len(graph.constants), 0))
    for node_index, node in enumerate(graph.nodes):
        if node.op != "add":
            continue
        for dot_ids, bias_ids in permutations(node.operands):
            if not (is_result_of(graph, "dot", dot_ids) and is_result_of(graph, "weight", bias_ids)):
                continue
            dot_index = int(graph.find_node_indices(dot_ids[0]))
            dot = nodes[dot_index]
            if dot.size != node.size or (use_counts[dot_ids] != 1).any():
                continue
            if is_separable(bias := bias_ids[np.argsort(dot_ids)].reshape(dot.dot_shape)):
                nodes[dot_index] = evolve(dot, operands=(*dot.operands, bias))
                new_ids[graph.get_node_ids(node_index)] = dot_ids
    return remap_ids(evolve(graph, nodes=tuple(nodes)), new_ids)


def fuse_sigmoids(graph: Graph) -> Graph:
    """Rewrite `s = 1 / (1 + 2**x)` as `logistic(x)`, and `2**x * y * s` in its gradient as `mul_complement(y, s)`.

    tinygrad expands both `sigmoid` and `tanh` to this form.
    """
    return evolve(graph, nodes=tuple(fuse_sigmoid_node(graph, index) for index in range(len(graph.nodes))))


def fuse_sigmoid_node(graph: Graph, node_index: int) -> Node:
    """Return the fused replacement for the node at `node_index`, or that node if no pattern matches."""
    ids = graph.get_node_ids(node_index)
    for _, exponent in match_logistic(graph, ids):
        return Node("logistic", len(ids), (exponent,))
    for factor, product in match_operands(graph, "mul", ids):
        for multiplier, logistic in match_operands(graph, "mul", product):
            if any(np.array_equal(power, factor) for power, _ in match_logistic(graph, logistic)):
                return Node("mul_complement", len(ids), (multiplier, logistic))
    return graph.nodes[node_index]


def is_result_of(graph: Graph, op: str, ids: Int64Array) -> bool:
    """Return whether a single node, whose operation is `op`, defines all of `ids`."""
    node_indices = graph.find_node_indices(ids)
    node_index = int(node_indices[0])
    return node_index >= 0 and graph.nodes[node_index].op == op and bool((node_indices == node_index).all())


def match_operands(graph: Graph, op: str, ids: Int64Array) -> Iterator[tuple[Int64Array, ...]]:
    """Yield each permutation of the operands of `ids`, if a single `op` node defines them."""
    if is_result_of(graph, op, ids):
        yield from permutations(graph.get_operand_ids(int(graph.find_node_indices(ids[0])), ids))


def match_logistic(graph: Graph, ids: Int64Array) -> Iterator[tuple[Int64Array, Int64Array]]:
    """Yield the ids of `2**x` and of `x`, if `ids` is `1 / (1 + 2**x)`."""
    for (denominator,) in match_operands(graph, "reciprocal", ids):
        for addend, power in match_operands(graph, "add", denominator):
            if (addend < 0).all() and (graph.constants[-1 - addend] == 1).all():
                yield from ((power, exponent) for (exponent,) in match_operands(graph, "exp2", power))
