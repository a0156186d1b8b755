"""The MBTA Schedule archive: the scheduled departures of each lane on each service date."""

from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

from attrs import frozen

from tinymesh.fold.common.errors import InputError
from tinymesh.tasks.gtfs.service_days import (
    build_active_trips_query,
    encode_date,
    register_service_dates,
)
from tinymesh.tasks.io.sql import Connection, connect, fetch_counts, translate_duckdb_errors
from tinymesh.tasks.mbta.files import (
    SCHEDULE_COLUMNS,
    TIMEZONE,
    VALIDITY_COLUMNS,
    create_schedule_view,
    create_view,
    get_schedule_path,
)

VALIDITY_CONDITION = "day BETWEEN gtfs_active_date AND gtfs_end_date"

CREATE_SCHEDULED_STOPS = """
CREATE TABLE scheduled_stops (
    service_date BIGINT, trip_id VARCHAR, parent_station VARCHAR, lane VARCHAR, departure BIGINT
)
"""

# A trip does not depart from its last stop, so that row's departure is null.
INSERT_SCHEDULED_STOPS = f"""
INSERT INTO scheduled_stops
WITH active_trips AS (
    SELECT day, origin, trip_id, direction_id,
           CASE WHEN route_id LIKE 'Green-%' THEN 'Green' ELSE route_id END AS trunk
    FROM ({build_active_trips_query(VALIDITY_CONDITION)}) WHERE list_contains($trunks, trunk)
), active_stop_times AS (
    SELECT day, trip_id, trunk, direction_id, stop_id, stop_sequence,
           origin + nullif(split_part(departure_time, ':', 1), '')::BIGINT * 3600
                  + nullif(split_part(departure_time, ':', 2), '')::BIGINT * 60
                  + coalesce(nullif(split_part(departure_time, ':', 3), '')::BIGINT, 0) AS departure
    FROM active_trips JOIN stop_times USING (trip_id) WHERE {VALIDITY_CONDITION}
), ordered_stop_times AS (
    SELECT *, coalesce(stop_sequence, departure) AS sort_key,
           sort_key < max(sort_key) OVER (PARTITION BY day, trip_id) AS has_next_stop
    FROM active_stop_times
)
SELECT DISTINCT day, trip_id, coalesce(parent_station, stop_id) AS station,
       station || ':' || trunk || ':' || direction_id, CASE WHEN has_next_stop THEN departure END
FROM ordered_stop_times JOIN stops USING (stop_id)
WHERE {VALIDITY_CONDITION} AND departure IS NOT NULL
"""


@frozen
class FeedDates:
    """The start dates of an archive's first and last feeds, and the end date of the last, as YYYYMMDD."""

    first_start: int
    last_start: int
    last_end: int


def iterate_archive_years(directory: Path, service_dates: Sequence[date]) -> Iterator[tuple[int, list[date]]]:
    """Yield each archive year, latest first, with the `service_dates` to look up in it.

    A year's first feed starts some days into January, and earlier dates fall back to the previous year.
    `directory` is read after each yield, so the caller can download that year first.
    """
    fallback_dates: list[date] = []
    for year in range(service_dates[-1].year, service_dates[0].year - 2, -1):
        year_dates = [day for day in service_dates if day.year == year]
        if year_dates or fallback_dates:
            yield year, year_dates + fallback_dates
        feed_dates = read_feed_dates(directory, year) if year_dates else None
        fallback_dates = [day for day in year_dates if feed_dates is None or encode_date(day) < feed_dates.first_start]


def read_feed_dates(directory: Path, year: int) -> FeedDates | None:
    """Return the date range of the archive for `year` in `directory`, or None if it is absent or has no trips."""
    trips_path = directory / get_schedule_path(year, "trips")
    if not trips_path.is_file():
        return None
    with connect() as connection, translate_duckdb_errors(trips_path):
        if not create_view(connection, "trips", [trips_path], VALIDITY_COLUMNS):
            return None
        query = "SELECT min(gtfs_active_date), max(gtfs_active_date), max(gtfs_end_date) FROM trips"
        return FeedDates(*fetch_counts(connection, query))


def load_schedule(
    connection: Connection, directory: Path, service_dates: Sequence[date], trunks: Sequence[str]
) -> list[str]:
    """Create the table `scheduled_stops` for the routes of `trunks`, and return the relative paths that were read."""
    connection.execute(CREATE_SCHEDULED_STOPS)
    loaded_paths: list[str] = []
    for year, year_dates in iterate_archive_years(directory, service_dates):
        paths = {table: get_schedule_path(year, table) for table in SCHEDULE_COLUMNS}
        missing_paths = [path for path in paths.values() if not (directory / path).is_file()]
        if len(missing_paths) == len(paths):
            continue
        if missing_paths:
            raise InputError(f"the {year} Schedule is incomplete: {directory / missing_paths[0]} is missing")
        for table, path in paths.items():
            create_schedule_view(connection, directory / path, table)
        register_service_dates(connection, year_dates, TIMEZONE)
        with translate_duckdb_errors(f"the Schedule in {(directory / paths['trips']).parent}"):
            connection.execute(INSERT_SCHEDULED_STOPS, {"trunks": list(trunks)})
        loaded_paths += paths.values()
    return loaded_paths
