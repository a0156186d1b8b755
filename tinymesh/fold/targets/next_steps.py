"""Targets about an actor's next event: its node, and the gap until it."""

from typing import ClassVar, Self, override

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.baselines.forecast import BaselineForecast
from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    FloatArray,
    Int64Array,
    get_run_bounds,
    mark_duplicates,
    mark_run_starts,
    take_rows,
    take_with_default,
)
from tinymesh.fold.common.forecast_status import OK, UNKNOWN_ACTOR
from tinymesh.fold.distributions.categorical import Categorical
from tinymesh.fold.distributions.distribution import Distribution
from tinymesh.fold.distributions.quantiles import ActorGapQuantiles
from tinymesh.fold.distributions.survival import CensoredDuration, CompetingRisks
from tinymesh.fold.evaluation.metrics import SelectionCriteria
from tinymesh.fold.index.actor_history import ActorFeatures, SummaryLookup
from tinymesh.fold.index.columns import Events, LastObservation, Names, Queries
from tinymesh.fold.index.event_deltas import find_actor_transitions, find_next_event, sort_by_event_time
from tinymesh.fold.targets.actor_targets import ActorTarget, compute_interquartile_statistics
from tinymesh.fold.targets.baselines import BaselineContext, Baselines
from tinymesh.fold.targets.class_codes import recode_classes
from tinymesh.fold.targets.label_definition import DropCounts, EventQueries, Timeline, select_known_from
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.fold.targets.subjects import ActorSubject, Subject

MAX_SUCCESSOR_NODES = 64
"""Recent successors are counted only in logs with at most this many nodes."""
PSEUDO_COUNT = 0.25
SHORT_HISTORY_LENGTH = 16


def mark_actor_events(events: Events) -> BoolArray:
    """Return a mask of the `events` that have an actor and are not masked."""
    has_actor: BoolArray = events.actor != NULL_INDEX
    return has_actor & ~events.masked


def query_after_actors(
    timeline: Timeline, origin_rows: Int64Array, known_at: Int64Array, label_rows: Int64Array
) -> EventQueries:
    """Return a query about the actor of each of `origin_rows` one tick after `known_at`, which `label_rows` answer."""
    events = timeline.events
    queries = Queries.from_columns(
        known_at + 1,
        events.node[origin_rows],
        episode=take_rows(events.episode, origin_rows),
        actor=events.actor[origin_rows],
        local=timeline.clock(known_at + 1),
    )
    return EventQueries(queries, label_rows, origin=events.event_time[origin_rows])


