"""Events from flat tables of vehicle positions."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tests.tasks.gtfs.builders import EXPECTED_EVENTS, EXPECTED_MASKS, T0, Poll, create_table, read_position_events
from tinymesh import InputError, read_positions, simulate_feed
from tinymesh.fold.config.schema import EventColumns, ParseOptions, Schema
from tinymesh.fold.records import Event
from tinymesh.tasks.gtfs.positions import extract_new_events

STATUS_NUMBERS = {"INCOMING_AT": 0, "STOPPED_AT": 1, "IN_TRANSIT_TO": 2}
ALIASES = {"status": "current_status", "time": "timestamp", "route": "Route ID"}
REFERENCE_NAMES = """feed_timestamp timestamp trip_id stop_id current_status current_stop_sequence route_id vehicle_id
    start_time start_date"""
JSON_NAMES = "feedTime timestamp tripId stopId currentStatus currentStopSequence routeId vehicleId startTime startDate"
PATH_NAMES = """header.timestamp vehicle.timestamp vehicle.trip.tripId vehicle.stopId vehicle.currentStatus
    vehicle.currentStopSequence vehicle.trip.routeId vehicle.vehicle.id vehicle.trip.startTime vehicle.trip.startDate"""
TABLE_FORMATS = {
    "reversed": lambda frame, _: frame[::-1],
    "polars": lambda *_: pl.DataFrame(create_table()),
    "arrow": lambda *_: pa.table(create_table()),
    "numeric status": lambda frame, _: frame.assign(status=frame.status.map(STATUS_NUMBERS)),
    "aliases": lambda frame, _: frame.rename(columns=ALIASES),
    "reference names": lambda frame, _: frame.set_axis(REFERENCE_NAMES.split(), axis=1),
    "JSON names": lambda frame, _: frame.set_axis(JSON_NAMES.split(), axis=1),
    "flattened paths": lambda frame, path: write_bytes(
        path / "a.csv", frame.to_csv(header=PATH_NAMES.split(), index_label="id").encode()
    ),
    "nullable dtypes": lambda frame, _: frame.convert_dtypes(),
    "categorical": lambda frame, _: frame.assign(status=frame.status.str.lower().astype("category")),
    "zero for no time": lambda frame, _: frame.fillna({"time": 0}),
    "milliseconds": lambda frame, _: frame.assign(feed_time=frame.feed_time * 1000 + 250),
    "csv": lambda frame, path: write_bytes(path / "a.csv", frame.to_csv(index=False, na_rep="NA").encode()),
    "parquet": lambda frame, path: write_bytes(path / "a.parquet", frame.to_parquet()),
}


def write_bytes(path, content):
    path.write_bytes(content)
    return path


def test_each_state_is_one_event_at_its_first_feed_time():
    log = read_positions(create_table(), timezone="America/New_York")
    assert list(log.events.records()) == EXPECTED_EVENTS
    assert log.masks == EXPECTED_MASKS
    columns = EventColumns(time="time", node="stop", actor="trip", categories=("route",), known_at="feed_time")
    assert log.schema == Schema("positions", 1, ParseOptions("America/New_York"), columns)
    assert log.events.names.actors == ("t", "w")


@pytest.mark.parametrize("table_format", TABLE_FORMATS)
def test_table_format_does_not_change_events(tmp_path, table_format):
    source = TABLE_FORMATS[table_format](pd.DataFrame(create_table()), tmp_path)
    assert read_position_events(source) == EXPECTED_EVENTS
    assert read_positions(source).masks == EXPECTED_MASKS
    assert extract_new_events(source, {})[0] == EXPECTED_EVENTS


@pytest.fixture
def tokyo_frame():
    frame = pd.DataFrame(create_table())
    for name in "feed_time", "time":
        frame[name] = pd.to_datetime(frame[name], unit="s", utc=True).dt.tz_convert("Asia/Tokyo")
    return frame


def test_zoned_times_set_the_timezone(tokyo_frame):
    assert read_position_events(tokyo_frame) == EXPECTED_EVENTS
    assert read_positions(tokyo_frame).schema.parse_options.timezone == "Asia/Tokyo"


def test_naive_times_use_the_timezone_argument(tokyo_frame):
    frame = tokyo_frame.assign(**{name: tokyo_frame[name].dt.tz_localize(None) for name in ("feed_time", "time")})
    assert read_position_events(frame, timezone="Asia/Tokyo") == EXPECTED_EVENTS
    assert extract_new_events(frame, {}, timezone="Asia/Tokyo")[0] == EXPECTED_EVENTS


def test_minimal_table_with_date_like_epoch_time(tmp_path):
    path = write_bytes(tmp_path / "a.csv", b"feed_time,trip,stop\n1901010100,7.0,a\n")
    expected = [Event(1901010100, "a (in transit)", (), "7", ("",), masked=True)]
    assert read_position_events(path) == expected
    assert read_position_events({"feed_time": [1901010100], "trip": [7.0], "stop": ["a"]}) == expected


def test_state_is_new_after_timeout_or_with_another_stop_sequence():
    offsets_and_sequences = [(0, 1), (1800, 1), (3600, 1), (3610, 9), (5401, 1), (86_400, 1)]
    polls = [Poll(T0 + offset, stop_sequence=sequence) for offset, sequence in offsets_and_sequences]
    assert [event.time - T0 for event in read_position_events(create_table(polls))] == [0, 3610, 5401, 86_400]


@pytest.mark.parametrize("read", [read_positions, lambda source: extract_new_events(source, {})])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"feed_time": [T0], "trip": ["t"], "latitude": [1.0]}, "coordinates alone"),
        (create_table() | {"status": ["parked"] * 9}, "data row 1, column 'status': 'parked' is not a status"),
        (create_table() | {"feed_time": [None] * 9}, "gives no feed_time"),
        ({"time": [T0], "trip": ["t"], "stop": ["a"]}, "no column 'feed_time'"),
        ({"feed_time": [T0], "trip": ["t"], "stopId": ["a"], "Stop ID": ["b"]}, "both match stop"),
        ("absent/*.pb", "no file matches"),
        (None, "a table must be"),
    ],
)
def test_invalid_table_is_rejected(read, source, message):
    with pytest.raises(InputError, match=message):
        read(source)


def test_simulated_feed_is_seeded_and_visits_stops_in_order():
    feed = simulate_feed(30, seed=1)
    np.testing.assert_equal(simulate_feed(30, seed=1), feed)
    np.testing.assert_array_equal(np.unique(feed["feed_time"]) - feed["feed_time"][0], np.arange(0, 1800, 10))
    arrivals = [event for event in read_position_events(feed) if not event.masked]
    assert len({event.node for event in arrivals}) == 20
    assert [event.node for event in arrivals if event.actor == "Amber-16"] == [f"A{stop:02}" for stop in range(1, 11)]


def test_mbta_feed_has_expected_event_counts(data):
    log = read_positions(data("mbta-countdown") / "mbta-countdown/vehicle_positions.parquet")
    assert len(log) == 10_400
    assert np.count_nonzero(~log.events.masked) == 4148
    assert log.masks == {"polls": 326_267, "repeated_polls": 312_644, "rows_with_no_stop": 3223}
