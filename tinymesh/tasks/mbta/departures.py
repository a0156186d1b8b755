"""SQL that turns LAMP rows into departures and into moves between lanes."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

from tinymesh.tasks.io.sql import Connection, fetch_counts, translate_duckdb_errors
from tinymesh.tasks.mbta.files import DAILY_COLUMNS, RAPID_TRANSIT_CONDITION, create_view, get_daily_path

CREATE_STOP_VISITS = f"""
CREATE TABLE stop_visits AS
WITH keyed AS (
    SELECT *, coalesce(move_timestamp, stop_timestamp) AS sort_time,
           parent_station || ':' || trunk_route_id || ':' || direction_id AS lane
    FROM lamp WHERE {RAPID_TRANSIT_CONDITION} AND service_date IS NOT NULL AND trip_id IS NOT NULL
), linked AS (
    SELECT *, lead(move_timestamp) OVER trip AS departure, lead(move_timestamp, 2) OVER trip AS next_departure,
           lead(lane) OVER trip AS next_lane,
           lead(direction_id) OVER trip = direction_id AND lead(parent_station) OVER trip != parent_station AS is_move,
           lead(sort_time) OVER trip = sort_time AS is_tied
    FROM keyed WHERE sort_time IS NOT NULL
    WINDOW trip AS (PARTITION BY service_date, route_id, trip_id ORDER BY sort_time)
)
SELECT * EXCLUDE (sort_time, is_tied, move_timestamp, stop_timestamp),
       coalesce(bool_or(is_tied) OVER (PARTITION BY service_date, route_id, trip_id), false) AS is_ambiguous
FROM linked
"""

# Aliases of one departure may disagree. Prefer the row that has a label, then the smallest route and trip id.
CREATE_DEPARTURES = """
CREATE TABLE departures AS
SELECT service_date, vehicle_id, departure, parent_station, direction_id,
       unnest(min({'is_unlabeled': headway_trunk_seconds IS NULL, 'route_id': route_id, 'trip_id': trip_id,
                   'lane': lane, 'trunk': trunk_route_id, 'label': headway_trunk_seconds})),
       count(*) AS alias_count
FROM stop_visits WHERE NOT is_ambiguous AND departure IS NOT NULL AND lane IS NOT NULL
GROUP BY service_date, vehicle_id, departure, parent_station, direction_id
"""

CREATE_MOVES = """
CREATE TABLE moves AS
SELECT service_date, lane, next_lane, next_departure FROM stop_visits
WHERE NOT is_ambiguous AND is_move AND next_departure > departure AND lane IS NOT NULL AND next_lane IS NOT NULL
"""

COUNT_STOP_VISITS = """
SELECT count(*), count(DISTINCT (service_date, route_id, trip_id)) FILTER (is_ambiguous), count_if(is_ambiguous),
       count_if(NOT is_ambiguous AND lane IS NULL),
       count_if(NOT is_ambiguous AND lane IS NOT NULL AND departure IS NULL)
FROM stop_visits
"""


def load_departures(connection: Connection, directory: Path, service_dates: Sequence[date]) -> dict[str, int]:
    """Create the tables `departures` and `moves` for `service_dates`, and return the mask counts."""
    paths = [directory / get_daily_path(day) for day in service_dates]
    row_count = create_view(connection, "lamp", paths, DAILY_COLUMNS)
    with translate_duckdb_errors(f"the daily files in {directory / 'lamp'}"):
        connection.execute(";".join([CREATE_STOP_VISITS, CREATE_DEPARTURES, CREATE_MOVES]))
        (subway_row_count,) = fetch_counts(connection, f"SELECT count(*) FROM lamp WHERE {RAPID_TRANSIT_CONDITION}")
    visit_count, ambiguous_trip_count, ambiguous_row_count, no_lane_count, no_departure_count = fetch_counts(
        connection, COUNT_STOP_VISITS
    )
    (duplicate_count,) = fetch_counts(connection, "SELECT sum(alias_count - 1) FROM departures")
    connection.execute("DROP TABLE stop_visits")
    return {
        "source_rows": row_count,
        "not_rapid_transit": row_count - subway_row_count,
        "rapid_transit_rows": subway_row_count,
        "incomplete_rows": subway_row_count - visit_count + no_lane_count,
        "ambiguous_order_trips": ambiguous_trip_count,
        "ambiguous_order_rows": ambiguous_row_count,
        "no_departure": no_departure_count,
        "duplicate_alias": duplicate_count,
    }
