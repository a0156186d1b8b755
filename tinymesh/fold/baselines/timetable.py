"""A timetable: a log that is known in advance, and lookups of its scheduled times."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tinymesh.fold.common.array_ops import NULL_INDEX, FloatArray, Int64Array, append_sentinel_row, find_sorted
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.index.columns import Events, Names, extend_vocabulary
from tinymesh.fold.records import Id

NODE_BITS = 32


@frozen(eq=False)
class ScheduledTimes:
    """Scheduled times in seconds, sorted by `key` and then by `time`."""

    key: Int64Array
    time: FloatArray

    @classmethod
    def from_columns(cls, keys: Int64Array, times: FloatArray) -> ScheduledTimes:
        """Sort the pairs of `keys` and `times`, and remove duplicates."""
        # NumPy orders complex numbers lexicographically, so one complex number is a two-column sort key.
        pairs = np.unique(keys + 1j * times)
        return cls(pairs.real.astype(np.int64), pairs.imag.copy())

    @cached_property
    def _search_columns(self) -> tuple[NDArray[np.complex128], Int64Array, FloatArray]:
        """The complex sort keys, and `key` and `time` with a sentinel row that matches no key."""
        padded_keys = append_sentinel_row(self.key, NULL_INDEX - 1)
        return self.key + 1j * self.time, padded_keys, append_sentinel_row(self.time, np.nan)

    def find_adjacent(self, keys: Int64Array, times: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each key's last scheduled time before `times`, and its first at or after `times`; NaN if none.

        >>> schedule = ScheduledTimes.from_columns(np.array([0, 0]), np.array([10.0, 40.0]))
        >>> schedule.find_adjacent(np.array([0, 0]), np.array([10.0, 11.0]))
        (array([nan, 10.]), array([10., 40.]))
        """
        pairs, padded_keys, padded_times = self._search_columns
        next_rows = pairs.searchsorted(keys + 1j * np.nan_to_num(times))
        has_time = ~np.isnan(times)

        def take_times(rows: Int64Array) -> FloatArray:
            return np.where((padded_keys[rows] == keys) & has_time, padded_times[rows], np.nan)

        return take_times(next_rows - 1), take_times(next_rows)

    def find_nearest(self, keys: Int64Array, times: FloatArray) -> FloatArray:
        """Return each key's scheduled time that is nearest to `times`, or NaN."""
        previous_times, next_times = self.find_adjacent(keys, times)
        use_next = np.isnan(previous_times) | (next_times - times < times - previous_times)
        return np.where(use_next, next_times, previous_times)


@frozen(eq=False)
class Timetable:
    """Scheduled events: `time` in seconds, `node` in a model's codes, and `actor` as an index into `actors`."""

    time: FloatArray
    node: Int64Array
    actor: Int64Array
    actors: tuple[Id, ...]

    @classmethod
    def from_events(cls, events: Events, ticks_per_second: int, vocabulary: Names) -> Timetable:
        """Build a timetable from the scheduled `events` whose nodes are in `vocabulary`."""
        _, node_map = extend_vocabulary(vocabulary.nodes, events.names.nodes)
        nodes = node_map[events.node]
        keep_mask = nodes < len(vocabulary.nodes)
        if not keep_mask.any():
            raise InputError(
                f"the timetable has none of the events' nodes: its ids look like {events.names.nodes[0]!r}, "
                f"and those of the events like {vocabulary.nodes[0]!r}"
            )
        seconds = events.event_time[keep_mask] / ticks_per_second
        return cls(seconds, nodes[keep_mask], events.actor[keep_mask], events.names.actors)

    @cached_property
    def times_by_node(self) -> ScheduledTimes:
        """The scheduled times, keyed by node."""
        return ScheduledTimes.from_columns(self.node, self.time)

    @cached_property
    def times_by_actor(self) -> ScheduledTimes:
        """The scheduled times, keyed by actor."""
        has_actor = self.actor != NULL_INDEX
        return ScheduledTimes.from_columns(self.actor[has_actor], self.time[has_actor])

    @cached_property
    def _actor_codes(self) -> dict[Id | None, int]:
        return {actor: code for code, actor in enumerate(self.actors)}

    @cached_property
    def _pair_index(self) -> tuple[Int64Array, ScheduledTimes]:
        """The sorted (actor, node) keys, and the scheduled times keyed by an index into them."""
        has_actor = self.actor != NULL_INDEX
        pair_keys, pairs = np.unique((self.actor[has_actor] << NODE_BITS) + self.node[has_actor], return_inverse=True)
        return pair_keys, ScheduledTimes.from_columns(pairs, self.time[has_actor])

    def encode_actors(self, actors: Sequence[Id | None]) -> Int64Array:
        """Return the code of each of `actors`, or `NULL_INDEX` if it is absent, followed by a sentinel."""
        return np.array([*map(self._encode_actor, actors), NULL_INDEX])

    def _encode_actor(self, actor: Id | None) -> int:
        """Return the code of `actor`. A feed may add a start time to a trip id that has none in the timetable."""
        if isinstance(actor, str) and actor not in self._actor_codes:
            actor = strip_start_time(actor)
        return self._actor_codes.get(actor, NULL_INDEX)

    def find_next_time(self, actors: Int64Array, nodes: Int64Array, times: FloatArray) -> FloatArray:
        """Return the first scheduled time of each of `actors` at `nodes` that is after `times`, or NaN."""
        _, schedule = self._pair_index
        return schedule.find_adjacent(self._find_pairs(actors, nodes), np.nextafter(times, np.inf))[1]

    def find_nearest_time(self, actors: Int64Array, nodes: Int64Array, times: FloatArray) -> FloatArray:
        """Return the scheduled time of each of `actors` at `nodes` that is nearest to `times`, or NaN."""
        _, schedule = self._pair_index
        return schedule.find_nearest(self._find_pairs(actors, nodes), times)

    def _find_pairs(self, actors: Int64Array, nodes: Int64Array) -> Int64Array:
        pair_keys, _ = self._pair_index
        return find_sorted(pair_keys, np.where(actors == NULL_INDEX, NULL_INDEX, (actors << NODE_BITS) + nodes))


def strip_start_time(actor: str) -> str:
    """Return the trip id of `actor`, which may name one run of a GTFS trip.

    >>> strip_start_time("trip@08:10:00")
    'trip'
    """
    return re.sub(r"@\d+:\d\d:\d\d$", "", actor)


def compute_gap_and_wait(schedule: ScheduledTimes, keys: Int64Array, times: FloatArray) -> FloatArray:
    """Return the scheduled gap that contains each of `times`, and the seconds until it ends: `[queries, 2]` or NaN."""
    previous_times, next_times = schedule.find_adjacent(keys, times)
    waits = np.where(np.isnan(previous_times), np.nan, next_times - times)
    return np.stack([next_times - previous_times, waits], 1)
