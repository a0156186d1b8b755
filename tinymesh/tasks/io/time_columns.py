"""Conversion of a table's time, in one or several columns, to integer ticks."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import BoolArray, Int64Array, create_constant_column
from tinymesh.fold.config.schema import MAX_TICKS, TICKS_PER_SECOND, ParseOptions
from tinymesh.tasks.io import numeric_times, timezones
from tinymesh.tasks.io.cells import (
    TEXT,
    is_numeric,
    match_regex,
    sample_text,
    to_int64,
    to_mask,
    to_text,
    to_trimmed_text,
)
from tinymesh.tasks.io.parsing import parse_numerals
from tinymesh.tasks.io.sql import evaluate_sql
from tinymesh.tasks.io.table import Table
from tinymesh.tasks.io.ticks import scale_ticks
from tinymesh.tasks.io.timestamps import (
    NANOSECONDS_PER_SECOND,
    ParsedTimestamps,
    is_temporal,
    join_time_columns,
    parse_text_timestamps,
    parse_typed_timestamps,
)

SPREADSHEET_DAY_RANGE = 32874, 54789
"""The years 1990 to 2049 as spreadsheet serial numbers, which a date cell exports if it has lost its format."""

NUMERAL = re.compile(r"[-+]?[0-9., \xa0]+([eE][-+]?\d+)?")
NUMERIC_DATE = re.compile(r".*\.\d\d?\..*|\d{8} \d+")
DOTTED_MONTH = re.compile(r"(0[1-9]|1[0-2])\.(19|20)\d\d|(19|20)\d\d\.(0[1-9]|1[0-2])")


@frozen(eq=False)
class TickColumn:
    """Times as `ticks`, which are 0 in `missing_mask`.

    `options` includes the formats that the column showed. `repeated_count` counts the times in a repeated hour.
    """

    ticks: Int64Array
    ticks_per_second: int
    missing_mask: BoolArray
    options: ParseOptions
    repeated_count: int = 0

    def to_tick_rate(self, ticks_per_second: int) -> TickColumn:
        """Return the same times at `ticks_per_second`, a multiple of the current rate."""
        ticks = scale_ticks(self.ticks, ticks_per_second // self.ticks_per_second)
        return evolve(self, ticks=ticks, ticks_per_second=ticks_per_second)


def parse_time_column(table: Table, names: Sequence[str], options: ParseOptions, node: Int64Array) -> TickColumn:
    """Return the time in the columns `names` in the coarsest exact ticks. `node` serves `repeated_hour='in_order'`."""
    times = parse_time_values(table, names, options)
    if isinstance(times, TickColumn):
        return times
    seconds = times.subtract_offsets()
    repeated_count = 0
    if options.timezone != "UTC" and (times.is_local & ~times.missing_mask).any():
        offsets, repeated_count = resolve_local_offsets(table, names, times, node)
        seconds -= offsets
    ticks, ticks_per_second = combine_fractions(seconds, times.nanoseconds, 1)
    return TickColumn(ticks, ticks_per_second, times.missing_mask, times.options, repeated_count)


def resolve_local_offsets(
    table: Table, names: Sequence[str], times: ParsedTimestamps, node: Int64Array
) -> tuple[Int64Array, int]:
    """Return the UTC offset of each local time in `times` (0 for the others), and the count of repeated times."""
    options = times.options
    is_local = times.is_local & ~times.missing_mask
    reference = times.seconds if times.offset_reference is None else times.offset_reference
    before, after = (
        np.where(is_local, offsets, 0) for offsets in timezones.get_transition_offsets(reference, options.timezone)
    )
    table.reject_rows(names, before < after, timezones.describe_skipped_time(options.timezone))
    repeated_mask = before > after
    if options.repeated_hour is None:
        table.reject_rows(names, repeated_mask, timezones.describe_repeated_time(options.timezone))
    later_mask = repeated_mask & (options.repeated_hour == "later")
    if options.repeated_hour == "in_order" and repeated_mask.any():
        later_mask, unresolved_mask = timezones.mark_second_occurrences(times.seconds, node, repeated_mask)
        problem = "is in a repeated hour that the row order does not resolve: set repeated_hour to 'earlier' or 'later'"
        table.reject_rows(names, unresolved_mask, problem)
    return np.where(later_mask, after, before), int(np.count_nonzero(repeated_mask))


def parse_time_values(
    table: Table, names: Sequence[str], options: ParseOptions, *, years_are_dates: bool = False
) -> ParsedTimestamps | TickColumn:
    """Parse the columns `names` as timestamps with no time zone applied, or as ticks if they are plain numbers."""
    if len(names) > 1:
        return parse_text_timestamps(table, names, join_time_columns(table, names, options), options)
    name = names[0]
    column = table.columns[name]
    if is_temporal(column.type):
        return parse_typed_timestamps(table, name, options)
    if column.type == TEXT and not are_numerals(sample_text(column)):
        return parse_text_timestamps(table, names, column, options)
    if column.type != TEXT and not is_numeric(column.type):
        is_clock = pa.types.is_time(column.type)
        problem = "is a time of day: name the date's column too, before this one" if is_clock else "is not a time"
        table.reject_rows(name, to_mask(column.is_valid()), problem)
    return parse_numeric_times(table, name, options, years_are_dates)


def are_numerals(cells: Sequence[str]) -> bool:
    """Return whether most `cells` are numbers, as opposed to dates such as `31.01.2024` or `01.2024`."""
    short_cells = [cell[:100] for cell in cells]
    numeral_count = sum(bool(NUMERAL.fullmatch(cell)) and not NUMERIC_DATE.fullmatch(cell) for cell in short_cells)
    return 2 * numeral_count > len(cells) and not all(map(DOTTED_MONTH.fullmatch, cells))


def parse_numeric_times(
    table: Table, name: str, options: ParseOptions, years_are_dates: bool
) -> ParsedTimestamps | TickColumn:
    """Parse the numeric column `name` as dates written as digits, or else as a count of some unit."""
    integers, billionths, missing_mask = split_numbers(table, name, options)
    present_mask = ~missing_mask
    present = integers[present_mask] if missing_mask.any() else integers
    if len(present) and numeric_times.can_infer_format(options) and not billionths.any():
        is_declared = bool(options.date_order or options.detected_numbering)
        are_years = int(present.min()) in numeric_times.YEARS and int(present.max()) in numeric_times.YEARS
        if are_years and (years_are_dates or is_declared):
            return parse_compact_dates(table, name, integers * 100 + 1, missing_mask, options)
        if numeric_times.are_compact_dates(present):
            # A counter can also pass through the 12 months of one year.
            if present[0] < 10**6 and np.ptp(present) < 12 and not is_declared:
                problem = "could be a month or seconds: set date_order to 'ymd', or unit to 's'"
                table.reject_rows(name, present_mask, problem)
            return parse_compact_dates(table, name, integers, missing_mask, options)
        reject_ambiguous_dates(table, name, present, present_mask)
    if len(present) and options.detected_numbering == "epoch" and are_date_like_numbers(present):
        table.reject_rows(name, present_mask, "looks like a date, but the events have epoch times: use timestamps")
    if len(present) and options.infer_numeric_times:
        options = infer_time_unit(table, name, present, present_mask, options)
        validate_time_range(table, name, integers, present, options)
    return TickColumn(*combine_fractions(integers, billionths, options.ticks_per_second), missing_mask, options)


def parse_compact_dates(
    table: Table, name: str, integers: Int64Array, missing_mask: BoolArray, options: ParseOptions
) -> ParsedTimestamps:
    """Parse `integers` such as 20240131, from column `name`, as timestamps."""
    text = to_text(pa.chunked_array([pa.array(integers, mask=missing_mask)]))
    return parse_text_timestamps(table, [name], text, evolve(options, detected_numbering="digits"))


def reject_ambiguous_dates(table: Table, name: str, present: Int64Array, present_mask: BoolArray) -> None:
    """Raise `InputError` if the `present` values of column `name` could be dates in an unsupported digit format."""
    if date_formats := numeric_times.find_ambiguous_date_formats(present):
        hint = "set date_order to 'ymd'" if date_formats == ["YYYY"] else "write dates like 2025-03-04 or 2025-W10"
        problem = f"could be seconds or a date ({' or '.join(date_formats)}): {hint}, or set unit to 's'"
        table.reject_rows(name, present_mask, problem)


def are_date_like_numbers(numbers: Int64Array) -> bool:
    """Return whether `numbers` are no recent epoch times, and are spreadsheet day numbers or dates in digits."""
    return numeric_times.infer_epoch_unit(int(numbers.max())) is None and (
        are_spreadsheet_days(numbers)
        or numeric_times.are_compact_dates(numbers)
        or bool(numeric_times.find_ambiguous_date_formats(numbers))
    )


def are_spreadsheet_days(numbers: Int64Array) -> bool:
    """Return whether all `numbers` are in `SPREADSHEET_DAY_RANGE`."""
    return bool(SPREADSHEET_DAY_RANGE[0] <= numbers.min() <= numbers.max() <= SPREADSHEET_DAY_RANGE[1])


def cast_integers(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Cast `column` to int64, or return None unless every cell is an exact integer or a string of digits."""
    if column.type == TEXT and not pc.all(pc.ascii_is_decimal(column)).as_py():
        column = to_trimmed_text(column)
        if not pc.all(pc.ascii_is_decimal(column)).as_py():
            return None
    # A large float stands for its shortest decimal representation, not for its binary value.
    if pa.types.is_floating(column.type) and (column.type != pa.float64() or (np.abs(column) > 2**53).any()):
        return None
    try:
        return column.cast(pa.int64())
    except pa.ArrowInvalid:
        return None


