"""The as-of join: the event whose resulting state each query, and each of its incoming edges, reads.

It is equivalent to replaying `Fold(cell)` with a cell that stores the latest event's row.
"""

from bisect import bisect_left, bisect_right

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    FloatArray,
    Int32Array,
    Int64Array,
    append_sentinel_row,
    argsort_stable,
    concatenate_ranges,
    create_chunk_slices,
    create_constant_column,
    mark_run_starts,
    mask_to_indexer,
    partition_by_cost,
    take_rows,
)
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.index.columns import Events, Queries, compute_sort_key
from tinymesh.fold.relations import Relation

MAX_INCIDENCES = 2_000_000_000
"""The limit on the number of (query, incoming edge) pairs."""

INCIDENCE_CHUNK_SIZE = 250_000
SEARCH_CHUNK_SIZE = 2048
KEY_SEARCH_COST = 8
"""The cost of narrowing a search to one key's range, in units of one query."""


@frozen(eq=False)
class Horizon:
    """The range of event rows `first:end` that each query sees: those of its episode before its cutoff."""

    first: Int64Array
    end: Int64Array

    @classmethod
    def from_queries(cls, events: Events, queries: Queries) -> Horizon:
        """Locate each cutoff of `queries` in `events`. This is the join's only comparison of times."""
        if not len(queries):
            return cls(queries.cutoff, queries.cutoff)
        min_episode = int(queries.episode.min())
        max_episode = int(queries.episode.max())
        offset = bisect_left(events.episode, min_episode)
        events = events[offset : bisect_right(events.episode, max_episode)]
        if min_episode == max_episode:
            first_rows = create_constant_column(len(queries), np.int64(offset))
            return cls(first_rows, offset + search_sorted(events.time, queries.cutoff))
        keys = compute_sort_key(
            np.concatenate([events.episode, queries.episode]),
            np.concatenate([events.time, queries.cutoff]),
        )
        episode_starts = offset + np.searchsorted(events.episode, np.arange(max_episode + 1))
        return cls(episode_starts[queries.episode], offset + search_sorted(keys[: len(events)], keys[len(events) :]))

    @property
    def last_row(self) -> Int64Array:
        """The row of the last event that each query sees, or `NULL_INDEX`."""
        return np.where(self.end > self.first, self.end - 1, NULL_INDEX)

    def __getitem__(self, rows: Int64Array | slice) -> Horizon:
        return Horizon(take_rows(self.first, rows), self.end[rows])


def search_sorted(sorted_keys: Int64Array, search_keys: Int64Array) -> Int64Array:
    """Return `np.searchsorted(sorted_keys, search_keys)`, searching in ascending chunks for cache locality."""
    indices = np.empty(len(search_keys), np.int64)
    if (search_keys[1:] < search_keys[:-1]).any():
        order = argsort_stable(search_keys - search_keys.min())
        indices[order] = search_sorted(sorted_keys, search_keys[order])
        return indices
    bounds = [*sorted_keys.searchsorted(search_keys[::SEARCH_CHUNK_SIZE]).tolist(), len(sorted_keys)]
    chunks = create_chunk_slices(len(search_keys), SEARCH_CHUNK_SIZE)
    for rows, start, end in zip(chunks, bounds[:-1], bounds[1:], strict=True):
        indices[rows] = start + sorted_keys[start:end].searchsorted(search_keys[rows])
    return indices


