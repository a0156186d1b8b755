"""The stream scorer for queries that name an actor."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from attrs import evolve
from rpds import HashTrieMap

from tinymesh.fold.common.array_ops import NULL_INDEX, Float32Array, FloatArray, Int64Array
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.features.candidates import CandidateObservations
from tinymesh.fold.index.actor_history import TransitionHistory, create_summary_lookup, record_transitions
from tinymesh.fold.index.columns import LastObservation, Queries
from tinymesh.fold.memory import Memory, MemoryEntry
from tinymesh.fold.records import Event, Id
from tinymesh.fold.step import Fold, get_content_key, get_live_entry
from tinymesh.fold.targets.subjects import NamedActorSubject
from tinymesh.shell.inference.model import HeadOutputs
from tinymesh.shell.streaming.actor_conformal import ActorScaleUpdater
from tinymesh.shell.streaming.assembler import NodeColumns, QueryAssembler, compute_idle_time
from tinymesh.shell.streaming.conformal import ForecastRequest, IntervalState, ReadPoint
from tinymesh.shell.streaming.model_fold import CellState
from tinymesh.shell.streaming.pending_group import PendingGroup, apply_group
from tinymesh.shell.streaming.scorer import (
    EngineState,
    PendingTransitions,
    StreamQueries,
    get_visible_scales,
    includes_group,
)

type Entries = Sequence[MemoryEntry[CellState] | None]


class ActorReads(NamedTuple):
    """What queries about `actors` read. Each actor reads the one of `points` at its item of `point_indices`.

    `entries` and `observations` have one item for each actor too. `scales` is None if intervals do not adapt.
    """

    points: Sequence[ReadPoint]
    point_indices: Int64Array
    actors: Sequence[Id | None]
    entries: Entries
    observations: LastObservation
    scales: FloatArray | None = None

    def find_distinct_keys(
        self, keys: Int64Array, actor_indices: Int64Array
    ) -> tuple[list[tuple[ReadPoint, int]], Int64Array]:
        """Return the distinct (point, key) pairs that `actor_indices` read at `keys`, and the index of each one's."""
        point_count = len(self.points)
        pairs, indices = np.unique(keys * point_count + self.point_indices[actor_indices], return_inverse=True)
        return [(self.points[pair % point_count], pair // point_count) for pair in pairs.tolist()], indices


class ActorScorer:
    """A `StreamScorer` that assembles queries in columns, reading each distinct actor and node once."""

    def __init__(self, assembler: QueryAssembler, fold: Fold[CellState]) -> None:
        spec = assembler.spec
        self._assembler = assembler
        self._fold = fold
        self._spec = spec
        self._transition_model = cast(NamedActorSubject, spec.subject).transitions
        self._max_age = spec.context_reader.max_age
        self._ticks_per_second = spec.schema.ticks_per_second
        self._scale_updater = ActorScaleUpdater(assembler, self._score_requests)

    def prepare_event(self, state: EngineState, event: Event) -> Event:
        """Return `event`, without its actor if a later event of that actor is already in memory."""
        entry = None if event.actor is None else state.group.base_memory.actors.get(event.actor)
        return evolve(event, actor=None) if entry is not None and event.time < entry.state.last_time else event

    def close_group(self, state: EngineState, next_group: PendingGroup) -> EngineState:
        """Add the transitions of `state.group` to the transition history, and its labels to the conformal state."""
        transitions = self._update_transitions(state).history
        intervals = state.intervals
        if self._assembler.model.has_adaptive_intervals:
            events = list(state.group.events)
            cutoff = self._assembler.round_cutoff(events[0].ingestion_time + 1)
            point = ReadPoint(next_group.base_memory, transitions, cutoff)
            intervals = self._scale_updater.record_group(intervals, events, point)
        return EngineState(next_group, intervals, transitions)

    def flush_intervals(self, state: EngineState) -> IntervalState:
        """Return the equivalent of `state.intervals` with an empty backlog."""
        return self._scale_updater.flush_backlog(state.intervals, state.group.base_memory)

    def forecast_queries(self, state: EngineState, queries: StreamQueries) -> tuple[EngineState, Forecast]:
        """Return an equivalent state with updated caches, and the forecast for `queries`."""
        index_by_actor = {actor: index for index, actor in enumerate(dict.fromkeys(queries.actors))}
        state, reads = self.read_actors(state, queries.cutoff, list(index_by_actor))
        actor_indices = np.array([index_by_actor[actor] for actor in queries.actors])
        node_codes = np.array([self._assembler.encode_node(node) for node in queries.nodes])
        return state, self.forecast_pairs(reads, actor_indices, node_codes)

    def resolve_nodes(self, state: EngineState, queries: StreamQueries) -> Sequence[Id | None]:
        """Return the nodes of `queries`, or each actor's latest node if queries name no node."""
        if "node" in self._spec.subject.key_columns:
            return queries.nodes
        _, reads = self.read_actors(state, queries.cutoff, queries.actors)
        return [None if entry is None else entry.last.event.node for entry in reads.entries]

    def read_actors(
        self, state: EngineState, cutoff: int, actors: Sequence[Id | None] | None = None
    ) -> tuple[EngineState, ActorReads]:
        """Return an equivalent state with updated caches, and the reads of `actors` at `cutoff`.

        By default these are all actors in memory, sorted and followed by None.
        """
        memory = state.group.base_memory
        transitions = state.transitions
        if includes_group(state.group, cutoff):
            pending = self._update_transitions(state)
            state = state._replace(group=apply_group(self._fold, state.group), pending_transitions=pending)
            memory = state.group.memory
            transitions = pending.history
        scales = None
        if self._assembler.model.has_adaptive_intervals:
            state = state._replace(intervals=self._scale_updater.apply_labels(state.intervals, state.group.base_memory))
            scales = np.array(get_visible_scales(state, cutoff))
        point = ReadPoint(memory, transitions, self._assembler.round_cutoff(cutoff))
        actors = [*sorted(memory.actors), None] if actors is None else actors
        return state, self._read_points([point], np.zeros(len(actors), np.int64), actors)._replace(scales=scales)

    def forecast_pairs(self, reads: ActorReads, actor_indices: Int64Array, node_codes: Int64Array) -> Forecast:
        """Return the forecast for each actor `reads.actors[actor_indices]` at the corresponding node."""

        def forecast_independently(queries: Queries) -> Forecast:
            return self._assembler.model.create_forecast(self._score_queries(reads, queries), reads.scales)

        queries = self._create_queries(reads, actor_indices, node_codes)
        return self._spec.subject.answer_queries(queries, reads.observations[actor_indices], forecast_independently)

    def _read_points(
        self, points: Sequence[ReadPoint], point_indices: Int64Array, actors: Sequence[Id | None]
    ) -> ActorReads:
        """Return what each of `actors` reads at its one of `points`."""
        actor_points = [points[index] for index in point_indices.tolist()]
        entries = [
            self._find_live_entry(point.memory, actor, point.cutoff)
            for point, actor in zip(actor_points, actors, strict=True)
        ]
        observations = self._observe_entries(entries, [point.cutoff for point in actor_points])
        return ActorReads(points, point_indices, actors, entries, observations)

    def _create_queries(self, reads: ActorReads, actor_indices: Int64Array, node_codes: Int64Array) -> Queries:
        cutoffs = np.array([point.cutoff for point in reads.points], np.int64)
        indices = reads.point_indices[actor_indices]
        local_times = self._assembler.clock(cutoffs)
        return Queries.from_columns(cutoffs[indices], node_codes, actor=actor_indices, local=local_times[indices])

    def _score_requests(self, requests: Sequence[ForecastRequest], node_codes: Int64Array) -> HeadOutputs:
        """Run the head on `requests`, each at its own point."""
        indices = np.arange(len(requests))
        points = [request.point for request in requests]
        reads = self._read_points(points, indices, [request.event.actor for request in requests])
        return self._score_queries(reads, self._create_queries(reads, indices, node_codes))

    def _find_live_entry(self, memory: Memory[CellState], actor: Id | None, time: int) -> MemoryEntry[CellState] | None:
        return None if actor is None else get_live_entry(memory.actors.get(actor), time, self._max_age)

    def _update_transitions(self, state: EngineState) -> PendingTransitions:
        """Return the transitions after all of `state.group`, incrementally if its new events sort last."""
        group = state.group
        pending = state.pending_transitions
        if pending is not None:
            events = sorted(group.list_unapplied_events(), key=get_content_key)
            if not events:
                return pending
            if get_content_key(events[0]) >= pending.max_content_key:
                return self._record_events(pending.history, group.memory, events)
        return self._record_events(state.transitions, group.base_memory, sorted(group.events, key=get_content_key))

    def _record_events(
        self, history: TransitionHistory, memory: Memory[CellState], events: Sequence[Event]
    ) -> PendingTransitions:
        """Add the transitions of `events`, which are in content order and follow `memory`, to `history`."""
        encode_node = self._assembler.encode_node
        last_events: dict[Id, Event] = {}
        transitions = []
        for event in events:
            if event.actor is None:
                continue
            entry = self._find_live_entry(memory, event.actor, event.ingestion_time)
            if previous := last_events.get(event.actor) or (entry and entry.last.event):
                seconds = (event.time - previous.time) / self._ticks_per_second
                transitions.append((encode_node(previous.node), encode_node(event.node), seconds))
            last_events[event.actor] = event
        history = record_transitions(self._transition_model, history, transitions)
        return PendingTransitions(history, get_content_key(events[-1]))

    def _observe_entries(self, entries: Entries, cutoffs: Sequence[int]) -> LastObservation:
        """Return the location of the latest event of each of `entries`, and its age at its one of `cutoffs`."""
        assembler = self._assembler
        events = [entry.last.event if entry else None for entry in entries]
        ages = [cutoff - event.time if event else math.nan for event, cutoff in zip(events, cutoffs, strict=True)]
        durations = [entry.last.time - entry.state.first_time if entry else math.nan for entry in entries]
        return LastObservation(
            np.array([assembler.encode_node(event.node) if event else NULL_INDEX for event in events], np.int64),
            np.array([assembler.encode_category(event) if event else NULL_INDEX for event in events], np.int64),
            np.array(ages) / self._ticks_per_second,
            np.array([entry.state.event_count if entry else 0 for entry in entries], np.int64),
            np.array(durations) / self._ticks_per_second,
        )

    def _score_queries(self, reads: ActorReads, queries: Queries) -> HeadOutputs:
        """Run the head on `queries`, whose actor codes are indices into `reads.actors`."""
        actor_indices = queries.actor
        observations = reads.observations[actor_indices]
        timetable = self._spec.timetable
        timetable_actors = actor_indices if timetable is None else timetable.encode_actors(reads.actors)[actor_indices]
        queries = self._spec.prepare_queries(queries, observations, timetable_actors)
        summary_lookup = partial(self._look_up_summaries, reads, actor_indices)
        idle_times = np.array([compute_idle_time(point.memory, point.cutoff) for point in reads.points])
        context, candidate_inputs, embedding_rows, anchor, status, elapsed = self._assembler.assemble_columns(
            queries,
            self._collect_node_columns(reads, queries),
            idle_times[reads.point_indices[actor_indices]],
            self._collect_candidates(reads, actor_indices),
            self._transition_model.compute_actor_features(
                queries, observations, summary_lookup, self._ticks_per_second
            ),
        )

        # Rounding the size up to a power of two bounds the number of workspaces.
        workspace = self._assembler.get_workspace(1 << (len(queries) - 1).bit_length())
        rows = slice(0, len(queries))
        buffers = workspace.buffers
        buffers.write_rows(rows, context, candidate_inputs, embedding_rows)
        buffers.anchor[rows] = anchor
        buffers.status[rows] = status
        buffers.elapsed[rows] = elapsed
        if (states := workspace.states.get("actor")) is not None:
            zeros = np.zeros_like(states[0])
            states[rows] = np.array([entry.state.hidden if entry else zeros for entry in reads.entries])[actor_indices]
        return HeadOutputs.from_buffers(workspace.run_head(), buffers)[rows]

    def _look_up_summaries(
        self, reads: ActorReads, actor_indices: Int64Array, keys: Int64Array, query_indices: Int64Array
    ) -> FloatArray:
        """Return the summary of each of `keys` at the point of its query, as a `SummaryLookup` does."""
        pairs, indices = reads.find_distinct_keys(keys, actor_indices[query_indices])
        history = HashTrieMap({index: point.transitions.get(key, ()) for index, (point, key) in enumerate(pairs)})
        return create_summary_lookup(self._transition_model, history)(indices, query_indices)

    def _collect_node_columns(self, reads: ActorReads, queries: Queries) -> NodeColumns:
        """Return what is read at the node of each of `queries`. Queries about an actor read no neighbor."""
        pairs, indices = reads.find_distinct_keys(queries.node, queries.actor)
        names = self._spec.vocabulary.nodes
        entries = [point.memory.nodes.get(names[code]) if code < len(names) else None for point, code in pairs]
        cutoffs = [point.cutoff for point, _ in pairs]
        categories = self._observe_entries(entries, cutoffs).category
        ages = np.array(
            [
                cutoff - entry.last.event.ingestion_time if entry else math.nan
                for entry, cutoff in zip(entries, cutoffs, strict=True)
            ]
        )
        measurements, inputs = self._stack_latest_events(entries)
        missing = np.full(len(queries), np.nan)
        return NodeColumns(categories[indices], measurements[indices], ages[indices], inputs[indices], missing, missing)

    def _collect_candidates(self, reads: ActorReads, actor_indices: Int64Array) -> CandidateObservations:
        """Return each query's actor as its only candidate."""
        measurements, inputs = self._stack_latest_events(reads.entries)
        indices = actor_indices[:, None]
        is_present = reads.observations.node[indices] != NULL_INDEX
        zeros = np.zeros(indices.shape, np.int64)
        edges = np.full(indices.shape, NULL_INDEX)
        return CandidateObservations(is_present, edges, zeros, zeros, zeros, measurements[indices], inputs[indices])

    def _stack_latest_events(self, entries: Entries) -> tuple[FloatArray, Float32Array]:
        """Return the latest measurement and event features of each of `entries`; NaN and zeros for None."""
        zeros = np.zeros(self._assembler.event_feature_count, np.float32)
        measurements = np.array([entry.state.measurement if entry else math.nan for entry in entries])
        return measurements, np.array([entry.state.inputs if entry else zeros for entry in entries])
