"""The keys under which a stream stores the last poll of each state."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from toolz import groupby

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.tasks.gtfs.position_table import PositionTable
from tinymesh.tasks.gtfs.trip_instances import KEY_SEPARATOR

type LastPollTimes = Mapping[str, int]
"""The last feed time of each recently polled state, by key. Saved streams store it as JSON."""


class Poll(NamedTuple):
    """One state of a trip instance, and a feed time that showed it. `status` is the reference's number as text."""

    instance: str
    stop: str
    sequence: str
    status: str
    feed_time: int


def list_state_fields(positions: PositionTable, rows: Int64Array) -> list[list[str]]:
    """Return the instance, stop, sequence and status columns of `rows` as text."""
    columns = [column.decode_rows(rows) for column in (positions.instance, positions.stop, positions.sequence)]
    return [*columns, list(map(str, positions.status[rows].tolist()))]


def format_state_keys(positions: PositionTable, rows: Int64Array) -> list[str]:
    """Return a key for the state of each of `rows` that is independent of the table's codes."""
    return list(map(KEY_SEPARATOR.join, zip(*list_state_fields(positions, rows), strict=True)))


def decode_polls(positions: PositionTable, rows: Int64Array) -> list[Poll]:
    """Return `rows` of `positions` as polls."""
    return list(map(Poll, *list_state_fields(positions, rows), positions.feed_time[rows].tolist(), strict=True))


def parse_stored_polls(last_poll_times: LastPollTimes, instances: tuple[str, ...]) -> dict[str, list[Poll]]:
    """Return the entries of `last_poll_times` that belong to `instances`, as polls by instance."""
    polls = []
    for key, feed_time in last_poll_times.items():
        if key.startswith(instances):
            with suppress(ValueError):
                instance, stop, sequence, status = key.rsplit(KEY_SEPARATOR, 3)
                polls.append(Poll(instance, stop, sequence, status, feed_time))
    polls_by_instance: dict[str, list[Poll]] = groupby(lambda poll: poll.instance, polls)
    return polls_by_instance
