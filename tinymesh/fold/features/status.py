"""The status of each forecast, and the adjustments for queries that are unlike those of training."""

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tinymesh.fold.common.array_ops import FloatArray, Int64Array
from tinymesh.fold.common.forecast_status import NO_HISTORY, OK, STALE, TIMETABLE_EXPIRED, UNKNOWN_ACTOR, UNKNOWN_NODE
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.index.columns import Queries

STALENESS_FACTOR = 2
"""Memory is stale once its age exceeds the maximum in training by this factor."""


def compute_status(spec: FeatureSpec, queries: Queries, age: FloatArray, idle_time: FloatArray) -> Int64Array:
    """Return the status of `queries`. `age` and `idle_time` are the seconds since the node's and any last event."""
    is_stale = (age > STALENESS_FACTOR * spec.max_node_age) | (idle_time > STALENESS_FACTOR * spec.max_idle_time)
    plan_status = OK if spec.timetable is None else np.where(spec.mark_expired(queries), TIMETABLE_EXPIRED, OK)
    known_node_status = np.where(is_stale, STALE, np.where(np.isnan(age), NO_HISTORY, plan_status))
    return np.where(queries.node >= len(spec.vocabulary.nodes), UNKNOWN_NODE, known_node_status)


def widen_to_marginal(forecast: Forecast, rows: Int64Array, marginal: FloatArray) -> Forecast:
    """Widen the prediction intervals of `rows` to contain `marginal`, the `[rows, levels]` unconditional quantiles."""
    if forecast.quantiles is None:
        return forecast
    quantiles = forecast.quantiles.copy()
    direction = np.sign(np.subtract(forecast.quantile_levels, 0.5))
    quantiles[rows] += direction * np.maximum(direction * (marginal - quantiles[rows]), 0)
    return evolve(forecast, quantiles=quantiles)


def mask_unavailable_forecasts(forecast: Forecast) -> Forecast:
    """Return `forecast` with NaN in each row whose status means that it has no forecast."""
    if forecast.status is None or not np.count_nonzero(forecast.status):
        return forecast
    is_unavailable = forecast.status >= UNKNOWN_ACTOR

    def mask_rows[Float: np.floating](array: NDArray[Float] | None) -> NDArray[Float] | None:
        return None if array is None else np.where(is_unavailable, np.nan, array.T).T.astype(array.dtype, order="C")

    return evolve(
        forecast,
        prediction=np.where(is_unavailable, np.nan, forecast.prediction),
        quantiles=mask_rows(forecast.quantiles),
        event_probability=mask_rows(forecast.event_probability),
        probabilities=mask_rows(forecast.probabilities),
    )
