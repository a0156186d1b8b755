"""The `LabelFeedback` protocol: which forecasts adapt a model's intervals, and which events give their labels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import ClassVar, NamedTuple, override

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    FloatArray,
    Int64Array,
    IntArray,
    find_sorted,
    take_with_default,
)
from tinymesh.fold.index.asof_join import Sequences
from tinymesh.fold.index.columns import Clock, Events, Queries
from tinymesh.fold.index.routes import Routes
from tinymesh.fold.records import Id
from tinymesh.fold.targets.asof_context import AsOfIndex


class FeedbackLabels(NamedTuple):
    """The `labels` of the queries one tick after the events `origin_rows`, known at the ascending `label_rows`."""

    origin_rows: Int64Array
    label_rows: Int64Array
    labels: FloatArray

    def select_rows(self, rows: BoolArray | slice) -> FeedbackLabels:
        """Return `rows` of each column."""
        return FeedbackLabels(self.origin_rows[rows], self.label_rows[rows], self.labels[rows])


class FeedbackTiming(NamedTuple):
    """A model's limits: `max_age` and `time_resolution` in ticks, and `max_gap` in seconds."""

    max_age: int
    max_gap: float
    time_resolution: int
    ticks_per_second: int


class ConditionColumn(IntEnum):
    """The integers that determine whether an actor's next event labels a forecast, and the label's value."""

    INGESTION_TIME = 0
    """The ingestion time of the event that the forecast follows."""
    START_TIME = 1
    """The tick from which the label is measured."""
    NODE = 2
    """The node at which the next event must be, or `NULL_INDEX` for any node."""


class LabelFeedback(ABC):
    """Pairs the default query after each event of a subject with the subject's next event.

    `name` is stored in models. A stream keeps `condition_count` integers with each forecast that awaits its label.
    """

    __slots__ = ()
    name: ClassVar[str]
    condition_count: ClassVar[int]

    @abstractmethod
    def find_labels(self, index: AsOfIndex) -> FeedbackLabels:
        """Return the labels among the events of `index`."""

    @abstractmethod
    def find_open_rows(self, index: AsOfIndex) -> IntArray:
        """Return the rows of `index`, which has one episode, whose queries a later event can label."""

    @abstractmethod
    def create_queries(self, events: Events, rows: IntArray, clock: Clock) -> Queries:
        """Return the query one tick after each of `rows` of `events`, which have the model's codes."""

    @abstractmethod
    def describe_open_rows(self, events: Events, rows: IntArray) -> tuple[Sequence[Id], Int64Array]:
        """Return the id of the subject of each of `rows`, and its conditions: `[rows, condition_count]`."""


@frozen
class NodeFeedback(LabelFeedback):
    """The label is the measurement of a node's next event, if that ends a valid gap."""

    name: ClassVar[str] = "node"
    condition_count: ClassVar[int] = 0

    @override
    def find_labels(self, index: AsOfIndex) -> FeedbackLabels:
        gaps = index.compute_gaps()
        is_label = index.measurement.mark_valid_gaps(index.events, gaps, index.ticks_per_second)
        rows = np.flatnonzero(is_label & ~np.isnan(index.measurements[:-1]))
        return FeedbackLabels(gaps.previous[rows], rows, index.measurements[rows])

    @override
    def find_open_rows(self, index: AsOfIndex) -> IntArray:
        return index.node_sequences.rows[index.node_sequences.get_last_positions()]

    @override
    def create_queries(self, events: Events, rows: IntArray, clock: Clock) -> Queries:
        return Queries.from_events(events, rows, clock)

    @override
    def describe_open_rows(self, events: Events, rows: IntArray) -> tuple[Sequence[Id], Int64Array]:
        return [events.names.nodes[code] for code in events.node[rows]], np.zeros((len(rows), 0), np.int64)


