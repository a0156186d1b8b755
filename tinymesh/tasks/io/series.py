"""Reading of a regular series from an array, or from a table with one column for each node."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from attrs import evolve, field, frozen

from tinymesh.fold.common.array_ops import BoolArray, FloatArray, Int64Array, argsort_stable, mark_run_starts
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import MAX_TICKS, ParseOptions, Schema
from tinymesh.tasks.io import frames
from tinymesh.tasks.io.cells import TEXT, match_regex, sample_text
from tinymesh.tasks.io.column_names import find_column_index, normalize_column_name
from tinymesh.tasks.io.files import get_source_paths
from tinymesh.tasks.io.id_matching import match_ids
from tinymesh.tasks.io.loading import describe_source, load_table, translate_read_errors
from tinymesh.tasks.io.missing import RequiredField, count_nonzero_masks, select_complete_rows
from tinymesh.tasks.io.options import validate_parse_options
from tinymesh.tasks.io.parsing import parse_matrix
from tinymesh.tasks.io.table import Table
from tinymesh.tasks.io.time_columns import TickColumn, parse_time_values
from tinymesh.tasks.io.time_grid import Grid, infer_grid, localize_microseconds
from tinymesh.tasks.io.time_text import is_date_like
from tinymesh.tasks.io.timestamps import MICROSECONDS_PER_SECOND, is_temporal
from tinymesh.tasks.io.timezones import mark_repeated_times

MAX_CELLS = 20_000_000


@frozen(eq=False)
class Series:
    """`values` of shape `[steps, nodes]` from `first_step` on, NaN where missing. `grid` is None without dates."""

    values: FloatArray
    names: Sequence[Any] | None
    schema: Schema
    grid: Grid | None = None
    first_step: int = 0
    masks: Mapping[str, int] = field(factory=dict)
    sha256: str | None = None


@frozen(eq=False)
class RowTimes:
    """Each row's time in `local` and in `utc` microseconds. The two are equal where `is_naive`."""

    local: Int64Array
    utc: Int64Array
    is_naive: BoolArray
    missing_mask: BoolArray
    options: ParseOptions


def read_series(
    source: Any,
    time: Sequence[str],
    options: ParseOptions,
    *,
    use_column_timezone: bool = False,
    grid: Grid | None = None,
    nodes: Sequence[str] | None = None,
) -> Series:
    """Read an array, or a table whose rows are placed by the columns `time` or by a detected column of dates.

    A fitted model passes its `grid` and `nodes`, to get the same step indices and columns as in training.
    """
    validate_parse_options(options)
    if get_source_paths(source):
        if not time:
            raise InputError("time must name the column of dates when a series is read from a file")
    elif not time and (isinstance(source, np.ndarray | list | tuple) or not frames.is_table(source)):
        return Series(to_float_array(source), None, Schema("series", parse_options=options))
    else:
        with translate_read_errors(describe_source(source)):
            time, columns = select_frame_columns(source, time, options, grid, nodes)
            if not time:
                names = find_node_columns(nodes, list(columns))
                return Series(stack_columns(columns, names), names, Schema("series", parse_options=options))
        source = columns
    table = load_table(source, time, include_others=True, encoding=options.encoding)
    if use_column_timezone:
        options = evolve(options, timezone=table.get_timezone(time) or options.timezone)
    other_names = [name for name in table.columns if name not in time]
    names = find_node_columns(nodes, [name for name in other_names if not is_remark_column(table.columns[name])])
    series = build_dated_series(table, tuple(time), names, options, grid)
    return evolve(series, masks={**series.masks, **count_nonzero_masks(unread_columns=len(other_names) - len(names))})


def to_float_array(source: Any) -> FloatArray:
    """Convert an array-like `source` to floats, with NaN for masked cells."""
    try:
        values: FloatArray = np.ma.asarray(source, np.float64).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"a series must be an array of numbers: {error}") from None
    return values


def select_frame_columns(
    source: object, time: Sequence[str], options: ParseOptions, grid: Grid | None, nodes: Sequence[str] | None
) -> tuple[Sequence[str], dict[str, Any]]:
    """Return the names of a frame's time columns, if it has any, and its time and value columns."""
    data_columns = frames.get_data_columns(source)
    value_columns = dict(data_columns)
    if len(value_columns) < len(data_columns):
        raise InputError(f"{len(data_columns)} columns need as many different node names")
    columns = dict(frames.get_index_columns(source)) | value_columns
    # A model's date column can be an index in new data, or have another name.
    if options.detect_series_dates and (not time or (grid is not None and not set(time) <= set(columns))):
        time = next(([name] for name, cells in columns.items() if is_date_column(name, cells)), [])
    if not time:
        return [], value_columns
    header = list(columns)
    time = [header[find_column_index(name, header, describe_source(source))] for name in time]
    node_names = find_node_columns(nodes, [name for name in value_columns if name not in time])
    return time, {name: columns[name] for name in (*time, *node_names)}


def is_date_column(name: str, cells: Any) -> bool:
    """Return whether `cells` have a temporal type, or are text whose first value is a date."""
    column = frames.normalize_column_type(name, frames.to_arrow_column(name, cells))
    if column.type == TEXT:
        return any(map(is_date_like, sample_text(column)[:1]))
    return is_temporal(column.type)


def is_remark_column(column: pa.ChunkedArray) -> bool:
    """Return whether `column` has text, and no cell that starts with a number."""
    return column.type == TEXT and not match_regex(column, r"^\W*\d").any() and bool(sample_text(column))


