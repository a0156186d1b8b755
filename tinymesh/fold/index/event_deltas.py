"""Differences between consecutive events of a node or actor: the fields of `Arrival`, in columnar form."""

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    Int64Array,
    append_sentinel_row,
    argsort_stable,
    mark_duplicates,
    mark_run_starts,
    take_rows,
    take_with_default,
)
from tinymesh.fold.index.asof_join import Sequences, search_sorted
from tinymesh.fold.index.columns import Events, Queries, compute_sort_key


@frozen(eq=False)
class Gaps:
    """For each event: the `previous` row at its node, the `ticks` since then, and the tie flags of both events."""

    previous: Int64Array
    ticks: Int64Array
    tied: BoolArray
    after_tie: BoolArray

    @classmethod
    def from_events(cls, events: Events, node_sequences: Sequences) -> Gaps:
        """Compare each event with its predecessor in `node_sequences`. `ticks` is 0 for a node's first event."""
        previous_rows = node_sequences.get_previous_rows(len(events))
        event_time = events.event_time
        is_tied = mark_duplicates(events.episode, events.time, events.node)
        ticks = np.where(previous_rows == NULL_INDEX, 0, event_time - event_time[previous_rows])
        return cls(previous_rows, ticks, is_tied, take_with_default(is_tied, previous_rows, False))


def group_by_actor(events: Events) -> Sequences:
    """Return the sequence of each actor in each episode, excluding `events` that have no actor."""
    return Sequences.from_events(events, events.actor, events.actor != NULL_INDEX)


def split_actor_runs(events: Events, max_age: int) -> Sequences:
    """Return each actor's events, starting a new sequence after a gap of more than `max_age` ticks."""
    sequences = group_by_actor(events)
    times = events.time[sequences.rows[:-1]]
    return evolve(sequences, is_start=sequences.is_start | (np.diff(times, prepend=times[:1]) > max_age))


def find_actor_transitions(events: Events) -> tuple[Int64Array, Int64Array]:
    """Return the start and end rows of each pair of consecutive `events` of one actor."""
    previous_rows = group_by_actor(events).get_previous_rows(len(events))
    end_rows = np.flatnonzero(previous_rows != NULL_INDEX)
    return previous_rows[end_rows], end_rows


def find_actor_moves(events: Events) -> tuple[Int64Array, Int64Array]:
    """Return the start and end rows of each actor transition between different nodes."""
    start_rows, end_rows = find_actor_transitions(events)
    is_move = events.node[start_rows] != events.node[end_rows]
    return start_rows[is_move], end_rows[is_move]


def sort_by_event_time(events: Events, key: Int64Array, keep_mask: BoolArray) -> tuple[Int64Array, BoolArray]:
    """Return the rows of `keep_mask` sorted by episode, `key` and event time, and the mask of each key's first."""
    rows = np.flatnonzero(keep_mask)
    episodes = take_rows(events.episode, rows)
    order = argsort_stable(compute_sort_key(episodes, key[rows], events.event_time[rows]))
    return rows[order], mark_run_starts(take_rows(episodes, order), key[rows[order]])


def find_next_event(
    events: Events, key: Int64Array, keep_mask: BoolArray, queries: Queries, query_key: Int64Array
) -> Int64Array:
    """Return the first row of `keep_mask` with `key == query_key` at or after each cutoff, or `NULL_INDEX`."""
    rows, _ = sort_by_event_time(events, key, keep_mask)
    sort_keys = compute_sort_key(
        np.concatenate([events.episode[rows], queries.episode]),
        np.concatenate([key[rows], query_key]),
        np.concatenate([events.event_time[rows], queries.cutoff]),
    )
    next_rows = append_sentinel_row(rows, NULL_INDEX)[search_sorted(sort_keys[: len(rows)], sort_keys[len(rows) :])]
    is_match = (key[next_rows] == query_key) & (events.episode[next_rows] == queries.episode)
    return np.where(is_match, next_rows, NULL_INDEX)


def clear_out_of_order_actors(events: Events) -> Events:
    """Remove the actor from each event that is ingested after a later event of that actor, as its location is stale."""
    if not events.delay.any():
        return events
    sequences = group_by_actor(events)
    rows = sequences.rows[:-1]
    sequence_index = np.cumsum(sequences.is_start, dtype=np.int64)
    time_keys = compute_sort_key(sequence_index, events.event_time[rows])
    group_starts = np.maximum.accumulate(np.arange(len(rows)) * mark_run_starts(sequence_index, events.time[rows]))
    running_max = append_sentinel_row(np.maximum.accumulate(time_keys), 0)
    stale_rows = rows[time_keys < running_max[group_starts - 1]]
    if not len(stale_rows):
        return events
    actors = events.actor.copy()
    actors[stale_rows] = NULL_INDEX
    return evolve(events, actor=actors).sort_rows()
