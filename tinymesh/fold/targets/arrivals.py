"""The time at which a named actor reaches a named node."""

import math
from enum import IntEnum
from typing import ClassVar, Self, override

import numpy as np
from attrs import astuple, evolve, field, frozen

from tinymesh.fold.baselines.anchor import Anchor, AnchorSamples
from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.array_ops import NULL_INDEX, BoolArray, FloatArray, Int64Array, fill_nan, subsample_evenly
from tinymesh.fold.common.forecast_status import OK, PASSED, UNKNOWN_ACTOR, UNREACHABLE
from tinymesh.fold.common.time_units import DAY
from tinymesh.fold.config import presets
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.distributions.distribution import Distribution
from tinymesh.fold.distributions.quantiles import TravelTimeQuantiles
from tinymesh.fold.distributions.survival import CensoredDuration
from tinymesh.fold.evaluation.metrics import Slicing
from tinymesh.fold.index.actor_history import ActorFeatures, SummaryLookup
from tinymesh.fold.index.columns import Events, LastObservation, Names, Queries, compute_sort_key
from tinymesh.fold.index.event_deltas import find_actor_transitions, find_next_event
from tinymesh.fold.index.routes import Routes
from tinymesh.fold.targets import remaining_time
from tinymesh.fold.targets.actor_targets import ActorTarget, compute_interquartile_statistics
from tinymesh.fold.targets.baselines import BaselineContext, Baselines
from tinymesh.fold.targets.label_definition import DropCounts, EventQueries, Timeline, select_known_from
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.fold.targets.measurements import GapMeasurement, Measurement
from tinymesh.fold.targets.subjects import ActorNodePair, Subject
from tinymesh.fold.targets.trajectories import Trajectories

MEDIAN_PRIOR_WEIGHT = 4
"""A hop's training median has the weight of this many recent traversals."""
RECENCY_WEIGHT = 0.15
"""The extra weight of a hop's last traversal, since the delays of consecutive actors are correlated."""
MAX_SAMPLED_AHEAD = 32
TRIP_TIMEOUT_FACTOR = 20
LONG_HOP_LEVEL = 0.9
MIN_TRIP_TIMEOUT = 3600.0
"""Feeds reuse trip ids. So a new trip starts after an idle time of that many long hops, and these seconds."""
MAX_ANCHOR_SAMPLES = 50_000
"""The seasonal median only serves queries with no route, so a subsample suffices to fit it."""


class LegColumn(IntEnum):
    """The columns of a leg's summary. The first four estimate its seconds."""

    RUNNING = 0
    MEDIAN = 1
    LATEST = 2
    LAST_THREE = 3
    VARIANCE = 4
    UNSEEN_HOPS = 5
    HOPS = 6
    FIRST_HOP = 7
    FIRST_HOP_RANGE = 8


