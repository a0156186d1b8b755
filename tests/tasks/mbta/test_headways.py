"""Departures, masks, edges and scheduled headways from small MBTA files."""

from datetime import date, timedelta

import duckdb
import numpy as np
import pandas as pd
import pytest

import tinymesh
from tinymesh.fold import Queries
from tinymesh.tasks.gtfs.service_days import compute_service_origin, encode_date
from tinymesh.tasks.io import sql
from tinymesh.tasks.mbta.files import (
    DAILY_COLUMNS,
    SCHEDULE_COLUMNS,
    TIMEZONE,
    VALIDITY_COLUMNS,
    get_daily_path,
    get_schedule_path,
    list_service_dates,
)
from tinymesh.tasks.mbta.headways import read_subway
from tinymesh.tasks.mbta.schedule import load_schedule

SERVICE_DATE = date(2024, 2, 7)
ORIGIN = compute_service_origin(SERVICE_DATE, TIMEZONE)
EIGHT_AM = ORIGIN + 8 * 3600
NIGHT_SECONDS = 27 * 3600 + 1800


def write_parquet(path, rows, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    projection = ", ".join(f"{name}::{sql_type} AS {name}" for name, sql_type in columns.items())
    duckdb.from_df(pd.DataFrame(rows, columns=list(columns), dtype=object)).project(projection).to_parquet(str(path))


def write_daily_file(directory, rows, day=SERVICE_DATE):
    write_parquet(directory / get_daily_path(day), [(encode_date(day), *row) for row in rows], DAILY_COLUMNS)


def create_trip_rows(trip_id, departures, labels=(None, None, None), vehicle=None, route="Red"):
    """Return the rows of a trip through stations a, b and c, given its `departures` from a and b."""
    move_times = [None, *(None if seconds is None else ORIGIN + seconds for seconds in departures)]
    first_move_time = next(filter(None, move_times))
    return [
        (route, route, trip_id, vehicle or trip_id, station, 0, move_time, move_time or first_move_time + offset, label)
        for station, move_time, offset, label in zip("abc", move_times, (-5, 5, 500), labels, strict=True)
    ]


def write_schedule(directory, day, departures, has_calendar=True):
    validity = 20240101, 20241231
    trip_ids = [f"t{index}" for index in range(len(departures))]
    tables = {
        "trips": [
            *((trip_id, "Red", "s", 0, *validity) for trip_id in trip_ids),
            ("expired", "Red", "s", 0, 20240101, 20240102),
        ],
        "stop_times": [
            *((trip_id, "a0", time, *validity) for trip_id, time in zip(trip_ids, departures, strict=True)),
            ("expired", "a0", "08:03:00", *validity),
            *((trip_id, "b0", "26:00:00", *validity) for trip_id in ["expired", *trip_ids]),
        ],
        "stops": [("a0", "a", *validity), ("b0", "b", *validity)],
        "calendar": [("s", *[1] * 7, *validity, *validity)] if has_calendar else [],
        "calendar_dates": [
            ("s", encode_date(day) + 1, 2, *validity) if has_calendar else ("s", encode_date(day), 1, *validity)
        ],
    }
    for table, rows in tables.items():
        write_parquet(directory / get_schedule_path(2024, table), rows, SCHEDULE_COLUMNS[table] | VALIDITY_COLUMNS)


@pytest.fixture(scope="module")
def irregular_directory(tmp_path_factory):
    """A data directory with aliases, ties, a missing time, a wrong label, a night trip and commuter rail."""
    rows = [
        *create_trip_rows("first", [100, 200]),
        *create_trip_rows("ADDED-1", [400, 500], [300, 299, None]),
        *create_trip_rows("alias", [400, 500], vehicle="ADDED-1"),
        *create_trip_rows("tied", [450, 450]),
        *create_trip_rows("NONREV-1", [700, None], [300, None, None]),
        *create_trip_rows("simultaneous-1", [900, 1000], [200, 500, None]),
        *create_trip_rows("simultaneous-2", [900, 1100], [0, 100, None]),
        *create_trip_rows(
            "night", [NIGHT_SECONDS, NIGHT_SECONDS + 60], [NIGHT_SECONDS - 900, NIGHT_SECONDS + 60 - 1100, None]
        ),
        *create_trip_rows("commuter", [10, 20], route="CR-Lowell"),
    ]
    directory = tmp_path_factory.mktemp("irregular")
    write_daily_file(directory, rows[::-1])
    return directory


def test_irregular_rows_are_masked_and_counted(irregular_directory):
    subway = read_subway(irregular_directory, [SERVICE_DATE])
    lane_events = [event for event in subway.events.records() if event.node == "b:Red:0"]
    assert [event.time - ORIGIN for event in lane_events] == [200, 500, 1000, 1100, NIGHT_SECONDS + 60]
    assert [event.masked for event in lane_events] == [False, True, False, False, False]
    assert {event.episode for event in lane_events} == {"20240207"}
    expected_masks = {
        "not_rapid_transit": 3,
        "ambiguous_order_trips": 1,
        "ambiguous_order_rows": 3,
        "duplicate_alias": 2,
        "simultaneous_events": 2,
        "label_mismatch": 1,
    }
    assert expected_masks.items() <= subway.masks.items()


def test_labels_and_edges_exclude_masked_rows(irregular_directory):
    task = tinymesh.mbta(irregular_directory, validation_from=ORIGIN + 1001, test_from=ORIGIN + 1101)
    assert task.target.tolist() == [300, 300, 500, 100, NIGHT_SECONDS + 60 - 1100]
    assert task.relation.incoming == {"b:Red:0": (("a:Red:0", 4.0),)}
    assert task.unavailable.keys() == {"plan"}


@pytest.mark.parametrize(("day", "eight_am"), [(date(2024, 3, 10), 1710072000), (date(2024, 11, 3), 1730638800)])
@pytest.mark.parametrize("has_calendar", [True, False], ids=["calendar", "calendar_dates only"])
def test_scheduled_times_on_daylight_saving_transitions(tmp_path, day, eight_am, has_calendar):
    write_schedule(tmp_path, day, ["08:00:00", "25:05:00"], has_calendar)
    with sql.connect() as connection:
        load_schedule(connection, tmp_path, [day, day + timedelta(1)], ["Red"])
        rows = connection.execute("SELECT departure FROM scheduled_stops WHERE departure > 0 ORDER BY 1").fetchall()
    assert rows == [(eight_am,), (eight_am - 8 * 3600 + 90_300,)]


def test_plan_is_the_gap_that_ends_at_the_next_scheduled_departure(tmp_path):
    write_daily_file(tmp_path, [*create_trip_rows("t0", [100, 200]), *create_trip_rows("ADDED", [300, 400])])
    write_schedule(tmp_path, SERVICE_DATE, ["08:00:00", "08:05:00", "08:15:00"])
    subway = read_subway(tmp_path, [SERVICE_DATE])
    cutoff = EIGHT_AM + np.array([0, 1, 300, 301, 901])
    plan = subway.add_plan_inputs(Queries.from_columns(cutoff, np.zeros(5, np.int64))).plan
    np.testing.assert_array_equal(plan[:, 0], [np.nan, 300, 300, 600, np.nan])
    assert subway.is_resolved.tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("stop_times", "expected"),
    [
        ([("a0", "08:00:00", 9), ("b0", "08:02:00", 10)], [("a", 0)]),
        ([("b0", "08:00:00", 310), ("a0", "08:00:00", 10)], [("a", 0)]),
        ([("a0", "08:00:00", 1), ("b0", "08:02:00", 2), ("a0", "08:04:00", 3)], [("a", 0), ("b", 120)]),
        ([("a0", "08:00:00", 1), ("b0", "", 2)], [("a", 0)]),
        ([("b0", "10:00:00", None), ("a0", "8:00:00", None)], [("a", 0)]),
    ],
    ids=["two stops", "equal times", "loop", "blank last time", "no stop_sequence"],
)
def test_last_stop_is_not_a_scheduled_departure(tmp_path, stop_times, expected):
    write_daily_file(tmp_path, create_trip_rows("t0", [100, 200]))
    write_schedule(tmp_path, SERVICE_DATE, ["08:00:00"])
    table = pd.DataFrame(stop_times, columns=["stop_id", "departure_time", "stop_sequence"]).dropna(axis=1)
    table = table.assign(trip_id="t0", gtfs_active_date=20240101, gtfs_end_date=20241231)
    table.to_parquet(tmp_path / get_schedule_path(2024, "stop_times"))
    scheduled_events = read_subway(tmp_path, [SERVICE_DATE]).scheduled_events.records()
    assert [(event.node[0], event.time - EIGHT_AM) for event in scheduled_events] == expected


def test_empty_dates_and_dates_without_plan_are_reported(tmp_path, capsys):
    dates = [SERVICE_DATE + timedelta(offset) for offset in range(6)]
    write_daily_file(tmp_path, create_trip_rows("t0", [100, 200]), dates[0])
    write_daily_file(tmp_path, create_trip_rows("t0", [100, 200]), dates[1])
    write_daily_file(tmp_path, [], dates[2])
    write_daily_file(tmp_path, create_trip_rows("t0", [100, 100]), dates[4])
    (tmp_path / get_daily_path(dates[5])).touch()
    write_schedule(tmp_path, SERVICE_DATE, ["08:00:00"])
    subway = read_subway(tmp_path, list_service_dates(tmp_path))
    assert subway.skipped_dates == dates[2:]
    assert subway.dates_without_plan == [dates[1]]
    reported_dates = [line.split(": ")[1] for line in capsys.readouterr().err.splitlines()]
    assert reported_dates == ["2024-02-09 to 2024-02-12", "2024-02-08"]
