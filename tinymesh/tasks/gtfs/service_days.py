"""GTFS service calendars and times, shared by single feeds and archives of feeds."""

from collections.abc import Sequence
from datetime import date, datetime, timedelta

import pyarrow as pa

from tinymesh.fold.common.time_units import HOUR
from tinymesh.tasks.io.sql import Connection
from tinymesh.tasks.io.timezones import get_timezone

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def list_dates(first_date: date, last_date: date) -> list[date]:
    """Return every date from `first_date` to `last_date`, inclusive."""
    return [first_date + timedelta(offset) for offset in range((last_date - first_date).days + 1)]


def encode_date(day: date) -> int:
    """Return `day` as the integer YYYYMMDD."""
    return day.year * 10_000 + day.month * 100 + day.day


def format_time(seconds: int) -> str:
    """Format `seconds` since the service day's origin as HH:MM:SS.

    >>> format_time(90_600)
    '25:10:00'
    """
    return f"{seconds // HOUR:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def compute_service_origin(day: date, timezone: str) -> int:
    """Return the epoch second from which the scheduled times of `day` count: local noon minus 12 hours.

    >>> compute_service_origin(date(2024, 3, 10), "America/New_York") + 8 * 3600
    1710072000
    """
    noon = datetime(day.year, day.month, day.day, 12, tzinfo=get_timezone(timezone))
    return int(noon.timestamp()) - 12 * HOUR


def register_service_dates(connection: Connection, service_dates: Sequence[date], timezone: str) -> None:
    """Register the table `days`, with the YYYYMMDD `day`, ISO `weekday` and `origin` of each of `service_dates`."""
    columns = {
        "day": [encode_date(day) for day in service_dates],
        "weekday": [day.isoweekday() for day in service_dates],
        "origin": [compute_service_origin(day, timezone) for day in service_dates],
    }
    connection.register("days", pa.table(columns))


def build_active_trips_query(validity_condition: str = "true") -> str:
    """Return SQL for the `trips` that run on each of `days`, according to `calendar` and `calendar_dates`.

    For an archive of feeds, `validity_condition` selects the rows of any table that are valid on `day`.
    """
    exceptions = f"SELECT day, service_id FROM days JOIN calendar_dates ON day = date WHERE {validity_condition}"
    return f"""
    WITH services AS (
        (SELECT day, service_id FROM days JOIN calendar ON day BETWEEN start_date AND end_date
         WHERE {validity_condition} AND [{", ".join(WEEKDAYS)}][weekday] = 1
         UNION {exceptions} AND exception_type = 1)
        EXCEPT {exceptions} AND exception_type = 2
    )
    SELECT day, origin, trips.* FROM services JOIN trips USING (service_id) JOIN days USING (day)
    WHERE {validity_condition}
    """
