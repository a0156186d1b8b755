"""Parsing of timestamp columns, typed or text, before a time zone is applied."""

import re
from collections.abc import Sequence
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, BoolArray, Int64Array, create_constant_column
from tinymesh.fold.common.time_units import DAY
from tinymesh.fold.config.schema import TICKS_PER_SECOND, DateOrder, ParseOptions
from tinymesh.tasks.io import time_text
from tinymesh.tasks.io.cells import (
    TEXT,
    WHITESPACE,
    encode_cells,
    get_type_timezone,
    sample_text,
    to_int64,
    to_mask,
    to_text,
    to_trimmed_text,
    try_cast_text,
)
from tinymesh.tasks.io.sql import evaluate_sql, quote_string
from tinymesh.tasks.io.table import Table
from tinymesh.tasks.io.timezones import localize_seconds

NULL_TIME = -(2**63)
NANOSECONDS_PER_SECOND = 10**9
MICROSECONDS_PER_SECOND = 10**6
ISO_LOCAL = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?")
ISO_WITH_OFFSET = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[-+]\d\d(:?\d\d)?)")
SPACE_SEPARATED = r"\d+[-./]\d+[-./]\d+( \d\d?:\d\d(:\d\d)?( [AP]M)?)?"
MIN_SECONDS = (date.min - time_text.EPOCH_DATE).days * DAY
MAX_TYPED_SECONDS = 2**42
"""About 139,000 years, which excludes DuckDB's infinite dates."""


