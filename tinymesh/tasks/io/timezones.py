"""UTC offsets, and local times that a clock change skips or repeats.

Offsets come from `zoneinfo`. Arrow's `assume_timezone` ignores daylight saving time after 2037, and a stream must get
the same offset for a single time as a table does for a column.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache, partial
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from tinymesh.fold.common.array_ops import BoolArray, Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.time_units import DAY

EPOCH = datetime(1970, 1, 1)
QUARTER_HOUR = 900
"""Offsets change at multiples of this many seconds."""


def get_timezone(name: str) -> tzinfo:
    """Return the time zone for an IANA `name` or a fixed offset such as `+05:30`."""
    if re.fullmatch(r"(UTC)?[-+]([01]\d|2[0-3]):[0-5]\d", name):
        return timezone(datetime.strptime(name[-6:], "%z").utcoffset() or timedelta())
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise InputError(f"unknown time zone {name!r}: timezone must be like 'America/New_York' or '-05:00'") from None


def map_offsets(seconds: Int64Array, get_offset: Callable[[datetime], timedelta | None]) -> Int64Array:
    """Return `get_offset` in seconds for each of `seconds`, calling it once for each distinct quarter hour."""
    quarters = seconds // QUARTER_HOUR
    quarters, inverse = (quarters, [0]) if len(quarters) == 1 else np.unique(quarters, return_inverse=True)
    try:
        offsets = [get_offset(EPOCH + timedelta(seconds=quarter * QUARTER_HOUR)) for quarter in quarters.tolist()]
    except OverflowError:
        extreme = seconds[np.abs(seconds).argmax()]
        raise InputError(f"time {extreme} is out of range as seconds: set its unit (ms, us or ns)") from None
    return np.array([(offset or timedelta()).total_seconds() for offset in offsets], np.int64)[inverse]


@lru_cache(2**16)
def get_utc_offset(timezone_name: str, utc_time: datetime) -> timedelta | None:
    """Return the offset of `timezone_name` at the naive `utc_time`."""
    return utc_time.replace(tzinfo=UTC).astimezone(get_timezone(timezone_name)).utcoffset()


def localize_seconds(utc_seconds: Int64Array, timezone_name: str) -> Int64Array:
    """Convert epoch seconds to wall-clock seconds in `timezone_name`. For UTC the result is the input array."""
    if timezone_name == "UTC":
        return utc_seconds
    return utc_seconds + map_offsets(utc_seconds, partial(get_utc_offset, timezone_name))


def get_transition_offsets(local_seconds: Int64Array, timezone_name: str) -> tuple[Int64Array, Int64Array]:
    """Return the offsets of wall-clock times before and after a clock change.

    The first is greater for a repeated time, smaller for a skipped time, and equal otherwise.
    """
    zone = get_timezone(timezone_name)
    before = map_offsets(local_seconds, lambda local: local.replace(tzinfo=zone).utcoffset())
    after = map_offsets(local_seconds, lambda local: local.replace(tzinfo=zone, fold=1).utcoffset())
    return before, after


def mark_repeated_times(local_seconds: Int64Array, timezone_name: str) -> BoolArray:
    """Mark the wall-clock times that occur twice in `timezone_name`."""
    before, after = get_transition_offsets(local_seconds, timezone_name)
    return before > after


def describe_repeated_time(timezone_name: str) -> str:
    """Return the error text for a wall-clock time that occurs twice."""
    return (
        f"is repeated by a clock change in {timezone_name}: set repeated_hour to 'earlier', 'later' or, "
        "for a sorted table, 'in_order', or write the times with their offsets"
    )


def describe_skipped_time(timezone_name: str) -> str:
    """Return the error text for a wall-clock time that does not exist."""
    return (
        f"is skipped by a clock change in {timezone_name}: if the source's clock has a fixed offset, "
        "set timezone to that, like '-05:00'"
    )


def mark_second_occurrences(
    local_seconds: Int64Array, node: Int64Array, repeated_mask: BoolArray
) -> tuple[BoolArray, BoolArray]:
    """Use the row order to mark the times in `repeated_mask` that follow the clock change, and the unresolved ones.

    The rows can be sorted by time or by node and time, ascending or descending.

    >>> mark_second_occurrences(np.array([0, 10, 30, 20, 99]), np.zeros(5, int), np.arange(5) % 4 > 0)[0].tolist()
    [False, False, False, True, False]
    """
    later_mask = np.zeros_like(repeated_mask)
    unresolved_mask = np.zeros_like(repeated_mask)
    direction = -1 if np.sign(np.diff(local_seconds)).sum() < 0 else 1
    rows = np.flatnonzero(repeated_mask)[::direction]
    is_run_boundary = (np.abs(np.diff(rows)) > 1) | (np.diff(local_seconds[rows] // DAY) != 0)
    for run in np.split(rows, np.flatnonzero(is_run_boundary) + 1):
        reversals = np.flatnonzero(np.diff(local_seconds[run]) < 0) + 1
        if not np.ptp(local_seconds[run]):
            # Hourly times never decrease, so each node's second row is the second occurrence.
            _, first_indices, counts = np.unique(node[run], return_index=True, return_counts=True)
            later_mask[np.delete(run, first_indices)] = True
            unresolved_mask[run[first_indices[counts != 2]]] = True
        elif len(reversals) == 1:
            later_mask[run[reversals[0] :]] = True
        else:
            unresolved_mask[run] = True
    return later_mask, unresolved_mask
