"""Seasonal medians and event probabilities of censored durations, by the Kaplan-Meier estimator."""

from typing import Self

import numpy as np
from attrs import frozen

from tinymesh.fold.baselines.anchor import SeasonalMedian, encode_cell
from tinymesh.fold.baselines.kaplan_meier import estimate_kaplan_meier
from tinymesh.fold.common.array_ops import BoolArray, FloatArray, Int64Array, argsort_stable, fill_nan, find_sorted
from tinymesh.fold.index.columns import Queries


@frozen(eq=False)
class CensoredSamples:
    """The training `rows` of some queries, sorted by `durations`. That of a censored row is its lower bound."""

    rows: Int64Array
    durations: FloatArray
    is_censored: BoolArray

    @classmethod
    def from_durations(cls, rows: Int64Array, durations: FloatArray, limit: FloatArray) -> Self:
        """Sort `rows` of `durations`, in which NaN is censored at `limit`."""
        bounds = fill_nan(durations[rows], limit[rows])
        order = np.argsort(bounds)
        return cls(rows[order], bounds[order], np.isnan(durations[rows[order]]))

    def estimate_by_key(self, keys: Int64Array, min_support: int) -> FloatArray:
        """Return `[queries, 2]`: the median and event probability for each of `keys`; NaN below `min_support` rows."""
        order = argsort_stable(keys[self.rows])
        sorted_keys = keys[self.rows[order]]
        distinct_keys, *columns = estimate_kaplan_meier(sorted_keys, self.durations[order], self.is_censored[order])
        counts = np.diff(sorted_keys.searchsorted(distinct_keys), append=len(order))
        table = np.where(counts[:, None] >= min_support, np.stack(columns, 1), np.nan)
        estimates: FloatArray = np.vstack([table, [np.nan, np.nan]])[find_sorted(distinct_keys, keys)]
        return estimates

    def estimate_seasonal(self, model: SeasonalMedian, queries: Queries, category: Int64Array) -> FloatArray:
        """Return `estimate_by_key` for the most specific of the groups of `model` that has its support."""
        estimates = self.estimate_by_key(encode_cell(queries, model.bin_hours), model.support)
        for keys, min_support in (queries.node, model.support), (category + 1, model.support), (0 * category, 1):
            if np.isnan(estimates).any():
                estimates = fill_nan(estimates, self.estimate_by_key(keys, min_support))
        return estimates