def find_node_columns(nodes: Sequence[str] | None, header: Sequence[str]) -> Sequence[str]:
    """Return the name in `header` of each of `nodes`, or all of `header` if `nodes` is None."""
    if nodes is None:
        return header
    by_key = {normalize_column_name(name): name for name in header}
    by_id = dict(zip(match_ids(header, nodes), header, strict=True))
    names = []
    for node in nodes:
        if (name := by_id.get(node, by_key.get(normalize_column_name(node)))) is None:
            raise InputError(f"the series has no column {node!r}: name its columns after the nodes, or pass an array")
        names.append(name)
    return names


def stack_columns(columns: Mapping[str, Any], names: Sequence[str]) -> FloatArray:
    """Return the `columns` with `names` as a `[rows, len(names)]` array."""
    try:
        arrays = [frames.to_arrow_column(name, columns[name]).to_numpy().astype(np.float64) for name in names]
        return np.column_stack(arrays)
    except TypeError, ValueError:
        raise InputError("a series must be columns of numbers, all of one length, and at most one of dates") from None


def parse_row_times(table: Table, time: Sequence[str], options: ParseOptions) -> RowTimes:
    """Parse the columns `time`. With the time zone UTC, the local time of a row is that of its written offset."""
    times = parse_time_values(table, time, options, years_are_dates=True)
    if isinstance(times, TickColumn):
        scaled_ticks = times.ticks * (MICROSECONDS_PER_SECOND / times.ticks_per_second)
        table.reject_rows(time, np.abs(scaled_ticks) >= MAX_TICKS, "is out of range: check its unit")
        utc = scaled_ticks.round().astype(np.int64)
        local = localize_microseconds(utc, options.timezone)
        return RowTimes(local, utc, np.zeros(len(table), bool), times.missing_mask, times.options)
    microseconds = times.nanoseconds // 1000
    utc = times.subtract_offsets() * MICROSECONDS_PER_SECOND + microseconds
    local = times.seconds * MICROSECONDS_PER_SECOND + microseconds
    if options.timezone != "UTC":
        local = np.where(times.is_local, local, localize_microseconds(utc, options.timezone))
    return RowTimes(local, utc, times.is_local, times.missing_mask, times.options)


def build_dated_series(
    table: Table, time: tuple[str, ...], names: Sequence[str], options: ParseOptions, grid: Grid | None
) -> Series:
    """Assign each row of the columns `names` to the step of its `time`, on `grid` or on an inferred grid."""
    if not names:
        raise InputError("a series needs a column of numbers beside its dates")
    values, decimal_mark = parse_matrix(table, names, options)
    times = parse_row_times(table, time, options)
    keep_mask, masks = select_complete_rows(table, [RequiredField("time", time, times.missing_mask)], "rows")
    grid = grid or infer_grid(times.local[keep_mask], times.utc[keep_mask])
    steps, remainders = grid.locate_times(times.local, times.utc)
    problem = "falls between the series' regular steps: resample it, or read it with `read_events`"
    table.reject_rows(time, (remainders != 0) & keep_mask, problem)

    rows = np.flatnonzero(keep_mask)
    first_step = int(steps[rows].min())
    steps -= first_step
    rows = rows[np.argsort(times.utc[rows], kind="stable")]
    rows, duplicate_counts = drop_duplicate_steps(table, time, times, values, steps, rows[argsort_stable(steps[rows])])
    step_count = int(steps[rows[-1]]) + 1
    if step_count * len(names) > MAX_CELLS:
        outlier = rows[0] if np.median(steps[rows]) > step_count / 2 else rows[-1]
        problem = f"makes the series {step_count:,} steps long, over the limit of {MAX_CELLS:,} cells"
        table.reject_rows(time, np.arange(len(table)) == outlier, problem)

    regular_values = np.full((step_count, len(names)), np.nan)
    regular_values[steps[rows]] = values[rows]
    masks |= duplicate_counts
    masks |= count_nonzero_masks(missing_steps=step_count - len(rows), missing_values=np.isnan(values[rows]))
    options = evolve(times.options, detected_decimal=options.detected_decimal or decimal_mark)
    schema = Schema("series", parse_options=options, series_time=time)
    return Series(regular_values, names, schema, grid, first_step, masks, table.sha256)


def drop_duplicate_steps(
    table: Table, time: Sequence[str], times: RowTimes, values: FloatArray, steps: Int64Array, rows: Int64Array
) -> tuple[Int64Array, dict[str, int]]:
    """Return the first of the sorted `rows` at each step, and counts of the others.

    Rows at one step must have equal `values`, unless they are the two occurrences of a repeated hour.
    """
    duplicate_indices = np.flatnonzero(~mark_run_starts(steps[rows]))
    current = rows[duplicate_indices]
    previous = rows[duplicate_indices - 1]
    is_repeated_hour = times.local[current] - times.utc[current] != times.local[previous] - times.utc[previous]
    local_seconds = times.local[current] // MICROSECONDS_PER_SECOND
    is_repeated_hour |= times.is_naive[current] & mark_repeated_times(local_seconds, times.options.timezone)
    is_equal = np.isclose(values[current], values[previous], 0, 0, equal_nan=True).all(1)
    problem = "is the time of another row too: keep one row for each time, or set timezone if the clocks went back"
    table.reject_rows(time, np.isin(np.arange(len(table)), current[~is_equal & ~is_repeated_hour]), problem)
    counts = count_nonzero_masks(repeated_rows=~is_repeated_hour, rows_in_repeated_hour=is_repeated_hour)
    return np.delete(rows, duplicate_indices), counts
