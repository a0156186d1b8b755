"""The report section that compares the selected arm's validation forecast with the labels."""

import textwrap

import numpy as np
from attrs import frozen
from matplotlib.axes import Axes

from tinymesh.fold.distributions.label_types import ClassLabels, NumericLabels
from tinymesh.shell.forecasts.formatting import format_interval_name
from tinymesh.shell.study.charts import ROLE_COLORS, TEXT_COLOR, render_svg, split_into_deciles
from tinymesh.shell.study.results import StudyResult

MAX_PLOTTED_QUERIES = 80
MAX_PLOTTED_CLASSES = 8
CALIBRATION_CHART_WIDTH = 4.3
FORECAST_COLOR = ROLE_COLORS["challenger"]


@frozen(kw_only=True)
class ForecastSection:
    """The text and SVG charts of the report that depend on the label type.

    `quantile_coverage` has, for each quantile, its level and the fractions of the labels below it and at most it.
    """

    metric_note: str
    title: str
    note: str
    overview_chart: str
    decile_key: str
    calibration_chart: str
    quantile_coverage: tuple[tuple[float, float, float], ...] = ()
    calibration_note: str = ""


def create_forecast_section(result: StudyResult) -> ForecastSection:
    """Return the section for the label type of the task."""
    builders = {NumericLabels.name: create_numeric_section, ClassLabels.name: create_probability_section}
    return builders[result.task.label_type.name](result)


def create_numeric_section(result: StudyResult) -> ForecastSection:
    """Return the section for a point forecast with optional quantiles."""
    entry = result.best_entry
    labels = result.validation_labels
    resolved_count = np.count_nonzero(~np.isnan(labels))
    quantile_coverage = tuple(
        (level, float((labels < quantiles).sum() / resolved_count), float((labels <= quantiles).sum() / resolved_count))
        for level, quantiles in entry.forecast.quantiles_by_level.items()
    )
    seed_suffix = "" if entry.seed is None else f", from seed {entry.seed}"
    return ForecastSection(
        metric_note="MAE is the mean absolute error, and nine errors in ten are below the p90 error.",
        title=f"One node: {result.task.events.names.nodes[find_busiest_node(result)]}",
        note=f"The busiest node's first validation forecasts{seed_suffix}.",
        overview_chart=render_svg(draw_node_forecasts, result),
        decile_key="size",
        calibration_chart=render_svg(draw_calibration, result, CALIBRATION_CHART_WIDTH),
        quantile_coverage=quantile_coverage,
        calibration_note="" if quantile_coverage else f"{entry.arm} gives no quantiles.",
    )


def create_probability_section(result: StudyResult) -> ForecastSection:
    """Return the section for a forecast of class probabilities."""
    arm = result.decision.selected
    return ForecastSection(
        metric_note="Log loss is the mean negative log of the probability of the observed class.",
        title="The commonest classes",
        note=f"The frequency of each class on validation, against the mean probability that {arm} gave it.",
        overview_chart=render_svg(draw_class_frequencies, result),
        decile_key="the probability of their likeliest class",
        calibration_chart=render_svg(draw_reliability, result, CALIBRATION_CHART_WIDTH),
    )


def find_busiest_node(result: StudyResult) -> int:
    """Return the code of the node with the most validation labels; ties go to the largest sum of magnitudes."""
    is_resolved = ~np.isnan(result.validation_labels)
    nodes = result.task.queries.node[result.validation.rows[is_resolved]]
    magnitudes = np.bincount(nodes, np.abs(result.validation_labels[is_resolved]))
    return int(np.lexsort((magnitudes, np.bincount(nodes)))[-1])