def split_numbers(table: Table, name: str, options: ParseOptions) -> tuple[Int64Array, Int64Array, BoolArray]:
    """Return the floor of each number in column `name`, the remaining billionths, and the mask of missing cells."""
    column = table.columns[name]
    zeros = create_constant_column(len(column), np.int64(0))
    if column.null_count == len(column):
        return zeros, zeros, np.ones(len(column), bool)
    if (integer_column := cast_integers(column)) is not None:
        integers = to_int64(integer_column)
        table.reject_rows(name, (integers >= MAX_TICKS) | (integers <= -MAX_TICKS), "is not a time")
        return integers, zeros, to_mask(integer_column.is_null())
    numerals = text = to_trimmed_text(column)
    if column.type == TEXT:
        table.reject_rows(name, match_regex(text, r"\d[.,]\d{1,8}E\+"), "was rounded by a spreadsheet")
        numerals, _ = parse_numerals(table, name, options)
    parts = evaluate_sql(
        f"TRY_CAST(cell AS DECIMAL(28, 9)) AS exact, "
        f"CASE WHEN abs(exact) < {MAX_TICKS} THEN floor(exact)::BIGINT END AS integer, "
        f"((exact - floor(exact)) * {NANOSECONDS_PER_SECOND})::BIGINT AS billionths",
        numerals,
    )
    missing_mask = to_mask(text.is_null())
    table.reject_rows(name, to_mask(parts["integer"].is_null()) & ~missing_mask, "is not a time")
    return to_int64(parts["integer"]), to_int64(parts["billionths"]), missing_mask


