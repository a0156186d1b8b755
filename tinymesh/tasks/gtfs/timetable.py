"""A GTFS feed as a timetable: a log of events that are known in advance."""

from collections.abc import Sequence
from datetime import date, datetime
from typing import Literal

import numpy as np
import pyarrow as pa
from attrs import frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, Int64Array, concatenate_ranges
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import EventColumns, ParseOptions, Schema
from tinymesh.fold.index.columns import Events, Names
from tinymesh.tasks.gtfs import calendars
from tinymesh.tasks.gtfs.feed import Feed, open_feed
from tinymesh.tasks.gtfs.fields import normalize_ids, parse_ids
from tinymesh.tasks.gtfs.frequencies import expand_trips
from tinymesh.tasks.gtfs.service_days import list_dates, register_service_dates
from tinymesh.tasks.gtfs.stop_times import read_stop_times
from tinymesh.tasks.io.files import compute_combined_checksum
from tinymesh.tasks.io.log import Log, drop_unused_names
from tinymesh.tasks.io.missing import count_nonzero_masks
from tinymesh.tasks.io.parsing import encode_sorted_ids
from tinymesh.tasks.io.sql import connect, fetch_counts
from tinymesh.tasks.io.timezones import get_timezone

type DateLike = str | int | date | np.datetime64

COLUMNS = EventColumns(time="time", node="stop", actor="trip", categories=("route",))
MAX_DATE_COUNT = 1000


@frozen(eq=False)
class Trips:
    """The contents of trips.txt. Each of `ids` has a `route` in `routes`; `services` pairs trips and services."""

    ids: tuple[str, ...]
    route: Int64Array
    routes: tuple[tuple[str, ...], ...]
    service_ids: tuple[str, ...]
    services: pa.Table


def read_gtfs(
    source: object,
    *,
    start: DateLike,
    end: DateLike | None = None,
    stations: bool = False,
    at: Literal["arrival", "departure"] = "arrival",
    encoding: str = "utf-8",
) -> Log:
    """Read a GTFS feed as the timetable of a range of service dates.

    Args:
        source: The path of a GTFS zip file or directory.
        start: The first service date.
        end: The last service date, inclusive. The default is `start`.
        stations: Whether the node is a stop's parent station, if it has one, instead of the stop.
        at: Whether the events are arrivals, or departures from every stop except a trip's last.
        encoding: The text encoding of the feed's files.

    Returns:
        A log in epoch seconds with the stop as the node, the trip as the actor and the route as the category.

    Raises:
        InputError: If the feed is invalid, has no service in the range, or exceeds a limit.
    """
    if at not in ("arrival", "departure"):
        raise InputError(f"at must be 'arrival' or 'departure', got {at!r}")
    with open_feed(source, encoding) as feed:
        timezone = read_timezone(feed)
        service_dates = parse_date_range(start, start if end is None else end, timezone)
        events, masks = read_scheduled_events(feed, service_dates, timezone, stations, at == "arrival")
        sources = {"timetable": compute_combined_checksum(list(feed.files.values()))}
    return Log(drop_unused_names(events), Schema("table", 1, ParseOptions(timezone), COLUMNS), sources, masks)


def read_scheduled_events(
    feed: Feed, service_dates: Sequence[date], timezone: str, use_stations: bool, use_arrivals: bool
) -> tuple[Events, dict[str, int]]:
    """Return an event for each stop time of each run on `service_dates`, and the mask counts."""
    trips = read_trips(feed)
    with connect() as connection:
        register_service_dates(connection, service_dates, timezone)
        connection.register("trips", trips.services)
        connection.register("calendar", calendars.read_calendar(feed, trips.service_ids))
        connection.register("calendar_dates", calendars.read_calendar_dates(feed, trips.service_ids))
        (no_calendar_count,) = fetch_counts(connection, calendars.COUNT_TRIPS_WITHOUT_CALENDAR)
        stop_times = read_stop_times(feed, trips.ids)
        runs = expand_trips(feed, trips.ids, stop_times)
        node_ids = read_stations(feed, stop_times.stop_ids) if use_stations else stop_times.stop_ids
        selected_rows = np.flatnonzero(~stop_times.is_last | use_arrivals)
        stop_counts = np.bincount(stop_times.trip[selected_rows], minlength=len(trips.ids))
        run_counts = np.bincount(runs.trip, minlength=len(trips.ids))
        active_trip, origin = calendars.select_active_trips(connection, feed, service_dates, stop_counts * run_counts)

    run = concatenate_ranges(runs.trip.searchsorted(active_trip), run_counts[active_trip])
    run_origin = origin.repeat(run_counts[active_trip]) + runs.offset[run]
    run_trip = runs.trip[run]
    run_length = stop_counts[run_trip]
    rows = selected_rows[concatenate_ranges(stop_times.trip[selected_rows].searchsorted(run_trip), run_length)]
    nodes, node_codes = encode_names(node_ids)
    actors, actor_codes = encode_names(runs.actors)
    events = Events.from_columns(
        Names(nodes, actors, trips.routes),
        run_origin.repeat(run_length) + (stop_times.arrival if use_arrivals else stop_times.departure)[rows],
        node_codes[stop_times.stop[rows]],
        actor=actor_codes[run].repeat(run_length),
        category=trips.route[run_trip].repeat(run_length),
    )
    return events, {**count_nonzero_masks(trips_with_no_calendar=no_calendar_count), **stop_times.masks}


