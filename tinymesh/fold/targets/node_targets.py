"""Targets at a node: its next gap or value, and the durations, counts and classes that users label."""

from typing import ClassVar, Self, override

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.baselines.anchor import Anchor, AnchorSamples, find_first_cutoffs
from tinymesh.fold.baselines.time_of_day import TimeOfDayNeighbors
from tinymesh.fold.baselines.timetable import Timetable, compute_gap_and_wait
from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    FloatArray,
    Int64Array,
    argsort_stable,
    mark_duplicates,
    take_with_default,
)
from tinymesh.fold.config import presets
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.distributions.categorical import Categorical
from tinymesh.fold.distributions.distribution import Distribution
from tinymesh.fold.distributions.mean import ConditionalMean
from tinymesh.fold.distributions.negative_binomial import NegativeBinomial
from tinymesh.fold.distributions.quantiles import DurationQuantiles, GapQuantiles, RealQuantiles
from tinymesh.fold.distributions.survival import CensoredDuration
from tinymesh.fold.evaluation.metrics import SelectionCriteria
from tinymesh.fold.index.asof_join import Sequences
from tinymesh.fold.index.columns import Events, LastObservation, Names, Queries, compute_sort_key
from tinymesh.fold.index.event_deltas import Gaps, find_next_event, sort_by_event_time
from tinymesh.fold.targets.baselines import BaselineContext, Baselines
from tinymesh.fold.targets.class_codes import recode_classes
from tinymesh.fold.targets.label_definition import DropCounts, EventQueries, LabelDefinition, Timeline
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.fold.targets.measurements import GapMeasurement, Measurement
from tinymesh.fold.targets.subjects import NodeSubject, Subject

CONTINUOUS_GRID_RATIO = 1e-4
DROP_REASONS = (
    "boundary_only",
    "simultaneous",
    "above_max_gap",
    "known_before_cutoff",
    "same_time_as_previous",
    "masked",
    "no_value",
)
"""Why an event gives no label, in order of precedence."""


