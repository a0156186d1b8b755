"""The observed departures, scheduled departures and moves of some MBTA service dates, as events."""

from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.baselines.timetable import ScheduledTimes, compute_gap_and_wait
from tinymesh.fold.common.array_ops import NULL_INDEX, BoolArray, FloatArray, Int64Array, mark_run_starts
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import ParseOptions, Schema
from tinymesh.fold.index.asof_join import Sequences
from tinymesh.fold.index.columns import Events, Names, Queries, extend_vocabulary
from tinymesh.fold.index.event_deltas import Gaps
from tinymesh.fold.targets import Gap
from tinymesh.tasks.gtfs.service_days import list_dates
from tinymesh.tasks.io.files import compute_checksum
from tinymesh.tasks.io.sql import Connection, connect, fetch_codes, fetch_floats, fetch_integers
from tinymesh.tasks.mbta.coverage import (
    NO_PLAN_MESSAGE,
    SKIPPED_DATES_MESSAGE,
    find_uncovered_dates,
    report_dates,
    select_usable_dates,
)
from tinymesh.tasks.mbta.departures import load_departures
from tinymesh.tasks.mbta.files import TIMEZONE, get_daily_path, has_simulated_file
from tinymesh.tasks.mbta.schedule import load_schedule

# The flags have no effect on this reader, but they are part of `protocol.json` and so of a study's hash.
PARSE_OPTIONS = ParseOptions(
    TIMEZONE, infer_numeric_times=False, parse_null_actors=False, merge_duplicates=False, detect_series_dates=False
)
SCHEMA = Schema("mbta", parse_options=PARSE_OPTIONS)
HEADWAY = Gap()
CREATE_SCHEDULED_DEPARTURES = """
CREATE TABLE scheduled_departures AS
SELECT DISTINCT service_date, lane, departure FROM scheduled_stops WHERE departure IS NOT NULL
"""
MARK_RESOLVED_DEPARTURES = """
CREATE OR REPLACE TABLE departures AS
SELECT *, (service_date, trip_id, parent_station)
          IN (SELECT (service_date, trip_id, parent_station) FROM scheduled_stops) AS is_resolved
FROM departures
"""


@frozen(eq=False)
class SubwayData:
    """The data of some service dates.

    `is_resolved` marks the `events` whose trip and station are in the Schedule. Each of `moves` is an event at the
    destination lane, whose only value is the code of the source lane.
    """

    events: Events
    is_resolved: BoolArray
    scheduled_events: Events
    moves: Events
    masks: Mapping[str, int]
    checksums: Mapping[str, str]
    is_simulated: bool
    skipped_dates: Sequence[date]
    dates_without_plan: Sequence[date]

    def add_plan_inputs(self, queries: Queries) -> Queries:
        """Return `queries` with the gap that ends at each lane's next scheduled departure, and the wait for it."""
        scheduled = self.scheduled_events
        lane_count = len(scheduled.names.nodes)
        scheduled_times = ScheduledTimes.from_columns(
            scheduled.episode * lane_count + scheduled.node, scheduled.time / SCHEMA.ticks_per_second
        )
        query_keys = queries.episode * lane_count + queries.node
        plan = compute_gap_and_wait(scheduled_times, query_keys, queries.cutoff / SCHEMA.ticks_per_second)
        return evolve(queries, plan=plan)


def read_subway(directory: Path, service_dates: Sequence[date]) -> SubwayData:
    """Read the daily files and any Schedule in `directory`, and report the `service_dates` that lack either."""
    with connect() as connection:
        usable_dates = select_usable_dates(connection, directory, service_dates)
        daily_paths = [get_daily_path(day) for day in usable_dates]
        masks = load_departures(connection, directory, usable_dates)
        trunks, _ = fetch_codes(connection, "trunk", "departures")
        schedule_paths = load_schedule(connection, directory, usable_dates, trunks)
        if not trunks:
            raise InputError(f"the daily files in {directory / 'lamp'} contain no departures")
        is_simulated = has_simulated_file(connection, [directory / path for path in daily_paths])
        events, source_labels, is_resolved = fetch_departures(connection)
        scheduled_events = fetch_scheduled_events(connection, events.names)
        moves = fetch_moves(connection, events.names)
    events, label_masks = mask_label_mismatches(events, source_labels)

    episodes = events.names.episodes
    unusable_dates = set(list_dates(service_dates[0], service_dates[-1])) - set(usable_dates)
    skipped_dates = sorted(unusable_dates.union(find_uncovered_dates(usable_dates, episodes)))
    scheduled_episodes = [episodes[code] for code in np.unique(scheduled_events.episode)]
    dates_without_plan = find_uncovered_dates(sorted(set(usable_dates) - set(skipped_dates)), scheduled_episodes)
    report_dates(SKIPPED_DATES_MESSAGE, skipped_dates)
    # If there is no Schedule at all, the caller decides whether to report that.
    if len(scheduled_events):
        report_dates(NO_PLAN_MESSAGE, dates_without_plan)
    return SubwayData(
        events=events,
        is_resolved=is_resolved,
        scheduled_events=scheduled_events,
        moves=moves,
        masks=masks | label_masks,
        checksums={path: compute_checksum(directory / path) for path in daily_paths + schedule_paths},
        is_simulated=is_simulated,
        skipped_dates=skipped_dates,
        dates_without_plan=dates_without_plan,
    )


