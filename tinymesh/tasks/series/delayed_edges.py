"""The delayed-edge baselines: the best seasonal forecast plus a multiple of the neighbors' lagged residuals."""

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import FloatArray, Int64Array
from tinymesh.fold.common.json_types import Json

CANDIDATE_LAGS = (1, 2, 3, 6, 12, 24)


@frozen(order=True)
class LagFit:
    """The least-squares coefficient `alpha` for one `lag`. Instances sort by validation error, then by lag."""

    rmse: float
    mae: float
    lag: int
    alpha: float


@frozen(eq=False)
class DelayedForecast:
    """The `[horizon, rows, nodes]` forecast of one arm, and the selected fit for each step ahead."""

    forecast: FloatArray
    fits: tuple[LagFit, ...]

    @property
    def metadata(self) -> dict[str, Json]:
        """The `lag` and `alpha`: scalars if the horizon is 1, else lists."""
        if len(self.fits) == 1:
            return {"lag": self.fits[0].lag, "alpha": self.fits[0].alpha}
        return {"lag": [fit.lag for fit in self.fits], "alpha": [fit.alpha for fit in self.fits]}


def fit_delayed_arms(
    labels: FloatArray,
    seasonal_forecast: FloatArray,
    edges: tuple[Int64Array, Int64Array],
    row_boundaries: tuple[int, int],
) -> dict[str, DelayedForecast]:
    """Fit each `delayed/*` arm to the `[rows, nodes]` `labels`, given a `[horizon, rows, nodes]` `seasonal_forecast`.

    `edges` holds the source and destination columns. `row_boundaries` holds the first validation and test rows.
    """
    source, destination = edges
    residuals = np.nan_to_num(labels - seasonal_forecast)
    signals = {
        "delayed/true": compute_neighbor_mean(residuals[0], source, destination),
        "delayed/reverse": compute_neighbor_mean(residuals[0], destination, source),
        "delayed/permuted": compute_neighbor_mean(np.roll(residuals[0], -1, 1), source, destination),
    }
    forecasts = {}
    for arm, signal in signals.items():
        forecast = seasonal_forecast.copy()
        fits = tuple(select_lag(signal, residual, ahead, row_boundaries) for ahead, residual in enumerate(residuals, 1))
        for step_forecast, fit in zip(forecast, fits, strict=True):
            step_forecast[fit.lag :] += fit.alpha * signal[: -fit.lag]
        forecasts[arm] = DelayedForecast(forecast, fits)
    return forecasts


def compute_neighbor_mean(values: FloatArray, source: Int64Array, destination: Int64Array) -> FloatArray:
    """Return the unweighted mean of the `[rows, nodes]` `values` over each node's in-neighbors, or 0 if it has none."""
    sums = np.zeros_like(values.T)
    np.add.at(sums, destination, values.T[source])
    in_degree = np.bincount(destination, minlength=values.shape[1])
    return np.asarray(sums.T / np.maximum(in_degree, 1))


def select_lag(signal: FloatArray, residual: FloatArray, ahead: int, row_boundaries: tuple[int, int]) -> LagFit:
    """Fit `residual` to lagged `signal` on the training rows, and return the fit with the lowest validation error."""
    first_validation_row, first_test_row = row_boundaries
    first_scored_row = first_validation_row + ahead - 1

    def fit_lag(lag: int) -> LagFit:
        regressor = signal[: first_validation_row - lag]
        alpha = float((regressor * residual[lag:first_validation_row]).sum() / ((regressor**2).sum() or 1))
        correction = alpha * signal[first_scored_row - lag : first_test_row - lag]
        error = correction - residual[first_scored_row:first_test_row]
        return LagFit(float(np.sqrt((error**2).mean())), float(np.abs(error).mean()), lag, alpha)

    # A lag below `ahead` would read a step at or after the cutoff.
    lags = {ahead, *(lag for lag in CANDIDATE_LAGS if ahead <= lag <= first_validation_row)}
    return min(map(fit_lag, lags))
