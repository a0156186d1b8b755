"""Polled vehicle positions as encoded columns, from snapshots or from a flat table."""

from collections.abc import Mapping, Sequence, Set
from pathlib import Path

import numpy as np
import pyarrow as pa
from attrs import frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, BoolArray, Int64Array
from tinymesh.fold.config.schema import ParseOptions
from tinymesh.tasks.gtfs.position_columns import HEADER_NAMES, resolve_columns
from tinymesh.tasks.gtfs.snapshots import find_snapshots, read_snapshots
from tinymesh.tasks.gtfs.trip_instances import IdColumn, identify_trips
from tinymesh.tasks.io.cells import NULL_TOKENS, sample_text, to_int64, to_mask
from tinymesh.tasks.io.column_names import normalize_column_name
from tinymesh.tasks.io.files import get_source_paths
from tinymesh.tasks.io.loading import describe_source, load_table, read_header
from tinymesh.tasks.io.missing import RequiredField, count_nonzero_masks, select_complete_rows
from tinymesh.tasks.io.numeric_times import RECENT_EPOCH_RANGE, infer_epoch_unit
from tinymesh.tasks.io.parsing import parse_ids
from tinymesh.tasks.io.table import Table
from tinymesh.tasks.io.time_columns import parse_time_column
from tinymesh.tasks.io.timezones import get_timezone

STATUSES = ("INCOMING_AT", "STOPPED_AT", "IN_TRANSIT_TO")
INCOMING_AT, STOPPED_AT, IN_TRANSIT_TO = range(len(STATUSES))
STATUS_CODES = {text: code for code, name in enumerate(STATUSES) for text in (normalize_column_name(name), str(code))}
MAX_EPOCH_DIGITS = 19


@frozen(eq=False)
class PositionTable:
    """One row (a poll) for each vehicle in each snapshot. `time` is the vehicle's, and at most `feed_time`.

    Times are epoch seconds, and `status` indexes `STATUSES`. `instance` tells apart the runs of one `actor`.
    `label` names the source in error messages.
    """

    feed_time: Int64Array
    time: Int64Array
    status: Int64Array
    actor: IdColumn
    instance: IdColumn
    stop: IdColumn
    route: IdColumn
    sequence: IdColumn
    label: str
    timezone: str
    masks: Mapping[str, int]
    files: Sequence[Path]

    def __len__(self) -> int:
        return len(self.feed_time)


@frozen(eq=False)
class FieldReader:
    """Reads fields from the rows of `table` in `keep_mask`. `columns` maps each available field to its column."""

    table: Table
    columns: Mapping[str, str]
    keep_mask: BoolArray
    null_tokens: Set[str]

    def read_ids(self, field: str) -> IdColumn:
        """Return the ids of `field`, which are all missing if it has no column."""
        if field not in self.columns or self.table.columns[self.columns[field]].null_count == len(self.table):
            return IdColumn((), np.full(np.count_nonzero(self.keep_mask), NULL_INDEX))
        ids, codes = parse_ids(self.table, self.columns[field], self.null_tokens)
        return IdColumn(ids, codes[self.keep_mask])

    def read_statuses(self) -> Int64Array:
        """Return each row's index in `STATUSES`. The default is `IN_TRANSIT_TO`, as in the reference."""
        texts, codes = self.read_ids("status")
        distinct_statuses = [STATUS_CODES.get(normalize_column_name(text), NULL_INDEX) for text in texts]
        statuses: Int64Array = np.array([*distinct_statuses, IN_TRANSIT_TO])[codes]
        if (statuses == NULL_INDEX).any():
            is_invalid = self.keep_mask.copy()
            is_invalid[self.keep_mask] = statuses == NULL_INDEX
            problem = f"is not a status: expected {', '.join(STATUSES)} or their numbers, 0 to 2"
            self.table.reject_rows(self.columns["status"], is_invalid, problem)
        return statuses


