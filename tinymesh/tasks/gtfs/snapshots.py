"""Decoding of GTFS-Realtime snapshots into the rows of a flat table."""

import glob
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from attrs import frozen
lazy from google.protobuf.message import DecodeError
lazy from google.transit.gtfs_realtime_pb2 import FeedMessage

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import TICKS_PER_SECOND
from tinymesh.tasks.io.cells import TEXT
from tinymesh.tasks.io.delimited import open_decompressed
from tinymesh.tasks.io.files import get_source_paths, is_table_file
from tinymesh.tasks.io.loading import translate_read_errors, validate_row_count
from tinymesh.tasks.io.numeric_times import MAX_EPOCH_SECONDS, infer_epoch_unit

SNAPSHOT_SUFFIXES = (".pb", ".pb.gz")
SIGNATURE = re.compile(
    rb"""
    \x0a [\x80-\xff]{0,4} [\x00-\x7f]     # The header's tag and varint length, then any of its fields:
    ( \x0a [\x01-\x08\x0b\x0c\x0e-\x1f]   # the version, with a length that is not a whitespace character,
    | [\x10\x18] )                        # or the incrementality or timestamp.
    | \x12 [\x80-\xff]{0,4} [\x00-\x7f]   # Protobuf fields can be in any order, so an entity can come first.
    """,
    re.VERBOSE,
)
"""The first bytes of a serialized FeedMessage, which include a control character that text files do not have."""

SIGNATURE_BYTES = 16
MAX_SNAPSHOT_BYTES = 2**26
ROW_TYPE = pa.struct(
    [(name, pa.int64()) for name in ("feed_time", "time", "stop_sequence", "status", "direction")]
    + [(name, TEXT) for name in ("trip", "vehicle", "route", "stop", "start_time", "start_date")]
    + [(name, TEXT) for name in ("affected_trip", "modified_start_time", "modified_start_date")]
)
OTHER_FEED_TYPES = {"trip_update": "a TripUpdates", "alert": "an Alerts"}


@frozen(eq=False)
class Snapshots:
    """A row of `ROW_TYPE` for each vehicle in each snapshot, and counts of the content that has no row."""

    rows: pa.Table
    masks: Mapping[str, int]


def find_snapshots(source: object) -> tuple[list[Any], int] | None:
    """Return the snapshots of `source` and the number of other files beside them, or None for a flat table."""
    snapshots: list[Any] = []
    other_file_count = 0
    other_labels = []
    for item in source if isinstance(source, list | tuple) else [source]:
        if isinstance(item, bytes | bytearray | memoryview) or type(item).__name__ == "FeedMessage":
            snapshots.append(item)
        elif not (paths := get_source_paths(item)):
            other_labels.append(f"a {type(item).__name__}")
        else:
            snapshot_files, file_count = find_snapshot_files(paths[0])
            snapshots += snapshot_files
            other_file_count += file_count - len(snapshot_files)
            if not snapshot_files:
                other_labels.append(str(paths[0]))
    if snapshots and other_labels:
        raise InputError(f"{other_labels[0]} is not a GTFS-Realtime snapshot, unlike other items of source")
    return None if other_labels else (snapshots, other_file_count)


def find_snapshot_files(path: Path) -> tuple[list[Path], int]:
    """Return the snapshot files and the number of all files at `path`: a file, a directory tree or a glob pattern."""
    with translate_read_errors(str(path)):
        if path.exists() and not path.is_dir():
            return ([path] if path.is_file() and is_snapshot(path) else []), 1
        pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
        # `Path.glob` does not accept absolute patterns.
        files = [file for file in sorted(map(Path, glob.glob(pattern, recursive=True))) if file.is_file()]  # noqa: PTH207
        snapshot_files = list(filter(is_snapshot, files))
    if path.is_dir() and not snapshot_files and not any(is_table_file(file.relative_to(path)) for file in files):
        raise InputError(f"the directory {path} contains no GTFS-Realtime snapshot and no CSV, TSV or Parquet file")
    return snapshot_files, len(files)


def is_snapshot(path: Path) -> bool:
    """Return whether `path` has one of `SNAPSHOT_SUFFIXES` or starts with `SIGNATURE`."""
    if path.name.lower().endswith(SNAPSHOT_SUFFIXES):
        return True
    with open_decompressed(path) as file:
        return bool(SIGNATURE.match(file.read(SIGNATURE_BYTES)))


