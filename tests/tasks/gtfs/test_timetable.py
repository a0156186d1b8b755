"""Calendars, stop times and frequencies of a GTFS feed."""

from datetime import date

import numpy as np
import pytest

from tests.tasks.gtfs.builders import (
    CALENDAR_DATES_HEADER,
    CALENDAR_HEADER,
    EIGHT_AM,
    FEED_FILES,
    FEED_SCHEDULE,
    FREQUENCIES_HEADER,
    MONDAY,
    STOP_TIMES_HEADER,
    TRIPS_HEADER,
    read_schedule,
    write_feed,
)
from tinymesh import InputError, read_gtfs, read_positions
from tinymesh.fold.config.schema import EventColumns, ParseOptions, Schema
from tinymesh.tasks.gtfs import calendars
from tinymesh.tasks.gtfs.snapshots import read_snapshots


def test_events_are_arrivals_at_stops_by_default(tmp_path):
    log = read_gtfs(write_feed(tmp_path), start=MONDAY)
    columns = EventColumns(time="time", node="stop", actor="trip", categories=("route",))
    assert log.schema == Schema("table", 1, ParseOptions("America/New_York"), columns)
    assert log.events.names.categories == (("R",),)
    assert log.masks == {}
    assert read_schedule(tmp_path) == FEED_SCHEDULE


def test_departures_at_stations_omit_the_last_stop(tmp_path):
    assert read_schedule(write_feed(tmp_path), at="departure", stations=True) == [(30, "A", "01"), (360, "b", "01")]


@pytest.mark.parametrize("start", [date(2024, 3, 4), 20240304, np.datetime64(MONDAY), "2024-03-05T01:00Z"])
def test_start_accepts_any_date_type(tmp_path, start):
    assert read_schedule(write_feed(tmp_path), start) == FEED_SCHEDULE


@pytest.mark.parametrize(
    ("files", "expected_days"),
    [
        ({"calendar_dates": CALENDAR_DATES_HEADER, "frequencies": ""}, [-3, 0, 1, 2, 3, 4, 7, 8]),
        (
            {"calendar_dates": CALENDAR_DATES_HEADER + "s,20240305,2\ns,20240309,1\ns,20240304,1\n"},
            [-3, 0, 2, 3, 4, 5, 7, 8],
        ),
        ({"calendar": None, "calendar_dates": CALENDAR_DATES_HEADER + "s,2024-03-09,1\nother,20240304,1\n"}, [5]),
    ],
)
def test_calendars_select_service_dates(tmp_path, files, expected_days):
    schedule = read_schedule(write_feed(tmp_path, **files), "2024-02-20", end="2024-03-20")
    assert [round(time / 86_400) for time, stop, _ in schedule if stop == "a"] == expected_days


