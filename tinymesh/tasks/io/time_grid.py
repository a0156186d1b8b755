"""The regular time steps of a series, and the seasons that they imply."""

from datetime import timedelta

import numpy as np
from attrs import astuple, evolve, frozen

from tinymesh.fold.common.array_ops import FloatArray, Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.time_units import DAY
from tinymesh.fold.config.schema import MAX_TICKS, ParseOptions, Schema
from tinymesh.tasks.io import time_text
from tinymesh.tasks.io.ticks import TimeLike, to_epoch_seconds
from tinymesh.tasks.io.timestamps import MICROSECONDS_PER_SECOND
from tinymesh.tasks.io.timezones import localize_seconds, mark_repeated_times

MICROSECONDS_PER_DAY = DAY * MICROSECONDS_PER_SECOND
MICROSECONDS_PER_WEEK = 7 * MICROSECONDS_PER_DAY
HOURLY_SEASONS = 24, 168

# The values of `Grid.scale`, which saved models store.
LOCAL_SCALE = 0
MONTH_SCALE = 1
UTC_SCALE = 2


@frozen
class Grid:
    """Steps at `origin + n * step`, in local microseconds, months or UTC microseconds according to `scale`."""

    scale: int
    origin: int
    step: int

    def to_array(self) -> FloatArray:
        """Return `[scale, origin, step]`, as a model stores it."""
        return np.array(astuple(self), np.float64)

    def locate_times(self, local: Int64Array, utc: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Return the step index and the remainder of each time, given in `local` and in `utc` microseconds."""
        return np.divmod(convert_to_scale(self.scale, local, utc) - self.origin, self.step)


def convert_to_scale(scale: int, local: Int64Array, utc: Int64Array) -> Int64Array:
    """Return times, given in `local` and in `utc` microseconds, in the unit of `scale`."""
    if scale == MONTH_SCALE:
        return local.astype("M8[us]").astype("M8[M]").astype(np.int64)
    return local if scale == LOCAL_SCALE else utc


def fit_grid(scale: int, local: Int64Array, utc: Int64Array) -> tuple[Grid, bool]:
    """Return the grid on `scale` whose step is the most frequent gap, and whether every time is on it."""
    times = np.unique(convert_to_scale(scale, local, utc))
    gaps, counts = np.unique(np.diff(times), return_counts=True)
    step = int(gaps[counts.argmax()]) if len(gaps) else 1
    return Grid(scale, int(times[0]), step), not (gaps % step).any()


def infer_grid(local: Int64Array, utc: Int64Array) -> Grid:
    """Return a monthly grid for long steps that are not whole weeks, and else a local one unless only UTC fits."""
    local_grid, fits_local = fit_grid(LOCAL_SCALE, local, utc)
    if local_grid.step >= 28 * MICROSECONDS_PER_DAY and (local_grid.step % MICROSECONDS_PER_WEEK or not fits_local):
        return fit_grid(MONTH_SCALE, local, utc)[0]
    utc_grid, fits_utc = fit_grid(UTC_SCALE, local, utc)
    return utc_grid if fits_utc and not fits_local else local_grid


def localize_microseconds(utc: Int64Array, timezone_name: str) -> Int64Array:
    """Convert epoch microseconds to wall-clock microseconds in `timezone_name`."""
    seconds, microseconds = np.divmod(utc, MICROSECONDS_PER_SECOND)
    return localize_seconds(seconds, timezone_name) * MICROSECONDS_PER_SECOND + microseconds


def get_step_index(time: TimeLike, grid: Grid, schema: Schema) -> tuple[int, bool]:
    """Return the step index that a table's row at `time` would have, and whether `time` is in a repeated hour."""
    options = schema.parse_options
    microseconds = to_microseconds(time, options, "UTC")
    if abs(microseconds) >= MAX_TICKS:
        raise InputError(f"time {time} is out of range: check its unit")
    utc = np.array([microseconds])
    # Only a time with no offset depends on the zone in which it is parsed.
    if microseconds != to_microseconds(time, options, "+01:00"):
        local = utc
    elif options.timezone == "UTC":
        local = utc + parse_written_offset(time) * MICROSECONDS_PER_SECOND
    else:
        local = localize_microseconds(utc, options.timezone)
    steps, remainders = grid.locate_times(local, utc)
    if remainders[0]:
        raise InputError(f"time {time} falls between the series' regular steps")
    is_repeated = (
        grid.scale == LOCAL_SCALE and mark_repeated_times(local // MICROSECONDS_PER_SECOND, options.timezone)[0]
    )
    return int(steps[0]), bool(is_repeated)


def to_microseconds(time: TimeLike, options: ParseOptions, timezone_name: str) -> int:
    """Return the epoch microseconds of `time` if parsed in `timezone_name`, or the length of a duration."""
    if isinstance(time, timedelta | np.timedelta64):
        return int(np.timedelta64(time, "us").astype(np.int64))
    return round(to_epoch_seconds(time, evolve(options, timezone=timezone_name)) * MICROSECONDS_PER_SECOND)


def parse_written_offset(time: TimeLike) -> int:
    """Return the UTC offset in seconds that a text or multi-column `time` states, or 0."""
    text = time_text.join_time_cells(list(map(str, time))) if isinstance(time, tuple | list) else time
    if not isinstance(text, str):
        return 0
    _, clock, _, suffix = time_text.split_timestamp(text)
    _, offset = time_text.parse_clock(clock, suffix) or (0, None)
    return offset or 0


def get_yearly_period(grid: Grid) -> int | None:
    """Return the number of steps in a year if a step is longer than a day, and otherwise None."""
    if grid.scale == MONTH_SCALE:
        return max(12 // grid.step, 1)
    if grid.step > MICROSECONDS_PER_DAY:
        return max(round(52 * MICROSECONDS_PER_WEEK / grid.step), 1)
    return None


def infer_seasons(
    grid: Grid | None, values: FloatArray, day: int | None, period: int | None, max_period: int
) -> tuple[int, int]:
    """Return `day` and `period` in steps, filling in each None from `grid` or else from `HOURLY_SEASONS`."""
    if not all(steps is None or isinstance(steps, int | np.integer) for steps in (day, period)):
        raise InputError(f"day and period must be whole numbers of steps, not {day!r} and {period!r}")
    default_day, default_period = HOURLY_SEASONS
    if grid is not None and (yearly_period := get_yearly_period(grid)) is not None:
        default_day = 1
        default_period = max(min(yearly_period, max_period), day or 1)
    elif grid is not None and not MICROSECONDS_PER_DAY % grid.step:
        steps_per_day = MICROSECONDS_PER_DAY // grid.step
        steps_per_week = 7 * steps_per_day
        # A table of weekdays or opening hours has fewer rows in a week than the grid has steps.
        # A `period` that counts those rows means one week.
        phase_count = len(np.unique(np.flatnonzero(~np.isnan(values).all(1)) % steps_per_week))
        if period == phase_count < steps_per_week <= min(max_period, len(values) // 2):
            return steps_per_day, steps_per_week
        if (day or steps_per_day) <= (period or steps_per_week) <= max_period:
            default_day = steps_per_day
            default_period = steps_per_week
    return default_day if day is None else day, default_period if period is None else period