@frozen(eq=False)
class ActorFeedback(LabelFeedback):
    """The label is the seconds between an actor's consecutive unmasked events, if they are ingested apart."""

    timing: FeedbackTiming
    name: ClassVar[str] = "actor"
    condition_count: ClassVar[int] = len(ConditionColumn)

    def find_query_nodes(self, node: Int64Array, category: Int64Array) -> Int64Array:
        """Return the node of the query after each event at `node` with `category`."""
        return node

    def create_conditions(self, time: Int64Array, event_time: Int64Array, query_node: Int64Array) -> Int64Array:
        """Return `[queries, len(ConditionColumn)]` for the queries after events that are ingested at `time`."""
        return np.stack([time, event_time, np.full(len(time), NULL_INDEX)], 1)

    def measure_labels(
        self, conditions: Int64Array, time: Int64Array, event_time: Int64Array, node: Int64Array
    ) -> FloatArray:
        """Return the label that each actor's next event, ingested at `time`, gives under `conditions`, or NaN."""
        previous_time, start_time, required_node = conditions.T
        seconds = (event_time - start_time) / self.timing.ticks_per_second
        is_label = (time > previous_time) & (time - previous_time <= self.timing.max_age)
        is_label &= (seconds >= 0) & (seconds <= self.timing.max_gap)
        is_label &= (required_node == NULL_INDEX) | (required_node == node)
        labels: FloatArray = np.where(is_label, seconds, np.nan)
        return labels

    @override
    def find_labels(self, index: AsOfIndex) -> FeedbackLabels:
        events = index.events
        previous_rows = group_unmasked_events(events).get_previous_rows(len(events))
        rows = np.flatnonzero(previous_rows != NULL_INDEX)
        conditions = self._create_row_conditions(events, previous_rows[rows])
        labels = self.measure_labels(conditions, events.time[rows], events.event_time[rows], events.node[rows])
        return FeedbackLabels(previous_rows[rows], rows, labels).select_rows(~np.isnan(labels))

    @override
    def find_open_rows(self, index: AsOfIndex) -> IntArray:
        sequences = group_unmasked_events(index.events)
        rows: IntArray = sequences.rows[sequences.get_last_positions()]
        ages = index.events.time[-1] - index.events.time[rows]
        return rows[np.flatnonzero(ages <= self.timing.max_age)]

    @override
    def create_queries(self, events: Events, rows: IntArray, clock: Clock) -> Queries:
        node = self.find_query_nodes(events.node[rows], events.category[rows])
        return evolve(Queries.from_events(events, rows, clock), node=node, actor=events.actor[rows])

    @override
    def describe_open_rows(self, events: Events, rows: IntArray) -> tuple[Sequence[Id], Int64Array]:
        return [events.names.actors[code] for code in events.actor[rows]], self._create_row_conditions(events, rows)

    def _create_row_conditions(self, events: Events, rows: IntArray) -> Int64Array:
        query_node = self.find_query_nodes(events.node[rows], events.category[rows])
        return self.create_conditions(events.time[rows], events.event_time[rows], query_node)


@frozen(eq=False)
class ArrivalFeedback(ActorFeedback):
    """The label is the seconds from the cutoff to an actor's next arrival, if that is at its next stop on `routes`."""

    routes: Routes

    @cached_property
    def _next_stops(self) -> Int64Array:
        """The next stop from each of `routes.locations`. Finding them sorts all legs, so they are cached."""
        return self.routes.find_next_stop(self.routes.locations)

    @override
    def find_query_nodes(self, node: Int64Array, category: Int64Array) -> Int64Array:
        """Return each location's next stop, or `node` if the routes have none."""
        location_indices = find_sorted(self.routes.locations, self.routes.encode_location(node, category))
        next_stop = take_with_default(self._next_stops, location_indices, NULL_INDEX)
        return np.where(next_stop == NULL_INDEX, node, next_stop)

    @override
    def create_conditions(self, time: Int64Array, event_time: Int64Array, query_node: Int64Array) -> Int64Array:
        resolution = self.timing.time_resolution
        return np.stack([time, (time // resolution + 1) * resolution, query_node], 1)


def group_unmasked_events(events: Events) -> Sequences:
    """Return the sequence of each actor's unmasked `events` in each episode."""
    return Sequences.from_events(events, events.actor, (events.actor != NULL_INDEX) & ~events.masked)