@frozen
class NextStep(ActorTarget):
    """The base of these targets. Transitions are keyed by their origin, if its code is below `nodes`."""

    nodes: int = 0

    @property
    @override
    def subject(self) -> Subject:
        return ActorSubject(self)

    @override
    def create_queries(self, timeline: Timeline, known_from: int) -> tuple[EventQueries, DropCounts]:
        """Query one tick after each time at which an actor has events, if its next event is not tied."""
        events = timeline.events
        rows, is_start = sort_by_event_time(events, events.actor, mark_actor_events(events))
        event_time = events.event_time[rows]
        sequence = np.cumsum(is_start)
        positions = np.flatnonzero(~is_start & ~mark_duplicates(sequence, event_time))
        group_starts, _ = get_run_bounds(mark_run_starts(sequence, event_time))
        previous_known_at = np.maximum.reduceat(events.time[rows], group_starts)[
            group_starts.searchsorted(positions) - 1
        ]
        gap_seconds = (event_time[positions] - event_time[positions - 1]) / timeline.ticks_per_second
        keep_mask = (gap_seconds <= self.max_gap) & (events.time[rows[positions]] > previous_known_at)
        positions = positions[keep_mask]
        queries = query_after_actors(timeline, rows[positions - 1], previous_known_at[keep_mask], rows[positions])
        return select_known_from(events, queries, known_from)

    @override
    def create_open_queries(self, timeline: Timeline) -> EventQueries:
        """Query once all of each actor's events are known."""
        events = timeline.events
        rows, is_start = sort_by_event_time(events, events.actor, mark_actor_events(events))
        starts, lengths = get_run_bounds(is_start)
        known_at = np.maximum.reduceat(events.time[rows], starts)
        return query_after_actors(timeline, rows[starts + lengths - 1], known_at, np.full(len(starts), NULL_INDEX))

    @override
    def find_label_rows(self, events: Events, queries: Queries) -> Int64Array:
        return find_next_event(events, events.actor, mark_actor_events(events), queries, queries.actor)

    @override
    def estimate_time_scale(self, timeline: Timeline, labels: FloatArray) -> float:
        """Return the mean duration of an actor's transition."""
        time = timeline.events.time
        origin_rows, destination_rows = find_actor_transitions(timeline.events)
        return float((time[destination_rows] - time[origin_rows]).mean()) / timeline.ticks_per_second or 1.0

    @override
    def compute_plan(
        self,
        timetable: Timetable,
        now: FloatArray,
        node: Int64Array,
        actor: Int64Array,
        observation: LastObservation | None,
    ) -> FloatArray:
        """Return the scheduled gap from the actor's last node to its next, and the wait for that event."""
        assert observation is not None
        last_time = timetable.find_nearest_time(actor, observation.node, now - observation.age)
        _, next_time = timetable.times_by_actor.find_adjacent(actor, np.nextafter(last_time, np.inf))
        return np.stack([next_time - last_time, next_time - now], 1)

    @override
    def compute_actor_features(
        self, queries: Queries, observation: LastObservation, lookup: SummaryLookup, ticks_per_second: int
    ) -> ActorFeatures:
        """Look up the summary at each actor's last node."""
        keys = np.where(observation.node < self.nodes, observation.node, NULL_INDEX)
        summaries = lookup(keys, np.arange(len(queries)))
        status = np.where(observation.node == NULL_INDEX, UNKNOWN_ACTOR, OK)
        no_anchor = np.full(len(queries), np.nan)
        return ActorFeatures(
            observation.age, observation.event_count, observation.elapsed, status, summaries, no_anchor
        )


@frozen
class NextNode(NextStep):
    """The node of an actor's next event, among the classes `labels`. Each transition records its destination."""

    labels: tuple[str, ...] = ()
    name: ClassVar[str] = "node"
    selection_criteria: ClassVar[SelectionCriteria] = SelectionCriteria(("log_loss",), incumbent=None)
    provides: ClassVar[frozenset[str]] = frozenset({"successors"})
    censored_criteria: ClassVar[SelectionCriteria | None] = SelectionCriteria(("censored_log_loss",), incumbent=None)
    history_length: ClassVar[int] = 256

    @override
    def create_censored_distribution(self, grid: float) -> Distribution:
        return CompetingRisks(grid, Categorical(self.labels))

    @property
    @override
    def distribution(self) -> Distribution:
        return Categorical(self.labels)

    @override
    def compute_labels(self, events: Events, queries: Queries, rows: Int64Array, ticks_per_second: int) -> FloatArray:
        return take_with_default(events.node.astype(np.float64), rows, np.nan)

    @override
    def get_class_names(self, names: Names) -> tuple[str, ...]:
        return tuple(map(str, names.nodes))

    @override
    def fit_training_split(
        self, timeline: Timeline, labeled: LabeledQueries, is_train: BoolArray, vocabulary: Names
    ) -> tuple[Self, LabeledQueries]:
        """Make each node of `vocabulary` a class."""
        classes = self.get_class_names(vocabulary)
        keyed_node_count = len(classes) if len(classes) <= MAX_SUCCESSOR_NODES else 0
        return evolve(self, labels=classes, nodes=keyed_node_count), recode_classes(labeled, classes)

    @override
    def compute_baselines(self, context: BaselineContext) -> Baselines:
        forecasts = context.create_frequency_baselines(len(self.labels))
        if self.nodes:
            forecasts["recent"] = BaselineForecast.from_array(context.get_actor_features().summaries[:, : self.nodes])
        return Baselines(forecasts, context.anchor_forecast)

    @override
    def encode_transitions(
        self, origin: Int64Array, node: Int64Array, seconds: FloatArray
    ) -> tuple[Int64Array, FloatArray]:
        is_recorded = (origin < self.nodes) & (node < self.nodes) & (seconds > 0)
        return np.where(is_recorded, origin, NULL_INDEX), node.astype(np.float64)

    @override
    def summarize_history(self, history: FloatArray) -> FloatArray:
        """Return each node's smoothed share of the full history, then its share of the latest, shrunk toward that."""
        width = self.nodes + 1
        codes = np.where(np.isnan(history), self.nodes, history).astype(np.int32)
        cells = codes + width * np.arange(len(history))[:, None]
        counts, latest_counts = (
            np.bincount(window.ravel(), minlength=width * len(history)).reshape(-1, width)[:, :-1]
            for window in (cells, cells[:, :SHORT_HISTORY_LENGTH])
        )
        shares = (counts + PSEUDO_COUNT) / (counts + PSEUDO_COUNT).sum(1, keepdims=True)
        prior_weight = SHORT_HISTORY_LENGTH / 4
        latest_shares = (latest_counts + prior_weight * shares) / (latest_counts.sum(1, keepdims=True) + prior_weight)
        return np.hstack([shares, latest_shares])


