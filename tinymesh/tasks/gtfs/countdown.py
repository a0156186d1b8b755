"""Queries and scores for evaluating a countdown clock."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tinymesh.fold.common.array_ops import NULL_INDEX, concatenate_ranges, get_run_bounds
from tinymesh.fold.index.event_deltas import sort_by_event_time
from tinymesh.tasks.io.log import Log

ACCURACY_BUCKETS = (0, 180, -30, 90), (180, 360, -60, 150), (360, 600, -60, 210), (600, 900, -90, 270)
"""In seconds: a half-open range of actual waits, and the closed range of accepted errors (actual minus predicted)."""

DEFAULT_WAIT_SECONDS = 300.0
QUERY_INTERVAL_SECONDS = 20
HORIZON_SECONDS = 900


def countdown_scores(truth: ArrayLike, wait: ArrayLike) -> tuple[float, float]:
    """Score predicted waits by MAE and by the Transit app's ETA Accuracy Benchmark.

    Args:
        truth: The actual waits in seconds, with shape `(queries,)`.
        wait: The predicted waits in seconds, with the same shape. NaN is scored as 300.

    Returns:
        The MAE in seconds, and the share of errors within the accepted range, averaged over the non-empty buckets.

    >>> countdown_scores([100, 100, 200, 400, 700], [90, 140, np.nan, 400, 500])
    (70.0, 0.625)
    """
    actual = np.asarray(truth, np.float64)
    errors = actual - np.nan_to_num(np.asarray(wait, np.float64), nan=DEFAULT_WAIT_SECONDS)
    accuracies = []
    for min_wait, max_wait, min_error, max_error in ACCURACY_BUCKETS:
        is_in_bucket = (min_wait <= actual) & (actual < max_wait)
        bucket_errors = errors[is_in_bucket]
        if len(bucket_errors):
            accuracies.append(((min_error <= bucket_errors) & (bucket_errors <= max_error)).mean())
    return float(np.abs(errors).mean()), float(np.mean(accuracies))


def countdown_queries(log: Log, start: int) -> dict[str, NDArray[Any]]:
    """Create the queries of a countdown clock, with their labels, from vehicle positions.

    Every 20 seconds there is one query for each arrival in the next 15 minutes by a trip that is past its first stop.

    Args:
        log: The result of `read_positions`.
        start: The earliest cutoff, in epoch seconds.

    Returns:
        The columns `cutoff` (epoch seconds), `trip`, `stop` and `truth` (the actual wait in seconds).
    """
    events = log.events
    arrival_rows, is_trip_start = sort_by_event_time(
        events, events.actor, (events.actor != NULL_INDEX) & ~events.masked
    )
    trip_starts, arrival_counts = get_run_bounds(is_trip_start)
    last_indices = trip_starts + arrival_counts - 1
    second_indices = np.minimum(trip_starts + 1, last_indices)
    second_arrival_rows = arrival_rows[second_indices]
    second_arrival_time = np.repeat(events.time[second_arrival_rows], arrival_counts)
    arrival_time = events.event_time[arrival_rows]
    horizon_start = arrival_time - HORIZON_SECONDS - 1
    exclusive_start = np.maximum(second_arrival_time, horizon_start)
    exclusive_start = np.maximum(exclusive_start, start - 1)
    first_step = exclusive_start // QUERY_INTERVAL_SECONDS + 1
    step_counts = arrival_time // QUERY_INTERVAL_SECONDS + 1 - first_step
    query_counts = np.maximum(step_counts, 0)
    rows = np.repeat(arrival_rows, query_counts)
    cutoff = concatenate_ranges(first_step, query_counts) * QUERY_INTERVAL_SECONDS
    return {
        "cutoff": cutoff,
        "trip": np.array(events.names.actors, object)[events.actor[rows]],
        "stop": np.array(events.names.nodes, object)[events.node[rows]],
        "truth": events.event_time[rows] - cutoff,
    }