def encode_names(ids: Sequence[str]) -> tuple[tuple[str, ...], Int64Array]:
    """Return the sorted, normalized names of the distinct `ids`, and each id's code."""
    distinct_ids, codes = encode_sorted_ids(ids)
    names, name_codes = encode_sorted_ids(normalize_ids(distinct_ids))
    return names, name_codes[codes]


def read_timezone(feed: Feed) -> str:
    """Return the validated `agency_timezone`, which applies to all times in `feed`."""
    with feed.open_table("agency.txt", ["agency_timezone"]) as table:
        timezones, _ = parse_ids(table, "agency_timezone")
        if len(timezones) != 1:
            raise InputError(f"agency.txt must give one agency_timezone for the entire feed, got {list(timezones)}")
        get_timezone(timezones[0])
    return timezones[0]


def parse_date_range(start: DateLike, end: DateLike, timezone: str) -> list[date]:
    """Return every date from `start` to `end`, inclusive."""
    first_date = parse_date(start, "start", timezone)
    last_date = parse_date(end, "end", timezone)
    if last_date < first_date:
        raise InputError(f"end must be on or after start, got start={first_date} and end={last_date}")
    if (date_count := (last_date - first_date).days + 1) > MAX_DATE_COUNT:
        raise InputError(f"start to end spans {date_count:,} dates, and the limit is {MAX_DATE_COUNT:,}")
    return list_dates(first_date, last_date)


def parse_date(value: DateLike, parameter: str, timezone: str) -> date:
    """Return the argument `parameter` as a date. A `value` with an offset is first converted to `timezone`."""
    try:
        parsed = datetime.fromisoformat(str(value).strip())
        return (parsed.astimezone(get_timezone(timezone)) if parsed.tzinfo else parsed).date()
    except ValueError, OverflowError:
        raise InputError(f"{parameter} must be an ISO 8601 date such as 2024-01-31, got {value!r}") from None


def read_trips(feed: Feed) -> Trips:
    """Read trips.txt. A trip id can repeat with another service, but not with another route."""
    with feed.open_table("trips.txt", ["trip_id", "service_id", "route_id"]) as table:
        trip_ids, trip = parse_ids(table, "trip_id")
        service_ids, service = parse_ids(table, "service_id")
        route_ids, route = parse_ids(table, "route_id")
        has_id = trip != NULL_INDEX
        first_route = np.zeros(len(trip_ids) + 1, np.int64)
        first_route[trip[::-1]] = route[::-1]
        table.reject_rows("trip_id", has_id & (first_route[trip] != route), "is also the id of a trip on another route")
    services = pa.table({"trip": trip, "service_id": service}).filter(has_id)
    routes = tuple((route_id,) for route_id in ("", *normalize_ids(route_ids)))
    return Trips(trip_ids, first_route[:-1] + 1, routes, service_ids, services)


def read_stations(feed: Feed, stop_ids: Sequence[str]) -> list[str]:
    """Return the parent station of each of `stop_ids`, or the stop itself if it has none."""
    if "stops.txt" not in feed.files:
        raise InputError(f"stations=True requires stops.txt, but in {feed.path} stops.txt is missing or empty")
    with feed.open_table("stops.txt", ["stop_id"], ["parent_station"]) as table:
        defined_ids, stop = parse_ids(table, "stop_id")
        parent_ids, parent = parse_ids(table, "parent_station")
    rows = np.flatnonzero((stop != NULL_INDEX) & (parent != NULL_INDEX))
    station_by_stop = {defined_ids[stop[row]]: parent_ids[parent[row]] for row in rows}
    return [station_by_stop.get(stop_id, stop_id) for stop_id in stop_ids]
