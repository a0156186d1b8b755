"""Calibration by horizon: the forecast probability of an event within each horizon, against its observed rate."""

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import BoolArray
from tinymesh.shell.forecasts.formatting import Table, format_percentage
from tinymesh.shell.forecasts.units import DisplayUnit
from tinymesh.shell.inference.survival import compute_survival
from tinymesh.shell.study.results import SplitResult, StudyResult

HORIZON_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9, 0.97)


@frozen
class HorizonCalibration:
    """The mean `forecast` probability and the `observed` rate of an event within `horizon` of the cutoff.

    They cover the `count` rows whose censoring time is beyond the horizon, which selects no row by its outcome.
    """

    horizon: float
    count: int
    forecast: float
    observed: float


def calibrate_by_horizon(result: StudyResult, split: SplitResult) -> list[HorizonCalibration]:
    """Return the calibration of the best model on `split`, at quantiles of its durations; empty if it has no curves."""
    model = result.best_model
    if model is None or model.survival_graph is None or result.task.censoring is None or model.arm not in split.entries:
        return []
    (forecast,) = (entry.forecast for entry in split.entries[model.arm] if entry.seed == model.seed)
    assert forecast.curve_origins is not None
    censoring = result.task.censoring[split.rows]
    elapsed = forecast.curve_origins[:, 1]
    remaining = censoring.duration - elapsed
    if np.isnan(remaining).all():
        return []

    def calibrate_horizon(horizon: float, is_observed: BoolArray) -> HorizonCalibration:
        probability = 1 - compute_survival(model, forecast[is_observed], horizon).mean()
        observed_rate = (remaining[is_observed] < horizon).mean()
        return HorizonCalibration(horizon, int(is_observed.sum()), float(probability), float(observed_rate))

    horizons = sorted({float(f"{duration:.2g}") for duration in np.nanquantile(remaining, HORIZON_LEVELS)})
    masks = {horizon: censoring.limit - elapsed >= horizon for horizon in horizons if horizon > 0}
    return [calibrate_horizon(horizon, mask) for horizon, mask in masks.items() if mask.any()]


def create_horizon_table(rows: list[HorizonCalibration], unit: DisplayUnit) -> Table:
    """Return `rows` as a table with horizons in `unit`."""
    header = ["event within", "targets", "forecast", "observed"]
    return [
        header,
        *(
            [unit.format_quantity(row.horizon), f"{row.count:,}", *map(format_percentage, (row.forecast, row.observed))]
            for row in rows
        ),
    ]
