"""Vehicle positions as events: one for each state of a trip, known from the first feed time that showed it."""

import numpy as np

from tinymesh.fold.common.array_ops import NULL_INDEX, Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import EventColumns, ParseOptions, Schema
from tinymesh.fold.index.columns import Events, Names, extend_vocabulary
from tinymesh.fold.records import Event
from tinymesh.tasks.gtfs.migration import keep_legacy_actors, upgrade_state_keys
from tinymesh.tasks.gtfs.position_columns import NO_STOPS_MESSAGE
from tinymesh.tasks.gtfs.position_table import (
    IN_TRANSIT_TO,
    INCOMING_AT,
    STATUSES,
    STOPPED_AT,
    PositionTable,
    read_position_table,
)
from tinymesh.tasks.gtfs.state_keys import LastPollTimes
from tinymesh.tasks.gtfs.states import StateGroups
from tinymesh.tasks.io.files import compute_combined_checksum
from tinymesh.tasks.io.log import Log, drop_unused_names
from tinymesh.tasks.io.missing import count_nonzero_masks

COLUMNS = EventColumns(time="time", node="stop", actor="trip", categories=("route",), known_at="feed_time")
NODE_SUFFIXES = {INCOMING_AT: "incoming", IN_TRANSIT_TO: "in transit"}
MIN_COORDINATE_FEED_TRIPS = 10
"""A snapshot with this many trips and no stop is a feed of coordinates. Fewer trips may all be out of service."""


def read_positions(source: object, *, timezone: str | None = None, encoding: str = "utf-8") -> Log:
    """Read GTFS-Realtime VehiclePositions as a log.

    An arrival is an event at its stop, and an approach is a masked event at `<stop> (in transit)` or
    `<stop> (incoming)`. A state that was also polled in the previous 30 minutes is not a new event, unless the
    vehicle has completed a lap since. A trip with a `start_time` is the actor `<trip>@<start_time>`.

    Args:
        source: Snapshots in any order (files, a directory, a glob pattern, bytes or FeedMessages),
            or a flat table with a row for each vehicle in each snapshot.
        timezone: The time zone for calendar inputs and naive times. The default is the time column's, or else UTC.
        encoding: The encoding of a flat table in a text file.

    Returns:
        A log in epoch seconds with the stop as the node, the trip as the actor and the route as the category.

    Raises:
        InputError: If `source` is invalid, or has no position with both a trip and a stop.
    """
    positions = read_position_table(source, str(timezone) if timezone else None, encoding)
    if not len(positions):
        raise InputError(f"{positions.label} contains no vehicle positions")
    if not positions.stop.ids:
        raise InputError(f"{positions.label} {NO_STOPS_MESSAGE}")
    states = StateGroups.from_positions(positions)
    if not len(states.rows):
        raise InputError(f"{positions.label} has no trip or vehicle id in any row that has a stop")
    events = build_events(positions, states.select_new_rows({}))
    has_stop = positions.stop.codes != NULL_INDEX
    masks = count_nonzero_masks(
        polls=len(positions),
        repeated_polls=len(states.rows) - len(events),
        rows_with_no_stop=~has_stop,
        rows_with_no_trip=has_stop & (positions.actor.codes == NULL_INDEX),
    )
    return Log(
        drop_unused_names(events),
        Schema("positions", 1, ParseOptions(positions.timezone, encoding=encoding), COLUMNS),
        sources={"events": compute_combined_checksum(positions.files) if positions.files else None},
        masks={**masks, **positions.masks},
        last_poll_times=states.update_poll_times({}),
    )


def extract_new_events(
    source: object, last_poll_times: LastPollTimes, *, timezone: str | None = None, encoding: str = "utf-8"
) -> tuple[list[Event], LastPollTimes]:
    """Return the events that the snapshots in `source` add, in the fold's order, and the next `last_poll_times`.

    Starting from an empty mapping, snapshots in order of feed time give the same events as `read_positions`.
    """
    positions = read_position_table(source, str(timezone) if timezone else None, encoding)
    if not last_poll_times and not positions.stop.ids and len(positions.actor.ids) >= MIN_COORDINATE_FEED_TRIPS:
        raise InputError(f"{positions.label} {NO_STOPS_MESSAGE}")
    states = StateGroups.from_positions(positions)
    if not len(states.rows):
        return [], dict(last_poll_times)
    last_poll_times, positions = keep_legacy_actors(upgrade_state_keys(last_poll_times, positions), positions)
    events = build_events(positions, states.select_new_rows(last_poll_times))
    return list(events.records()), states.update_poll_times(last_poll_times)


def format_node(stop_id: str, status: int) -> str:
    """Return the node that represents `status` at `stop_id`."""
    return stop_id if status == STOPPED_AT else f"{stop_id} ({NODE_SUFFIXES[status]})"


def build_events(positions: PositionTable, rows: Int64Array) -> Events:
    """Return `rows` of `positions` as events."""
    status = positions.status[rows]
    keys, key_codes = np.unique(positions.stop.codes[rows] * len(STATUSES) + status, return_inverse=True)
    node_ids = [format_node(positions.stop.ids[key // len(STATUSES)], key % len(STATUSES)) for key in keys.tolist()]
    nodes, node_codes = extend_vocabulary(sorted(node_ids), node_ids)
    return Events.from_columns(
        Names(nodes, tuple(positions.actor.ids), tuple((route,) for route in ("", *positions.route.ids))),
        positions.feed_time[rows],
        node_codes[key_codes],
        actor=positions.actor.codes[rows],
        category=positions.route.codes[rows] + 1,
        delay=positions.feed_time[rows] - positions.time[rows],
        masked=status != STOPPED_AT,
    )
