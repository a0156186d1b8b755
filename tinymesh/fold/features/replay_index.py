"""A log indexed for one model: the vectorized equivalent of folding it and taking the reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, reduce
from typing import override

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Float32Array,
    FloatArray,
    Int32Array,
    Int64Array,
    Mapper,
    create_chunk_slices,
    create_constant_column,
    take_with_default,
)
from tinymesh.fold.features.candidates import CandidateObservations
from tinymesh.fold.features.events import EVENT_FEATURES, EventContext
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.queries import QueryContext
from tinymesh.fold.features.registry import stack_columns
from tinymesh.fold.index.actor_history import ActorFeatures
from tinymesh.fold.index.asof_join import Horizon, Messages, Sequences
from tinymesh.fold.index.candidates import Candidates
from tinymesh.fold.index.columns import Events, Queries, concatenate_rows
from tinymesh.fold.targets.asof_context import AsOfContext, AsOfIndex

EVENT_CHUNK_SIZE = 32_768


class MessageIndex(ABC):
    """The incoming messages of a batch of queries."""

    __slots__ = ()

    @abstractmethod
    def map_messages[Result](self, function: Callable[[Messages], Result]) -> list[Result]:
        """Apply `function` to the messages of each chunk of the queries."""

    @abstractmethod
    def compute_depths(self) -> Int64Array:
        """Return the number of events in the state at each position that a message can name."""


@frozen
class NoMessages(MessageIndex):
    """The messages of queries that read no relation."""

    @override
    def map_messages[Result](self, function: Callable[[Messages], Result]) -> list[Result]:
        return []

    @override
    def compute_depths(self) -> Int64Array:
        return np.zeros(1, np.int64)


@frozen(eq=False, kw_only=True)
class QueryReads:
    """All that `queries` read except the states. It holds no index, so the index can be freed before encoding.

    Attributes:
        latest_row: The row of each query's node's last event, or `NULL_INDEX`.
        state_positions: `[queries, reads]`: the position of the node's state, then of each candidate's.
        state_depths: The number of events in each of those states.
        upstream: `[2, queries]`: the mean measurement and the mean age in ticks of the incoming messages.
        measurements: The measurement of each of `events`, and NaN for `NULL_INDEX`.
        event_inputs: The features of each of `events`, or no columns if queries do not read them.
        incidence_count: The number of edges that were read.
        message_count: The number of those edges that had a message or a candidate.
    """

    queries: Queries
    horizon: Horizon
    latest_row: Int32Array
    actor_features: ActorFeatures | None
    state_positions: Int32Array
    state_depths: Int32Array
    upstream: FloatArray
    messages: MessageIndex
    events: Events
    measurements: FloatArray
    event_inputs: Float32Array
    incidence_count: int
    message_count: int

    def create_query_context(self, spec: FeatureSpec, rows: slice) -> QueryContext:
        """Return the context of the queries in `rows`."""
        latest_row = self.latest_row[rows]
        return QueryContext.from_reads(
            spec,
            self.queries[rows],
            take_with_default(self.events.category, latest_row, NULL_INDEX),
            self.measurements[latest_row],
            self._compute_ages(rows, latest_row),
            self.event_inputs.take(latest_row, 0),
            self.upstream[0, rows],
            self.upstream[1, rows],
            self.actor_features and self.actor_features[rows],
        )

    def compute_idle_ticks(self, rows: slice) -> FloatArray:
        """Return the ticks from the last event at any node to the cutoff of each query in `rows`, or NaN."""
        return self._compute_ages(rows, self.horizon[rows].last_row)

    def observe_candidates(self, rows: slice) -> CandidateObservations | None:
        """Return the last events of the candidates of the queries in `rows`, if queries have candidates."""
        return None

    def get_candidates(self) -> Candidates:
        """Return the event row, reach edge and overtaking count of each query's candidates."""
        return Candidates(*np.zeros((3, len(self.queries), 0), np.int32))

    def _compute_ages(self, rows: slice, event_rows: Int32Array | Int64Array) -> FloatArray:
        """Return the ticks from each of `event_rows` to its cutoff in `rows`; NaN for `NULL_INDEX`."""
        ticks = self.queries.cutoff[rows] - take_with_default(self.events.time, event_rows, 0)
        return np.where(event_rows == NULL_INDEX, np.nan, ticks)


