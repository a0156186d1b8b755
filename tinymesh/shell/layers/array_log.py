"""Validate events, queries and edges that are given as arrays, with zero-based node and episode ids."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike

from tinymesh.fold.common.array_ops import NULL_INDEX, FloatArray, Int64Array, create_constant_column
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import MAX_TICKS
from tinymesh.fold.index.columns import Events, Names, Queries
from tinymesh.fold.relations import Relation
from tinymesh.shell.runtime.thread_pool import map_parallel

type Edges = Sequence[ArrayLike] | ArrayLike

MAX_ID_COUNT = 50_000_000


@frozen(eq=False)
class ArrayLog:
    """Validated event columns in the caller's row order, with the queries and the relation."""

    time: Int64Array
    node: Int64Array
    episode: Int64Array
    queries: Queries
    relation: Relation
    has_default_queries: bool

    @classmethod
    def from_arrays(
        cls,
        time: ArrayLike,
        node: ArrayLike,
        episode: ArrayLike | None,
        queries: tuple[ArrayLike, ...] | None,
        edges: Edges,
    ) -> Self:
        """Validate the arguments of `GruMemory.reads`. If `queries` is None, each event's time and node is a query."""
        event_columns = parse_key_columns("event", time, node, episode)
        if queries is not None and (not isinstance(queries, tuple | list) or len(queries) not in (2, 3)):
            raise InputError(f"queries must be (cutoff, node) or (cutoff, node, episode), got {queries!r:.100}")
        cutoff, query_node, query_episode = event_columns if queries is None else parse_key_columns("query", *queries)
        source, destination, weight = parse_edges(edges)
        node_count = 1 + max(int(ids.max(initial=0)) for ids in (event_columns[1], query_node, source, destination))
        return cls(
            *event_columns,
            Queries.from_columns(cutoff, query_node, episode=query_episode),
            Relation.from_codes(range(node_count), source, destination, weight),
            has_default_queries=queries is None,
        )

    def sort_events(self, values: FloatArray) -> tuple[Events, Int64Array]:
        """Return the events with `values` in the fold's order, and the original row of each."""
        event_count = len(self.time)
        null_actors = create_constant_column(event_count, np.int64(NULL_INDEX))
        zeros = create_constant_column(event_count, np.int64(0))
        is_unmeasured = create_constant_column(event_count, np.False_)
        names = Names(self.relation.nodes)
        events = Events(self.time, self.node, values, null_actors, zeros, self.episode, zeros, is_unmeasured, names)
        return events.sort_with_order(map_parallel)


def parse_edges(edges: Edges) -> tuple[Int64Array, Int64Array, FloatArray]:
    """Return the source, destination and weight columns of `edges`. Weights default to 1."""
    source_column, destination_column, *weight_column = split_edge_columns(edges)
    source = parse_ids("edge sources", source_column)
    destination = parse_ids("edge targets", destination_column)
    weight = np.asarray(weight_column[0], np.float64) if weight_column else np.ones(len(source))
    if not source.shape == destination.shape == weight.shape:
        raise InputError(
            "edge sources, targets and weights must have the same length, "
            f"got shapes {source.shape}, {destination.shape} and {weight.shape}"
        )
    return source, destination, weight


def split_edge_columns(edges: Any) -> Sequence[Any]:
    """Return the columns of `edges`. A tuple holds columns, a list of tuples holds rows; others must be unambiguous."""
    try:
        matches_columns = len(edges) in (2, 3)
        matches_rows = all(len(row) in (2, 3) for row in edges)
    except TypeError:
        matches_columns = matches_rows = False
    if matches_columns and (isinstance(edges, tuple) or not matches_rows):
        return list(edges)
    if matches_rows and (not matches_columns or all(isinstance(row, tuple) for row in edges)):
        return list(zip(*((*row, 1.0)[:3] for row in edges), strict=True)) or [(), ()]
    raise InputError(
        "edges must be a tuple of columns, (sources, targets), or a list of (source, target) tuples, "
        f"got {edges!r:.100}"
    )


def parse_integers(name: str, column: ArrayLike) -> Int64Array:
    """Return `column` as a one-dimensional int64 array. `name` identifies it in errors."""
    array = np.asarray(column.numpy() if hasattr(column, "numpy") else column)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a flat array of integers, got {array.dtype} with shape {array.shape}")
    minimum = int(array.min(initial=0))
    maximum = int(array.max(initial=0))
    if max(-minimum, maximum) >= MAX_TICKS:
        raise InputError(f"{name} must be within 2**62 of zero, got {max(minimum, maximum, key=abs)}")
    return array.astype(np.int64, copy=False)


def parse_ids(name: str, column: ArrayLike) -> Int64Array:
    """Return `column` as zero-based ids below `MAX_ID_COUNT`."""
    ids = parse_integers(name, column)
    if ids.min(initial=0) < 0 or ids.max(initial=0) >= MAX_ID_COUNT:
        raise InputError(
            f"{name} must be from 0 to {MAX_ID_COUNT - 1:,}, got {ids.min():,} to {ids.max():,}: "
            "encode them with np.unique(..., return_inverse=True)"
        )
    return ids


def parse_key_columns(
    record_name: str, time: ArrayLike, node: ArrayLike, episode: ArrayLike | None = None
) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Return `time`, `node` and `episode` as int64 arrays of equal length. Episodes default to 0."""
    times = parse_integers(f"{record_name} times", time)
    nodes = parse_ids(f"{record_name} nodes", node)
    if episode is None:
        episodes = create_constant_column(len(times), np.int64(0))
    else:
        episodes = parse_ids(f"{record_name} episodes", episode)
    if not len(times) == len(nodes) == len(episodes):
        raise InputError(
            f"{record_name} times, nodes and episodes must have the same length, "
            f"got {len(times)}, {len(nodes)} and {len(episodes)}"
        )
    return times, nodes, episodes
