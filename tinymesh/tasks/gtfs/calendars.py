"""Selection of the trips that run on each service date of a feed."""

from collections.abc import Sequence
from datetime import date

import numpy as np
import pyarrow as pa

from tinymesh.fold.common.array_ops import NULL_INDEX, Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.tasks.gtfs.feed import Feed
from tinymesh.tasks.gtfs.fields import parse_dates, parse_numbers, parse_required_references
from tinymesh.tasks.gtfs.service_days import WEEKDAYS, build_active_trips_query
from tinymesh.tasks.io.sql import Connection, fetch_counts

MAX_EVENTS = 20_000_000
COUNT_TRIPS_WITHOUT_CALENDAR = """
SELECT count(*) FROM trips ANTI JOIN calendar USING (service_id) ANTI JOIN calendar_dates USING (service_id)
"""
SELECT_CALENDAR_RANGE = """
SELECT min(start_date), max(end_date) FROM (
    SELECT start_date, end_date FROM calendar UNION ALL SELECT date, date FROM calendar_dates WHERE exception_type = 1
)
"""


def read_calendar(feed: Feed, service_ids: Sequence[str]) -> pa.Table:
    """Return the validated rows of calendar.txt for `service_ids`, with `service_id` as an index."""
    with feed.open_table("calendar.txt", ["service_id", *WEEKDAYS, "start_date", "end_date"]) as table:
        service = parse_required_references(table, "service_id", service_ids)
        is_used = service != NULL_INDEX
        weekday_flags = {name: parse_numbers(table, name) for name in WEEKDAYS}
        for name, flags in weekday_flags.items():
            table.reject_rows(name, is_used & ~np.isin(flags, (0, 1)), "is neither 0 nor 1")
        date_range = {name: parse_dates(table, name, is_used) for name in ("start_date", "end_date")}
    return pa.table({"service_id": service, **weekday_flags, **date_range}).filter(is_used)


def read_calendar_dates(feed: Feed, service_ids: Sequence[str]) -> pa.Table:
    """Return the validated rows of calendar_dates.txt for `service_ids`, with `service_id` as an index."""
    with feed.open_table("calendar_dates.txt", ["service_id", "date", "exception_type"]) as table:
        service = parse_required_references(table, "service_id", service_ids)
        is_used = service != NULL_INDEX
        exception_type = parse_numbers(table, "exception_type")
        is_invalid = is_used & ~np.isin(exception_type, (1, 2))
        table.reject_rows("exception_type", is_invalid, "is neither 1 (added) nor 2 (removed)")
        dates = parse_dates(table, "date", is_used)
    return pa.table({"service_id": service, "date": dates, "exception_type": exception_type}).filter(is_used)


def select_active_trips(
    connection: Connection, feed: Feed, service_dates: Sequence[date], event_counts: Int64Array
) -> tuple[Int64Array, Int64Array]:
    """Return the trip and the service day's origin for each date on which a trip runs.

    `connection` has the tables of `build_active_trips_query`. `event_counts` is each trip's events per day.
    """
    connection.register("counts", pa.table({"trip": np.arange(len(event_counts)), "event_count": event_counts}))
    from_clause = f"FROM ({build_active_trips_query()}) JOIN counts USING (trip) WHERE event_count > 0"
    period = f"on {service_dates[0]}" if len(service_dates) == 1 else f"from {service_dates[0]} to {service_dates[-1]}"
    (total_count,) = fetch_counts(connection, f"SELECT sum(event_count) {from_clause}")
    if total_count > MAX_EVENTS:
        raise InputError(
            f"{feed.path} has {total_count:,} stop times {period}, and the limit is {MAX_EVENTS:,}: "
            "narrow the range from start to end"
        )
    if not total_count:
        raise InputError(f"{feed.path} has no service {period}: {explain_no_service(connection, event_counts)}")
    columns = connection.execute(f"SELECT DISTINCT trip, origin {from_clause}").fetchnumpy()
    return np.asarray(columns["trip"], np.int64), np.asarray(columns["origin"], np.int64)


def explain_no_service(connection: Connection, event_counts: Int64Array) -> str:
    """Return why no trip runs: there are no stop times, no calendars, or the calendars cover other dates."""
    if not event_counts.any():
        return "stop_times.txt gives no times for the trips of trips.txt"
    first_date, last_date = fetch_counts(connection, SELECT_CALENDAR_RANGE)
    if not first_date:
        return "its calendars give no dates for any service_id of trips.txt"
    return f"its calendars run from {date.fromisoformat(f'{first_date:08}')} to {date.fromisoformat(f'{last_date:08}')}"
