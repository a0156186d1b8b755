"""Discovery and decoding of GTFS-Realtime snapshots."""

import gzip
import subprocess
import sys

import pytest
from google.transit.gtfs_realtime_pb2 import FeedMessage

from tests.tasks.gtfs.builders import (
    EXPECTED_EVENTS,
    EXPECTED_MASKS,
    POLLS,
    T0,
    Poll,
    create_message,
    create_messages,
    create_table,
    read_position_events,
)
from tinymesh import InputError, read_positions
from tinymesh.tasks.gtfs.positions import extract_new_events

FILE_NAMES = ("e.pb", "d.pb.gz", "day/c.PB", "b", "a.bin", "0.pb")
HEADER = {"gtfs_realtime_version": "2.0", "timestamp": T0}
SERIALIZED = create_message(T0, POLLS).SerializeToString()


@pytest.fixture
def snapshot_paths(tmp_path):
    (tmp_path / "day").mkdir()
    (tmp_path / "notes.txt").write_text("polled every ten seconds")
    paths = [tmp_path / name for name in FILE_NAMES]
    for path, message in zip(paths, create_messages(), strict=True):
        content = message.SerializeToString()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return paths


@pytest.mark.parametrize("pattern", ["", "**/*"], ids=["directory", "glob"])
def test_snapshots_are_found_among_other_files(tmp_path, snapshot_paths, pattern):
    log = read_positions(tmp_path / pattern)
    assert list(log.events.records()) == EXPECTED_EVENTS
    assert log.masks == EXPECTED_MASKS | {"other_files": 1}


@pytest.mark.parametrize(
    "parts",
    [
        [FeedMessage(header={"feed_version": "v" * 200}), create_message(T0, POLLS[:1])],
        [FeedMessage(header={"feed_version": "v" * 20_000}), create_message(T0, POLLS[:1])],
        [FeedMessage(header={"timestamp": T0}), create_message(T0, POLLS[:1])],
        [FeedMessage(entity=create_message(T0, POLLS[:1]).entity), create_message(T0)],
    ],
    ids=["long header", "very long header", "timestamp first", "entity first"],
)
def test_snapshot_without_suffix_is_detected_by_content(tmp_path, parts):
    content = b"".join(part.SerializePartialToString() for part in parts)
    if parts[0].header.feed_version:
        content = FeedMessage.FromString(content).SerializeToString()
    (tmp_path / "snapshot").write_bytes(content)
    (tmp_path / "other.pb").write_bytes(create_message(T0).SerializeToString())
    assert read_position_events(tmp_path) == EXPECTED_EVENTS[:1]


@pytest.mark.parametrize("blank_lines", ["\n\n\n\n", "\n\r\n\r\n", "\n\n\n\t\n"])
def test_table_after_blank_lines_is_not_a_snapshot(tmp_path, blank_lines):
    (tmp_path / "a.csv").write_text(f"{blank_lines}feed_time,trip,stop\n{T0},t,a\n", newline="")
    assert len(read_positions(tmp_path / "a.csv")) == 1


@pytest.mark.parametrize("form", ["paths", "bytes", "messages"])
def test_snapshots_are_read_singly_or_in_any_order(snapshot_paths, form):
    messages = create_messages()
    serialized = [message.SerializeToString() for message in messages]
    snapshots = {"paths": snapshot_paths, "bytes": serialized, "messages": messages}[form]
    assert read_position_events(snapshots[::-1]) == EXPECTED_EVENTS
    assert read_positions(snapshots).masks == EXPECTED_MASKS
    assert read_position_events(snapshots[0]) == EXPECTED_EVENTS[:1]


def test_checksum_depends_on_the_set_of_snapshots(tmp_path, snapshot_paths):
    assert read_positions(snapshot_paths).sources == read_positions(tmp_path).sources
    assert read_positions(snapshot_paths[1:]).sources != read_positions(tmp_path).sources


def test_milliseconds_are_converted_and_other_entities_are_counted():
    message = create_message(T0 * 1000, [POLLS[0]._replace(time=(T0 - 5) * 1000), POLLS[3]])
    message.entity[1].is_deleted = True
    message.entity.add(id="alert", alert={})
    log = read_positions([message, create_message(T0 + 5), b""])
    assert list(log.events.records()) == EXPECTED_EVENTS[:1]
    assert log.masks == {"polls": 1, "other_entities": 2, "empty_snapshots": 2}


@pytest.mark.parametrize("read", [read_positions, lambda source: extract_new_events(source, {})])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (create_message(T0, [Poll(T0, trip=f"t{index}", stop=None) for index in range(10)]), "coordinates alone"),
        (FeedMessage(header=HEADER, entity=[{"id": "1", "trip_update": {"trip": {}}}]), "is a TripUpdates feed"),
        (FeedMessage(header=HEADER, entity=[{"id": "1", "alert": {}}]), "is an Alerts feed"),
        (SERIALIZED[:-3], "truncated"),
        (b"<html>Too many requests</html>", "not GTFS-Realtime"),
        (SERIALIZED.replace(b"007", b"\xff07"), "damaged"),
        (create_message(None, POLLS), "no timestamp in its header"),
        (create_message(2**64 - 1, POLLS), "not a valid epoch time"),
        ([create_message(T0), create_table()], "a dict is not a GTFS-Realtime snapshot"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_snapshot_is_rejected(read, source, message):
    with pytest.raises(InputError, match=message):
        read(source)


def test_snapshot_without_vehicles_is_rejected():
    with pytest.raises(InputError, match="contains no vehicle positions"):
        read_positions(create_message(T0))


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="contains no GTFS-Realtime snapshot"):
        read_positions(tmp_path)


def test_error_names_the_damaged_file(tmp_path):
    (tmp_path / "a.pb").write_bytes(SERIALIZED[:-3])
    with pytest.raises(InputError, match=r"a\.pb: it is truncated"):
        read_positions(tmp_path)


def test_only_snapshots_require_the_realtime_extra():
    program = (
        "import sys; sys.modules['google'] = None; import tinymesh; "
        "print(len(tinymesh.read_positions({'feed_time': [1], 'trip': ['t'], 'stop': ['a']}))); "
        "tinymesh.read_positions(b'')"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert process.stdout == "1\n"
    assert "InputError: GTFS-Realtime snapshots require an extra: pip install 'tinymesh[realtime]'" in process.stderr
