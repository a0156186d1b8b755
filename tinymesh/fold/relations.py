"""Sparse weighted edges between nodes, and the controls that test whether the edges matter."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    FloatArray,
    Int64Array,
    argsort_stable,
    concatenate_ranges,
    get_run_bounds,
    label_components,
    mark_run_starts,
)
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.records import Id


@frozen(eq=False)
class Relation:
    """Directed weighted edges, sorted by destination and then by source.

    Attributes:
        nodes: The node ids that the codes index.
        source: The source code of each edge, shaped `[edges]`.
        target: The destination code of each edge, shaped `[edges]`.
        weight: The positive weight of each edge, shaped `[edges]`.
    """

    nodes: Sequence[Id]
    source: Int64Array
    target: Int64Array
    weight: FloatArray

    @classmethod
    def of(cls, edges: Iterable[tuple[Id, Id] | tuple[Id, Id, float]]) -> Relation:
        """Build a relation from an edge list.

        Args:
            edges: `(source, destination)` or `(source, destination, weight)` tuples. The default weight is 1.

        Returns:
            The relation, in which the weights of duplicate edges are summed.

        Raises:
            InputError: If a weight is not positive and finite.

        >>> Relation.of([("a", "b", 2.0), ("a", "b")]).incoming
        {'b': (('a', 3.0),)}
        """
        rows = list(edges)
        nodes = tuple(sorted({*row[:2] for row in rows}))
        node_codes = {node: code for code, node in enumerate(nodes)}
        sources = np.array([node_codes[row[0]] for row in rows], np.int64)
        destinations = np.array([node_codes[row[1]] for row in rows], np.int64)
        weights = np.array([row[2] if len(row) == 3 else 1.0 for row in rows], np.float64)
        return cls.from_codes(nodes, sources, destinations, weights)

    @classmethod
    def from_codes(
        cls, nodes: Sequence[Id], sources: Int64Array, destinations: Int64Array, weights: FloatArray
    ) -> Relation:
        """Build a relation from codes into `nodes`, in any order, summing the `weights` of duplicate edges."""
        invalid_weights = weights[~(np.isfinite(weights) & (weights > 0))]
        if len(invalid_weights):
            raise InputError(f"edge weights must be positive and finite, got {invalid_weights[0]}")
        order = np.lexsort((weights, destinations * len(nodes) + sources))
        starts, _ = get_run_bounds(mark_run_starts(destinations[order], sources[order]))
        unique_rows = order[starts]
        return cls(nodes, sources[unique_rows], destinations[unique_rows], np.add.reduceat(weights[order], starts))

    def __len__(self) -> int:
        return len(self.source)

    @cached_property
    def incoming(self) -> Mapping[Id, tuple[tuple[Id, float], ...]]:
        """The `(source, weight)` pairs of each destination node."""
        edges = list(zip([self.nodes[code] for code in self.source.tolist()], self.weight.tolist(), strict=True))
        offsets = self._edge_offsets.tolist()
        return {
            self.nodes[code]: tuple(edges[offsets[code] : offsets[code + 1]])
            for code in np.unique(self.target).tolist()
        }

    @cached_property
    def _edge_offsets(self) -> Int64Array:
        return compute_edge_offsets(self.target, len(self.nodes))

    def get_incoming_edges(self, nodes: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Return the index of the first incoming edge, and the in-degree, of each of the codes `nodes`."""
        return get_edge_ranges(self._edge_offsets, nodes)

    def loops(self) -> Relation:
        """Create the `self` control.

        Returns:
            A relation with only a self-loop of weight 1 at each node.
        """
        codes = np.arange(len(self.nodes))
        return Relation(self.nodes, codes, codes, np.ones(len(codes)))

    def reverse(self) -> Relation:
        """Create the `reverse` control.

        Returns:
            A relation with the direction of every edge reversed.
        """
        return Relation.from_codes(self.nodes, self.target, self.source, self.weight)

    def permuted(self, seed: int, kinds: Int64Array | None = None) -> Relation:
        """Create the `permuted` control, which preserves degrees and weights.

        Args:
            seed: The seed of the permutation.
            kinds: A group code for each node, shaped `[nodes]`. By default, its connected component.

        Returns:
            A relation whose nodes are permuted within their groups.
        """
        permutation = sample_permutation(self.label_components() if kinds is None else kinds, seed)
        return Relation.from_codes(self.nodes, permutation[self.source], permutation[self.target], self.weight)

    def label_components(self) -> Int64Array:
        """Return the label of each node's weakly connected component."""
        return label_components(len(self.nodes), self.source, self.target)

    def keep_strongest_edges(self, max_in_degree: int) -> Relation:
        """Return a copy with only the `max_in_degree` highest-weight incoming edges of each node."""
        rows = select_cheapest_edges(self.target, -self.weight, max_in_degree)
        return Relation(self.nodes, self.source[rows], self.target[rows], self.weight[rows])


def sample_permutation(group_codes: Int64Array, seed: int) -> Int64Array:
    """Return a random permutation that forms one cycle within each group of equal `group_codes`."""
    node_count = len(group_codes)
    shuffled_nodes = np.random.default_rng(seed).permutation(node_count)
    cycles = shuffled_nodes[argsort_stable(group_codes[shuffled_nodes])]
    starts, lengths = get_run_bounds(mark_run_starts(group_codes[cycles]))
    successors = np.arange(1, node_count + 1)
    successors[starts + lengths - 1] = starts
    permutation = np.empty(node_count, np.int64)
    permutation[cycles] = cycles[successors]
    return permutation


def select_cheapest_edges(destinations: Int64Array, costs: FloatArray, max_count: int) -> Int64Array:
    """Return the ascending indices of the `max_count` lowest-cost edges into each of `destinations`."""
    order = np.lexsort((costs, destinations))
    starts, lengths = get_run_bounds(mark_run_starts(destinations[order]))
    return np.sort(order[concatenate_ranges(starts, np.minimum(lengths, max_count))])


def compute_edge_offsets(destinations: Int64Array, node_count: int) -> Int64Array:
    """Return the CSR offsets of the sorted `destinations`, with an extra empty range for unknown nodes."""
    return np.append(0, np.cumsum(np.bincount(destinations, minlength=node_count + 1)))


def get_edge_ranges(offsets: Int64Array, nodes: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return the first edge index and the in-degree of each of `nodes`, given `compute_edge_offsets`' result."""
    clipped_nodes = np.minimum(nodes, len(offsets) - 2)
    starts = offsets[clipped_nodes]
    return starts, offsets[1:][clipped_nodes] - starts