def infer_time_unit(
    table: Table, name: str, present: Int64Array, present_mask: BoolArray, options: ParseOptions
) -> ParseOptions:
    """Return `options` with the unit and numbering of the `present` values, unless an earlier table set them."""
    if options.detected_numbering not in (None, "digits"):
        return options
    epoch_unit = numeric_times.infer_epoch_unit(int(np.median(present[:: len(present) // 1000 + 1])))
    if options.unit is None:
        if table.delimiter and are_spreadsheet_days(present):
            problem = "could be seconds or a spreadsheet's day number: save the times as dates, or set unit to 's'"
            table.reject_rows(name, present_mask, problem)
        if epoch_unit not in (None, "s"):
            options = evolve(options, unit=epoch_unit)
    return evolve(options, detected_numbering="epoch" if epoch_unit == (options.unit or "s") else "counter")


def validate_time_range(
    table: Table, name: str, integers: Int64Array, present: Int64Array, options: ParseOptions
) -> None:
    """Raise `InputError` if the minimum or maximum of the `present` values is implausible in `options.unit`."""
    for number in int(present.min()), int(present.max()):
        if problem := numeric_times.describe_unit_mismatch(number, options):
            table.reject_rows(name, integers == number, problem)
        if options.unit is None and abs(number) >= numeric_times.MAX_EPOCH_SECONDS:
            problem = "is thousands of years away as seconds: set unit to 'ms', 'us' or 'ns', or to 's' to confirm it"
            table.reject_rows(name, integers == number, problem)


def combine_fractions(integers: Int64Array, billionths: Int64Array, ticks_per_second: int) -> tuple[Int64Array, int]:
    """Return `integers + billionths / 1e9` in the coarsest exact ticks, and the new `ticks_per_second`."""
    if not billionths.any():
        return integers, ticks_per_second
    factor = next(
        factor for factor in TICKS_PER_SECOND.values() if not (billionths % (NANOSECONDS_PER_SECOND // factor)).any()
    )
    ticks = scale_ticks(integers, factor) + billionths // (NANOSECONDS_PER_SECOND // factor)
    return ticks, ticks_per_second * factor
