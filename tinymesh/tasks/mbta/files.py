"""Paths and columns of the MBTA's files, which are the same in a data directory and on the server."""

from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path

from tinymesh.fold.common.errors import InputError
from tinymesh.tasks.gtfs.service_days import WEEKDAYS
from tinymesh.tasks.io.sql import Connection, escape_glob, fetch_counts, quote_identifier, translate_duckdb_errors

TIMEZONE = "America/New_York"
DAILY_DATASET = "subway-on-time-performance-v1"
DAILY_COLUMNS = {
    "service_date": "BIGINT",
    "route_id": "VARCHAR",
    "trunk_route_id": "VARCHAR",
    "trip_id": "VARCHAR",
    "vehicle_id": "VARCHAR",
    "parent_station": "VARCHAR",
    "direction_id": "INTEGER",
    "move_timestamp": "BIGINT",
    "stop_timestamp": "BIGINT",
    "headway_trunk_seconds": "BIGINT",
}
VALIDITY_COLUMNS = {"gtfs_active_date": "BIGINT", "gtfs_end_date": "BIGINT"}
SCHEDULE_COLUMNS = {
    "trips": {"trip_id": "VARCHAR", "route_id": "VARCHAR", "service_id": "VARCHAR", "direction_id": "INTEGER"},
    "stop_times": {"trip_id": "VARCHAR", "stop_id": "VARCHAR", "departure_time": "VARCHAR"},
    "stops": {"stop_id": "VARCHAR", "parent_station": "VARCHAR"},
    "calendar": {
        "service_id": "VARCHAR",
        **dict.fromkeys(WEEKDAYS, "INTEGER"),
        "start_date": "BIGINT",
        "end_date": "BIGINT",
    },
    "calendar_dates": {"service_id": "VARCHAR", "date": "BIGINT", "exception_type": "INTEGER"},
}
OPTIONAL_SCHEDULE_COLUMNS = {"stop_sequence": "BIGINT"}
"""Without `stop_sequence`, a trip's stop times are ordered by departure time."""

RAPID_TRANSIT_CONDITION = "route_id NOT LIKE 'CR-%'"
SIMULATION_MARKER = "SIMULATED.txt"
"""A directory that contains this file holds simulated data, and nothing is downloaded into it."""


def get_daily_path(day: date) -> str:
    """Return the path of the daily file for `day`, relative to the data directory."""
    return f"lamp/{day}-{DAILY_DATASET}.parquet"


def get_schedule_path(year: int, table: str) -> str:
    """Return the path of the Schedule `table` for `year`, relative to the data directory."""
    return f"gtfs_archive/{year}/{table}.parquet"


def list_service_dates(directory: Path) -> list[date]:
    """Return the sorted service dates of the daily files in `directory`."""
    service_dates = []
    for path in directory.glob(f"lamp/????-??-??-{DAILY_DATASET}.parquet"):
        try:
            service_dates.append(date.fromisoformat(path.name[:10]))
        except ValueError:
            raise InputError(f"the name of {path} must start with a valid date, got {path.name[:10]!r}") from None
    if not service_dates:
        raise InputError(
            f"no daily files in {directory / 'lamp'}: set start and end to download some, or use another data directory"
        )
    return sorted(service_dates)


def has_subway_rows(connection: Connection, path: Path) -> bool:
    """Return whether the daily file at `path` exists and has at least one rapid transit row."""
    if not path.exists() or not path.stat().st_size:
        return False
    with translate_duckdb_errors(path):
        # A file without rows may also lack columns, which is not an error.
        if not create_view(connection, "daily", [path], {}, DAILY_COLUMNS):
            return False
        create_view(connection, "daily", [path], DAILY_COLUMNS)
        return fetch_counts(connection, f"SELECT count(*) FROM daily WHERE {RAPID_TRANSIT_CONDITION}")[0] > 0


def has_simulated_file(connection: Connection, paths: Sequence[Path]) -> bool:
    """Return whether the Parquet metadata of any of `paths` marks it as simulated."""
    query = "SELECT 1 FROM parquet_kv_metadata($1) WHERE key = 'simulated'"
    return bool(connection.execute(query, [list(map(escape_glob, paths))]).fetchall())


def create_schedule_view(connection: Connection, path: Path, table: str) -> int:
    """Create the view `table` over the Schedule file at `path`, and return its row count."""
    return create_view(connection, table, [path], SCHEDULE_COLUMNS[table] | VALIDITY_COLUMNS, OPTIONAL_SCHEDULE_COLUMNS)


def create_view(
    connection: Connection,
    view_name: str,
    paths: Sequence[Path],
    required_columns: Mapping[str, str],
    optional_columns: Mapping[str, str] = frozendict(),
) -> int:
    """Create a view over the Parquet files at `paths`, and return its row count.

    Both mappings give SQL types by column name. An optional column that the files lack is null.
    """
    row_count = 0
    for path in paths:
        with translate_duckdb_errors(path):
            relation = connection.read_parquet(escape_glob(path), hive_partitioning=False)
            if missing_columns := [name for name in required_columns if name not in map(str.lower, relation.columns)]:
                raise InputError(f"{path} has no column {missing_columns[0]!r}")
            row_count += len(relation)
    union = connection.read_parquet([escape_glob(path) for path in paths], union_by_name=True, hive_partitioning=False)
    identifiers = {name.lower(): quote_identifier(name) for name in union.columns}
    projection = ", ".join(
        f"{identifiers.get(name, 'NULL')}::{sql_type} AS {quote_identifier(name)}"
        for name, sql_type in {**required_columns, **optional_columns}.items()
    )
    union.project(projection).create_view(view_name)
    return row_count