def read_position_table(source: object, timezone: str | None, encoding: str) -> PositionTable:
    """Read snapshots or a flat table from `source`. The result can have no rows."""
    get_timezone(timezone or "UTC")
    if (discovered := find_snapshots(source)) is None:
        return read_flat_table(source, timezone, encoding)
    snapshots, other_file_count = discovered
    decoded = read_snapshots(snapshots)
    files = [snapshot for snapshot in snapshots if isinstance(snapshot, Path)]
    label = describe_source(source) if get_source_paths(source) else "this feed"
    columns = dict(zip(decoded.rows.column_names, decoded.rows.columns, strict=True))
    table = Table(columns, [(label, len(decoded.rows))], files=files)
    reader = FieldReader(table, {name: name for name in columns}, np.ones(len(table), bool), frozenset())
    feed_time = to_int64(columns["feed_time"])
    time = to_int64(columns["time"])
    has_no_time = to_mask(columns["time"].is_null())
    masks = {**decoded.masks, **count_nonzero_masks(other_files=other_file_count)}
    return build_position_table(reader, feed_time, time, has_no_time, label, timezone or "UTC", masks)


def read_flat_table(source: object, timezone: str | None, encoding: str) -> PositionTable:
    """Read a table with a row for each vehicle in each snapshot."""
    label = describe_source(source)
    columns = resolve_columns(read_header(source, HEADER_NAMES, encoding), label)
    table = load_table(source, list(columns.values()), encoding=encoding, allow_empty=True)
    time_columns = [columns[field] for field in ("feed_time", "time") if field in columns]
    timezone = timezone or table.get_timezone(time_columns) or "UTC"
    parsed_times = [parse_epoch_seconds(table, name, timezone) for name in time_columns]
    feed_time, has_no_feed_time = parsed_times[0]
    time, has_no_time = parsed_times[-1]
    keep_mask, masks = select_complete_rows(
        table, [RequiredField("feed_time", [columns["feed_time"]], has_no_feed_time)], "rows"
    )
    reader = FieldReader(table, columns, keep_mask, NULL_TOKENS)
    return build_position_table(
        reader, feed_time[keep_mask], time[keep_mask], has_no_time[keep_mask], label, timezone, masks
    )


def parse_epoch_seconds(table: Table, name: str, timezone: str) -> tuple[Int64Array, BoolArray]:
    """Return column `name` rounded down to epoch seconds, and the mask of its missing cells."""
    column = table.columns[name]
    # Skipping format detection for numeric epoch seconds keeps a stream's latency per snapshot low.
    if not len(column) or pa.types.is_integer(column.type) or pa.types.is_float64(column.type):
        values = np.asarray(column, np.float64)
        is_missing = np.isnan(values)
        if (is_missing | ((values >= 0) & (values < RECENT_EPOCH_RANGE[1]))).all():
            return np.nan_to_num(values).astype(np.int64), is_missing
    # A recent epoch time is never interpreted as a date, even if its digits are a valid one.
    first_text = next(iter(sample_text(column)), "")
    unit = infer_epoch_unit(int(first_text)) if first_text.isdecimal() and len(first_text) <= MAX_EPOCH_DIGITS else None
    options = ParseOptions(timezone, unit=unit, detected_numbering="epoch" if unit else None)
    times = parse_time_column(table, [name], options, np.zeros(len(table), np.int64))
    return times.ticks // times.ticks_per_second, times.missing_mask


def build_position_table(
    reader: FieldReader,
    feed_time: Int64Array,
    time: Int64Array,
    has_no_time: BoolArray,
    label: str,
    timezone: str,
    source_masks: Mapping[str, int],
) -> PositionTable:
    """Read the remaining fields, and fill in each row's missing values from that row alone."""
    actor, instance, trip_masks = identify_trips(reader.read_ids)
    # An archive that was flattened from snapshots has 0, the protobuf default, for a missing time.
    has_no_time = has_no_time | ((time == 0) & (feed_time >= RECENT_EPOCH_RANGE[0]))
    is_future = (time > feed_time) & ~has_no_time
    time_masks = count_nonzero_masks(missing_times=has_no_time, times_after_feed_time=is_future)
    return PositionTable(
        feed_time=feed_time,
        time=np.where(has_no_time | is_future, feed_time, time),
        status=reader.read_statuses(),
        actor=actor,
        instance=instance,
        stop=reader.read_ids("stop"),
        route=reader.read_ids("route"),
        sequence=reader.read_ids("stop_sequence"),
        label=label,
        timezone=timezone,
        masks={**source_masks, **time_masks, **trip_masks},
        files=reader.table.files,
    )
