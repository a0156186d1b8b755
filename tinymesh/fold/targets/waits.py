"""A rider's wait: the time from any cutoff to a node's next event."""

from typing import ClassVar, override

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.baselines.time_of_day import TimeOfDayNeighbors
from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.array_ops import NULL_INDEX, FloatArray, Int64Array, concatenate_ranges
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config import presets
from tinymesh.fold.distributions.distribution import Distribution
from tinymesh.fold.distributions.quantiles import WaitQuantiles
from tinymesh.fold.distributions.survival import CensoredDuration
from tinymesh.fold.evaluation.metrics import SelectionCriteria
from tinymesh.fold.index.columns import ColumnarRecord, Events, LastObservation, Queries
from tinymesh.fold.index.event_deltas import sort_by_event_time
from tinymesh.fold.targets import remaining_time
from tinymesh.fold.targets.baselines import BaselineContext, Baselines
from tinymesh.fold.targets.label_builder import label_events
from tinymesh.fold.targets.label_definition import DropCounts, EventQueries, Timeline, select_known_from
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.fold.targets.measurements import GapMeasurement, Measurement
from tinymesh.fold.targets.node_targets import Gap, NodeTarget
from tinymesh.fold.targets.subjects import AnyActorNodeSubject, Subject

MAX_QUERIES = 50_000_000


@frozen(eq=False)
class NodeGaps(ColumnarRecord):
    """Gaps from the events in `start_rows` to `end_rows`, or `NULL_INDEX`, with cutoffs up to `last_cutoff`."""

    start_rows: Int64Array
    end_rows: Int64Array
    last_cutoff: Int64Array

    def create_queries(self, timeline: Timeline, cutoff: Int64Array) -> EventQueries:
        """Return one query within each gap, at `cutoff`."""
        return evolve(remaining_time.create_event_queries(timeline, self.start_rows, cutoff), label_rows=self.end_rows)


