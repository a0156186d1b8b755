"""Expansion of trips into the runs that frequencies.txt defines."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Int64Array,
    append_sentinel_row,
    argsort_stable,
    concatenate_ranges,
)
from tinymesh.tasks.gtfs.feed import Feed
from tinymesh.tasks.gtfs.fields import parse_numbers, parse_required_references, parse_times
from tinymesh.tasks.gtfs.service_days import format_time
from tinymesh.tasks.gtfs.stop_times import StopTimes

MAX_RUNS = 5_000_000


@frozen(eq=False)
class TripRuns:
    """The runs of one service day, sorted by `trip`. Each is `offset` seconds later than its trip's stop times."""

    trip: Int64Array
    offset: Int64Array
    actors: Sequence[str]


def expand_trips(feed: Feed, trip_ids: Sequence[str], stop_times: StopTimes) -> TripRuns:
    """Return one run for each of `trip_ids`, or for a frequency-based trip one for each start time."""
    frequency_trips, run_trip, start_time = read_frequencies(feed, trip_ids)
    single_trips = np.setdiff1d(np.arange(len(trip_ids)), frequency_trips)
    actors = [trip_ids[trip] for trip in single_trips.tolist()]
    actors += [
        f"{trip_ids[trip]}@{format_time(seconds)}"
        for trip, seconds in zip(run_trip.tolist(), start_time.tolist(), strict=True)
    ]
    first_departure = append_sentinel_row(stop_times.departure, 0)[stop_times.trip.searchsorted(run_trip)]
    offset = np.append(np.zeros_like(single_trips), start_time - first_departure)
    trip = np.append(single_trips, run_trip)
    order = argsort_stable(trip)
    return TripRuns(trip[order], offset[order], [actors[index] for index in order.tolist()])


def read_frequencies(feed: Feed, trip_ids: Sequence[str]) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Return the trip of each row of frequencies.txt, and the trip and start time of each distinct run."""
    with feed.open_table("frequencies.txt", ("trip_id", "start_time", "end_time", "headway_secs")) as table:
        trip = parse_required_references(table, "trip_id", trip_ids)
        headway = parse_numbers(table, "headway_secs")
        start = parse_times(table, "start_time")
        end = parse_times(table, "end_time")
        is_used = trip != NULL_INDEX
        table.reject_rows("start_time", is_used & np.isnan(start), "gives the runs no start time")
        table.reject_rows("end_time", is_used & ~(end >= start), "is not after start_time: for 01:10, write 25:10:00")
        table.reject_rows("headway_secs", is_used & ~(headway >= 1), "is not a headway of at least one second")
        run_counts = np.where(is_used, np.ceil((end - start) / np.maximum(headway, 1)), 0).astype(np.int64)
        table.reject_rows("headway_secs", run_counts.cumsum() > MAX_RUNS, f"exceeds the limit of {MAX_RUNS:,} runs")
    rows = np.repeat(np.arange(len(trip)), run_counts)
    run_index = concatenate_ranges(np.zeros_like(run_counts), run_counts)
    start_time = (start[rows] + headway[rows] * run_index).astype(np.int64)
    run_trip, start_time = np.unique(np.stack([trip[rows], start_time]), axis=1)
    return trip, run_trip, start_time
