"""What each query knows of its subject at its cutoff. Baselines and models share this lookup."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from attrs import frozen
from rpds import HashTrieMap

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    FloatArray,
    Int32Array,
    Int64Array,
    append_sentinel_row,
    take_with_default,
)
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.index.actor_history import ActorFeatures, TransitionHistory
from tinymesh.fold.index.asof_join import Horizon, Sequences
from tinymesh.fold.index.columns import Events, LastObservation, Queries
from tinymesh.fold.index.event_deltas import Gaps
from tinymesh.fold.targets.measurements import Measurement

type ForecastFunction = Callable[[Queries], Forecast]
"""Forecasts each query independently of the others."""


@frozen(eq=False)
class AsOfContext:
    """`queries` at their resolved nodes, and the row of each node's last event before the cutoff, or `NULL_INDEX`.

    Queries about actors also have each actor's last `observation` and its `actor_features`.
    """

    queries: Queries
    latest_row: Int32Array
    observation: LastObservation | None = None
    actor_features: ActorFeatures | None = None


@frozen(eq=False)
class AsOfIndex:
    """An index of `events` for queries about nodes. Each part is computed on first use."""

    events: Events
    measurement: Measurement
    ticks_per_second: int

    @cached_property
    def node_sequences(self) -> Sequences:
        """All events, grouped by node."""
        return Sequences.from_events(self.events, self.events.node)

    @cached_property
    def measurements(self) -> FloatArray:
        """The measurement of each event row, followed by NaN for `NULL_INDEX`."""
        measurements = self.measurement.measure_events(self.events, self.compute_gaps(), self.ticks_per_second)
        return append_sentinel_row(measurements, np.nan)

    def compute_gaps(self) -> Gaps:
        """Return each event's gap at its node. The result is large and rarely needed, so it is not cached."""
        return Gaps.from_events(self.events, self.node_sequences)

    def find_latest_rows(self, node: Int64Array, horizon: Horizon) -> Int32Array:
        """Return the row of each `node`'s last event within its `horizon`, or `NULL_INDEX`."""
        return self.node_sequences.rows[self.node_sequences.find_latest(node, horizon)]

    def read_queries(self, queries: Queries, horizon: Horizon) -> AsOfContext:
        """Return the context of `queries`, each from the events within its `horizon`."""
        return AsOfContext(queries, self.find_latest_rows(queries.node, horizon))

    def get_subject_category(self, context: AsOfContext) -> Int64Array:
        """Return the category of the last event of each query's subject, or `NULL_INDEX`."""
        return take_with_default(self.events.category, context.latest_row, NULL_INDEX)

    def resolve_nodes(self, queries: Queries) -> Int64Array:
        """Return the node that each of `queries` is about, or `NULL_INDEX` if that is unknown."""
        return queries.node

    def answer_queries(self, queries: Queries, time_resolution: int, forecast: ForecastFunction) -> Forecast:
        """Return the forecasts of `queries`, with any constraints between them applied."""
        return forecast(queries)

    def get_transition_history(self) -> TransitionHistory:
        """Return the recent transitions after all events, which must be of one episode."""
        return HashTrieMap()
