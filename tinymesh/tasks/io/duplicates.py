"""Detection of duplicate events."""

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import NULL_INDEX, BoolArray, mark_duplicates, mark_run_starts
from tinymesh.fold.index.columns import Events, compute_sort_key


def mark_duplicate_events(events: Events) -> BoolArray:
    """Mark each of the sorted `events` that has an actor and equals an earlier event, ignoring its ingestion time.

    Equal events with no actor can be real ties, such as two sales on one date, so they are never marked.
    """
    duplicate_mask = np.zeros(len(events), bool)
    if events.delay.any():
        # The sort is stable, so the copy with the earliest ingestion time is retained.
        events = evolve(events, time=events.event_time, delay=np.zeros_like(events.delay))
        keys = compute_sort_key(events.episode, events.time, events.node, events.actor, events.category)
        order = np.lexsort((*events.values.T, keys))
        duplicate_mask[order] = mark_duplicate_events(events[order])
        return duplicate_mask
    tied_rows = np.flatnonzero(mark_duplicates(events.time, events.node))
    tied = events[tied_rows]
    # Comparing bit patterns makes NaN equal to NaN. Adding 0.0 turns -0.0 into 0.0.
    value_bits = np.where(np.isnan(tied.values), np.nan, tied.values + 0.0).view(np.int64).T
    is_first = mark_run_starts(tied.episode, tied.time, tied.node, tied.actor, tied.category, *value_bits)
    duplicate_mask[tied_rows] = ~is_first & (tied.actor != NULL_INDEX)
    return duplicate_mask