def fetch_departures(connection: Connection) -> tuple[Events, FloatArray, BoolArray]:
    """Return the table `departures` as events, with each one's source label and whether the Schedule resolves it."""
    connection.execute(MARK_RESOLVED_DEPARTURES)
    lanes, lane_codes = fetch_codes(connection, "lane", "departures")
    vehicles, vehicle_codes = fetch_codes(connection, "vehicle_id", "departures")
    routes, route_codes = fetch_codes(connection, "route_id", "departures")
    episodes, episode_codes = fetch_codes(connection, "service_date::VARCHAR", "departures")
    # The two extra columns are passed as values, so that they are sorted with the events.
    events = Events.from_columns(
        Names(lanes, vehicles, tuple((route,) for route in routes), episodes),
        fetch_integers(connection, "departure", "departures"),
        lane_codes,
        values=np.column_stack([fetch_floats(connection, name, "departures") for name in ("label", "is_resolved")]),
        actor=vehicle_codes,
        category=route_codes,
        episode=episode_codes,
    )
    source_labels, is_resolved = events.values.T
    return evolve(events, values=np.zeros((len(events), 0))), source_labels, is_resolved > 0


def fetch_scheduled_events(connection: Connection, names: Names) -> Events:
    """Return the scheduled departures at the lanes and dates of `names`."""
    connection.execute(CREATE_SCHEDULED_DEPARTURES)
    lane = fetch_known_codes(connection, "lane", "scheduled_departures", names.nodes)
    episode = fetch_known_codes(connection, "service_date::VARCHAR", "scheduled_departures", names.episodes)
    time = fetch_integers(connection, "departure", "scheduled_departures")
    is_known = (lane != NULL_INDEX) & (episode != NULL_INDEX)
    return Events.from_columns(names, time[is_known], lane[is_known], episode=episode[is_known])


def fetch_moves(connection: Connection, names: Names) -> Events:
    """Return the moves between the lanes of `names`, as events at the destination whose value is the source."""
    source = fetch_known_codes(connection, "lane", "moves", names.nodes)
    destination = fetch_known_codes(connection, "next_lane", "moves", names.nodes)
    episode = fetch_known_codes(connection, "service_date::VARCHAR", "moves", names.episodes)
    time = fetch_integers(connection, "next_departure", "moves")
    is_known = (source != NULL_INDEX) & (destination != NULL_INDEX) & (episode != NULL_INDEX)
    values = source[is_known, None].astype(np.float64)
    return Events.from_columns(names, time[is_known], destination[is_known], values=values, episode=episode[is_known])


def fetch_known_codes(connection: Connection, expression: str, table: str, vocabulary: Sequence[object]) -> Int64Array:
    """Return the index in `vocabulary` of `expression` for each row of `table`, or `NULL_INDEX` if it is absent."""
    distinct_values, local_codes = fetch_codes(connection, expression, table)
    codes = extend_vocabulary(map(str, vocabulary), distinct_values)[1][local_codes]
    return np.where(codes < len(vocabulary), codes, NULL_INDEX)


def mask_label_mismatches(events: Events, source_labels: FloatArray) -> tuple[Events, dict[str, int]]:
    """Mask the `events` whose headway differs from `source_labels`, and count them and the simultaneous events."""
    gaps = Gaps.from_events(events, Sequences.from_events(events, events.node))
    is_mismatch = HEADWAY.measurement.mark_valid_gaps(events, gaps, SCHEMA.ticks_per_second) & (
        gaps.ticks != source_labels
    )
    masks = {
        "simultaneous_groups": int((gaps.tied & mark_run_starts(events.episode, events.time, events.node)).sum()),
        "simultaneous_events": int(gaps.tied.sum()),
        "label_mismatch": int(is_mismatch.sum()),
    }
    return evolve(events, masked=is_mismatch), masks
