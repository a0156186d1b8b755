"""Resolution of a query's trip id `t` to the actor `t@<start_time>`, if that is the trip's only recent run."""

import numpy as np
from toolz import groupby

from tinymesh.fold.baselines.timetable import strip_start_time
from tinymesh.fold.common.array_ops import Int64Array, argsort_stable
from tinymesh.fold.index.columns import Events, Queries
from tinymesh.tasks.gtfs.state_keys import LastPollTimes
from tinymesh.tasks.gtfs.states import STATE_TIMEOUT_SECONDS
from tinymesh.tasks.gtfs.trip_instances import KEY_SEPARATOR


def map_trips_to_runs(last_poll_times: LastPollTimes) -> dict[str, str]:
    """Return the actor of each trip id that has exactly one in a stream's `last_poll_times`."""
    if not any("@" in key for key in last_poll_times):
        return {}
    # A key that starts with the separator marks a run that is still named by its trip id.
    legacy_runs = {key.split(KEY_SEPARATOR)[1] for key in last_poll_times if key.startswith(KEY_SEPARATOR)}
    actors = {key.partition(KEY_SEPARATOR)[0] for key in last_poll_times} - legacy_runs
    actors.update(map(strip_start_time, legacy_runs))
    return {trip: runs[0] for trip, runs in groupby(strip_start_time, actors).items() if len(runs) == 1}


def resolve_query_actors(events: Events, queries: Queries, ticks_per_second: int) -> Int64Array:
    """Return `queries.actor`, with each trip replaced by its run if only one has a recent event before the cutoff."""
    names = list(map(str, events.names.actors))
    runs_by_trip = groupby(lambda code: strip_start_time(names[code]), range(len(names)))
    trips = {code: runs for code, name in enumerate(names) if len(runs := runs_by_trip.get(name, ())) > 1}
    if not trips:
        return queries.actor
    event_rows = group_rows(events.actor, len(names))
    query_rows = group_rows(queries.actor, len(names))
    actors = np.array(queries.actor)
    for trip, runs in trips.items():
        cutoff = queries.cutoff[query_rows[trip]]
        window = np.stack([cutoff - STATE_TIMEOUT_SECONDS * ticks_per_second, cutoff])
        is_recent = np.stack(
            [np.diff(events.time[event_rows[run]].searchsorted(window), axis=0)[0] > 0 for run in runs]
        )
        actors[query_rows[trip]] = np.where(is_recent.sum(0) == 1, np.array(runs)[is_recent.argmax(0)], trip)
    return actors


def group_rows(codes: Int64Array, code_count: int) -> list[Int64Array]:
    """Return the ascending rows of each code from 0 to `code_count - 1`."""
    order = argsort_stable(codes)
    return np.split(order, codes[order].searchsorted(np.arange(code_count)))[1:]
