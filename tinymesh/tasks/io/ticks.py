"""Conversion of single times, such as a stream's cutoff or a split boundary, to integer ticks."""

import math
import re
from datetime import date, datetime, timedelta
from fractions import Fraction
from functools import partial

import numpy as np

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.time_units import DAY
from tinymesh.fold.config.schema import MAX_TICKS, ParseOptions, Schema
from tinymesh.fold.index.columns import Clock
from tinymesh.fold.records import normalize_id
from tinymesh.tasks.io import time_text
from tinymesh.tasks.io.numeric_times import YEARS, describe_unit_mismatch, is_compact_date
from tinymesh.tasks.io.timezones import (
    EPOCH,
    describe_repeated_time,
    describe_skipped_time,
    get_transition_offsets,
    localize_seconds,
)

type TimeLike = str | int | float | date | np.datetime64 | tuple[object, ...]
"""Text, a date or datetime, a number in the table's unit, or the cells of a multi-column time."""

NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e[-+]?\d\d?)?")


def to_local_seconds(ticks: Int64Array, schema: Schema) -> Int64Array:
    """Convert `ticks` to wall-clock seconds in the schema's time zone, without a copy if they are equal."""
    seconds = ticks if schema.ticks_per_second == 1 else ticks // schema.ticks_per_second
    return localize_seconds(seconds, schema.parse_options.timezone)


def create_local_clock(schema: Schema) -> Clock:
    """Return `to_local_seconds` with `schema` bound."""
    return partial(to_local_seconds, schema=schema)


def resolve_offset(local_seconds: int, text: str, options: ParseOptions) -> int:
    """Return the UTC offset of one wall-clock time, whose `text` is for error messages."""
    if options.timezone == "UTC":
        return 0
    before, after = (int(side[0]) for side in get_transition_offsets(np.array([local_seconds]), options.timezone))
    if before < after:
        raise InputError(f"{text} {describe_skipped_time(options.timezone)}")
    if before > after and options.repeated_hour not in ("earlier", "later"):
        raise InputError(f"{text} {describe_repeated_time(options.timezone)}")
    return after if options.repeated_hour == "later" else before


def parse_timestamp_text(text: str, options: ParseOptions) -> Fraction:
    """Return the epoch seconds of a timestamp in `text`, with the same grammar as a table's column."""
    date_text, clock, fraction, suffix = time_text.split_timestamp(text)
    date_order = options.date_order or options.detected_date_order
    orders = [date_order] if date_order else time_text.DATE_ORDERS
    midnights = {midnight for order in orders if (midnight := time_text.parse_date(date_text, order)) is not None}
    parsed_clock = time_text.parse_clock(clock, suffix)
    if not midnights or parsed_clock is None:
        raise InputError(f"{text[:80]!r} {time_text.describe_invalid_time(date_text)}")
    if len(midnights) > 1:
        raise InputError(f"{text!r} could be read two ways: write it like 2025-09-26, or fit with a date_order")
    midnight = midnights.pop()
    time_of_day, offset = parsed_clock
    if offset is None:
        # A clock time from 24:00 on has the offset of its date's noon, as in GTFS.
        offset = resolve_offset(midnight + (time_of_day if time_of_day < DAY else DAY // 2), text, options)
    return midnight + time_of_day - offset + Fraction(f"0.{fraction[:9] or 0}")


def format_time(time: TimeLike) -> str:
    """Return `time` as the text that a table's cell would have."""
    if isinstance(time, tuple | list):
        cells = [str(normalize_id(cell)) for cell in time]
        time = time_text.join_time_cells([cells[0].removesuffix(" 00:00:00"), *cells[1:]]) if cells else ""
    if getattr(time, "ndim", 0) or normalize_id(time) is None:
        raise InputError(f"{time} is not a time")
    if isinstance(time, np.datetime64):
        return str(time.astype(np.promote_types(time.dtype, "M8[s]")))
    return str(normalize_id(time)).strip()


def to_epoch_seconds(time: TimeLike, options: ParseOptions) -> Fraction:
    """Return `time` as exact seconds since the epoch. A pandas period stands for its start."""
    time = getattr(time, "start_time", time)
    if isinstance(time, datetime) and time == time and (offset := time.utcoffset()) is not None:
        microseconds = (time.replace(tzinfo=None) - EPOCH - offset) // timedelta.resolution
        return Fraction(microseconds * 1000 + getattr(time, "nanosecond", 0), 10**9)
    text = format_time(time)
    if not NUMBER.fullmatch(text):
        return parse_timestamp_text(text, options)
    if options.detected_numbering == "digits" and text.isdecimal():
        if int(text) in YEARS:
            return parse_timestamp_text(f"{text}-01", options)
        if is_compact_date(int(text)):
            return parse_timestamp_text(text, options)
    number = Fraction(text)
    validate_epoch_unit(int(number), options)
    return number / options.ticks_per_second


def validate_epoch_unit(number: int, options: ParseOptions) -> None:
    """Raise `InputError` if `number` is a recent epoch time in another unit than the table's."""
    if problem := describe_unit_mismatch(number, options):
        raise InputError(f"time {number} {problem}")


def to_integer_ticks(time: TimeLike, schema: Schema) -> int:
    """Return `time` in the ticks of `schema`, raising `InputError` if it is between two ticks."""
    options = schema.parse_options
    numbers_are_ticks = schema.ticks_per_second == options.ticks_per_second and options.detected_numbering != "digits"
    if numbers_are_ticks and isinstance(time, int | np.integer):
        validate_epoch_unit(int(time), options)
        return int(time)
    ticks = to_epoch_seconds(time, options) * schema.ticks_per_second
    if ticks.denominator != 1:
        raise InputError(f"time {time} is finer than the stream's tick: start it with tick='ms', 'us' or 'ns'")
    return int(ticks)


def scale_ticks(ticks: Int64Array, factor: int) -> Int64Array:
    """Return `ticks * factor`, raising `InputError` if that would reach `MAX_TICKS`."""
    if factor == 1:
        return ticks
    if (largest := int(np.abs(ticks).max(initial=0))) * factor >= MAX_TICKS:
        raise InputError(f"time {largest} is too large for a resolution of 1/{factor:,}: check its unit")
    return ticks * factor


def validate_time_unit(ticks: int, reference_ticks: int, schema: Schema) -> None:
    """Raise `InputError` if `ticks` exceeds an epoch time `reference_ticks` by so much that its unit must differ."""
    ticks_per_second = schema.ticks_per_second
    if abs(ticks) >= MAX_TICKS or 1e8 * ticks_per_second < reference_ticks < ticks / 100:
        raise InputError(
            f"time {ticks // ticks_per_second} s is far beyond the events' {reference_ticks // ticks_per_second} s: "
            f"pass a timestamp, or a number in the events' unit ({schema.parse_options.unit or 's'}); "
            "the cutoffs in results are ticks"
        )


def parse_split_boundaries(
    schema: Schema, validation_from: TimeLike | None, test_from: TimeLike | None
) -> tuple[int, int] | None:
    """Return the first ticks of the validation and test splits, or None if neither boundary is set."""
    if validation_from is None and test_from is None:
        return None
    if validation_from is None or test_from is None:
        raise InputError("set both validation_from and test_from, or neither")
    validation_tick, test_tick = (
        math.ceil(to_epoch_seconds(time, schema.parse_options) * schema.ticks_per_second)
        for time in (validation_from, test_from)
    )
    if max(abs(validation_tick), abs(test_tick)) >= 2**63:
        raise InputError(f"validation_from={validation_from} or test_from={test_from} is out of range")
    return validation_tick, test_tick