@frozen
class NodeTarget(LabelDefinition):
    """The base of targets at a node. By default the label is the measurement of the node's next event."""

    provides: ClassVar[frozenset[str]] = frozenset({"seasonal_labels"})
    actor_preset: ClassVar = staticmethod(presets.apply_node_preset)

    @property
    @override
    def subject(self) -> Subject:
        return NodeSubject()

    @override
    def create_queries(self, timeline: Timeline, known_from: int) -> tuple[EventQueries, DropCounts]:
        """Query one tick after each event, about the next event at its node."""
        events = timeline.events
        previous_rows, rows, reason = self._pair_events(events, timeline.ticks_per_second)
        is_selected = events.time[rows] >= known_from
        counts = np.bincount(reason[is_selected], minlength=len(DROP_REASONS)).tolist()
        keep_mask = is_selected & (reason == len(DROP_REASONS))
        queries = query_after_events(timeline, previous_rows[keep_mask], rows[keep_mask])
        return queries, dict(zip(DROP_REASONS, counts, strict=False))

    @override
    def find_label_rows(self, events: Events, queries: Queries) -> Int64Array:
        return find_next_event(events, events.node, ~events.masked, queries, queries.node)

    @override
    def compute_labels(self, events: Events, queries: Queries, rows: Int64Array, ticks_per_second: int) -> FloatArray:
        sorted_events, order, gaps = compute_event_time_gaps(events)
        measurements = np.empty(len(events))
        measurements[order] = self.measurement.measure_events(sorted_events, gaps, ticks_per_second)
        return take_with_default(measurements, rows, np.nan)

    @override
    def choose_settings(self, timeline: Timeline, has_actor: BoolArray) -> Settings:
        """Choose the presets. One candidate suffices if every query names its actor."""
        settings = presets.choose_settings(
            timeline.events,
            timeline.ticks_per_second,
            self.max_gap,
            self.actor_preset,
            has_named_actors=bool(has_actor.any()),
        )
        return evolve(settings, candidates=1) if has_actor.all() else settings

    @override
    def fit_time_of_day(self, timeline: Timeline, labeled: LabeledQueries) -> TimeOfDayNeighbors:
        cutoff = labeled.queries.cutoff
        first_cutoff = find_first_cutoffs(labeled.queries, labeled.label_time)
        open_ticks = np.stack([cutoff - first_cutoff, labeled.label_time - cutoff], 1)
        return TimeOfDayNeighbors.from_labels(labeled.queries, labeled.labels, open_ticks / timeline.ticks_per_second)

    @override
    def compute_plan(
        self,
        timetable: Timetable,
        now: FloatArray,
        node: Int64Array,
        actor: Int64Array,
        observation: LastObservation | None,
    ) -> FloatArray:
        """Return no planned label, and the wait for the node's next scheduled event."""
        _, next_time = timetable.times_by_node.find_adjacent(node, now)
        return np.stack([np.full(len(now), np.nan), next_time - now], 1)

    @override
    def compute_baselines(self, context: BaselineContext) -> Baselines:
        forecasts = {"persistence": context.wrap_forecast(context.persistence), **context.create_anchor_baselines()}
        return Baselines(forecasts, context.anchor_forecast, context.unavailable)

    def _pair_events(self, events: Events, ticks_per_second: int) -> tuple[Int64Array, Int64Array, Int64Array]:
        """Return, in event time order, each event's predecessor row, its row, and its index into `DROP_REASONS`."""
        sorted_events, rows, gaps = compute_event_time_gaps(events)
        previous_rows = rows[gaps.previous]
        is_later = gaps.ticks > 0
        is_untied = is_later & ~gaps.tied & ~gaps.after_tie
        conditions = [
            gaps.previous == NULL_INDEX,
            is_later & ~is_untied,
            is_untied & (gaps.ticks / ticks_per_second > self.max_gap),
            is_untied & ~sorted_events.masked & (events.time[rows] <= events.time[previous_rows]),
            ~is_later,
            sorted_events.masked,
            np.isnan(self.measurement.measure_events(sorted_events, gaps, ticks_per_second)),
        ]
        return previous_rows, rows, np.select(conditions, range(len(DROP_REASONS)), len(DROP_REASONS))


def query_after_events(timeline: Timeline, origin_rows: Int64Array, label_rows: Int64Array) -> EventQueries:
    """Return a query one tick after each of `origin_rows`, which the event in `label_rows` answers."""
    queries = Queries.from_events(timeline.events, origin_rows, timeline.clock)
    return EventQueries(queries, label_rows, origin=timeline.events.event_time[origin_rows])


def compute_event_time_gaps(events: Events) -> tuple[Events, Int64Array, Gaps]:
    """Return `events` sorted by event time instead of ingestion time, their original rows, and their gaps."""
    order = np.arange(len(events))
    if events.delay.any():
        events = evolve(events, time=events.event_time, delay=np.zeros_like(events.delay))
        order = argsort_stable(compute_sort_key(events.episode, events.time, events.node))
        events = events[order]
    return events, order, Gaps.from_events(events, Sequences.from_events(events, events.node))


@frozen
class Gap(NodeTarget):
    """The seconds between a node's last event and its next."""

    name: ClassVar[str] = "gap"
    unit: ClassVar[str] = "s"
    censored_criteria: ClassVar[SelectionCriteria | None] = SelectionCriteria(("censored_mae",))

    @override
    def create_censored_distribution(self, grid: float) -> Distribution:
        return CensoredDuration(grid, GapQuantiles())

    @override
    def create_open_queries(self, timeline: Timeline) -> EventQueries:
        """Query after each node's last event, unless that is tied."""
        events = timeline.events
        rows, is_start = sort_by_event_time(events, events.node, np.ones(len(events), bool))
        is_tied = mark_duplicates(np.cumsum(is_start), events.event_time[rows])
        last_rows = rows[np.roll(is_start, -1) & ~is_tied]
        return query_after_events(timeline, last_rows, np.full(len(last_rows), NULL_INDEX))

    @property
    @override
    def distribution(self) -> Distribution:
        return GapQuantiles()

    @property
    @override
    def measurement(self) -> Measurement:
        return GapMeasurement(self.max_gap)

    @override
    def estimate_time_scale(self, timeline: Timeline, labels: FloatArray) -> float:
        return float(np.median(labels))

    @override
    def compute_plan(
        self,
        timetable: Timetable,
        now: FloatArray,
        node: Int64Array,
        actor: Int64Array,
        observation: LastObservation | None,
    ) -> FloatArray:
        """Return the scheduled gap that ends at the node's next scheduled event, and the wait for that event."""
        return compute_gap_and_wait(timetable.times_by_node, node, now)

    @override
    def estimate_from_candidate(self, remaining: FloatArray, elapsed: FloatArray) -> FloatArray:
        return remaining + elapsed

    @override
    def resample_queries(self, timeline: Timeline, count: int) -> EventQueries:
        return self.create_queries(timeline, int(timeline.events.time.min(initial=0)))[0]