@frozen
class Wait(NodeTarget):
    """The seconds from a cutoff to its node's next event. A study queries at the multiples of `every` seconds."""

    every: float = 600.0
    name: ClassVar[str] = "wait"
    unit: ClassVar[str] = "s"
    provides: ClassVar[frozenset[str]] = frozenset({"arbitrary_cutoffs", "remaining_time", "seasonal_gaps"})
    censored_criteria: ClassVar[SelectionCriteria | None] = SelectionCriteria(("censored_mae",))
    max_training_rows: ClassVar[int] = remaining_time.MAX_SCORED_SAMPLES
    actor_preset: ClassVar = staticmethod(presets.apply_wait_preset)

    @property
    @override
    def subject(self) -> Subject:
        return AnyActorNodeSubject()

    @property
    @override
    def distribution(self) -> Distribution:
        return WaitQuantiles()

    @property
    @override
    def measurement(self) -> Measurement:
        return GapMeasurement(self.max_gap)

    @override
    def create_censored_distribution(self, grid: float) -> Distribution:
        return CensoredDuration(grid, WaitQuantiles())

    @override
    def create_queries(self, timeline: Timeline, known_from: int) -> tuple[EventQueries, DropCounts]:
        """Query at each multiple of `every` for which `previous event < cutoff <= next event`."""
        return select_known_from(
            timeline.events, self._query_periodically(timeline, self._find_gaps(timeline)), known_from
        )

    @override
    def create_open_queries(self, timeline: Timeline) -> EventQueries:
        return self._query_periodically(timeline, self._find_open_gaps(timeline))

    @override
    def compute_labels(self, events: Events, queries: Queries, rows: Int64Array, ticks_per_second: int) -> FloatArray:
        return remaining_time.compute_remaining_seconds(events, queries, rows, ticks_per_second)

    @override
    def sample_training_queries(self, timeline: Timeline, labeled_count: int) -> EventQueries:
        return self.resample_queries(timeline, remaining_time.choose_sample_count(timeline, labeled_count))

    @override
    def resample_queries(self, timeline: Timeline, count: int) -> EventQueries:
        """Query at `count` uniformly random cutoffs."""
        gaps = self._find_gaps(timeline)
        if timeline.end_time is not None:
            gaps = NodeGaps.concatenate_rows([gaps, self._find_open_gaps(timeline)])
        rng = np.random.default_rng(remaining_time.SAMPLING_SEED)
        start_time = timeline.events.event_time[gaps.start_rows]
        gap_index, cutoff = remaining_time.sample_cutoffs(
            start_time, gaps.last_cutoff, timeline.time_resolution, count, rng
        )
        return gaps[gap_index].create_queries(timeline, cutoff)

    @override
    def fit_time_of_day(self, timeline: Timeline, labeled: LabeledQueries) -> TimeOfDayNeighbors:
        """Index gaps, since the gap that follows an event's time of day is more informative than a cutoff's wait."""
        gaps = label_events(Gap(self.max_gap), evolve(timeline, end_time=None)).labeled
        return super().fit_time_of_day(timeline, gaps if len(gaps) else labeled)

    @override
    def compute_plan(
        self,
        timetable: Timetable,
        now: FloatArray,
        node: Int64Array,
        actor: Int64Array,
        observation: LastObservation | None,
    ) -> FloatArray:
        """Return the wait for the node's next scheduled event in both columns."""
        return super().compute_plan(timetable, now, node, actor, observation)[:, [1, 1]]

    @override
    def compute_baselines(self, context: BaselineContext) -> Baselines:
        """Use the remainder of the node's last gap as `persistence`."""
        persistence = context.wrap_forecast(np.maximum(context.persistence - context.elapsed, 0))
        forecasts = {"persistence": persistence, **context.create_anchor_baselines()}
        return Baselines(forecasts, context.anchor_forecast, context.unavailable)

    @override
    def estimate_from_candidate(self, remaining: FloatArray, elapsed: FloatArray) -> FloatArray:
        return remaining

    def _find_gaps(self, timeline: Timeline) -> NodeGaps:
        """Return the gaps of at most `max_gap` seconds between a node's unmasked events."""
        events = timeline.events
        rows, is_start = sort_by_event_time(events, events.node, ~events.masked)
        event_time = events.event_time[rows]
        positions = np.flatnonzero(~is_start[1:] & (np.diff(event_time) / timeline.ticks_per_second <= self.max_gap))
        return NodeGaps(rows[positions], rows[positions + 1], event_time[positions + 1])

    def _find_open_gaps(self, timeline: Timeline) -> NodeGaps:
        """Return the gaps from each node's last unmasked event to the end of `timeline`, of at most `max_gap`."""
        events = timeline.events
        rows, is_start = sort_by_event_time(events, events.node, ~events.masked)
        rows = rows[np.roll(is_start, -1)]
        end_time = timeline.get_end_times(events.episode[rows])
        keep_mask = (end_time - events.event_time[rows]) / timeline.ticks_per_second <= self.max_gap
        return NodeGaps(rows, np.full(len(rows), NULL_INDEX), end_time - 1)[np.flatnonzero(keep_mask)]

    def _query_periodically(self, timeline: Timeline, gaps: NodeGaps) -> EventQueries:
        """Return a query at each multiple of `every` within each of `gaps`."""
        period = round(self.every * timeline.ticks_per_second)
        first = timeline.events.event_time[gaps.start_rows] // period
        counts = gaps.last_cutoff // period - first
        if (query_count := float(counts.sum(dtype=np.float64))) > MAX_QUERIES:
            raise InputError(
                f"every={self.every:g} makes {query_count:,.0f} queries, and the limit is {MAX_QUERIES:,}: "
                "raise every, or lower max_gap"
            )
        cutoff = concatenate_ranges(first + 1, counts) * period
        return gaps[np.repeat(np.arange(len(counts)), counts)].create_queries(timeline, cutoff)
