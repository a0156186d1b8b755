"""Deduplication of polls by state, which is a trip instance's stop, stop sequence and status."""

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    Int64Array,
    argsort_stable,
    get_run_bounds,
    mark_run_starts,
)
from tinymesh.fold.index.columns import compute_sort_key
from tinymesh.tasks.gtfs.laps import is_new_lap
from tinymesh.tasks.gtfs.position_table import PositionTable
from tinymesh.tasks.gtfs.state_keys import LastPollTimes, decode_polls, format_state_keys, parse_stored_polls

STATE_TIMEOUT_SECONDS = 1800
NO_TIME = np.iinfo(np.int64).min


@frozen(eq=False)
class StateGroups:
    """The `rows` of `positions` that have an actor and a stop, sorted by state and feed time.

    Each state's rows begin at its index in `starts`.
    """

    positions: PositionTable
    rows: Int64Array
    starts: Int64Array
    lengths: Int64Array

    @classmethod
    def from_positions(cls, positions: PositionTable) -> StateGroups:
        """Group the rows of `positions` by state."""
        rows = np.flatnonzero((positions.actor.codes != NULL_INDEX) & (positions.stop.codes != NULL_INDEX))
        state_columns = positions.instance.codes, positions.stop.codes, positions.status, positions.sequence.codes
        state = compute_sort_key(*(column[rows] for column in state_columns))
        # If a snapshot has a state twice, time and route break the tie, so the result is independent of row order.
        order_columns = positions.feed_time, positions.time - positions.feed_time, positions.route.codes
        order = argsort_stable(compute_sort_key(state, *(column[rows] for column in order_columns)))
        return cls(positions, rows[order], *get_run_bounds(mark_run_starts(state[order])))

    def select_new_rows(self, last_poll_times: LastPollTimes) -> Int64Array:
        """Return the rows that are events, given the `last_poll_times` of earlier snapshots."""
        feed_time = self.positions.feed_time[self.rows]
        stored_time = feed_time[self.starts] - STATE_TIMEOUT_SECONDS - 1
        if last_poll_times:
            keys = format_state_keys(self.positions, self.rows[self.starts])
            stored_time = np.array(list(map(last_poll_times.get, keys, stored_time.tolist(), strict=True)), np.int64)
        previous_time = np.roll(feed_time, 1)
        previous_time[self.starts] = stored_time
        previous_time = np.maximum(previous_time, stored_time.repeat(self.lengths))
        is_new = feed_time - previous_time > STATE_TIMEOUT_SECONDS
        # A report that the vehicle made before the state's previous poll is a stale copy, and never a lap.
        is_candidate = ~is_new & (self.positions.time[self.rows] > previous_time)
        return self.rows[is_new | self._mark_laps(is_candidate, previous_time, last_poll_times)]

    def _mark_laps(
        self, is_candidate: BoolArray, previous_time: Int64Array, last_poll_times: LastPollTimes
    ) -> BoolArray:
        """Mark the candidates among `rows` that repeat their state after a lap."""
        index = InstanceIndex.from_states(self)
        # The scalar test is needed only if the instance may have been polled since the state was.
        latest_time = np.maximum(index.compute_previous_times(), max(last_poll_times.values(), default=NO_TIME))
        candidates = np.flatnonzero(is_candidate & (latest_time > previous_time))
        is_lap = np.zeros(len(self.rows), bool)
        if not len(candidates):
            return is_lap
        polls = decode_polls(self.positions, self.rows[candidates])
        stored_polls = parse_stored_polls(last_poll_times, tuple({poll.instance for poll in polls}))
        for candidate, poll in zip(candidates.tolist(), polls, strict=True):
            min_time = poll.feed_time - STATE_TIMEOUT_SECONDS
            history = decode_polls(self.positions, self.rows[index.find_last_polls(candidate, min_time)])
            history += [
                stored
                for stored in stored_polls.get(poll.instance, ())
                if min_time <= stored.feed_time < poll.feed_time
            ]
            is_lap[candidate] = is_new_lap(poll, int(previous_time[candidate]), history)
        return is_lap

    def update_poll_times(self, last_poll_times: LastPollTimes) -> LastPollTimes:
        """Return a copy of `last_poll_times` with each state's last poll added and expired entries removed."""
        feed_time = self.positions.feed_time
        min_time = int(feed_time.max()) - STATE_TIMEOUT_SECONDS
        last_rows = self.rows[self.starts + self.lengths - 1]
        last_rows = last_rows[feed_time[last_rows] >= min_time]
        updated = {key: time for key, time in last_poll_times.items() if time >= min_time}
        for key, time in zip(format_state_keys(self.positions, last_rows), feed_time[last_rows].tolist(), strict=True):
            updated[key] = max(time, updated.get(key, time))
        return updated


@frozen(eq=False)
class InstanceIndex:
    """The polls of a `StateGroups`, with `instance`, `feed_time` and `state` sorted by instance and feed time.

    `order` has each sorted poll's index in `StateGroups.rows`. For each index in those rows, `history_end` is the
    sorted index of its instance's first poll with the same feed time.
    """

    order: Int64Array
    instance: Int64Array
    feed_time: Int64Array
    state: Int64Array
    history_end: Int64Array

    @classmethod
    def from_states(cls, states: StateGroups) -> InstanceIndex:
        """Index the polls of `states`."""
        instance = states.positions.instance.codes[states.rows]
        feed_time = states.positions.feed_time[states.rows]
        order = argsort_stable(compute_sort_key(instance, feed_time))
        instance = instance[order]
        feed_time = feed_time[order]
        snapshot_starts, snapshot_lengths = get_run_bounds(mark_run_starts(instance, feed_time))
        history_end = np.empty_like(order)
        history_end[order] = snapshot_starts.repeat(snapshot_lengths)
        state = np.arange(len(states.starts)).repeat(states.lengths)[order]
        return cls(order, instance, feed_time, state, history_end)

    def compute_previous_times(self) -> Int64Array:
        """Return the previous feed time of each poll's instance, or `NO_TIME`."""
        is_first = mark_run_starts(self.instance)[self.history_end]
        return np.where(is_first, NO_TIME, self.feed_time[self.history_end - 1])

    def find_last_polls(self, poll_index: int, min_time: int) -> Int64Array:
        """Return the last poll of each state of the instance of `poll_index`, from `min_time` until that poll."""
        end = self.history_end[poll_index]
        instance_start = self.instance.searchsorted(self.instance[end])
        window = slice(instance_start + self.feed_time[instance_start:end].searchsorted(min_time), end)
        last_poll_by_state = dict(zip(self.state[window].tolist(), self.order[window].tolist(), strict=True))
        return np.fromiter(last_poll_by_state.values(), np.int64)