@frozen(eq=False)
class ParsedTimestamps:
    """Times as `seconds` on a clock that is `utc_offset` seconds ahead of UTC, or is local where that is `NULL_TIME`.

    `options` includes the date order that the column showed. `offset_reference` has the wall-clock times whose offsets
    apply, if they differ from `seconds`: a clock time from 24:00 on has the offset of its date's noon, as in GTFS.
    """

    seconds: Int64Array
    nanoseconds: Int64Array
    utc_offset: Int64Array
    missing_mask: BoolArray
    options: ParseOptions
    offset_reference: Int64Array | None = None

    @classmethod
    def from_arrow(cls, column: pa.ChunkedArray, options: ParseOptions) -> ParsedTimestamps:
        """Convert a timestamp, date or duration column. Zoned timestamps and durations have the offset 0."""
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("s"), safe=False)
        ticks = to_int64(column)
        ticks_per_second = TICKS_PER_SECOND[column.type.unit]
        seconds = ticks // ticks_per_second
        nanoseconds = (ticks - seconds * ticks_per_second) * (NANOSECONDS_PER_SECOND // ticks_per_second)
        is_absolute = pa.types.is_duration(column.type) or get_type_timezone(column.type)
        utc_offset = create_constant_column(len(column), np.int64(0 if is_absolute else NULL_TIME))
        return cls(seconds, nanoseconds, utc_offset, to_mask(column.is_null()), options)

    @property
    def is_local(self) -> BoolArray:
        """The mask of times that have no UTC offset."""
        mask: BoolArray = self.utc_offset == NULL_TIME
        return mask

    def subtract_offsets(self) -> Int64Array:
        """Return epoch seconds for times with an offset, and wall-clock seconds for the others."""
        return self.seconds - np.where(self.is_local, 0, self.utc_offset)


def is_temporal(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a timestamp, date or duration type."""
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type) or pa.types.is_duration(data_type))


def parse_typed_timestamps(table: Table, name: str, options: ParseOptions) -> ParsedTimestamps:
    """Convert the timestamp, date or duration column `name`, rejecting infinite values."""
    column = table.columns[name]
    timestamps = ParsedTimestamps.from_arrow(column, options)
    is_infinite = np.abs(timestamps.seconds) > MAX_TYPED_SECONDS
    if not pa.types.is_date(column.type) and column.type.unit == "ns":
        is_infinite = np.abs(to_int64(column)) == np.iinfo(np.int64).max
    table.reject_rows(name, is_infinite, "is not a time")
    return timestamps


def parse_iso_timestamps(column: pa.ChunkedArray, options: ParseOptions) -> ParsedTimestamps | None:
    """Parse a text column with Arrow, or return None unless it is ISO 8601 throughout with all or no offsets."""
    first_cell = "".join(sample_text(column)[:1])
    if ISO_LOCAL.fullmatch(first_cell):
        local_times = try_cast_text(column, pa.timestamp("us"))
        return None if local_times is None else ParsedTimestamps.from_arrow(local_times, options)
    if not ISO_WITH_OFFSET.fullmatch(first_cell):
        return None
    instants = try_cast_text(column, pa.timestamp("us", "UTC"))
    if instants is None:
        return None
    local_text = pc.utf8_slice_codeunits(pc.utf8_ltrim(column, WHITESPACE), 0, len("2025-03-04T08:00:00"))
    local_times = try_cast_text(local_text, pa.timestamp("s"))
    if local_times is None:
        return None
    timestamps = ParsedTimestamps.from_arrow(instants, options)
    local_seconds = to_int64(local_times)
    return evolve(timestamps, seconds=local_seconds, utc_offset=local_seconds - timestamps.seconds)


def format_time_part(table: Table, name: str, options: ParseOptions) -> pa.ChunkedArray:
    """Return one column of a multi-column time as text: a timestamp as its date, and a duration as a clock time."""
    column = table.columns[name]
    if pa.types.is_timestamp(column.type):
        timestamps = parse_typed_timestamps(table, name, options)
        seconds = timestamps.seconds
        if get_type_timezone(column.type):
            seconds = localize_seconds(seconds, table.get_timezone([name]) or options.timezone)
        has_clock = ((seconds % DAY != 0) | (timestamps.nanoseconds != 0)) & ~timestamps.missing_mask
        table.reject_rows(name, has_clock, "has a time of day already: use this column alone as the time")
        dates = pa.array((seconds // DAY).astype("M8[D]"), mask=timestamps.missing_mask)
        return to_text(pa.chunked_array([dates]))
    if pa.types.is_duration(column.type):
        microseconds = column.cast(pa.duration("us"), safe=False).cast(pa.int64())
        table.reject_rows(name, to_int64(microseconds) < 0, "is a negative duration, so it is not a time of day")
        return evaluate_sql("cell // 3600000000 || strftime(make_timestamp(cell), ':%M:%S.%f')", microseconds)[0]
    text = to_trimmed_text(column)
    if pc.any(pc.ends_with(text, ".0")).as_py():
        text = pc.replace_substring_regex(text, r"^(\d+)\.0$", r"\1")
    return text


def join_time_columns(table: Table, names: Sequence[str], options: ParseOptions) -> pa.ChunkedArray:
    """Return `time_text.join_time_cells` for each row of the columns `names`, or null where any cell is missing."""
    parts = [format_time_part(table, name, options) for name in names]
    first_cells = ["".join(sample_text(part)[:1]) for part in parts]
    date_count = time_text.count_date_cells(first_cells)
    text = join_text(parts[:date_count], "-")
    has_year = any(len(cell) == 4 and cell.isdigit() for cell in first_cells[:date_count])
    if date_count > 1 and not (has_year or options.date_order or options.detected_date_order):
        problem = "has no four-digit year: add a year column, or set date_order if one of these is a two-digit year"
        table.reject_rows(names, to_mask(text.is_valid()), problem)
    if date_count == len(parts):
        return text
    clock = join_text(parts[date_count:], ":")
    is_hour = pc.ascii_is_decimal(clock)
    return join_text([text, pc.if_else(is_hour, join_text([clock, pa.scalar("", TEXT)], ":"), clock)], " ")


def join_text(parts: Sequence[pa.ChunkedArray | pa.Scalar], separator: str) -> pa.ChunkedArray:
    """Concatenate the text `parts` of each row with `separator`."""
    return pc.binary_join_element_wise(*parts, pa.scalar(separator, TEXT))


def split_timestamps(text: pa.ChunkedArray) -> pa.Table:
    """Return `time_text.split_timestamp` of each cell, as one column for each group."""
    rewritten = "upper(cell)"
    for pattern, replacement in time_text.REWRITE_RULES:
        rewritten = f"regexp_replace({rewritten}, {quote_string(pattern)}, {quote_string(replacement)})"
    groups = list(time_text.TIMESTAMP_GROUPS)
    by_regex = f"regexp_extract({rewritten}, {quote_string(time_text.TIMESTAMP_PATTERN)}, {groups}, 's')"
    # Splitting at spaces is several times faster, and gives the same groups for the most common formats.
    by_spaces = (
        "{date: split_part(cell, ' ', 1), clock: split_part(cell, ' ', 2), "
        "fraction: '', suffix: split_part(cell, ' ', 3)}"
    )
    is_simple = f"regexp_full_match(cell, '{SPACE_SEPARATED}')"
    return evaluate_sql(f"unnest(CASE WHEN {is_simple} THEN {by_spaces} ELSE {by_regex} END)", text)


def parse_text_timestamps(
    table: Table, names: Sequence[str], text: pa.ChunkedArray, options: ParseOptions
) -> ParsedTimestamps:
    """Parse the `text` of the columns `names`. Each distinct date and clock time is parsed once."""
    timestamps = parse_iso_timestamps(text, options)
    # Arrow accepts the year 0000, which databases use as a placeholder.
    if timestamps is not None and timestamps.seconds.min() >= MIN_SECONDS:
        return timestamps
    groups = split_timestamps(to_trimmed_text(text))
    dates, date_codes = encode_cells(groups["date"])
    midnights, options = parse_dates(table, names, dates, date_codes, options)
    time_of_day, utc_offset = parse_clocks(groups["clock"], groups["suffix"])
    table.reject_rows(names, time_of_day == NULL_TIME, f"is not a time: {time_text.FORMAT_HINT}")
    nanoseconds = to_int64(pc.ascii_rpad(pc.utf8_slice_codeunits(groups["fraction"], 0, 9), 9, "0"))
    offset_reference = midnights + np.where(time_of_day < DAY, time_of_day, DAY // 2)
    missing_mask = date_codes == NULL_INDEX
    return ParsedTimestamps(midnights + time_of_day, nanoseconds, utc_offset, missing_mask, options, offset_reference)


def parse_clocks(clocks: pa.ChunkedArray, suffixes: pa.ChunkedArray) -> tuple[Int64Array, Int64Array]:
    """Return each row's seconds since midnight (`NULL_TIME` if invalid) and UTC offset (`NULL_TIME` if absent)."""
    distinct_clocks, codes = encode_cells(join_text([clocks, suffixes], "|"))
    results = [time_text.parse_clock(*clock.split("|", 1)) or (NULL_TIME, None) for clock in distinct_clocks]
    seconds = np.array([*(seconds for seconds, _ in results), 0], np.int64)
    offsets = np.array([*(NULL_TIME if offset is None else offset for _, offset in results), 0], np.int64)
    return seconds[codes], offsets[codes]


def parse_dates(
    table: Table, names: Sequence[str], dates: Sequence[str], codes: Int64Array, options: ParseOptions
) -> tuple[Int64Array, ParseOptions]:
    """Return each row's midnight, and `options` with the date order if the `dates` determine it.

    Without `options.date_order`, the order must be the only one that fits every row, or the detected one.
    """
    orders = [options.date_order] if options.date_order else time_text.DATE_ORDERS
    midnights = {order: parse_distinct_dates(dates, order) for order in orders}
    error_counts = {order: np.count_nonzero(midnights[order] == NULL_TIME) for order in orders}
    best_orders = [order for order in orders if error_counts[order] == min(error_counts.values())]
    order, *alternatives = [order for order in best_orders if order == options.detected_date_order] or best_orders
    row_midnights = midnights[order][codes]
    if (invalid_mask := row_midnights == NULL_TIME).any():
        problem = time_text.describe_invalid_time(dates[codes[invalid_mask.argmax()]])
        table.reject_rows(
            names, invalid_mask, f"{problem} (date_order is {order!r})" if options.date_order else problem
        )
    for alternative in alternatives:
        problem = f"could be read two ways: set date_order to {order!r} or {alternative!r}"
        table.reject_rows(names, (midnights[order] != midnights[alternative])[codes], problem)
    if len(best_orders) < len(orders) and options.detected_date_order is None:
        options = evolve(options, detected_date_order=order)
    return row_midnights, options


def parse_distinct_dates(dates: Sequence[str], order: DateOrder) -> Int64Array:
    """Return the epoch seconds of `dates` in `order` (`NULL_TIME` if invalid), and a final 0 for `NULL_INDEX`."""
    midnights = (time_text.parse_date(text, order) for text in dates)
    return np.array([*(NULL_TIME if midnight is None else midnight for midnight in midnights), 0], np.int64)