def read_snapshots(snapshots: Sequence[Any]) -> Snapshots:
    """Decode paths, byte strings or messages. Trip updates or alerts without any vehicle are an error."""
    chunks = []
    counts = Counter[str]()
    row_count = 0
    for snapshot in snapshots:
        label = str(snapshot) if isinstance(snapshot, Path) else "this snapshot"
        message = decode_snapshot(snapshot, label)
        rows = extract_vehicle_rows(message, label)
        chunks.append(rows)
        row_count += len(rows)
        validate_row_count("the archive", row_count)
        if len(rows) < len(message.entity):
            counts.update(field for entity in message.entity for field in OTHER_FEED_TYPES if entity.HasField(field))
        counts.update(other_entities=len(message.entity) - len(rows), empty_snapshots=int(not message.entity))
    for field, feed_type in OTHER_FEED_TYPES.items():
        if counts.pop(field, 0) and not row_count:
            raise InputError(f"{label} is {feed_type} feed with no vehicles: pass the VehiclePositions feed")
    return Snapshots(pa.Table.from_arrays(pa.chunked_array(chunks, ROW_TYPE).flatten(), ROW_TYPE.names), dict(+counts))


def decode_snapshot(snapshot: Any, label: str) -> Any:
    """Return `snapshot`, which is a path, a byte string or a message, as a FeedMessage."""
    if hasattr(snapshot, "entity"):
        return snapshot
    try:
        parse_message = FeedMessage.FromString
    except ImportError:
        raise InputError("GTFS-Realtime snapshots require an extra: pip install 'tinymesh[realtime]'") from None
    if isinstance(snapshot, Path):
        with translate_read_errors(label), open_decompressed(snapshot) as file:
            snapshot = file.read(MAX_SNAPSHOT_BYTES)
        if len(snapshot) == MAX_SNAPSHOT_BYTES:
            raise InputError(f"{label} is too large for one snapshot: the limit is {MAX_SNAPSHOT_BYTES // 2**20} MiB")
    try:
        return parse_message(bytes(snapshot))
    except DecodeError:
        raise InputError(f"cannot read {label}: it is truncated, damaged, or not GTFS-Realtime") from None


def extract_vehicle_rows(message: Any, label: str) -> pa.StructArray:
    """Return a row of `ROW_TYPE` for each vehicle position in `message` that is not deleted."""
    feed_time = to_epoch_seconds(message.header.timestamp)
    if not feed_time and message.entity:
        raise InputError(f"{label} has no timestamp in its header, which is required as the time of its positions")
    if feed_time >= MAX_EPOCH_SECONDS:
        raise InputError(f"{label} has the timestamp {feed_time} in its header, which is not a valid epoch time")
    rows = [
        create_vehicle_row(entity.vehicle, feed_time)
        for entity in message.entity
        if entity.HasField("vehicle") and not entity.is_deleted
    ]
    try:
        return pa.array(rows, ROW_TYPE)
    except pa.ArrowInvalid:
        raise InputError(f"cannot read {label}: it is damaged, or its ids are not UTF-8") from None


def create_vehicle_row(position: Any, feed_time: int) -> tuple[object, ...]:
    """Return the VehiclePosition `position` as the fields of `ROW_TYPE`."""
    trip = position.trip
    modified_trip_fields = None, None, None
    if trip.HasField("modified_trip"):
        modified_trip = trip.modified_trip
        modified_trip_fields = modified_trip.affected_trip_id, modified_trip.start_time, modified_trip.start_date
    vehicle = position.vehicle
    return (
        feed_time,
        min(to_epoch_seconds(position.timestamp), MAX_EPOCH_SECONDS) or None,
        position.current_stop_sequence if position.HasField("current_stop_sequence") else None,
        position.current_status,
        trip.direction_id if trip.HasField("direction_id") else None,
        trip.trip_id,
        vehicle.id or vehicle.label,
        trip.route_id,
        position.stop_id,
        trip.start_time or None,
        trip.start_date or None,
        *modified_trip_fields,
    )


def to_epoch_seconds(timestamp: int) -> int:
    """Return `timestamp` in seconds. Some feeds use milliseconds, contrary to the reference."""
    if timestamp < MAX_EPOCH_SECONDS:
        return timestamp
    return timestamp // TICKS_PER_SECOND[infer_epoch_unit(timestamp) or "s"]
