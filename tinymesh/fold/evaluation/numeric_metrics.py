"""Metrics of numeric forecasts."""

from collections.abc import Mapping

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.evaluation.metrics import Forecast, Slicing


@frozen
class SliceError:
    """The MAE of the `count` covered queries of one slice, and the fraction inside the prediction interval."""

    count: int
    mae: float
    band_coverage: float | None = None


@frozen
class Scores:
    """The metrics of a numeric forecast, over the `covered` of its `targets` queries that have a prediction.

    `mae` and `slices` measure the point prediction, and `q50_mae` the 0.5 quantile. They omit censored labels,
    which are `censored_share` of all; `censored_mae` and `log_likelihood` include them.
    """

    targets: int
    covered: int
    coverage: float
    mae: float
    rmse: float
    median_error: float
    p90_error: float
    macro_mae: float
    non_positive: int
    slices: Mapping[str, Mapping[str, SliceError]]
    q50_mae: float | None = None
    band_coverage: float | None = None
    censored_share: float | None = None
    censored_mae: float | None = None
    log_likelihood: float | None = None


def score_numbers(
    forecast: Forecast, labels: FloatArray, slicings: Mapping[str, Slicing], macro_slicing: str
) -> Scores:
    """Compute every metric of `forecast`, which must cover at least one of `labels`.

    >>> slicings = {"all": Slicing(np.zeros(3, int), ("x",))}
    >>> scores = score_numbers(Forecast(np.array([1.0, 5.0, np.nan])), np.array([2.0, 2.0, 2.0]), slicings, "all")
    >>> scores.covered, scores.mae
    (2, 2.0)
    """
    is_covered = forecast.is_covered & ~np.isnan(labels)
    errors = np.abs(forecast.prediction - labels)[is_covered]
    in_interval = forecast.mark_in_interval(labels)
    columns = (errors,) if in_interval is None else (errors, in_interval[is_covered])
    slices = {
        name: {
            label: SliceError(count, *means)
            for label, (count, means) in slicing.compute_means(is_covered, *columns).items()
        }
        for name, slicing in slicings.items()
    }
    median_error, p90_error = np.quantile(errors, (0.5, 0.9)).tolist()
    return Scores(
        targets=len(labels),
        covered=int(forecast.is_covered.sum()),
        coverage=float(forecast.is_covered.mean()),
        mae=float(errors.mean()),
        rmse=forecast.compute_error("rmse", labels, is_covered),
        median_error=median_error,
        p90_error=p90_error,
        macro_mae=float(np.mean([slice_error.mae for slice_error in slices[macro_slicing].values()])),
        non_positive=int((forecast.prediction <= 0).sum()),
        slices=slices,
        q50_mae=forecast.compute_error("mae", labels, is_covered) if 0.5 in forecast.quantile_levels else None,
        band_coverage=None if in_interval is None else float(in_interval[is_covered].mean()),
        **forecast.compute_censored_scores("censored_mae", labels),
    )
