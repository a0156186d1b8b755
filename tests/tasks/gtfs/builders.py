"""Builders of small GTFS feeds and vehicle positions."""

from datetime import UTC, datetime
from typing import NamedTuple

from google.transit.gtfs_realtime_pb2 import FeedMessage
from toolz import groupby

from tinymesh import read_gtfs, read_positions
from tinymesh.fold.records import Event

MONDAY = "2024-03-04"
EIGHT_AM = int(datetime(2024, 3, 4, 13, tzinfo=UTC).timestamp())
CALENDAR_HEADER = "service_id,monday,tuesday,wednesday,thursday,friday,saturday,sunday,start_date,end_date\n"
CALENDAR_DATES_HEADER = "service_id,date,exception_type\n"
STOP_TIMES_HEADER = "trip_id,arrival_time,departure_time,stop_id,stop_sequence,shape_dist_traveled\n"
FREQUENCIES_HEADER = "trip_id,start_time,end_time,headway_secs\n"
TRIPS_HEADER = "route_id,service_id,trip_id\n"
FEED_FILES = {
    "agency": "agency_name,agency_timezone\nTram,America/New_York\n",
    "calendar": CALENDAR_HEADER + "s,1,1,1,1,1,0,0,20240301,20240312\n",
    "trips": TRIPS_HEADER + "R,s,01\n",
    "stops": "stop_id,parent_station\na,A\nb,\nA,\n",
    "stop_times": STOP_TIMES_HEADER + "01,8:05:00,08:06:00,b,9,\n01,8:00:00,8:00:30,a,2,\n01,25:00:00,25:00:00,c,10,\n",
}
FEED_SCHEDULE = [(0, "a", "01"), (300, "b", "01"), (61_200, "c", "01")]


def write_feed(directory, **overrides):
    """Write `FEED_FILES` with `overrides` into `directory`. An override of None omits the file."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in (FEED_FILES | overrides).items():
        if text is not None:
            (directory / f"{name}.txt").write_text(text, "utf-8")
    return directory


def read_schedule(source, start=MONDAY, **options):
    """Return each scheduled event as (seconds after `EIGHT_AM`, stop, trip)."""
    events = read_gtfs(source, start=start, **options).events.records()
    return [(event.time - EIGHT_AM, event.node, event.actor) for event in events]


class Poll(NamedTuple):
    feed_time: int
    time: int | None = None
    trip: str | None = "t"
    stop: str | None = "a"
    status: str | None = "STOPPED_AT"
    stop_sequence: int | None = None
    route: str | None = "R"
    vehicle: str | None = "v"
    start_time: str | None = None
    start_date: str | None = None


T0 = 1_700_000_000
POLLS = [
    Poll(T0, T0 - 5, "t", "007", "IN_TRANSIT_TO", 1),
    Poll(T0, T0 - 1, "u", None, "IN_TRANSIT_TO", vehicle="w"),
    Poll(T0 + 10, T0 + 8, "t", "007", "INCOMING_AT", 1),
    Poll(T0 + 20, T0 + 17, "t", "007", "STOPPED_AT", 1),
    Poll(T0 + 30, T0 + 12, "t", "007", "INCOMING_AT", 1),
    Poll(T0 + 40, T0 + 11, "t", "007", "STOPPED_AT", 1),
    Poll(T0 + 40, T0 + 99, None, "b", "STOPPED_AT", 2, route=None, vehicle="w"),
    Poll(T0 + 50, None, "t", "b", None, 2),
    Poll(T0 + 50, T0 + 50, None, "b", "STOPPED_AT", 2, vehicle=None),
]
EXPECTED_EVENTS = [
    Event(T0 - 5, "007 (in transit)", (), "t", ("R",), None, T0, True),
    Event(T0 + 8, "007 (incoming)", (), "t", ("R",), None, T0 + 10, True),
    Event(T0 + 17, "007", (), "t", ("R",), None, T0 + 20, False),
    Event(T0 + 40, "b", (), "w", ("",), None, None, False),
    Event(T0 + 50, "b (in transit)", (), "t", ("R",), None, None, True),
]
EXPECTED_MASKS = {
    "polls": 9,
    "repeated_polls": 2,
    "rows_with_no_stop": 1,
    "rows_with_no_trip": 1,
    "missing_times": 1,
    "times_after_feed_time": 1,
    "trips_named_by_vehicle": 1,
}


def create_table(polls=POLLS):
    return {name: [getattr(poll, name) for poll in polls] for name in Poll._fields}


def create_message(feed_time, polls=()):
    message = FeedMessage(header={"gtfs_realtime_version": "2.0", "timestamp": feed_time})
    for index, poll in enumerate(polls):
        trip = {"trip_id": poll.trip, "route_id": poll.route}
        position = {
            "trip": trip | {"start_time": poll.start_time, "start_date": poll.start_date},
            "vehicle": {"id": poll.vehicle},
            "stop_id": poll.stop,
            "timestamp": poll.time,
            "current_status": poll.status,
            "current_stop_sequence": poll.stop_sequence,
        }
        message.entity.add(id=str(index), vehicle=position)
    return message


def group_by_feed_time(polls):
    return sorted(groupby(lambda poll: poll.feed_time, polls).items())


def create_messages(polls=POLLS):
    return [create_message(feed_time, snapshot_polls) for feed_time, snapshot_polls in group_by_feed_time(polls)]


def read_position_events(source, **options):
    return list(read_positions(source, **options).events.records())
