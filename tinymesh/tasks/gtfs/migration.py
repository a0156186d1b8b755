"""Continuation of a stream that 0.2.0 saved, whose state keys and actors have no start time or date."""

import json
from contextlib import suppress

from attrs import evolve
from toolz import groupby

from tinymesh.fold.baselines.timetable import strip_start_time
from tinymesh.fold.common.array_ops import NULL_INDEX, append_sentinel_row
from tinymesh.tasks.gtfs.position_table import PositionTable
from tinymesh.tasks.gtfs.state_keys import LastPollTimes, Poll
from tinymesh.tasks.gtfs.trip_instances import KEY_SEPARATOR, IdColumn, format_instance_key
from tinymesh.tasks.io.parsing import encode_sorted_ids


def get_trip_id(instance: str) -> str:
    """Return the actor of `instance` as 0.2.0 named it."""
    return strip_start_time(instance.partition(KEY_SEPARATOR)[0])


def format_marker_key(instance: str) -> str:
    """Return the key in `LastPollTimes` that marks `instance` as started under its 0.2.0 name."""
    return f"{KEY_SEPARATOR}{instance}"


def upgrade_state_keys(last_poll_times: LastPollTimes, positions: PositionTable) -> LastPollTimes:
    """Convert any JSON keys of 0.2.0, and assign each trip's states to its instances in `positions`."""
    if KEY_SEPARATOR in next(iter(last_poll_times), KEY_SEPARATOR):
        return last_poll_times
    upgraded = {key: feed_time for key, feed_time in last_poll_times.items() if KEY_SEPARATOR in key}
    legacy_polls = []
    for key, feed_time in last_poll_times.items():
        with suppress(ValueError, TypeError):
            trip, stop, sequence, status = map(str, json.loads(key))
            legacy_polls.append(Poll(trip, stop, sequence, status, feed_time))
    instances_by_trip = groupby(get_trip_id, positions.instance.ids)
    for trip, polls in groupby(lambda poll: poll.instance, legacy_polls).items():
        latest_time = max(poll.feed_time for poll in polls)
        instances = instances_by_trip.get(trip, [format_instance_key(trip, "")])
        for instance in instances:
            if instance != format_instance_key(trip, ""):
                upgraded.setdefault(format_marker_key(instance), latest_time)
            # The earlier states of several runs cannot be told apart, so they are assigned to none.
            for poll in polls:
                if len(instances) == 1 or poll.feed_time == latest_time:
                    key = KEY_SEPARATOR.join((instance, poll.stop, poll.sequence, poll.status))
                    upgraded.setdefault(key, poll.feed_time)
    return upgraded


def keep_legacy_actors(last_poll_times: LastPollTimes, positions: PositionTable) -> tuple[LastPollTimes, PositionTable]:
    """Rename the marked instances to their trip ids, so that no vehicle has two names, and renew their markers."""
    marked_instances = {key for key in positions.instance.ids if format_marker_key(key) in last_poll_times}
    if not marked_instances:
        return last_poll_times, positions
    names = [
        get_trip_id(key) if key in marked_instances else key.partition(KEY_SEPARATOR)[0]
        for key in positions.instance.ids
    ]
    actors, codes = encode_sorted_ids(names)
    actor = IdColumn(actors, append_sentinel_row(codes, NULL_INDEX)[positions.instance.codes])
    markers = dict.fromkeys(map(format_marker_key, marked_instances), int(positions.feed_time.max()))
    return {**last_poll_times, **markers}, evolve(positions, actor=actor)
