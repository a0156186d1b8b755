"""Seasonal baselines for a regular series: lagged values, and training means by phase."""

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.baselines.forecast import BaselineForecast
from tinymesh.fold.common.array_ops import FloatArray, Int64Array
from tinymesh.fold.index.asof_join import Horizon, Sequences
from tinymesh.fold.index.columns import Events, Queries


def get_target_step(queries: Queries) -> Int64Array:
    """Return the time step that each of `queries` forecasts. At a horizon of 1 it equals the cutoff."""
    return queries.cutoff + np.maximum(queries.ahead, 1) - 1


def lagged(events: Events, queries: Queries, lag: int) -> BaselineForecast:
    """Compute the seasonal naive forecast. At a horizon of 1, it is the oldest entry of a full `ring_buffer(lag)`.

    Args:
        events: The series, with one tick per time step. Its first value column is used.
        queries: The queries to forecast.
        lag: The season length, in steps.

    Returns:
        Each node's value at the latest step before the cutoff that is a multiple of `lag` before the target step.
    """
    sequences = Sequences.from_events(events, events.node)
    steps_after_cutoff = get_target_step(queries) - queries.cutoff
    lagged_queries = evolve(queries, cutoff=queries.cutoff + steps_after_cutoff % lag - lag + 1)
    positions = sequences.find_latest(queries.node, Horizon.from_queries(events, lagged_queries))
    return BaselineForecast(events.values[:, 0], sequences.rows[positions])


@frozen(eq=False)
class PhaseTable:
    """The mean training label of each node at each phase of a period.

    Attributes:
        means: The means, shaped `[nodes, period]`. A phase with no label holds the node's overall mean.
    """

    means: FloatArray

    @classmethod
    def fit(cls, node: Int64Array, step: Int64Array, target: FloatArray, nodes: int, period: int) -> PhaseTable:
        """Average labels by node and by `step % period`.

        Args:
            node: The node code of each label, shaped `[labels]`.
            step: The time step of each label.
            target: The labels.
            nodes: The number of nodes.
            period: The period, in steps.

        Returns:
            The fitted table.

        >>> PhaseTable.fit(np.zeros(3, int), np.array([0, 1, 3]), np.array([1.0, 7.0, 4.0]), 1, 3).means.tolist()
        [[2.5, 7.0, 4.0]]
        """
        flat_index = node * period + step % period
        sums = np.bincount(flat_index, target, nodes * period).astype(np.float64)
        counts = np.bincount(flat_index, minlength=nodes * period).astype(np.float64)
        return cls.from_totals(sums.reshape(nodes, period), counts.reshape(nodes, period))

    @classmethod
    def from_totals(cls, sums: FloatArray, counts: FloatArray) -> PhaseTable:
        """Build the table from the `sums` and `counts` of labels, each shaped `[nodes, period]`."""
        node_counts = counts.sum(1, keepdims=True)
        node_counts = np.maximum(node_counts, 1)
        node_means = sums.sum(1, keepdims=True) / node_counts
        return cls(np.where(counts > 0, sums / np.maximum(counts, 1), node_means))

    def lookup_forecasts(self, queries: Queries) -> BaselineForecast:
        """Look up forecasts.

        Args:
            queries: The queries to forecast.

        Returns:
            The mean at each query's node and at the phase of its target step.
        """
        period = self.means.shape[1]
        return BaselineForecast(self.means.ravel(), queries.node * period + get_target_step(queries) % period)


def seasonal_controls(
    events: Events, queries: Queries, target: FloatArray, train: Int64Array, day: int, period: int
) -> dict[str, BaselineForecast]:
    """Compute the five seasonal baselines.

    Args:
        events: The series, with one tick per time step.
        queries: The queries to forecast.
        target: The label of each query. Only the rows `train` are read.
        train: The indices of the training queries.
        day: The number of steps in a day.
        period: The number of steps in the longest season, usually a week.

    Returns:
        The forecasts "zero", "persistence", "daily", "weekly" and "hour_of_week", in tie-breaking order.
    """
    train = train[queries.ahead[train] <= 1]  # Count each step once, not once for each horizon.
    table = PhaseTable.fit(queries.node[train], queries.cutoff[train], target[train], len(events.names.nodes), period)
    return {
        "zero": BaselineForecast(np.zeros(1), np.zeros(len(queries), np.int64)),
        "persistence": lagged(events, queries, 1),
        "daily": lagged(events, queries, day),
        "weekly": lagged(events, queries, period),
        "hour_of_week": table.lookup_forecasts(queries),
    }