@frozen
class ArrivalTime(ActorTarget):
    """The seconds from a cutoff until its actor reaches its node. Each transition records its hop's duration.

    A study queries the nodes that are `ahead` arrivals away. Masked events are not arrivals.
    """

    ahead: tuple[int, ...] = (1, 4, 8)
    fitted_routes: Routes | None = field(default=None, eq=False, repr=False)
    name: ClassVar[str] = "arrival"
    unit: ClassVar[str] = "s"
    provides: ClassVar[frozenset[str]] = frozenset({"arbitrary_cutoffs", "remaining_time", "routes", "actor_plan"})
    max_training_rows: ClassVar[int] = remaining_time.MAX_SCORED_SAMPLES
    history_length: ClassVar[int] = 16
    actor_preset: ClassVar = staticmethod(presets.apply_arrival_preset)

    @property
    def routes(self) -> Routes:
        """The routes of the training events."""
        assert self.fitted_routes is not None
        return self.fitted_routes

    @property
    @override
    def subject(self) -> Subject:
        return ActorNodePair(self, self.fitted_routes)

    @property
    @override
    def distribution(self) -> Distribution:
        return TravelTimeQuantiles(self.routes.typical_hop_seconds)

    @property
    @override
    def measurement(self) -> Measurement:
        return GapMeasurement(self.max_gap)

    @override
    def create_queries(self, timeline: Timeline, known_from: int) -> tuple[EventQueries, DropCounts]:
        """Query one tick after each event, once for each of `ahead`."""
        trajectories = Trajectories.from_timeline(timeline, self._get_timeout(timeline))
        return select_known_from(timeline.events, self._query_after_events(trajectories), known_from)

    @override
    def create_open_queries(self, timeline: Timeline) -> EventQueries:
        """Query the nodes that each actor under way at the end of `timeline` is likeliest to reach next."""
        trajectories = Trajectories.from_timeline(timeline, self._get_timeout(timeline), max(self.ahead))
        queries = self._query_after_events(trajectories, max(self.ahead))
        return queries[np.flatnonzero(queries.label_rows == NULL_INDEX)]

    @override
    def create_censored_distribution(self, grid: float) -> Distribution:
        return CensoredDuration(grid, TravelTimeQuantiles(self.routes.typical_hop_seconds))

    @override
    def choose_settings(self, timeline: Timeline, has_actor: BoolArray) -> Settings:
        return presets.choose_settings(
            timeline.events,
            timeline.ticks_per_second,
            self._get_timeout(timeline),
            self.actor_preset,
            has_named_actors=True,
        )

    @override
    def find_label_rows(self, events: Events, queries: Queries) -> Int64Array:
        pair_keys = compute_sort_key(np.append(events.actor, queries.actor), np.append(events.node, queries.node))
        return find_next_event(events, pair_keys[: len(events)], ~events.masked, queries, pair_keys[len(events) :])

    @override
    def compute_labels(self, events: Events, queries: Queries, rows: Int64Array, ticks_per_second: int) -> FloatArray:
        return remaining_time.compute_remaining_seconds(events, queries, rows, ticks_per_second)

    @override
    def sample_training_queries(self, timeline: Timeline, labeled_count: int) -> EventQueries:
        """Query at uniformly random cutoffs, for nodes at a log-uniform number of arrivals ahead."""
        extension = 0 if timeline.end_time is None else MAX_SAMPLED_AHEAD
        trajectories = Trajectories.from_timeline(timeline, self._get_timeout(timeline), extension)
        rng = np.random.default_rng(remaining_time.SAMPLING_SEED)
        time = trajectories.events.time[trajectories.rows]
        dwell_ticks = np.append(np.diff(time), 0) * (trajectories.remaining_count > 0)
        end_time = time + dwell_ticks * (dwell_ticks / timeline.ticks_per_second <= self.max_gap)
        count = remaining_time.choose_sample_count(timeline, labeled_count)
        positions, cutoff = remaining_time.sample_cutoffs(time, end_time, timeline.time_resolution, count, rng)
        max_ahead = np.minimum(trajectories.remaining_count[positions], MAX_SAMPLED_AHEAD)
        ahead = np.exp(rng.random(len(positions)) * np.log(max_ahead + 1.0)).astype(np.int64)
        return trajectories.create_queries(positions, ahead, cutoff, self.max_gap)[1]

    @override
    def fit_training_split(
        self, timeline: Timeline, labeled: LabeledQueries, is_train: BoolArray, vocabulary: Names
    ) -> tuple[Self, LabeledQueries]:
        routes = Routes.fit_events(timeline.events, vocabulary, timeline.ticks_per_second, self._get_timeout(timeline))
        return evolve(self, fitted_routes=routes), labeled

    @override
    def compute_plan(
        self,
        timetable: Timetable,
        now: FloatArray,
        node: Int64Array,
        actor: Int64Array,
        observation: LastObservation | None,
    ) -> FloatArray:
        """Return the time until the scheduled arrival, and the same if the actor keeps its current delay."""
        assert observation is not None
        departure = timetable.find_nearest_time(actor, observation.node, now - observation.age)
        arrival = timetable.find_next_time(actor, node, departure)
        # A scheduled time this far ahead belongs to the same trip id on another day.
        is_same_trip = arrival - departure <= min(self.max_gap, DAY / 2)
        arrival = np.where(is_same_trip, arrival, timetable.find_nearest_time(actor, node, now))
        return np.maximum(np.stack([arrival - now, arrival - departure - observation.age], 1), 0)

    @override
    def fit_anchor(self, train: AnchorSamples, validation: AnchorSamples, vocabulary: Names) -> Anchor:
        return super().fit_anchor(subsample_anchor_samples(train), subsample_anchor_samples(validation), vocabulary)

    @override
    def compute_baselines(self, context: BaselineContext) -> Baselines:
        """Sum each hop's last traversal, its training median, and its running mean along the route."""
        features = context.get_actor_features()
        columns = {"persistence": LegColumn.LATEST, "usual": LegColumn.MEDIAN, "running": LegColumn.RUNNING}
        forecasts = {
            arm: context.fill_with_seasonal(estimate_remaining_seconds(features.summaries, column, features.age))
            for arm, column in columns.items()
        }
        anchor_forecast = fill_nan(features.anchor, context.anchor_forecast)
        return Baselines(forecasts | context.create_plan_baseline(), anchor_forecast, context.unavailable)

    @override
    def encode_transitions(
        self, origin: Int64Array, node: Int64Array, seconds: FloatArray
    ) -> tuple[Int64Array, FloatArray]:
        return np.where(seconds < 0, NULL_INDEX, self.routes.find_hop(origin, node)), seconds

    @override
    def summarize_history(self, history: FloatArray) -> FloatArray:
        """Return the count, the interquartile mean and range, the last value, and the median of the last three."""
        last_three_median = np.sort(history[:, :3], 1)[:, 1]
        return np.stack([*compute_interquartile_statistics(history), history[:, 0], last_three_median], 1)

    @override
    def compute_actor_features(
        self, queries: Queries, observation: LastObservation, lookup: SummaryLookup, ticks_per_second: int
    ) -> ActorFeatures:
        """Sum the summaries of the hops from each actor's last location to the query's node."""
        leg = self.routes.find_leg(self.routes.encode_location(observation.node, observation.category), queries.node)
        summaries = self._summarize_legs(leg, queries.cutoff / ticks_per_second, lookup)
        status = np.full(len(queries), OK)
        if len(unrouted := np.flatnonzero(leg == NULL_INDEX)):
            status[unrouted] = self._classify_unrouted(observation[unrouted], queries.node[unrouted])
        anchor = estimate_remaining_seconds(summaries, LegColumn.RUNNING, observation.age)
        return ActorFeatures(observation.age, observation.event_count, observation.elapsed, status, summaries, anchor)

    @override
    def mark_trainable(self, features: ActorFeatures) -> BoolArray:
        """Exclude queries at the start of a log, whose route has a hop that no actor has traversed yet."""
        return ~(features.summaries[:, LegColumn.UNSEEN_HOPS] > 0)

    def _get_timeout(self, timeline: Timeline) -> float:
        """Return the idle seconds after which an actor's trip has ended: `max_gap`, or as `timeline` implies."""
        if math.isfinite(self.max_gap):
            return self.max_gap
        origin_rows, destination_rows = find_actor_transitions(timeline.events)
        hop_ticks = timeline.events.time[destination_rows] - timeline.events.time[origin_rows]
        if not hop_ticks.any():
            return MIN_TRIP_TIMEOUT
        long_hop = float(np.quantile(hop_ticks[hop_ticks > 0], LONG_HOP_LEVEL)) / timeline.ticks_per_second
        return max(TRIP_TIMEOUT_FACTOR * long_hop, MIN_TRIP_TIMEOUT)

    def _query_after_events(self, trajectories: Trajectories, max_remaining: float = math.inf) -> EventQueries:
        """Query each of `ahead` one tick after each event that has at most `2 * max_remaining` arrivals left."""
        origins = np.flatnonzero(trajectories.remaining_count <= 2 * max_remaining)
        positions = np.repeat(origins, len(self.ahead))
        ahead_index = np.tile(np.arange(len(self.ahead)), len(origins))
        cutoff = trajectories.events.time[trajectories.rows[positions]] + 1
        selected, queries = trajectories.create_queries(
            positions, np.take(self.ahead, ahead_index), cutoff, self.max_gap
        )
        slicing = Slicing(ahead_index[selected], tuple(f"{count} ahead" for count in self.ahead))
        return evolve(queries, slicings={"events ahead": slicing})

    def _summarize_legs(self, leg: Int64Array, cutoff_seconds: FloatArray, lookup: SummaryLookup) -> FloatArray:
        """Return `[queries, len(LegColumn)]`, with NaN for each `leg` that is `NULL_INDEX`."""
        routes = self.routes
        summaries = np.full((len(leg), len(LegColumn)), np.nan)
        if not len(rows := np.flatnonzero(leg != NULL_INDEX)):
            return summaries
        partial_legs, starts = routes.expand_legs(leg[rows])
        hop_count = routes.depth[leg[rows]]
        hop = routes.last_hop[partial_legs]
        query_rows = np.repeat(rows, hop_count)
        count, mean, value_range, latest, last_three = lookup(hop, query_rows).T
        median = routes.median_seconds[routes.cv_fold_ends.searchsorted(cutoff_seconds)[query_rows], hop]
        is_unseen = np.isnan(median) & (count == 0)
        median = np.where(is_unseen, routes.typical_hop_seconds, fill_nan(median, mean))
        running = (np.nan_to_num(mean) * count + median * MEDIAN_PRIOR_WEIGHT) / (count + MEDIAN_PRIOR_WEIGHT)
        latest = fill_nan(latest, running)
        last_three = fill_nan(last_three, running)
        running += RECENCY_WEIGHT * (latest - running)
        value_range = np.nan_to_num(value_range)
        for column, terms in enumerate((running, median, latest, last_three, value_range**2, is_unseen * 1.0)):
            summaries[rows, column] = np.add.reduceat(terms, starts)
        first_hop = starts + hop_count - 1
        summaries[rows, LegColumn.HOPS] = hop_count
        summaries[rows, LegColumn.FIRST_HOP] = running[first_hop]
        summaries[rows, LegColumn.FIRST_HOP_RANGE] = value_range[first_hop]
        return summaries

    def _classify_unrouted(self, observation: LastObservation, node: Int64Array) -> Int64Array:
        """Return the status of queries with no route from their actor's last `observation` to `node`."""
        routes = self.routes
        is_at_node = (observation.node == node) & (node < routes.node_count)
        reverse_leg = routes.find_leg(routes.encode_location(node, observation.category), observation.node)
        has_passed = is_at_node | (reverse_leg != NULL_INDEX)
        return np.select([observation.node == NULL_INDEX, has_passed], [UNKNOWN_ACTOR, PASSED], UNREACHABLE)


def subsample_anchor_samples(samples: AnchorSamples) -> AnchorSamples:
    """Return at most `MAX_ANCHOR_SAMPLES` evenly spaced rows of `samples`."""
    rows = subsample_evenly(np.arange(len(samples.queries)), MAX_ANCHOR_SAMPLES)
    return AnchorSamples(*(column[rows] for column in astuple(samples, recurse=False)))


def estimate_remaining_seconds(summaries: FloatArray, column: LegColumn, age: FloatArray) -> FloatArray:
    """Return a leg's estimate in `column`, less the part of its first hop that has passed after `age` seconds.

    That part is a soft minimum of `age` and the hop's duration, since an overdue actor is among the slower ones.
    """
    first_hop = summaries[:, LegColumn.FIRST_HOP]
    softness = summaries[:, LegColumn.FIRST_HOP_RANGE] / 2 + 1e-9
    passed = np.minimum(age, first_hop) - softness * np.log1p(np.exp(-np.abs(first_hop - age) / softness))
    remaining: FloatArray = np.maximum(summaries[:, column] - np.maximum(passed, 0), 0)
    return remaining
