"""Queries at arbitrary cutoffs, whose label is the time remaining until an event."""

import numpy as np

from tinymesh.fold.common.array_ops import FloatArray, Int64Array, take_rows, take_with_default
from tinymesh.fold.index.columns import Events, Queries
from tinymesh.fold.targets.label_definition import EventQueries, Timeline

MAX_SCORED_SAMPLES = 500_000
MIN_RANDOM_SAMPLES = 100_000
MAX_RANDOM_SAMPLES_PER_EVENT = 30
SAMPLING_SEED = 0


def choose_sample_count(timeline: Timeline, labeled_count: int) -> int:
    """Return how many queries at random cutoffs to add to `labeled_count` scored training queries."""
    return min(max(labeled_count, MIN_RANDOM_SAMPLES), MAX_RANDOM_SAMPLES_PER_EVENT * len(timeline.events))


def sample_cutoffs(
    start: Int64Array, end: Int64Array, time_resolution: int, count: int, rng: np.random.Generator
) -> tuple[Int64Array, Int64Array]:
    """Draw `count` cutoffs uniformly from the intervals `start < cutoff <= end`, as multiples of `time_resolution`.

    Return each cutoff's interval index and the cutoff, in the order of the intervals.
    """
    lengths = np.maximum(end // time_resolution - start // time_resolution, 0)
    cumulative_lengths = np.cumsum(lengths, dtype=np.float64)
    draws = np.sort(rng.random(count if lengths.any() else 0)) * cumulative_lengths[-1:].sum()
    interval = cumulative_lengths.searchsorted(draws, "right")
    steps_before_end = np.minimum((cumulative_lengths[interval] - draws).astype(np.int64), lengths[interval] - 1)
    return interval, (end[interval] // time_resolution - steps_before_end) * time_resolution


def create_event_queries(
    timeline: Timeline, rows: Int64Array, cutoff: Int64Array, actor: Int64Array | None = None
) -> EventQueries:
    """Return a query at each `cutoff` about the event in `rows`, at that event's node."""
    events = timeline.events
    episode = take_rows(events.episode, rows)
    queries = Queries.from_columns(
        cutoff, events.node[rows], episode=episode, actor=actor, local=timeline.clock(cutoff)
    )
    return EventQueries(queries, rows)


def compute_remaining_seconds(events: Events, queries: Queries, rows: Int64Array, ticks_per_second: int) -> FloatArray:
    """Return the seconds from each query's cutoff to its event in `rows`; NaN for `NULL_INDEX`."""
    ticks = take_with_default(events.event_time, rows, 0) - queries.cutoff
    return np.where(rows < 0, np.nan, ticks / ticks_per_second)
