"""Lazy grouping of events and queries by their group key, `(episode, ingestion_time)`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from toolz import compose_left, concatv, curry, merge_sorted, partitionby

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.records import Event, Group, Query

get_group_key = attrgetter("episode", "ingestion_time")


def create_group(records: Sequence[Event | Query]) -> Group:
    """Return the group of `records`, which must share a group key."""
    first_record = records[0]
    time = first_record.ingestion_time
    events, queries = split_records(records, time)
    return Group(time, tuple(events), tuple(queries), first_record.episode)


def split_records(records: Iterable[Event | Query], time: int) -> tuple[list[Event], list[Query]]:
    """Return the events and the queries among `records`, which all have the ingestion time `time`."""
    events = []
    queries = []
    for record in records:
        if isinstance(record, Query):
            queries.append(record)
        elif record.time <= time:
            events.append(record)
        else:
            raise InputError(f"known_at must be at least the event's time {record.time}, got {time}")
    return events, queries


partition_into_groups: Callable[[Iterable[Event | Query]], Iterator[Group]] = compose_left(
    curry(partitionby, get_group_key),
    curry(map, create_group),
)


def groups(events: Iterable[Event], queries: Iterable[Query] = ()) -> Iterator[Group]:
    """Merge two ordered streams into groups, lazily.

    Args:
        events: Events ordered by episode and then by ingestion time.
        queries: Queries ordered by episode and then by cutoff.

    Returns:
        An iterator with one group for each distinct episode and time.

    Raises:
        InputError: During iteration, if an event's `known_at` is before its `time`.

    >>> [len(group.events) for group in groups([Event(1, "a"), Event(1, "b"), Event(2, "a")])]
    [2, 1]
    """
    return partition_into_groups(merge_sorted(events, queries, key=get_group_key))


def in_order(events: Iterable[Event], queries: Iterable[Query] = ()) -> Iterator[Group]:
    """Sort events and queries, and merge them into groups.

    Args:
        events: Events in any order.
        queries: Queries in any order.

    Returns:
        An iterator of groups, ordered by episode and then by time.

    Raises:
        InputError: During iteration, if an event's `known_at` is before its `time`.
    """
    records: list[Event | Query] = [*events, *queries]
    return partition_into_groups(map(records.__getitem__, argsort_records(records)))


def hold_back(
    held: Sequence[Event | Query], chunk: Iterable[Event | Query]
) -> tuple[tuple[Group, ...], tuple[Event | Query, ...]]:
    """Group one chunk of an ordered stream, except for its last time, which the next chunk may extend.

    Args:
        held: The pending records that the previous call returned, or `()` for the first chunk.
        chunk: Events and queries ordered by episode and then by time.

    Returns:
        The complete groups, and the pending records.

    Raises:
        InputError: If the `known_at` of an event in a complete group is before its `time`.

    >>> complete_groups, pending = hold_back((), [Event(1, "a"), Event(2, "a")])
    >>> [group.time for group in complete_groups], [event.time for event in pending]
    ([1], [2])
    """
    *complete_partitions, pending_records = list(partitionby(get_group_key, concatv(held, chunk))) or [()]
    return tuple(map(create_group, complete_partitions)), pending_records


def argsort_records(records: Sequence[Event | Query]) -> list[int]:
    """Return the indices that stably sort `records` by group key. This avoids tuple comparisons, which are slow."""
    times = [record.ingestion_time for record in records]
    # NumPy would convert times of 64 bits or more to floats, and lose their order.
    dtype = None if max(times, default=0) < 2**63 else object
    order: list[int] = np.argsort(np.array(times, dtype), kind="stable").tolist()
    episodes: list[Any] = [record.episode for record in records]
    return sorted(order, key=episodes.__getitem__) if len(set(episodes)) > 1 else order
