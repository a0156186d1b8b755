"""The rows of stop_times.txt in trip order, with blank times filled in."""

from collections.abc import Mapping, Sequence

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    FloatArray,
    Int64Array,
    append_sentinel_row,
    argsort_stable,
    fill_nan,
    get_run_bounds,
    mark_run_starts,
)
from tinymesh.fold.common.time_units import DAY
from tinymesh.fold.index.columns import compute_sort_key
from tinymesh.tasks.gtfs.feed import Feed
from tinymesh.tasks.gtfs.fields import parse_ids, parse_numbers, parse_references, parse_times
from tinymesh.tasks.io.missing import count_nonzero_masks
from tinymesh.tasks.io.table import Table

ARRIVAL, DEPARTURE = range(2)
"""The columns of a `[rows, 2]` array of times."""


@frozen(eq=False)
class StopTimes:
    """Stop times sorted by `trip` and stop sequence, in seconds since the service day's origin.

    `stop` indexes `stop_ids`, and `is_last` marks each trip's last stop.
    """

    trip: Int64Array
    stop: Int64Array
    arrival: Int64Array
    departure: Int64Array
    is_last: BoolArray
    stop_ids: tuple[str, ...]
    masks: Mapping[str, int]


def read_stop_times(feed: Feed, trip_ids: Sequence[str]) -> StopTimes:
    """Read the stop times of `trip_ids`, and drop and count the rows that cannot be used."""
    time_columns = "arrival_time", "departure_time"
    required_columns = "trip_id", "stop_id", "stop_sequence"
    with feed.open_table("stop_times.txt", required_columns, (*time_columns, "shape_dist_traveled")) as table:
        trip = parse_references(table, "trip_id", trip_ids)
        stop_ids, stop = parse_ids(table, "stop_id")
        times = np.column_stack([parse_times(table, name) for name in time_columns])
        distance = parse_numbers(table, "shape_dist_traveled")
        rows, duplicate_count = sort_distinct_rows(table, trip, stop, times)
    masks = count_nonzero_masks(
        calls_of_unknown_trips=(trip == NULL_INDEX) & (stop != NULL_INDEX),
        calls_with_no_stop=(trip != NULL_INDEX) & (stop == NULL_INDEX),
        repeated_rows=duplicate_count,
    )
    times, time_masks = fill_blank_times(trip[rows], times[rows], distance[rows])
    has_time = ~np.isnan(times[:, ARRIVAL])
    is_last = mark_run_starts(trip[rows][::-1])[::-1]
    arrival, departure = times[has_time].round().astype(np.int64).T
    rows = rows[has_time]
    return StopTimes(trip[rows], stop[rows], arrival, departure, is_last[has_time], stop_ids, masks | time_masks)


def sort_distinct_rows(table: Table, trip: Int64Array, stop: Int64Array, times: FloatArray) -> tuple[Int64Array, int]:
    """Return the rows with a `trip` and a `stop` in trip order, without exact duplicates, and the duplicate count."""
    sequence = parse_numbers(table, "stop_sequence")
    is_usable = (trip != NULL_INDEX) & (stop != NULL_INDEX)
    table.reject_rows("stop_sequence", is_usable & np.isnan(sequence), "gives the stop no position in its trip")
    rows = np.flatnonzero(is_usable)
    keys = compute_sort_key(trip[rows], np.unique(sequence[rows], return_inverse=True)[1])
    order = argsort_stable(keys)
    rows = rows[order]
    is_new_key = mark_run_starts(keys[order])
    is_new_content = mark_run_starts(stop[rows], *np.nan_to_num(times[rows], nan=NULL_INDEX).T)
    is_conflict = np.isin(np.arange(len(trip)), rows[is_new_content & ~is_new_key])
    table.reject_rows("stop_sequence", is_conflict, "is also the stop_sequence of a different row of the same trip")
    return rows[is_new_key], int(np.count_nonzero(~is_new_key))


def fill_blank_times(trip: Int64Array, times: FloatArray, distance: FloatArray) -> tuple[FloatArray, dict[str, int]]:
    """Return the `[rows, 2]` `times` with blanks filled in where possible and wraparounds undone, and the counts."""
    times = fill_nan(times, times[:, ::-1])
    has_time = ~np.isnan(times[:, ARRIVAL])
    day_offsets = count_midnight_wraparounds(trip[has_time].repeat(2), times[has_time].ravel()).reshape(-1, 2)
    times[has_time] += DAY * day_offsets
    times[~has_time] = interpolate_times(trip, times, distance)[:, None]
    is_blank = np.isnan(times[:, ARRIVAL])
    masks = count_nonzero_masks(
        interpolated_times=~is_blank & ~has_time,
        calls_with_no_time=is_blank,
        times_moved_past_24=day_offsets[:, DEPARTURE] > 0,
    )
    return times, masks


def count_midnight_wraparounds(trip: Int64Array, times: FloatArray) -> Int64Array:
    """Return, for each of `times`, how often its `trip` has wrapped to 00:00 instead of continuing past 24:00.

    >>> count_midnight_wraparounds(np.array([0, 0, 0, 1]), np.array([86_000.0, 100.0, 200.0, 50.0])).tolist()
    [0, 1, 1, 0]
    """
    total_counts = np.cumsum(np.diff(times, prepend=0) < -DAY / 2)
    trip_starts, trip_lengths = get_run_bounds(mark_run_starts(trip))
    return total_counts - total_counts[trip_starts].repeat(trip_lengths)


def interpolate_times(trip: Int64Array, times: FloatArray, distance: FloatArray) -> FloatArray:
    """Return a time for each blank row of `times`, between its trip's adjacent timed rows, or NaN without both."""
    is_blank = np.isnan(times[:, ARRIVAL])
    blank_rows = np.flatnonzero(is_blank)
    timed_rows = np.flatnonzero(~is_blank)
    insertion_points = timed_rows.searchsorted(blank_rows)
    previous_rows = append_sentinel_row(timed_rows, NULL_INDEX)[insertion_points - 1]
    next_rows = append_sentinel_row(timed_rows, NULL_INDEX)[insertion_points]
    trip = append_sentinel_row(trip, NULL_INDEX)
    is_bounded = (trip[previous_rows] == trip[blank_rows]) & (trip[next_rows] == trip[blank_rows])
    # One missing or decreasing distance invalidates the entire segment, because its stops could be reordered.
    invalid_counts = np.cumsum(~(np.diff(distance, prepend=0) >= 0))
    segment_length = distance[next_rows] - distance[previous_rows]
    has_distances = (invalid_counts[next_rows] == invalid_counts[previous_rows]) & (segment_length > 0)
    row_spans = next_rows - previous_rows
    fraction = (blank_rows - previous_rows) / np.maximum(row_spans, 1)
    distance_in_segment = distance[blank_rows] - distance[previous_rows]
    np.divide(distance_in_segment, segment_length, out=fraction, where=has_distances)
    start_time = times[previous_rows, DEPARTURE]
    result: FloatArray = np.where(is_bounded, start_time + fraction * (times[next_rows, ARRIVAL] - start_time), np.nan)
    return result