@pytest.mark.parametrize(("day", "utc_hours"), [(20240310, (4, 12)), (20241103, (5, 13))])
def test_times_count_from_noon_minus_twelve_hours(tmp_path, day, utc_hours):
    stop_times = STOP_TIMES_HEADER + "01,0:00:00,,a,1,\n01,,8:00,b,2,\n"
    write_feed(tmp_path, calendar_dates=CALENDAR_DATES_HEADER + f"s,{day},1\n", stop_times=stop_times)
    assert tuple(read_gtfs(tmp_path, start=day).events.time % 86_400 // 3600) == utc_hours


@pytest.mark.parametrize(
    ("distances", "expected_times"),
    [((0, 1, 5, 6), [160, 560]), (("",) * 4, [260, 460]), ((0, 5, "", 6), [260, 460]), ((0, 5, 1, 6), [260, 460])],
)
def test_blank_times_between_timepoints_are_interpolated(tmp_path, distances, expected_times):
    rows = "01,8:00:00,8:01:00,a,1,{}\n01,,,b,2,{}\n01, , ,c,3,{}\n01,8:11:00,8:20:00,d,4,{}\n01,,,e,5,\n"
    log = read_gtfs(write_feed(tmp_path, stop_times=STOP_TIMES_HEADER + rows.format(*distances)), start=MONDAY)
    assert (log.events.time - EIGHT_AM).tolist() == [0, *expected_times, 660]
    assert log.masks == {"interpolated_times": 2, "calls_with_no_time": 1}


def test_trips_without_calendar_are_counted(tmp_path):
    write_feed(
        tmp_path,
        calendar=CALENDAR_HEADER + "1,1,1,1,1,1,0,0,20240301,20240312\n",
        calendar_dates=CALENDAR_DATES_HEADER + "01,20240304,2\n",
        trips=TRIPS_HEADER + "R,1,01\nR,01,x\nR,absent,y\n",
    )
    assert read_schedule(tmp_path) == FEED_SCHEDULE
    assert read_gtfs(tmp_path, start=MONDAY).masks == {"trips_with_no_calendar": 1}


@pytest.mark.parametrize(("first", "second"), [("2.1", "2.10"), ("2", "2.0"), ("7", "007"), ("true", "TRUE")])
def test_ids_are_compared_as_strings(tmp_path, first, second):
    write_feed(
        tmp_path,
        calendar=CALENDAR_HEADER + f"{first},1,1,1,1,1,0,0,20240301,20240312\n",
        calendar_dates=CALENDAR_DATES_HEADER + f"{second},20240304,2\n",
        trips=TRIPS_HEADER + f"{first},{first},{first}\n{second},{first},{second}\n",
        stop_times=STOP_TIMES_HEADER + f"{first},8:00:00,,{first},1,\n{second},8:01:00,,{second},1,\n",
        frequencies=FREQUENCIES_HEADER + f"0{first},9:00:00,10:00:00,600\n",
    )
    assert read_schedule(tmp_path) == [(0, first, first), (60, second, second)]
    assert len(read_gtfs(tmp_path, start=MONDAY).events.names.categories) == 2


def test_frequencies_expand_a_trip_into_runs(tmp_path):
    write_feed(
        tmp_path,
        trips=FEED_FILES["trips"] + "Q,s,x\n",
        stop_times=STOP_TIMES_HEADER + "01,0:59:50,1:00:00,a,1,\n01,1:02:00,1:02:00,b,2,\nx,8:01:00,,c,1,\n",
        frequencies=FREQUENCIES_HEADER + "01,8:00:00,8:20:00,600\n01,8:20:00,8:21:00,900\nabsent,8:00:00,9:00:00,60\n",
    )
    runs = {0: "01@08:00:00", 600: "01@08:10:00", 1200: "01@08:20:00"}
    expected = [(start + offset, stop, run) for start, run in runs.items() for offset, stop in ((-10, "a"), (120, "b"))]
    assert read_schedule(tmp_path) == sorted([*expected, (60, "c", "x")])


def test_irregular_stop_times_are_corrected_or_counted(tmp_path):
    rows = "01,23:59:00,00:01:00,a,1,\n01,0:05:00,,b,2,\n01,0:05:00,,b,2,\n01,,,,3,\nx,8:00:00,,a,1,\n,,,,,\n"
    write_feed(tmp_path, stop_times=STOP_TIMES_HEADER + rows)
    assert read_schedule(tmp_path) == [(57_540, "a", "01"), (57_900, "b", "01")]
    assert read_gtfs(tmp_path, start=MONDAY).masks == {
        "calls_of_unknown_trips": 1,
        "calls_with_no_stop": 1,
        "repeated_rows": 1,
        "times_moved_past_24": 2,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "2024-03-09"}, "no service on 2024-03-09: its calendars run from 2024-03-01 to 2024-03-12"),
        ({"end": "2024-03-03"}, "end must be on or after start"),
        ({"end": "2034-03-03"}, "the limit is 1,000"),
        ({"start": "03/04/2024"}, "start must be an ISO 8601 date"),
        ({"at": "noon"}, "at must be"),
    ],
)
def test_invalid_argument_is_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read_schedule(write_feed(tmp_path), **options)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"trips": None}, "trips.txt is missing"),
        ({"calendar": None}, "calendar.txt or calendar_dates.txt is missing"),
        ({"stops": None}, "stops.txt is missing"),
        ({"stop_times": STOP_TIMES_HEADER}, "stop_times.txt gives no times"),
        ({"trips": TRIPS_HEADER}, "stop_times.txt gives no times"),
        ({"calendar": CALENDAR_HEADER + "s,,1,1,1,1,0,0,20240301,20240312\n"}, "'monday': the cell is empty"),
        ({"calendar": CALENDAR_HEADER}, "no dates for any service_id"),
        ({"agency": "agency_timezone\nMars\n"}, "agency.txt, .*'Mars'"),
        ({"agency": "agency_timezone\nUTC\nAsia/Tokyo\n"}, "one agency_timezone"),
        ({"trips": "route_id,trip_id\nR,01\n"}, ": trips.txt has no column 'service_id'"),
        ({"trips": FEED_FILES["trips"] + "Q,s,01\n"}, "a trip on another route"),
        ({"stop_times": STOP_TIMES_HEADER + "01,8:00 PM,,a,1,\n"}, "stop_times.txt, data row 1, .* is not a GTFS time"),
        ({"stop_times": STOP_TIMES_HEADER + "01,8:00,,a,1,\n01,8:05,,b,1,\n"}, "row 2, .* row of the same trip"),
        ({"calendar_dates": CALENDAR_DATES_HEADER + "s,20240230,1\n"}, "'20240230' is not a GTFS date"),
        ({"calendar_dates": CALENDAR_DATES_HEADER + "s,20240304,0\n"}, "neither 1 .added. nor 2"),
        ({"calendar_dates": "date,exception_type,service_id\n20240304,2\n"}, "'service_id': the cell is empty"),
        ({"frequencies": FREQUENCIES_HEADER + "01,8:00:00,9:00:00,0\n"}, "is not a headway"),
        ({"frequencies": FREQUENCIES_HEADER + "01,23:00:00,1:00:00,60\n"}, "is not after start_time"),
    ],
)
def test_invalid_feed_is_rejected(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_schedule(write_feed(tmp_path, **files), stations=True)


def test_event_limit_is_enforced(tmp_path, monkeypatch):
    monkeypatch.setattr(calendars, "MAX_EVENTS", 5)
    with pytest.raises(InputError, match="has 6 stop times from 2024-03-04 to 2024-03-05, and the limit is 5"):
        read_schedule(write_feed(tmp_path), end="2024-03-05")


def test_caltrain_snapshot_joins_its_timetable_but_has_no_stops(data):
    directory = data("gtfs") / "gtfs"
    snapshot_path = directory / "caltrain-vehicle-positions.pb"
    timetable = read_gtfs(directory / "caltrain.zip", start="2023-11-07")
    rows = read_snapshots([snapshot_path]).rows.to_pylist()
    assert len(timetable) == 1788
    assert len(rows) == 14
    scheduled_trips = {(event.actor, *event.category) for event in timetable.events.records()}
    assert {(row["trip"], row["route"]) for row in rows} <= scheduled_trips
    with pytest.raises(InputError, match="coordinates alone"):
        read_positions(snapshot_path)
