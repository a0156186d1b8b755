"""Actors' trajectories, from which arrival queries are drawn."""

from typing import Self

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    Int64Array,
    find_previous_occurrence,
    find_sorted,
    get_run_bounds,
    mark_run_starts,
    take_rows,
    take_with_default,
)
from tinymesh.fold.index.columns import Events, concatenate_rows
from tinymesh.fold.index.event_deltas import sort_by_event_time
from tinymesh.fold.targets.label_definition import EventQueries, Timeline
from tinymesh.fold.targets.remaining_time import create_event_queries


@frozen(eq=False)
class Trajectories:
    """Each trip's event `rows` in event time order, of which `arrival_rows` are unmasked.

    The event at each position is followed by `remaining_count` arrivals of its trip, from index `next_arrival` of
    `arrival_rows` on. `events` are those of `timeline`, followed by any expected arrivals of trips that are under way.
    """

    timeline: Timeline
    events: Events
    rows: Int64Array
    arrival_rows: Int64Array
    next_arrival: Int64Array
    remaining_count: Int64Array

    @classmethod
    def from_timeline(cls, timeline: Timeline, timeout: float, extension: int = 0) -> Self:
        """Index the trips of `timeline`, which end after `timeout` idle seconds. Open ones get `extension` arrivals."""
        events = timeline.events
        timeout_ticks = timeout * timeline.ticks_per_second
        rows, is_start = split_trips(events, timeout_ticks)
        if extension:
            events = concatenate_rows(events, predict_arrivals(timeline, rows, is_start, timeout_ticks, extension))
            rows, is_start = split_trips(events, timeout_ticks)
        is_arrival = ~events.masked[rows]
        starts, lengths = get_run_bounds(is_start)
        arrival_count = np.cumsum(is_arrival, dtype=np.int64)
        remaining_count = np.repeat(arrival_count[starts + lengths - 1], lengths) - arrival_count
        return cls(timeline, events, rows, rows[is_arrival], arrival_count, remaining_count)

    def create_queries(
        self, positions: Int64Array, ahead: Int64Array, cutoff: Int64Array, max_gap: float
    ) -> tuple[Int64Array, EventQueries]:
        """Query at each `cutoff` for the node `ahead` arrivals after each of `positions`.

        Return the indexes of those that have a label within `max_gap` seconds, and their queries.
        """
        events = self.events
        selected = np.flatnonzero(ahead <= self.remaining_count[positions])
        arrival = self.next_arrival[positions[selected]] + ahead[selected] - 1
        arrival_time = events.event_time[self.arrival_rows[arrival]]
        travel_ticks = arrival_time - events.time[self.rows[positions[selected]]]
        has_label = (arrival_time >= cutoff[selected]) & (travel_ticks / self.timeline.ticks_per_second <= max_gap)
        has_label &= (self.arrival_rows[arrival] < len(self.timeline.events)) | (cutoff[selected] < arrival_time)
        selected = selected[has_label]
        arrival = self._find_first_visits(arrival[has_label], self.next_arrival[positions[selected]], cutoff[selected])
        rows = self.arrival_rows[arrival]
        timeline = evolve(self.timeline, events=events)
        queries = create_event_queries(timeline, rows, cutoff[selected], take_rows(events.actor, rows))
        return selected, evolve(queries, label_rows=np.where(rows < len(self.timeline.events), rows, NULL_INDEX))

    def _find_first_visits(self, arrival: Int64Array, earliest: Int64Array, cutoff: Int64Array) -> Int64Array:
        """Move each `arrival` back to the first visit of its node from index `earliest` and from `cutoff` on."""
        events = self.events
        arrival_time = events.event_time[self.arrival_rows]
        previous_visit = find_previous_occurrence(events.node[self.arrival_rows])
        arrival = arrival.copy()
        repeated = np.flatnonzero(previous_visit[arrival] >= earliest)
        while len(repeated := repeated[arrival_time[previous_visit[arrival[repeated]]] >= cutoff[repeated]]):
            arrival[repeated] = previous_visit[arrival[repeated]]
            repeated = repeated[previous_visit[arrival[repeated]] >= earliest[repeated]]
        return arrival


def split_trips(events: Events, timeout_ticks: float) -> tuple[Int64Array, BoolArray]:
    """Return the rows of `events` by actor in event time order, and a mask of those that start a trip."""
    rows, is_start = sort_by_event_time(events, events.actor, events.actor != NULL_INDEX)
    time = events.event_time[rows]
    return rows, is_start | (np.diff(time, prepend=time[:1]) > timeout_ticks)


def predict_arrivals(
    timeline: Timeline, rows: Int64Array, is_start: BoolArray, timeout_ticks: float, count: int
) -> Events:
    """Return up to `count` arrivals at the end of `timeline` for each open trip, along the most frequent hops.

    `rows` and `is_start` are the result of `split_trips`.
    """
    events = timeline.events
    is_last = np.roll(is_start, -1)
    last_rows = rows[is_last]
    end_time = timeline.get_end_times(events.episode[last_rows])
    is_open = end_time - events.event_time[last_rows] <= timeout_ticks
    is_ended = np.zeros(len(rows), bool)
    is_ended[is_last] = ~is_open
    location = events.node[rows] * len(events.names.categories) + events.category[rows]
    is_transition = ~is_last | is_ended
    successor_rows = np.where(is_last, NULL_INDEX, np.roll(rows, -1))
    successor = np.where(is_last, NULL_INDEX, np.roll(location, -1))
    origins, modal_positions = find_modal_successors(location[is_transition], successor[is_transition])
    modal_rows = successor_rows[is_transition][modal_positions]
    trips = np.flatnonzero(is_open)
    current = location[is_last][trips]
    expected = events[:0]
    for _ in range(count):
        template_rows = take_with_default(modal_rows, find_sorted(origins, current), NULL_INDEX)
        trips = trips[template_rows != NULL_INDEX]
        step = events[template_rows[template_rows != NULL_INDEX]]
        current = step.node * len(events.names.categories) + step.category
        trip_events = events[last_rows[trips]]
        step = evolve(
            step, time=end_time[trips], delay=np.zeros_like(trips), actor=trip_events.actor, episode=trip_events.episode
        )
        expected = concatenate_rows(expected, step)
    return expected


def find_modal_successors(origin: Int64Array, successor: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return the sorted distinct values of `origin`, and the index of one row with each one's modal `successor`."""
    order = np.lexsort((successor, origin))
    starts, counts = get_run_bounds(mark_run_starts(origin[order], successor[order]))
    pairs = order[starts]
    pairs = pairs[np.lexsort((-counts, origin[pairs]))]
    modal = pairs[mark_run_starts(origin[pairs])]
    return origin[modal], modal