@frozen
class ActorGap(NextStep):
    """The seconds between an actor's last event and its next. Each transition records its duration."""

    name: ClassVar[str] = "actor-gap"
    unit: ClassVar[str] = "s"
    provides: ClassVar[frozenset[str]] = frozenset({"dwell_times", "actor_plan"})
    history_length: ClassVar[int] = 32

    @override
    def create_censored_distribution(self, grid: float) -> Distribution:
        return CensoredDuration(grid, ActorGapQuantiles())

    @property
    @override
    def distribution(self) -> Distribution:
        return ActorGapQuantiles()

    @override
    def compute_labels(self, events: Events, queries: Queries, rows: Int64Array, ticks_per_second: int) -> FloatArray:
        sorted_rows, is_start = sort_by_event_time(events, events.actor, mark_actor_events(events))
        ticks = np.diff(events.event_time[sorted_rows], prepend=0)
        gap_seconds: FloatArray = np.full(len(events), np.nan)
        gap_seconds[sorted_rows] = np.where(is_start, np.nan, ticks / ticks_per_second)
        return take_with_default(gap_seconds, rows, np.nan)

    @override
    def fit_training_split(
        self, timeline: Timeline, labeled: LabeledQueries, is_train: BoolArray, vocabulary: Names
    ) -> tuple[Self, LabeledQueries]:
        return evolve(self, nodes=len(vocabulary.nodes)), labeled

    @override
    def compute_baselines(self, context: BaselineContext) -> Baselines:
        recent = context.fill_with_seasonal(context.get_actor_features().summaries[:, 0])
        forecasts = {"recent": recent, **context.create_anchor_baselines()}
        return Baselines(forecasts, context.anchor_forecast, context.unavailable)

    @override
    def encode_transitions(
        self, origin: Int64Array, node: Int64Array, seconds: FloatArray
    ) -> tuple[Int64Array, FloatArray]:
        is_recorded = (origin < self.nodes) & (seconds > 0) & (seconds <= self.max_gap)
        return np.where(is_recorded, origin, NULL_INDEX), seconds

    @override
    def summarize_history(self, history: FloatArray) -> FloatArray:
        """Return the interquartile mean and range."""
        return np.stack(compute_interquartile_statistics(history)[1:], 1)
