"""Actors of vehicle positions, and their join with a timetable."""

import numpy as np
import pytest
from google.transit.gtfs_realtime_pb2 import FeedMessage

import tinymesh
from tests.tasks.gtfs.builders import (
    EIGHT_AM,
    FREQUENCIES_HEADER,
    MONDAY,
    STOP_TIMES_HEADER,
    T0,
    TRIPS_HEADER,
    Poll,
    create_messages,
    create_table,
    read_position_events,
    write_feed,
)
from tinymesh.tasks.gtfs.service_days import format_time

START_TIMES = [format_time(8 * 3600 + 600 * run) for run in range(12)]


@pytest.mark.parametrize("create_source", [create_messages, create_table])
def test_start_time_separates_runs_of_one_trip(create_source):
    polls = [Poll(T0 + 600 * run, start_time=f"8:{run}0:00") for run in range(6)]
    assert [event.actor for event in read_position_events(create_source(polls))] == [
        f"t@{time}" for time in START_TIMES[:6]
    ]


def test_start_date_separates_instances_of_one_actor():
    polls = [Poll(T0, start_date="20231113"), Poll(T0 + 600, start_date="20231114")]
    assert [event.actor for event in read_position_events(create_messages(polls))] == ["t", "t"]


def test_invalid_start_time_is_counted_and_loses_no_arrival():
    log = tinymesh.read_positions(create_table([Poll(T0, start_time="8 AM"), Poll(T0 + 600, start_time="9 AM")]))
    assert [event.actor for event in log.events.records()] == ["t", "t"]
    assert log.masks["invalid_start_times"] == 2


@pytest.mark.parametrize(
    ("trip", "vehicle", "expected"),
    [
        ({"modified_trip": {"affected_trip_id": "t"}}, "bus", "t"),
        ({"modified_trip": {"affected_trip_id": "t", "start_time": "25:10:00"}}, "bus", "t@25:10:00"),
        ({"route_id": "R", "direction_id": 0, "start_time": "08:00:00"}, None, "R:0@08:00:00"),
        ({"route_id": "R", "direction_id": 0, "start_time": "08:00:00"}, "bus", "bus"),
    ],
)
def test_trip_without_trip_id_is_identified(trip, vehicle, expected):
    entity = {"id": "1", "vehicle": {"trip": trip, "vehicle": {"id": vehicle}, "stop_id": "a"}}
    message = FeedMessage(header={"gtfs_realtime_version": "2.0", "timestamp": T0}, entity=[entity])
    assert [event.actor for event in read_position_events(message)] == [expected]


def test_table_column_affected_trip_id_identifies_the_trip():
    table = create_table([Poll(T0, trip=None)]) | {"affected_trip_id": ["t"]}
    assert [event.actor for event in read_position_events(table)] == ["t"]


@pytest.mark.parametrize("is_frequency_based", [True, False])
def test_trip_with_start_time_joins_the_timetable(tmp_path, is_frequency_based):
    trip_ids = ["t" if is_frequency_based else f"t{run}" for run in range(len(START_TIMES))]
    stop_times = [
        f"{trip_id},{format_time(8 * 3600 + 600 * trip_ids.index(trip_id) + 100 * index)},,{stop},{index},\n"
        for trip_id in dict.fromkeys(trip_ids)
        for index, stop in enumerate("abc")
    ]
    write_feed(
        tmp_path,
        trips=TRIPS_HEADER + "".join(f"R,s,{trip_id}\n" for trip_id in trip_ids),
        stop_times=STOP_TIMES_HEADER + "".join(stop_times),
        frequencies=FREQUENCIES_HEADER + "t,8:00:00,10:00:00,600\n",
    )
    polls = [
        Poll(EIGHT_AM + 600 * run + 110 * index, trip=trip_id, stop=stop, start_time=START_TIMES[run])
        for run, trip_id in enumerate(trip_ids)
        for index, stop in enumerate("abc")
    ]
    log = tinymesh.read_positions(create_messages(polls))
    task = tinymesh.next_arrival(log, timetable=tinymesh.read_gtfs(tmp_path, start=MONDAY))
    assert np.isfinite(task.queries.plan).all()
    assert "plan" in task.baseline_forecasts


def test_query_by_trip_id_finds_the_only_recent_run():
    feed = tinymesh.simulate_feed(minutes=40)
    feed["start_time"] = np.where(feed["trip"] == "Amber-21", "08:04:00", "08:00:00")
    feed["trip"][feed["trip"] == "Amber-21"] = "Amber-22"
    model = tinymesh.fit(tinymesh.next_arrival(tinymesh.read_positions(feed)), all_data=True, steps=0)
    cutoff = int(feed["feed_time"].max()) + 1
    actors = ["Amber-23@08:00:00", "Amber-23", "Amber-22"]
    batch = model.predict(feed, {"cutoff": [cutoff] * 3, "stop": ["A10"] * 3, "trip": actors})
    assert list(batch.status) == ["ok", "ok", "unknown_actor"]
    assert batch.prediction[1] == batch.prediction[0]
    stream = model.stream(feed)
    streamed = [stream.predict("A10", cutoff, actor=actor).prediction[0] for actor in actors]
    np.testing.assert_allclose(streamed, batch.prediction, rtol=1e-4)
