"""The candidate index: the actors that each query reads. It is the vectorized `step.select_candidates`."""

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Int32Array,
    Int64Array,
    IntArray,
    Mapper,
    argsort_stable,
    concatenate_ranges,
    get_run_bounds,
    map_serially,
    mark_run_starts,
    partition_by_cost,
    take_with_default,
)
from tinymesh.fold.index.asof_join import Horizon, Sequences
from tinymesh.fold.index.columns import Events, Queries, compute_sort_key
from tinymesh.fold.index.event_deltas import split_actor_runs
from tinymesh.fold.index.reachability import MAX_VISITORS, RANK_BITS, Reach

PAIR_CHUNK_SIZE = 100_000
"""The approximate number of (query, edge) pairs that are processed together."""


@frozen(eq=False)
class Candidates:
    """Each candidate's latest event `row` or `NULL_INDEX`, `edge` and `passed` count, as `[queries, candidates]`."""

    row: Int32Array
    edge: Int32Array
    passed: Int32Array


@frozen(eq=False)
class ActorLocationIndex:
    """The location of every actor at any time in a log.

    The visit at position `p` of `visits` is current for horizons with `end <= visit_ends[p]`.
    `occupied_ends[p]` is the maximum of `visit_ends` over the `MAX_VISITORS` positions that end at `p`.
    """

    reach: Reach
    events: Events
    runs: Sequences
    visits: Sequences
    visit_ends: Int32Array
    occupied_ends: Int32Array

    @classmethod
    def from_events(cls, events: Events, reach: Reach) -> ActorLocationIndex:
        """Index `events` once, for any queries."""
        event_count = len(events)
        runs = split_actor_runs(events, reach.max_age)
        locations = reach.encode_location(events.node, events.category)
        visits = Sequences.from_events(events, locations, (events.actor != NULL_INDEX) & (locations != NULL_INDEX))
        # A visit ends at the actor's next event or at its expiry, whichever is first.
        end_rows = np.full(event_count + 1, event_count, np.int32)
        end_rows[runs.get_previous_rows(event_count)] = np.arange(event_count, dtype=np.int32)
        expiries = Queries.from_columns(events.time + (reach.max_age + 1), events.node, episode=events.episode)
        event_end_rows = end_rows[:-1]
        np.minimum(event_end_rows, Horizon.from_queries(events, expiries).end, out=event_end_rows)
        visit_ends = take_with_default(end_rows, visits.rows, NULL_INDEX)
        occupied_ends = visit_ends.copy()
        for lag in range(1, MAX_VISITORS):
            later_ends = occupied_ends[lag:-1]
            earlier_ends = visit_ends[: -lag - 1]
            np.maximum(later_ends, earlier_ends, out=later_ends)
        return cls(reach, events, runs, visits, visit_ends, occupied_ends)

    def encode_location(self, rows: IntArray) -> Int64Array:
        """Return the location code of each of the event `rows`, and `NULL_INDEX` for the row `NULL_INDEX`."""
        locations = self.reach.encode_location(self.events.node[rows], self.events.category[rows])
        return np.where(rows == NULL_INDEX, NULL_INDEX, locations)

    def find_candidates(self, queries: Queries, horizon: Horizon, mapper: Mapper = map_serially) -> Candidates:
        """Return the actors that each of `queries` reads, in rank order. `mapper` parallelizes over chunks."""
        output = Candidates(*np.full((3, len(queries), self.reach.candidates), NULL_INDEX, np.int32))
        output.passed[:] = 0
        self._write_named_actors(output, queries, horizon)
        order = np.flatnonzero(queries.actor == NULL_INDEX)
        order = order[argsort_stable(compute_sort_key(queries.node[order], horizon.end[order]))]
        first_edges, degrees = self.reach.get_incoming_edges(queries.node[order])
        edge_prefixes = self.reach.encode_location(self.reach.source, self.reach.category) << self.visits.shift

        def process_chunk(chunk: slice) -> None:
            rows = order[chunk]
            # Pairs are ordered by edge and then by query, so that search keys ascend, for cache locality.
            starts, query_counts = get_run_bounds(mark_run_starts(queries.node[rows]))
            node_degrees = degrees[chunk][starts]
            pair_counts = np.repeat(query_counts, node_degrees)
            query_index = concatenate_ranges(np.repeat(starts, node_degrees), pair_counts)
            edges = np.repeat(concatenate_ranges(first_edges[chunk][starts], node_degrees), pair_counts)
            pairs, passed_counts, event_rows = self._find_visits(edge_prefixes[edges], query_index, horizon[rows])
            matches = Candidates(event_rows, edges[pairs].astype(np.int32), passed_counts.astype(np.int32))
            self._write_best_actors(output, rows, queries.cutoff[rows], query_index[pairs], matches)

        list(mapper(process_chunk, partition_by_cost(degrees + 1, PAIR_CHUNK_SIZE)))
        return output

    def _find_visits(
        self, key_prefixes: Int64Array, query_index: Int64Array, horizon: Horizon
    ) -> tuple[Int64Array, Int64Array, Int32Array]:
        """Return the pair index, `passed` count and event row of each current visit to a pair's location."""
        keys = self.visits.keys
        ends = horizon.end[query_index]
        latest_positions = np.searchsorted(keys[:-1], key_prefixes | ends) - 1
        pairs = np.flatnonzero(self.occupied_ends[latest_positions] >= ends)
        positions = latest_positions[pairs, None] - np.arange(MAX_VISITORS)
        positions = np.maximum(positions, NULL_INDEX)
        min_keys = key_prefixes[pairs] | horizon.first[query_index[pairs]]
        is_current = self.visit_ends[positions] >= ends[pairs, None]
        is_current &= keys[positions] >= min_keys[:, None]
        flat_index = np.flatnonzero(is_current)
        event_rows = self.visits.rows[positions.ravel()[flat_index]]
        return pairs[flat_index // MAX_VISITORS], flat_index % MAX_VISITORS, event_rows

    def _write_best_actors(
        self, output: Candidates, rows: Int64Array, cutoffs: Int64Array, query_index: Int64Array, matches: Candidates
    ) -> None:
        """Write each query's lowest-ranked unexpired `matches`, which are 1-D, to `output[rows]`."""
        ages = cutoffs[query_index] - self.events.time[matches.row]
        selection = np.flatnonzero(ages <= self.reach.max_age)
        ranks = self.reach.rank_candidates(matches.edge[selection], ages[selection], matches.passed[selection])
        selection = selection[argsort_stable((query_index[selection] << RANK_BITS) | ranks)]
        starts, counts = get_run_bounds(mark_run_starts(query_index[selection]))
        counts = np.minimum(counts, self.reach.candidates)
        selection = selection[concatenate_ranges(starts, counts)]
        candidate_index = concatenate_ranges(np.zeros_like(counts), counts)
        flat_index = rows[query_index[selection]] * self.reach.candidates + candidate_index
        output.row.ravel()[flat_index] = matches.row[selection]
        output.edge.ravel()[flat_index] = matches.edge[selection]
        output.passed.ravel()[flat_index] = matches.passed[selection]

    def _write_named_actors(self, output: Candidates, queries: Queries, horizon: Horizon) -> None:
        """Write the actor of each query that names one, unless it has expired, as that query's only candidate."""
        query_rows = np.flatnonzero(queries.actor != NULL_INDEX)
        event_rows = self.runs.rows[self.runs.find_latest(queries.actor[query_rows], horizon[query_rows])]
        query_rows = query_rows[event_rows != NULL_INDEX]
        event_rows = event_rows[event_rows != NULL_INDEX]
        is_live = queries.cutoff[query_rows] - self.events.time[event_rows] <= self.reach.max_age
        query_rows = query_rows[is_live]
        event_rows = event_rows[is_live]
        output.row[query_rows, 0] = event_rows
        output.edge[query_rows, 0] = self.reach.find_edge(self.encode_location(event_rows), queries.node[query_rows])
