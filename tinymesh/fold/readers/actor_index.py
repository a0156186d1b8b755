"""The index of the readers that read actors."""

from collections.abc import Mapping
from functools import cached_property
from typing import override

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, Int32Array, Int64Array, create_chunk_slices, take_with_default
from tinymesh.fold.features.candidates import CandidateObservations
from tinymesh.fold.features.replay_index import NoMessages, QueryReads, ReplayIndex
from tinymesh.fold.index.asof_join import Horizon, Sequences
from tinymesh.fold.index.candidates import ActorLocationIndex, Candidates
from tinymesh.fold.index.columns import Queries
from tinymesh.fold.index.reachability import MAX_VISITORS, Reach
from tinymesh.fold.targets.asof_context import AsOfContext

QUERY_CHUNK_SIZE = 8192


@frozen(eq=False, kw_only=True)
class ActorReads(QueryReads):
    """Reads that include each query's `candidates`."""

    candidates: Candidates

    @override
    def observe_candidates(self, rows: slice) -> CandidateObservations:
        candidates = self.candidates
        event_rows, edge, passed = (
            column[rows].astype(np.int64) for column in (candidates.row, candidates.edge, candidates.passed)
        )
        is_present = event_rows != NULL_INDEX
        ticks = self.queries.cutoff[rows, None] - take_with_default(self.events.time, event_rows, 0)
        return CandidateObservations(
            is_present,
            edge,
            np.where(is_present, ticks, 0),
            passed,
            take_with_default(self.events.category, event_rows, NULL_INDEX),
            self.measurements[event_rows],
            self.event_inputs.take(event_rows, 0),
        )

    @override
    def get_candidates(self) -> Candidates:
        return self.candidates


@frozen(eq=False)
class ActorIndex(ReplayIndex):
    """An index with a memory for nodes and one for actors, whose candidates follow `reach`."""

    reach: Reach

    @cached_property
    def locations(self) -> ActorLocationIndex:
        """The location of every actor at every time."""
        return ActorLocationIndex.from_events(self.events, self.reach)

    @cached_property
    def _positions(self) -> Mapping[str, Int32Array]:
        """For each memory, the position of each event row."""
        return {name: sequences.get_positions(len(self.events)) for name, sequences in self.sequences.items()}

    @override
    def group_memory_events(self) -> Mapping[str, Sequences]:
        return {"node": self.asof_index.node_sequences, "actor": self.locations.runs}

    @override
    def get_previous_actor_rows(self) -> Int64Array:
        return self.locations.runs.get_previous_rows(len(self.events))

    @override
    def find_hop_edges(self, origin_rows: Int64Array, node: Int64Array) -> Int64Array:
        return self.reach.find_edge(self.locations.encode_location(origin_rows), node)

    @override
    def find_live_actors(self, now: int) -> tuple[Int32Array, Int64Array]:
        runs = self.locations.runs
        positions = runs.get_last_positions()
        positions = positions[now - self.events.time[runs.rows[positions]] <= self.reach.max_age]
        return runs.rows[positions], positions

    @override
    def find_recent_visits(self) -> Int32Array:
        visits = self.locations.visits
        return visits.rows[visits.get_last_positions(MAX_VISITORS)]

    @override
    def read_context(self, queries: Queries, horizon: Horizon, context: AsOfContext) -> QueryReads:
        event_inputs = self.event_inputs
        candidates = self.locations.find_candidates(queries, horizon, self.mapper)
        positions, depths = self._locate_states(context.latest_row, candidates)
        _, in_degree = self.reach.get_incoming_edges(queries.node)
        return ActorReads(
            queries=queries,
            horizon=horizon,
            latest_row=context.latest_row,
            actor_features=context.actor_features,
            state_positions=positions,
            state_depths=depths,
            upstream=np.broadcast_to(np.nan, (2, len(queries))),
            messages=NoMessages(),
            events=self.events,
            measurements=self.asof_index.measurements,
            event_inputs=event_inputs,
            incidence_count=int(in_degree.sum()),
            message_count=int((candidates.row != NULL_INDEX).sum()),
            candidates=candidates,
        )

    def _locate_states(self, latest_row: Int32Array, candidates: Candidates) -> tuple[Int32Array, Int32Array]:
        """Return the positions and depths `[queries, 1 + candidates]` of the node's and the candidates' states."""
        positions, depths = np.empty((2, len(latest_row), 1 + self.reach.candidates), np.int32)
        memory_positions = self._positions
        memory_depths = self.depths

        def fill_chunk(rows: slice) -> None:
            positions[rows, 0] = memory_positions["node"][latest_row[rows]]
            positions[rows, 1:] = memory_positions["actor"][candidates.row[rows]]
            depths[rows, 0] = memory_depths["node"][positions[rows, 0]]
            depths[rows, 1:] = memory_depths["actor"][positions[rows, 1:]]

        list(self.mapper(fill_chunk, create_chunk_slices(len(latest_row), QUERY_CHUNK_SIZE)))
        return positions, depths
