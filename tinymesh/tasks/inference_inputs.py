"""The events and queries that a source has read for a fitted model."""

from collections.abc import Callable, Mapping

import pyarrow as pa
from attrs import frozen

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.fold.index.columns import Events, Queries


@frozen(eq=False)
class InferenceInputs:
    """The inputs of one batch prediction, or the history of a stream.

    Attributes:
        events: The events in fold order.
        queries: The queries in output order.
        ticks_per_second: The resolution of all times, which is at least the model's.
        masks: The number of rows or cells that were dropped or missing, by reason.
        row_indices: The input row of each query, or of the event that it follows.
        actor_codes: The actor of the event that each query follows; None if the queries were supplied.
        poll_times: The last feed time of each recent trip state, for deduplicating later snapshots.
        read_query_table: A function that returns all columns of the query table, if one was supplied.
    """

    events: Events
    queries: Queries
    ticks_per_second: int
    masks: Mapping[str, int] = frozendict()
    row_indices: Int64Array | None = None
    actor_codes: Int64Array | None = None
    poll_times: Mapping[str, int] = frozendict()
    read_query_table: Callable[[], pa.Table] | None = None