def draw_node_forecasts(axes: Axes, result: StudyResult) -> None:
    """Draw the first validation forecasts and labels of the busiest node."""
    entry = result.best_entry
    queries = result.task.queries[result.validation.rows]
    rows = np.flatnonzero((queries.node == find_busiest_node(result)) & (queries.ahead <= 1))[:MAX_PLOTTED_QUERIES]
    positions = np.arange(len(rows)) + 1
    unit = result.unit
    if entry.forecast.quantiles is not None:
        lower, upper = entry.forecast.quantiles[rows][:, [0, -1]].T / unit.size
        interval_name = format_interval_name(entry.forecast.quantile_levels)
        axes.fill_between(positions, lower, upper, color=ROLE_COLORS["control"], label=interval_name, linewidth=0)
    predictions = entry.forecast.prediction[rows] / unit.size
    labels = result.validation_labels[rows] / unit.size
    axes.plot(positions, predictions, color=FORECAST_COLOR, label=f"forecast of {entry.arm}")
    axes.plot(positions, labels, "o", color=TEXT_COLOR, markersize=2.5, label="what happened")
    axes.set(xlabel="forecasts in time order", ylabel=unit.name or "target")


def draw_calibration(axes: Axes, result: StudyResult) -> None:
    """Draw the typical label against the typical forecast in each decile of the forecasts."""
    entry = result.best_entry
    labels = result.validation_labels / result.unit.size
    predictions = np.where(np.isnan(labels), np.nan, entry.forecast.prediction / result.unit.size)
    statistic_name = "mean" if result.criterion == "rmse" else "median"
    compute_statistic = getattr(np, statistic_name)
    deciles = split_into_deciles(predictions)
    predicted = [float(compute_statistic(predictions[rows])) for rows in deciles]
    observed = [float(compute_statistic(labels[rows])) for rows in deciles]
    draw_diagonal(axes, min(predicted), max(predicted))
    axes.plot(predicted, observed, "o", color=FORECAST_COLOR, label=entry.arm)
    axes.set(xlabel=f"{statistic_name} forecast", ylabel=f"{statistic_name} target")


def draw_class_frequencies(axes: Axes, result: StudyResult) -> None:
    """Draw the validation frequencies and mean probabilities of the most frequent classes."""
    class_names = result.task.class_names
    probabilities = result.best_entry.forecast.probabilities
    assert probabilities is not None
    class_count = probabilities.shape[1]
    is_resolved = ~np.isnan(result.validation_labels)
    labels = result.validation_labels[is_resolved].astype(np.int64)
    frequencies = np.bincount(labels, minlength=class_count)[:class_count] / len(labels)
    codes = np.argsort(-frequencies, kind="stable")[:MAX_PLOTTED_CLASSES]
    positions = np.arange(len(codes))
    axes.bar(positions - 0.2, frequencies[codes], 0.4, color=TEXT_COLOR, label="what happened")
    mean_probabilities = np.nanmean(probabilities[is_resolved], 0)
    axes.bar(positions + 0.2, mean_probabilities[codes], 0.4, color=FORECAST_COLOR, label="forecast")
    tick_labels = [textwrap.fill(class_names[code], 14, max_lines=2, placeholder="…") for code in codes]
    axes.set_xticks(positions, tick_labels, size=8)
    axes.set(ylabel="share")


def draw_reliability(axes: Axes, result: StudyResult) -> None:
    """Draw the accuracy against the mean confidence in each decile of the confidences."""
    entry = result.best_entry
    assert entry.forecast.probabilities is not None
    confidences = np.where(np.isnan(result.validation_labels), np.nan, entry.forecast.probabilities.max(1))
    is_correct = entry.forecast.prediction == result.validation_labels
    deciles = split_into_deciles(confidences)
    predicted = [float(confidences[rows].mean()) for rows in deciles]
    observed = [float(is_correct[rows].mean()) for rows in deciles]
    draw_diagonal(axes, min(predicted), 1)
    axes.plot(predicted, observed, "o", color=FORECAST_COLOR, label=entry.arm)
    axes.set(xlabel="probability of the likeliest class", ylabel="accuracy")


def draw_diagonal(axes: Axes, start: float, end: float) -> None:
    """Draw the line of perfect calibration from `start` to `end`."""
    axes.plot([start, end], [start, end], "--", color=ROLE_COLORS["baseline"], label="ideal")