@frozen(eq=False)
class Sequences:
    """Event rows grouped by a key such as the node, in the fold's order within each group.

    A *position* is an index into `rows`. `is_start` marks the positions that start from the initial state.
    `keys` holds `key << shift | row`. Both `keys` and `rows` end with a sentinel for the position `NULL_INDEX`.
    """

    rows: Int32Array
    is_start: BoolArray
    keys: Int64Array
    shift: int

    @classmethod
    def from_events(cls, events: Events, key: Int64Array, keep_mask: BoolArray | None = None) -> Sequences:
        """Group the `events` that `keep_mask` selects, by default all, by `key` and episode."""
        shift = (len(events) + 1).bit_length()
        selection = slice(None) if keep_mask is None else mask_to_indexer(keep_mask)
        padded_keys = append_sentinel_row(key[selection], NULL_INDEX)
        packed_keys = padded_keys[:-1]
        packed_keys <<= shift
        packed_keys |= np.arange(len(events), dtype=np.int32)[selection]
        packed_keys.sort()
        rows = np.full(len(padded_keys), NULL_INDEX, np.int32)
        np.bitwise_and(packed_keys, (1 << shift) - 1, out=rows[:-1])
        is_start = mark_run_starts(packed_keys >> shift, take_rows(events.episode, rows[:-1]))
        return cls(rows, is_start, padded_keys, shift)

    def __len__(self) -> int:
        return len(self.is_start)

    def find_latest(self, key: Int64Array, horizon: Horizon) -> Int64Array:
        """Return the position of the latest event of each `key` within its `horizon`, or `NULL_INDEX`."""
        key_prefix = key << self.shift
        if (search_space := self._narrow_search(key, horizon)) is None:
            position = search_sorted(self.keys[:-1], key_prefix | horizon.end) - 1
        else:
            index = search_sorted(self.keys[search_space], key_prefix | horizon.end) - 1
            position = append_sentinel_row(search_space, NULL_INDEX)[index]
        return np.where(self.keys[position] >= (key_prefix | horizon.first), position, NULL_INDEX)

    def _narrow_search(self, key: Int64Array, horizon: Horizon) -> Int64Array | None:
        """Return the only positions that `find_latest` can return, or None if listing them costs too much."""
        if not len(key):
            return None
        min_end = int(horizon.end.min())
        max_end = int(horizon.end.max())
        key_count = int(key.max()) + 1
        if max_end - min_end + KEY_SEARCH_COST * key_count > min(2 * len(key), len(self) // 2):
            return None
        key_prefixes = np.arange(key_count) << self.shift
        lower = self.keys[:-1].searchsorted(key_prefixes | min_end)
        upper = self.keys[:-1].searchsorted(key_prefixes | max_end)
        return concatenate_ranges(lower - 1, upper - lower + 1)

    def get_previous_rows(self, event_count: int) -> Int64Array:
        """Return the predecessor in its sequence of each of `event_count` rows, or `NULL_INDEX`."""
        previous_rows = np.full(event_count, NULL_INDEX)
        previous_rows[self.rows[:-1]] = np.where(self.is_start, NULL_INDEX, np.roll(self.rows[:-1], 1))
        return previous_rows

    def get_positions(self, event_count: int) -> Int32Array:
        """Return the position of each of `event_count` rows, followed by a sentinel for the row `NULL_INDEX`."""
        positions = np.full(event_count + 1, NULL_INDEX, np.int32)
        positions[self.rows[:-1]] = np.arange(len(self), dtype=np.int32)
        return positions

    def get_last_positions(self, count: int = 1) -> Int64Array:
        """Return the last `count` positions of each key."""
        key = self.keys[:-1] >> self.shift
        return np.flatnonzero(key != np.append(key, [NULL_INDEX] * count)[count:])

    def compute_depths(self) -> Int64Array:
        """Return the number of events in its sequence up to and including each position; 0 for `NULL_INDEX`."""
        positions = np.arange(len(self))
        return append_sentinel_row(positions - np.maximum.accumulate(positions * self.is_start) + 1, 0)


@frozen(eq=False)
class Messages:
    """The available messages of the queries `rows`, concatenated, with `counts` of them for each query.

    `position` locates each source's state. `weight` is the edge weight, normalized to sum to 1 for each query.
    """

    rows: slice
    counts: Int64Array
    position: Int64Array
    weight: FloatArray

    @classmethod
    def from_relation(
        cls, relation: Relation, sequences: Sequences, nodes: Int64Array, horizon: Horizon, rows: slice
    ) -> Messages:
        """Join the incoming edges of `nodes[rows]` with the latest event of each source."""
        first_edges, degrees = relation.get_incoming_edges(nodes[rows])
        query_count = len(degrees)
        edges = concatenate_ranges(first_edges, degrees)
        query_index = np.repeat(np.arange(query_count), degrees)
        position = sequences.find_latest(relation.source[edges], horizon[rows][query_index])
        available = np.flatnonzero(position != NULL_INDEX)
        query_index = query_index[available]
        weights = relation.weight[edges[available]]
        normalized_weights = weights / np.bincount(query_index, weights, query_count)[query_index]
        return cls(rows, np.bincount(query_index, minlength=query_count), position[available], normalized_weights)

    def compute_mean(self, values: FloatArray | Int64Array) -> FloatArray:
        """Return each query's weighted mean of `values`, which has one value per message; NaN with no message."""
        query_index = np.repeat(np.arange(len(self.counts)), self.counts)
        return np.where(self.counts, np.bincount(query_index, self.weight * values, len(self.counts)), np.nan)


def partition_queries(relation: Relation, nodes: Int64Array) -> list[slice]:
    """Split queries at `nodes` into slices that each read about `INCIDENCE_CHUNK_SIZE` edges."""
    _, degrees = relation.get_incoming_edges(np.arange(int(nodes.max(initial=0)) + 1))
    costs = (degrees + 1)[nodes]
    incidence_count = int(costs.sum()) - len(nodes)
    if incidence_count > MAX_INCIDENCES:
        raise InputError(
            f"the queries would read {incidence_count:,} incoming edges, and the limit is "
            f"{MAX_INCIDENCES:,}: reduce the in-degree of the most queried nodes"
        )
    return partition_by_cost(costs, INCIDENCE_CHUNK_SIZE)