@frozen(eq=False)
class ReplayIndex(ABC):
    """The sequences that a model's memories follow along the concatenated `logs`, and the inputs of their cells.

    Each part is computed on first use, which must not happen inside `mapper`.
    """

    spec: FeatureSpec
    logs: tuple[Events, ...]
    mapper: Mapper

    @cached_property
    def asof_index(self) -> AsOfIndex:
        """The index of the queries' subjects."""
        spec = self.spec
        events = reduce(concatenate_rows, self.logs)
        return spec.subject.index_events(
            events, spec.measurement, spec.schema.ticks_per_second, spec.context_reader.max_age, self.mapper
        )

    @property
    def events(self) -> Events:
        """The events to whose rows every part of the index refers."""
        return self.asof_index.events

    @cached_property
    def sequences(self) -> Mapping[str, Sequences]:
        """The events that update each memory, by its name."""
        return self.group_memory_events()

    @cached_property
    def depths(self) -> Mapping[str, Int32Array]:
        """For each memory, the number of events in the state at each position."""
        return {name: sequences.compute_depths().astype(np.int32) for name, sequences in self.sequences.items()}

    @cached_property
    def event_inputs(self) -> Float32Array:
        """`[events + 1, columns]`: each event's features, followed by zeros for `NULL_INDEX`."""
        events = self.events
        measurements = self.asof_index.measurements
        gap_ticks = self.asof_index.compute_gaps().ticks
        previous_rows = self.get_previous_actor_rows()
        inputs = np.zeros((len(events) + 1, len(self.spec.column_names["events"])), np.float32)

        def fill_chunk(rows: slice) -> None:
            origin_rows = previous_rows[rows]
            elapsed_ticks = events.time[rows] - events.time[origin_rows]
            hop = np.where(origin_rows == NULL_INDEX, NULL_INDEX, elapsed_ticks)
            edge = self.find_hop_edges(origin_rows, events.node[rows])
            context = EventContext(
                measurements[rows], gap_ticks[rows], events.delay[rows], events.values[rows], hop, edge
            )
            inputs[rows] = stack_columns(EVENT_FEATURES(self.spec, context))

        list(self.mapper(fill_chunk, create_chunk_slices(len(events), EVENT_CHUNK_SIZE)))
        return inputs

    @cached_property
    def _timetable_actors(self) -> Int64Array:
        """The timetable's code for each actor code, followed by `NULL_INDEX`."""
        actors = self.events.names.actors
        if self.spec.timetable is None:
            return create_constant_column(len(actors) + 1, np.int64(NULL_INDEX))
        return self.spec.timetable.encode_actors(actors)

    def read_queries(self, queries: Queries) -> QueryReads:
        """Return what each of `queries` reads from the events before its cutoff."""
        spec = self.spec
        horizon = Horizon.from_queries(self.events, queries)
        rounded = queries.round_cutoffs(spec.time_resolution, spec.schema.ticks_per_second)
        context = self.asof_index.read_queries(rounded, horizon)
        planned = spec.attach_plan(context.queries, context.observation, self._timetable_actors[queries.actor])
        return self.read_context(planned, horizon, context)

    @abstractmethod
    def read_context(self, queries: Queries, horizon: Horizon, context: AsOfContext) -> QueryReads:
        """Add the reader-specific reads to `context`, for `queries` that are rounded, located and planned."""

    @abstractmethod
    def group_memory_events(self) -> Mapping[str, Sequences]:
        """Compute `sequences`."""

    @abstractmethod
    def get_previous_actor_rows(self) -> Int64Array:
        """Return the row that precedes each event in its actor's run, or `NULL_INDEX`."""

    @abstractmethod
    def find_hop_edges(self, origin_rows: Int64Array, node: Int64Array) -> Int64Array:
        """Return the reach edge from the event in each of `origin_rows` to `node`, or `NULL_INDEX`."""

    def find_live_actors(self, now: int) -> tuple[Int32Array, Int64Array]:
        """Return the last event row and the state position of each actor that is in memory at tick `now`."""
        return np.zeros(0, np.int32), np.zeros(0, np.int64)

    def find_recent_visits(self) -> Int32Array:
        """Return the rows of the visits that each location remembers after all events, oldest first."""
        return np.zeros(0, np.int32)
