"""Medians over the training queries that are nearest in time of day, at the same node on days of the same type."""

from functools import cached_property
from itertools import zip_longest

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Float32Array,
    FloatArray,
    Int64Array,
    argsort_stable,
    find_sorted,
    gather_rows,
)
from tinymesh.fold.common.time_units import DAY, get_weekday
from tinymesh.fold.index.columns import Queries

MAX_DAYS_PER_TYPE = 10
DAY_TYPE_COUNT = 3


def get_day_type(local_seconds: Int64Array) -> Int64Array:
    """Return 0 for Monday to Friday, 1 for Saturday and 2 for Sunday."""
    day_types: Int64Array = np.maximum(get_weekday(local_seconds) - 4, 0)
    return day_types


@frozen(eq=False)
class TimeOfDayNeighbors:
    """The training `labels` of the latest `days` of each type, sorted by `keys`: node, day and second of the day.

    `open_intervals`, shaped `[labels, 2]`, holds the seconds before and after each query during which its label was
    pending. It is None if none exceeds half a day.
    """

    days: Int64Array
    keys: Int64Array
    labels: Float32Array
    open_intervals: Float32Array | None = None

    @classmethod
    def from_labels(cls, queries: Queries, labels: FloatArray, open_intervals: FloatArray) -> TimeOfDayNeighbors:
        """Index the `labels` of the training `queries` on the latest `MAX_DAYS_PER_TYPE` days of each type."""
        all_days = np.unique(queries.local // DAY)
        day_types = get_day_type(all_days * DAY)
        latest_days = [all_days[day_types == day_type][-MAX_DAYS_PER_TYPE:] for day_type in range(DAY_TYPE_COUNT)]
        days = np.sort(np.concatenate(latest_days))
        day_index = find_sorted(days, queries.local // DAY)
        keep_mask = day_index != NULL_INDEX
        keys = ((queries.node * len(days) + day_index) * DAY + queries.local % DAY)[keep_mask]
        order = argsort_stable(keys)
        intervals = open_intervals[keep_mask][order].astype(np.float32)
        sorted_labels = labels[keep_mask][order].astype(np.float32)
        return cls(days, keys[order], sorted_labels, intervals if intervals.max() > DAY / 2 else None)

    @classmethod
    def from_days(cls, local_seconds: Int64Array) -> TimeOfDayNeighbors:
        """Record the days of `local_seconds` and no labels, for a model that needs only the training days."""
        return cls(np.unique(local_seconds // DAY), np.zeros(0, np.int64), np.zeros(0, np.float32))

    @cached_property
    def _day_indices_by_type(self) -> Int64Array:
        """Indices into `days`, shaped `[max_day_count, DAY_TYPE_COUNT]` and padded with `NULL_INDEX`."""
        day_types = get_day_type(self.days * DAY)
        columns = [np.flatnonzero(day_types == day_type) for day_type in range(DAY_TYPE_COUNT)]
        return np.array(list(zip_longest(*columns, fillvalue=NULL_INDEX)))

    def compute_medians(self, nodes: Int64Array, local_seconds: Int64Array, max_distance: float) -> Float32Array:
        """Return medians over days of each day's nearest neighbor within `max_distance` seconds, or NaN.

        The result is `[3, queries]`: the label, the label plus the neighbor's time offset, and the absolute offset.
        A query's own day is excluded, as is any label that was pending at its cutoff, so no label leaks.
        """
        if len(nodes) <= 1:
            return self._compute_medians(nodes, local_seconds, max_distance)
        order = argsort_stable(nodes)  # For cache locality.
        medians = np.empty((3, len(nodes)), np.float32)
        medians[:, order] = self._compute_medians(nodes[order], local_seconds[order], max_distance)
        return medians

    def _compute_medians(self, nodes: Int64Array, local_seconds: Int64Array, max_distance: float) -> Float32Array:
        second_of_day = local_seconds % DAY
        table = self._day_indices_by_type
        day_index = gather_rows(table, np.arange(len(table))[:, None], get_day_type(local_seconds))
        search_keys = day_index * DAY + (nodes * (len(self.days) * DAY) + second_of_day)
        neighbors = self._find_nearest(search_keys)
        offsets = gather_rows(self.keys, neighbors) - search_keys
        day_lags = local_seconds // DAY - gather_rows(self.days, day_index)
        is_valid = (day_index != NULL_INDEX) & (np.abs(offsets) <= max_distance) & (day_lags != 0)
        is_valid &= (offsets + second_of_day) // DAY == 0
        if self.open_intervals is not None:
            elapsed = day_lags * DAY - offsets
            seconds_before, seconds_after = (gather_rows(column, neighbors) for column in self.open_intervals.T)
            is_valid &= (elapsed < -seconds_before - 1) | (elapsed > seconds_after + 1)
        labels = gather_rows(self.labels, neighbors).T
        float_offsets = offsets.T.astype(np.float32)
        statistics = np.stack([labels, labels + float_offsets, np.abs(float_offsets)])
        sorted_statistics = np.sort(np.where(is_valid.T, statistics, np.inf))
        counts = is_valid.sum(0)
        middle_index = np.stack([np.maximum(counts - 1, 0) // 2, counts // 2], 1)
        middle_values = np.take_along_axis(sorted_statistics, middle_index[None], -1)
        return np.where(counts > 0, (middle_values[..., 0] + middle_values[..., 1]) / 2, np.nan)

    def _find_nearest(self, search_keys: Int64Array) -> Int64Array:
        """Return the index of the nearest of `keys` to each of `search_keys`. A tie selects the later one."""
        upper = np.searchsorted(self.keys[:-1], search_keys)
        lower = np.maximum(upper - 1, 0)
        return np.where(2 * search_keys < gather_rows(self.keys, lower) + gather_rows(self.keys, upper), lower, upper)
