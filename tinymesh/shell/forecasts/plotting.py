"""Matplotlib plots of forecasts against outcomes, and of survival curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from numpy.typing import NDArray

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.distributions.label_types import ClassLabels, LabelType, NumericLabels
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.records import normalize_id
from tinymesh.shell.forecasts.formatting import format_interval_name


def plot_forecast(
    axes: Axes | None,
    title: str,
    cutoffs: Sequence[Any],
    forecast: Forecast,
    outcomes: NDArray[Any],
    label_type: LabelType,
) -> Axes:
    """Draw `forecast` and `outcomes` against `cutoffs` on `axes`, or on a new figure."""
    axes = axes or pyplot.figure(figsize=(9, 3.2), layout="constrained").add_subplot()
    draw_forecast = {NumericLabels.name: draw_values, ClassLabels.name: draw_probabilities}[label_type.name]
    draw_forecast(axes, cutoffs, forecast, outcomes, label_type)
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("cutoff")
    axes.legend(frameon=False)
    return axes


def plot_survival_curves(
    axes: Axes | None, title: str, horizons: FloatArray, curves: Mapping[str, FloatArray], unit_name: str
) -> Axes:
    """Draw each of the named survival `curves` against `horizons`, on `axes` or on a new figure."""
    axes = axes or pyplot.figure(figsize=(9, 3.2), layout="constrained").add_subplot()
    lines = [axes.plot(horizons, survival)[0] for survival in curves.values()]
    axes.set(xlabel=f"{unit_name} after the cutoff", ylabel="probability of no event yet", ylim=(0, 1.02), xmargin=0)
    axes.set_title(title)
    for text in axes.legend(lines, list(curves), frameon=False).get_texts():
        text.set_parse_math(False)
    return axes


def draw_values(
    axes: Axes, cutoffs: Sequence[Any], forecast: Forecast, outcomes: NDArray[Any], label_type: LabelType
) -> None:
    """Draw the point forecast as a line within its prediction interval, and `outcomes` as points."""
    if forecast.quantiles is not None:
        lower, upper = forecast.quantiles[:, [0, -1]].T
        label = format_interval_name(forecast.quantile_levels)
        axes.fill_between(cutoffs, lower, upper, alpha=0.25, linewidth=0, label=label)
    axes.plot(cutoffs, forecast.prediction, label="forecast")
    axes.plot(cutoffs, outcomes.astype(np.float64), "ko", markersize=2.5, label="what happened")


def draw_probabilities(
    axes: Axes, cutoffs: Sequence[Any], forecast: Forecast, outcomes: NDArray[Any], label_type: LabelType
) -> None:
    """Draw the highest class probability as a line, and the probability of each of `outcomes` as a point."""
    assert forecast.probabilities is not None
    axes.plot(cutoffs, forecast.probabilities.max(1), label="probability of the likeliest class")
    probabilities = get_outcome_probabilities(forecast, outcomes, label_type.classes)
    axes.plot(cutoffs, probabilities, "ko", markersize=2.5, label="probability of what happened")


def get_outcome_probabilities(forecast: Forecast, outcomes: NDArray[Any], class_names: Sequence[str]) -> NDArray[Any]:
    """Return the forecast probability of each class in `outcomes`, or NaN for a missing outcome."""
    codes_by_name: dict[str | None, int] = {name: code for code, name in enumerate(class_names)}
    names = [normalize_id(outcome) for outcome in outcomes]
    codes = np.array([codes_by_name.get(name, len(class_names)) for name in names], np.float64)
    return np.where([name is None for name in names], np.nan, forecast.get_label_probability(codes))