@frozen
class Value(NodeTarget):
    """A number of either sign. The anchor may blend in the node's last value."""

    name: ClassVar[str] = "value"

    @property
    @override
    def distribution(self) -> Distribution:
        return RealQuantiles()

    @override
    def fit_anchor(self, train: AnchorSamples, validation: AnchorSamples, vocabulary: Names) -> Anchor:
        return Anchor.fit_samples(train, validation, vocabulary, fit_persistence=True)


@frozen
class Mean(Value):
    """A number of either sign. The prediction is its mean."""

    name: ClassVar[str] = "mean"
    selection_criteria: ClassVar[SelectionCriteria] = SelectionCriteria(("rmse",))

    @property
    @override
    def distribution(self) -> Distribution:
        return ConditionalMean()


@frozen
class Duration(NodeTarget):
    """A non-negative duration in the unit of the user's labels."""

    name: ClassVar[str] = "duration"
    censored_criteria: ClassVar[SelectionCriteria | None] = SelectionCriteria(("censored_mae",))

    @override
    def create_censored_distribution(self, grid: float) -> Distribution:
        return CensoredDuration(grid, DurationQuantiles())

    @override
    def infer_grid(self, timeline: Timeline, durations: FloatArray) -> float:
        """Return the greatest common divisor of integer `durations`, and otherwise a small fraction of their mean."""
        resolved = durations[~np.isnan(durations)]
        if (resolved % 1).any():
            return float(resolved.mean()) * CONTINUOUS_GRID_RATIO
        return float(np.gcd.reduce(resolved.astype(np.int64))) or 1.0

    @property
    @override
    def distribution(self) -> Distribution:
        return DurationQuantiles()


@frozen
class Count(NodeTarget):
    """A non-negative integer. The prediction is its mean."""

    name: ClassVar[str] = "count"
    selection_criteria: ClassVar[SelectionCriteria] = SelectionCriteria(("rmse", "mae"), incumbent=None)

    @property
    @override
    def distribution(self) -> Distribution:
        return NegativeBinomial()


@frozen
class Class(NodeTarget):
    """A class that the user labels. `labels` are the classes of the training split."""

    labels: tuple[str, ...] = ()
    name: ClassVar[str] = "class"
    selection_criteria: ClassVar[SelectionCriteria] = SelectionCriteria(("log_loss",))
    provides: ClassVar[frozenset[str]] = frozenset()

    @property
    @override
    def distribution(self) -> Distribution:
        return Categorical(self.labels)

    @override
    def fit_training_split(
        self, timeline: Timeline, labeled: LabeledQueries, is_train: BoolArray, vocabulary: Names
    ) -> tuple[Self, LabeledQueries]:
        classes = tuple(sorted(labeled.classes[int(code)] for code in np.unique(labeled.labels[is_train])))
        return evolve(self, labels=classes), recode_classes(labeled, classes)

    @override
    def fit_time_of_day(self, timeline: Timeline, labeled: LabeledQueries) -> TimeOfDayNeighbors:
        return TimeOfDayNeighbors.from_days(labeled.queries.local)

    @override
    def compute_baselines(self, context: BaselineContext) -> Baselines:
        return Baselines(context.create_frequency_baselines(len(self.labels)), context.anchor_forecast)
