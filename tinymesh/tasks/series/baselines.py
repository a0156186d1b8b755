"""The baseline arms and the anchor of a series task."""

from collections.abc import Mapping

import numpy as np
from attrs import evolve

from tinymesh.fold.baselines.anchor import Anchor
from tinymesh.fold.baselines.forecast import BaselineForecast
from tinymesh.fold.baselines.seasonal import seasonal_controls
from tinymesh.fold.common.array_ops import FloatArray, Int64Array, append_sentinel_row
from tinymesh.fold.evaluation import splits
from tinymesh.tasks.builder.baselines import FittedBaselines, fit_baselines
from tinymesh.tasks.builder.task_data import TaskData
from tinymesh.tasks.series.delayed_edges import fit_delayed_arms
from tinymesh.tasks.series.problem import SeriesProblem


def fit_series_baselines(problem: SeriesProblem, data: TaskData) -> FittedBaselines:
    """Fit the profile anchor, the seasonal controls, and the `delayed/*` arms if there is a validation split."""
    fitted_baselines = fit_baselines(data)
    labeled = data.labeled
    training_rows = np.flatnonzero(data.partition.split == splits.TRAIN)
    forecasts = seasonal_controls(
        data.events, labeled.queries, labeled.labels, training_rows, problem.steps_per_day, problem.period
    )
    first_validation_row, first_test_row = problem.row_boundaries
    if first_validation_row < first_test_row:
        forecasts |= fit_delayed_baselines(problem, data, select_best_forecast(data, forecasts))
    return evolve(
        fitted_baselines,
        anchor=anchor_on_profile(fitted_baselines.anchor),
        baselines=evolve(fitted_baselines.baselines, forecasts=forecasts),
    )


def select_best_forecast(data: TaskData, baselines: Mapping[str, BaselineForecast]) -> FloatArray:
    """Return the forecast in `baselines` with the lowest validation RMSE. MAE, then order, breaks ties."""
    forecasts = [append_sentinel_row(baseline.table, np.nan)[baseline.index] for baseline in baselines.values()]
    is_validation = data.partition.split == splits.VALIDATION

    def compute_errors(forecast: FloatArray) -> tuple[float, float]:
        absolute_error = np.nan_to_num(np.abs(forecast - data.labeled.labels)[is_validation], nan=np.inf)
        return float((absolute_error**2).mean()), float(absolute_error.mean())

    return min(forecasts, key=compute_errors)


def fit_delayed_baselines(
    problem: SeriesProblem, data: TaskData, seasonal_forecast: FloatArray
) -> dict[str, BaselineForecast]:
    """Return the `delayed/*` arms, which correct the `[queries]` `seasonal_forecast`."""
    column_by_code = problem.get_column_indices(data.vocabulary)
    labels = problem.series.values[1:]
    queries = data.labeled.queries
    target_step = data.labeled.label_time
    dense_forecast = np.full((problem.horizon, *labels.shape), np.nan)
    coordinates = (target_step - queries.cutoff, target_step - 1, column_by_code[queries.node])
    cell_index: Int64Array = np.ravel_multi_index(coordinates, dense_forecast.shape)
    np.put(dense_forecast, cell_index, seasonal_forecast)
    edges = (column_by_code[data.relation.source], column_by_code[data.relation.target])
    arms = fit_delayed_arms(labels, dense_forecast, edges, problem.row_boundaries)
    return {name: BaselineForecast(arm.forecast.ravel(), cell_index, arm.metadata) for name, arm in arms.items()}


def anchor_on_profile(anchor: Anchor) -> Anchor:
    """Return `anchor` with all weight on the query's plan, which is the seasonal profile.

    The hourly medians are dropped: each has so few training labels that it would leak them.
    """
    median = anchor.seasonal_median
    node_median = evolve(median, cells=np.zeros(0, np.int64), by_cell=median.by_cell[:, -1:])
    return Anchor(node_median, np.ones_like(anchor.plan_weight))
