"""The `LabelDefinition` protocol: a target's queries, labels and baselines."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np
from attrs import Factory, evolve, field, frozen

from tinymesh.fold.baselines.anchor import Anchor, AnchorSamples
from tinymesh.fold.baselines.time_of_day import TimeOfDayNeighbors
from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.array_ops import BoolArray, FloatArray, Int64Array, mark_run_starts
from tinymesh.fold.common.time_units import HOUR
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.distributions.distribution import Distribution
from tinymesh.fold.evaluation.metrics import SelectionCriteria, Slicing
from tinymesh.fold.index.asof_join import Sequences
from tinymesh.fold.index.columns import Clock, Events, LastObservation, Names, Queries, compute_sort_key
from tinymesh.fold.index.event_deltas import Gaps
from tinymesh.fold.targets.baselines import BaselineContext, Baselines
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.fold.targets.measurements import Measurement, ValueMeasurement
from tinymesh.fold.targets.subjects import Subject


@frozen(eq=False)
class Timeline:
    """`events` with their clock. Every time is a multiple of `time_resolution` ticks.

    Outcomes that are still open at tick `end_time` are censored there. If it is None, they are dropped.
    """

    events: Events
    clock: Clock
    ticks_per_second: int
    time_resolution: int = 1
    end_time: int | None = None

    def get_end_times(self, episode: Int64Array) -> Int64Array:
        """Return the first unobserved tick of each `episode`: `end_time`, or with episodes the tick after its last."""
        assert self.end_time is not None
        events = self.events
        if events.names.episodes == (None,) and not events.episode[-1:].any():
            return np.full(len(episode), self.end_time)
        return events.time[np.searchsorted(events.episode, episode, "right") - 1] + 1

    def infer_grid(self) -> float:
        """Return the largest step in seconds that separates all event times, in UTC or on the local clock."""
        time = self.events.event_time
        grid = max(int(np.gcd.reduce(time - time[0])), 1) / self.ticks_per_second
        if grid < HOUR:
            return grid
        local = self.clock(time)
        return max(grid, float(np.gcd.reduce(local - local[0])))


@frozen(eq=False)
class EventQueries:
    """`queries` that events answer, with the row of the event that gives each label, or `NULL_INDEX` if it is open.

    A duration counts from the tick `origin`, which by default is the cutoff.
    """

    queries: Queries
    label_rows: Int64Array
    slicings: Mapping[str, Slicing] = field(factory=frozendict)
    origin: Int64Array = field(default=Factory(lambda self: self.queries.cutoff, takes_self=True), kw_only=True)

    def __getitem__(self, rows: Int64Array) -> EventQueries:
        slicings = {name: evolve(slicing, codes=slicing.codes[rows]) for name, slicing in self.slicings.items()}
        return EventQueries(self.queries[rows], self.label_rows[rows], slicings, origin=self.origin[rows])


type DropCounts = dict[str, int]
"""The number of events that give no label, by reason."""


@frozen
class LabelDefinition(ABC):
    """What is forecast. Spans above `max_gap` seconds give no label.

    `name` is stored in models. `provides` lists the feature requirements that the definition meets. A larger training
    split is subsampled to `max_training_rows`. `censored_criteria` replace `selection_criteria` if labels are
    censored, and are None if they never are.
    """

    max_gap: float = float("inf")
    name: ClassVar[str]
    unit: ClassVar[str] = ""
    selection_criteria: ClassVar[SelectionCriteria] = SelectionCriteria()
    censored_criteria: ClassVar[SelectionCriteria | None] = None
    provides: ClassVar[frozenset[str]] = frozenset()
    max_training_rows: ClassVar[int] = 2_000_000

    @property
    @abstractmethod
    def subject(self) -> Subject:
        """What each query is about."""

    @property
    @abstractmethod
    def distribution(self) -> Distribution:
        """The predictive distribution of labels that are not censored, which a custom loss also trains."""

    def create_censored_distribution(self, grid: float) -> Distribution:
        """Return the distribution of labels that can be censored, and whose events are multiples of `grid` apart."""
        return self.distribution

    @property
    def measurement(self) -> Measurement:
        """What each event contributes to its node's history."""
        return ValueMeasurement(self.max_gap)

    # Queries and labels

    @abstractmethod
    def create_queries(self, timeline: Timeline, known_from: int) -> tuple[EventQueries, DropCounts]:
        """Return the queries that a study scores, for the labels that become known at tick `known_from` or later."""

    def create_open_queries(self, timeline: Timeline) -> EventQueries | None:
        """Return the queries whose outcome is open at the end of `timeline`, or None if labels are not durations."""
        return None

    @abstractmethod
    def find_label_rows(self, events: Events, queries: Queries) -> Int64Array:
        """Return the row of `events` that answers each of any `queries`, or `NULL_INDEX`."""

    @abstractmethod
    def compute_labels(self, events: Events, queries: Queries, rows: Int64Array, ticks_per_second: int) -> FloatArray:
        """Return the label of each of `queries` from its event in `rows`; NaN if that gives none."""

    def get_class_names(self, names: Names) -> tuple[str, ...]:
        """Return the classes that labels index for events with `names`; empty for numbers."""
        return ()

    def sample_training_queries(self, timeline: Timeline, labeled_count: int) -> EventQueries | None:
        """Return training queries to add to `labeled_count` scored ones, if models are queried at other cutoffs too."""
        return None

    def resample_queries(self, timeline: Timeline, count: int) -> EventQueries | None:
        """Return about `count` queries on a `timeline` with actors removed, if removing actors changes the labels."""
        return None

    # Fitting

    def fit_training_split(
        self, timeline: Timeline, labeled: LabeledQueries, is_train: BoolArray, vocabulary: Names
    ) -> tuple[Self, LabeledQueries]:
        """Return this definition fitted to the training `timeline`, and `labeled` in its class codes."""
        return self, labeled

    @abstractmethod
    def choose_settings(self, timeline: Timeline, has_actor: BoolArray) -> Settings:
        """Return the default settings for the training `timeline`. `has_actor` marks queries that name an actor."""

    def estimate_time_scale(self, timeline: Timeline, labels: FloatArray) -> float:
        """Return a typical gap in seconds, from the training `timeline` and `labels`."""
        events = timeline.events
        ticks = Gaps.from_events(events, Sequences.from_events(events, events.node)).ticks
        return float(np.median(ticks[ticks > 0])) / timeline.ticks_per_second if (ticks > 0).any() else 1.0

    def infer_grid(self, timeline: Timeline, durations: FloatArray) -> float:
        """Return the step between possible `durations`, from those of training and the training `timeline`."""
        return timeline.infer_grid()

    def fit_time_of_day(self, timeline: Timeline, labeled: LabeledQueries) -> TimeOfDayNeighbors:
        """Index the training labels by time of day. By default only the training days are retained."""
        return TimeOfDayNeighbors.from_days(labeled.queries.local)

    # Baselines

    @abstractmethod
    def compute_plan(
        self,
        timetable: Timetable,
        now: FloatArray,
        node: Int64Array,
        actor: Int64Array,
        observation: LastObservation | None,
    ) -> FloatArray:
        """Return `[queries, 2]`: the `timetable`'s label and its wait at `now` seconds. `actor` has its codes."""

    def fit_anchor(self, train: AnchorSamples, validation: AnchorSamples, vocabulary: Names) -> Anchor:
        """Fit the anchor to `train`, and choose its hyperparameters on `validation`."""
        return Anchor.fit_samples(train, validation, vocabulary)

    @abstractmethod
    def compute_baselines(self, context: BaselineContext) -> Baselines:
        """Return the forecasts that need no training."""

    def estimate_from_candidate(self, remaining: FloatArray, elapsed: FloatArray) -> FloatArray | None:
        """Return the label if an actor arrives in `remaining` seconds, `elapsed` after the last; None if unrelated."""
        return None


def select_known_from(events: Events, queries: EventQueries, known_from: int) -> tuple[EventQueries, DropCounts]:
    """Keep the `queries` whose labels are known from tick `known_from`, and count the `events` that label none."""
    is_selected = events.time[queries.label_rows] >= known_from
    if not is_selected.all():
        queries = queries[np.flatnonzero(is_selected)]
    columns = queries.queries
    outcome_keys = compute_sort_key(columns.episode, events.time[queries.label_rows], columns.node, columns.actor)
    outcome_count = int(mark_run_starts(np.sort(outcome_keys)).sum())
    return queries, {"events_that_end_no_target": int((events.time >= known_from).sum()) - outcome_count}
