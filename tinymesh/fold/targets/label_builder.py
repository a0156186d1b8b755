"""The one label builder: from a `LabelDefinition` and events to labeled queries."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np
from attrs import evolve, frozen
from toolz import curry, merge_with

from tinymesh.fold.common.array_ops import NULL_INDEX, FloatArray, Int64Array, mask_to_indexer, take_with_default
from tinymesh.fold.config.schema import MAX_TICKS
from tinymesh.fold.index.columns import Events, Queries, concatenate_rows
from tinymesh.fold.targets.label_definition import DropCounts, EventQueries, LabelDefinition, Timeline
from tinymesh.fold.targets.labeled_queries import Censoring, LabeledQueries

OMITTED_IF_ZERO = frozenset({"same_time_as_previous", "masked", "no_value"})


@frozen(eq=False)
class EventLabels:
    """`labeled` queries, the row of the event that gives each label, and counts of the events that give none."""

    labeled: LabeledQueries
    label_rows: Int64Array
    drop_counts: DropCounts

    def append_rows(self, other: EventLabels) -> EventLabels:
        """Return these labels followed by those of `other`."""
        return EventLabels(
            self.labeled.append_rows(other.labeled),
            np.append(self.label_rows, other.label_rows),
            merge_with(sum, self.drop_counts, other.drop_counts),
        )


def label_events(definition: LabelDefinition, timeline: Timeline, boundaries: Sequence[int] = ()) -> EventLabels:
    """Return the queries that a study scores on `timeline`, with their labels.

    Each label is computed from the events that are known by the end of its split, so nothing known after one of
    `boundaries` changes an earlier split. If `timeline.end_time` is set, an outcome that is open then is censored.
    """
    if timeline.end_time is None:
        split_ends = [*boundaries, MAX_TICKS] if timeline.events.delay.any() else [MAX_TICKS]
    else:
        first_time = int(timeline.events.time.min())
        split_ends = [*(end for end in boundaries if first_time < end < timeline.end_time), timeline.end_time]
    periods = pairwise([-MAX_TICKS, *split_ends])
    labels: EventLabels = reduce(EventLabels.append_rows, map(curry(label_period, definition, timeline), periods))
    counts = {reason: count for reason, count in labels.drop_counts.items() if count or reason not in OMITTED_IF_ZERO}
    return evolve(labels, drop_counts=counts)


def label_period(definition: LabelDefinition, timeline: Timeline, period: tuple[int, int]) -> EventLabels:
    """Return the labels that become known, or are censored, within `period`, a half-open range of ticks."""
    start, end = period
    is_known = timeline.events.time < end
    known = evolve(
        timeline, events=timeline.events[mask_to_indexer(is_known)], end_time=None if timeline.end_time is None else end
    )
    queries, drop_counts = definition.create_queries(known, start)
    if known.end_time is not None and (open_queries := definition.create_open_queries(known)) is not None:
        queries = concatenate_queries(queries, select_censored(definition, known, open_queries))
        # A query from an earlier split was censored at that split's end.
        queries = queries[np.flatnonzero(queries.queries.cutoff >= start)]
    label_rows = take_with_default(np.flatnonzero(is_known), queries.label_rows, NULL_INDEX)
    return EventLabels(attach_labels(definition, known, queries), label_rows, drop_counts)


def select_censored(definition: LabelDefinition, timeline: Timeline, queries: EventQueries) -> EventQueries:
    """Return the open `queries` that are made before the end of `timeline`, and have not outlasted `max_gap`."""
    end_time = timeline.get_end_times(queries.queries.episode)
    is_within_max_gap = (end_time - queries.origin) / timeline.ticks_per_second <= definition.max_gap
    return queries[np.flatnonzero((queries.queries.cutoff < end_time) & is_within_max_gap)]


def concatenate_queries(first: EventQueries, second: EventQueries) -> EventQueries:
    """Return the rows of `first` followed by those of `second`."""
    slicings = {
        name: evolve(slicing, codes=np.append(slicing.codes, second.slicings[name].codes))
        for name, slicing in first.slicings.items()
    }
    return EventQueries(
        concatenate_rows(first.queries, second.queries),
        np.append(first.label_rows, second.label_rows),
        slicings,
        origin=np.append(first.origin, second.origin),
    )


def attach_labels(definition: LabelDefinition, timeline: Timeline, queries: EventQueries) -> LabeledQueries:
    """Return `queries` with the labels that their events in `timeline` give."""
    events = timeline.events
    labels = definition.compute_labels(events, queries.queries, queries.label_rows, timeline.ticks_per_second)
    classes = definition.get_class_names(events.names)
    labeled = LabeledQueries(
        queries.queries, labels, events.time[queries.label_rows], queries.slicings, classes=classes
    )
    if timeline.end_time is None:
        return labeled
    is_open = queries.label_rows == NULL_INDEX
    end_time = np.full(len(labels), timeline.end_time)
    end_time[is_open] = timeline.get_end_times(queries.queries.episode[is_open])
    duration_ticks = np.where(is_open, np.nan, events.event_time[queries.label_rows] - queries.origin)
    ticks_per_second = timeline.ticks_per_second
    limit = np.minimum((end_time - queries.origin) / ticks_per_second, definition.max_gap + 1 / ticks_per_second)
    return evolve(
        labeled,
        label_time=np.where(is_open, end_time - 1, labeled.label_time),
        censoring=Censoring(duration_ticks / ticks_per_second, limit),
    )


def compute_outcomes(
    definition: LabelDefinition, events: Events, queries: Queries, ticks_per_second: int
) -> FloatArray:
    """Return the label of each of any `queries`, or NaN if `events` do not give it."""
    return definition.compute_labels(events, queries, definition.find_label_rows(events, queries), ticks_per_second)
