"""Output of the simulated subway in the MBTA's file formats, including their typical data errors."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.tasks.gtfs.service_days import WEEKDAYS, compute_service_origin, encode_date, format_time
from tinymesh.tasks.io.download import get_cache_directory
from tinymesh.tasks.io.sql import Connection, connect
from tinymesh.tasks.mbta import simulation
from tinymesh.tasks.mbta.files import (
    SCHEDULE_COLUMNS,
    SIMULATION_MARKER,
    TIMEZONE,
    VALIDITY_COLUMNS,
    get_daily_path,
    get_schedule_path,
)
from tinymesh.tasks.mbta.simulation import MIN_HEADWAY_SECONDS, ROUTES, TripRun, build_timetable, simulate_day

DEFAULT_START_DATE = date(2026, 7, 24)
DEFAULT_DAY_COUNT = 28
MAX_DAY_COUNT = 366
SATURDAY = WEEKDAYS.index("saturday")
MISSING_TIME_PROBABILITY = 0.004
DUPLICATE_TRIP_PROBABILITY = 0.002
AMBIGUOUS_TRIP_PROBABILITY = 0.002
TIED_DEPARTURE_PROBABILITY = 0.0004

COPY_DAILY_ROWS = """
COPY (
    WITH decoded AS (
        SELECT * EXCLUDE (trip, station), unnest(trips[trip + 1]), stations[station + 1] AS parent_station
        FROM stop_visits,
             (SELECT from_json($trips, $fields) AS trips, from_json($stations, '["VARCHAR"]') AS stations)
    ), labels AS (
        SELECT *, departure - lag(departure)
                  OVER (PARTITION BY parent_station, trunk_route_id, direction_id ORDER BY departure) AS label
        FROM (SELECT DISTINCT parent_station, trunk_route_id, direction_id, departure FROM decoded WHERE departure > 0)
    )
    SELECT (10 * stop_index + 1)::SMALLINT AS stop_sequence,
           parent_station || '-' || direction_id::INT AS stop_id, parent_station,
           nullif(move, 0) AS move_timestamp, arrival AS stop_timestamp, label AS headway_trunk_seconds,
           $day::BIGINT AS service_date, route_id, direction_id, vehicle_id, trunk_route_id, trip_id
    FROM decoded LEFT JOIN labels USING (parent_station, trunk_route_id, direction_id, departure)
    ORDER BY trip_id, stop_index
) TO $path (FORMAT parquet, KV_METADATA {simulated: 'true'})
"""
COPY_JSON_ROWS = "COPY (SELECT unnest(from_json($rows, $fields), recursive := true)) TO $path (FORMAT parquet)"
TRIP_COLUMNS = {
    **dict.fromkeys(("trip_id", "route_id", "trunk_route_id", "vehicle_id"), "VARCHAR"),
    "direction_id": "BOOLEAN",
}


def simulate(
    folder: str | Path, *, days: int = DEFAULT_DAY_COUNT, seed: int = 0, start: date = DEFAULT_START_DATE
) -> Path:
    """Write simulated daily files and a Schedule, marked as simulated.

    Args:
        folder: The output directory, which must be new or empty.
        days: The number of service dates, from 1 to 366.
        seed: The random seed.
        start: The first service date.

    Returns:
        The output directory, for `mbta(data=...)`.

    Raises:
        InputError: If `days` is out of range or `folder` is not empty.
    """
    directory = Path(folder)
    if not 1 <= days <= MAX_DAY_COUNT:
        raise InputError(f"the number of simulated days must be from 1 to {MAX_DAY_COUNT}, got {days}")
    if directory.exists() and any(directory.iterdir()):
        raise InputError(f"{directory} is not empty: folder must be a new or empty directory")
    (directory / "lamp").mkdir(parents=True)
    marker_text = "The files here come from tinymesh's simulator. They are not MBTA data.\n"
    (directory / SIMULATION_MARKER).write_text(marker_text)
    service_dates = [start + timedelta(offset) for offset in range(days)]
    with connect() as connection:
        for day in tqdm(service_dates, "simulating a subway", leave=False, unit="day", delay=2, mininterval=2):
            rng = np.random.default_rng([seed, day.toordinal()])
            runs = simulate_day(day.weekday() >= SATURDAY, rng)
            write_daily_file(connection, directory / get_daily_path(day), day, runs, rng)
        for year in {day.year for day in service_dates}:
            write_schedule(connection, directory, year)
    return directory


def ensure_simulated_directory(day_count: int) -> Path:
    """Return the cached simulation of `day_count` days, creating it if absent. Its name hashes the source code."""
    source_code = Path(__file__).read_bytes() + Path(simulation.__file__).read_bytes()
    directory = get_cache_directory() / "simulated" / f"{day_count}-days-{hashlib.sha256(source_code).hexdigest()[:12]}"
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        staging_directory = tempfile.mkdtemp(dir=directory.parent)
        try:
            simulate(staging_directory, days=day_count).rename(directory)
        except OSError:
            # If the directory exists now, a concurrent process has written the same files.
            if not directory.exists():
                raise
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    return directory


def write_daily_file(
    connection: Connection, path: Path, day: date, runs: Sequence[TripRun], rng: np.random.Generator
) -> None:
    """Write `runs` to `path`, with some duplicated trips, tied departures and corrupted move times."""
    duplicate_runs = [run for run in runs if rng.random() < DUPLICATE_TRIP_PROBABILITY]
    trip_ids = [run.trip.name for run in runs] + [f"ADDED-{run.trip.name}" for run in duplicate_runs]
    runs = [*runs, *duplicate_runs]
    stop_counts = np.array([len(run.arrivals) for run in runs])
    first_rows = np.cumsum(stop_counts) - stop_counts
    trip_index = np.repeat(np.arange(len(runs)), stop_counts)
    stations, station_index = np.unique([*run.trip.stations for run in runs], return_inverse=True)
    lane_index = 2 * station_index + np.array([run.trip.direction for run in runs])[trip_index]

    origin = compute_service_origin(day, TIMEZONE)
    departure = np.array([*(*run.departures, 0) for run in runs])  # 0 stands for null at a trip's last stop.
    departure = inject_tied_departures(np.where(departure > 0, origin + departure, 0), lane_index, rng)
    columns = {
        "trip": trip_index,
        "station": station_index,
        "stop_index": np.arange(len(trip_index)) - first_rows[trip_index],
        "arrival": origin + np.array([*run.arrivals for run in runs]),
        "departure": departure,
        "move": sample_move_times(departure, first_rows, rng),
    }
    connection.register("stop_visits", columns)
    trip_rows = [
        (trip_id, run.trip.route.name, run.trip.route.trunk, run.vehicle, bool(run.trip.direction))
        for trip_id, run in zip(trip_ids, runs, strict=True)
    ]
    parameters = {
        "day": encode_date(day),
        "path": str(path),
        "trips": serialize_rows(trip_rows, TRIP_COLUMNS),
        "fields": json.dumps([TRIP_COLUMNS]),
        "stations": json.dumps(stations.tolist()),
    }
    connection.execute(COPY_DAILY_ROWS, parameters)


def inject_tied_departures(departure: Int64Array, lane_index: Int64Array, rng: np.random.Generator) -> Int64Array:
    """Return a copy of `departure` in which some closely spaced departures of a lane have equal times."""
    order = np.lexsort((departure, lane_index))
    is_same_lane = np.diff(lane_index[order]) == 0
    is_close = is_same_lane & (np.diff(departure[order]) <= MIN_HEADWAY_SECONDS) & (departure[order][1:] > 0)
    tie_probability = TIED_DEPARTURE_PROBABILITY / is_close.mean().clip(1e-9)
    tied_indices = np.flatnonzero(is_close & (rng.random(len(is_close)) < tie_probability))
    tied_departure = departure.copy()
    tied_departure[order[tied_indices + 1]] = departure[order[tied_indices]]
    return tied_departure


def sample_move_times(departure: Int64Array, first_rows: Int64Array, rng: np.random.Generator) -> Int64Array:
    """Return each row's `move_timestamp`, the previous row's departure, with some missing (0) and some tied."""
    move_time = np.where(rng.random(len(departure)) < MISSING_TIME_PROBABILITY, 0, np.roll(departure, 1))
    ambiguous_rows = first_rows[rng.random(len(first_rows)) < AMBIGUOUS_TRIP_PROBABILITY] + 2
    move_time[ambiguous_rows] = move_time[ambiguous_rows - 1]
    return move_time


def write_schedule(connection: Connection, directory: Path, year: int) -> None:
    """Write the Schedule archive for `year` into `directory`."""
    date_range = encode_date(date(year, 1, 1)), encode_date(date(year, 12, 31))
    for table, rows in build_schedule_rows(date_range).items():
        columns = SCHEDULE_COLUMNS[table] | VALIDITY_COLUMNS
        path = directory / get_schedule_path(year, table)
        path.parent.mkdir(parents=True, exist_ok=True)
        rows_json = serialize_rows([(*row, *date_range) for row in rows], columns)
        connection.execute(COPY_JSON_ROWS, {"rows": rows_json, "fields": json.dumps([columns]), "path": str(path)})


def build_schedule_rows(date_range: tuple[int, int]) -> Mapping[str, Sequence[Sequence[object]]]:
    """Return the rows of each Schedule table, for services that run throughout the YYYYMMDD `date_range`."""
    services = {"weekday": False, "weekend": True}
    trips = [(service, trip) for service, is_weekend in services.items() for trip in build_timetable(is_weekend)]
    stations = {*route.stations for route in ROUTES}
    return {
        "trips": [(trip.name, trip.route.name, service, trip.direction) for service, trip in trips],
        "stop_times": [
            (trip.name, f"{station}-{trip.direction}", format_time(seconds))
            for _, trip in trips
            for station, seconds in zip(trip.stations, trip.scheduled_departures.tolist(), strict=True)
        ],
        "stops": sorted((f"{station}-{direction}", station) for station in stations for direction in (0, 1)),
        "calendar": [
            (service, *(int((weekday >= SATURDAY) == is_weekend) for weekday in range(len(WEEKDAYS))), *date_range)
            for service, is_weekend in services.items()
        ],
        "calendar_dates": [],
    }


def serialize_rows(rows: Sequence[Sequence[object]], columns: Mapping[str, str]) -> str:
    """Return `rows` as a JSON array of objects with the keys of `columns`."""
    return json.dumps([dict(zip(columns, row, strict=True)) for row in rows])
