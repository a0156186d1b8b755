"""Durations in seconds, and calendar fields of local wall-clock times."""

from tinymesh.fold.common.array_ops import Int64Array

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
EPOCH_WEEKDAY = 3
"""1970-01-01 was a Thursday."""


def get_weekday(local_seconds: Int64Array) -> Int64Array:
    """Return the weekday of `local_seconds`, from 0 for Monday to 6 for Sunday."""
    return (local_seconds // DAY + EPOCH_WEEKDAY) % 7


def get_hour_of_day(local_seconds: Int64Array) -> Int64Array:
    """Return the hour of `local_seconds`, from 0 to 23."""
    return local_seconds % DAY // HOUR
