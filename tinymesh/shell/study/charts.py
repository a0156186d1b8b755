"""The charts that compare a study's arms, as inline SVG."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.fold.common.time_units import get_hour_of_day
from tinymesh.fold.config.arms import filter_by_role
from tinymesh.shell.forecasts.formatting import format_number
from tinymesh.shell.study.results import StudyResult
from tinymesh.shell.study.tables import METRIC_NAMES

ROLE_COLORS = frozendict(baseline="#9aa3ad", incumbent="#d9822b", challenger="#1f6fb2", control="#b5cde3")
TEXT_COLOR = "#1d2733"
HIGHLIGHT_COLOR = "#c5443a"
RC_PARAMS: dict[Any, object] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tinymesh",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}

type DrawChart = Callable[[Axes, StudyResult], None]


def render_charts(result: StudyResult) -> dict[str, str | None]:
    """Return the SVG of each comparison chart by name, or None for one that does not apply."""
    ranking_height = 1.1 + 0.24 * len(result.validation.entries)
    is_remaining_time = "remaining_time" in result.task.label_definition.provides
    return {
        "ranking": render_svg(draw_ranking, result, height=ranking_height, left_margin=1.5),
        "error_by_hour": render_svg(draw_error_by_hour, result),
        "error_by_label": render_svg(draw_error_by_label, result) if is_remaining_time else None,
        "learning_curves": render_svg(draw_learning_curves, result) if result.runs else None,
    }


def render_svg(
    draw_chart: DrawChart, result: StudyResult, width: float = 8.6, height: float = 2.9, left_margin: float = 0.8
) -> str:
    """Return the `<svg>` element of a chart, with its legend above it. Sizes are in inches."""
    buffer = io.StringIO()
    with mpl.rc_context(RC_PARAMS):
        figure = Figure((width, height))
        figure.subplots_adjust(left_margin / width, 0.5 / height, 1 - 0.3 / width, 1 - 0.35 / height)
        axes = figure.add_subplot()
        draw_chart(axes, result)
        axes.legend(
            loc="lower left", bbox_to_anchor=(0, 1), ncols=5, borderaxespad=0.1, handlelength=1.5, columnspacing=1.2
        )
        if result.task.simulated:
            figure.text(0.995, 0.005, "simulated data", ha="right", va="bottom", color=HIGHLIGHT_COLOR, size=8)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def format_axis_label(result: StudyResult, metric: str) -> str:
    """Return the name of `metric`, with the unit of the task."""
    return f"{METRIC_NAMES[metric]} ({result.unit.symbol})" if result.unit.symbol else METRIC_NAMES[metric]


def split_into_deciles(values: np.ndarray[Any, Any]) -> list[Int64Array]:
    """Return the indices of the `values` that are not NaN, in ascending order, in up to ten groups of equal size."""
    count = int(np.count_nonzero(~np.isnan(values)))
    return np.array_split(np.argsort(values, kind="stable")[:count], min(10, count))


def select_compared_arms(result: StudyResult) -> dict[str, str]:
    """Return the colors of the selected arm, the incumbent and the best baseline, by label."""
    split = result.validation
    baselines = filter_by_role(split.entries, "baseline")
    arms_by_role = {
        "challenger": result.decision.selected,
        "incumbent": result.decision.incumbent,
        "baseline": min(baselines, key=lambda arm: split.compute_mean(arm, result.criterion), default=None),
    }
    colors: dict[str, str] = {}
    for role, arm in arms_by_role.items():
        if arm is not None:
            colors.setdefault(arm, ROLE_COLORS[role])
    return colors


def draw_ranking(axes: Axes, result: StudyResult) -> None:
    """Draw each arm's mean validation error as a bar, its seeds as ticks, and the interval of the selected gain."""
    split = result.validation
    arms = list(split.entries)
    unit_size = result.unit.size
    mean_errors = [split.compute_mean(arm, result.criterion) / unit_size for arm in arms]
    for role, color in ROLE_COLORS.items():
        if indices := [index for index, arm in enumerate(arms) if result.get_role(arm) == role]:
            axes.barh(indices, [mean_errors[index] for index in indices], color=color, label=role)
    for index, arm in enumerate(arms):
        errors = [getattr(entry.scores, result.criterion) / unit_size for entry in split.entries[arm]]
        if len(errors) > 1:
            axes.plot(errors, [index] * len(errors), "|", color=TEXT_COLOR)
        if arm == result.decision.selected and split.gain is not None:
            incumbent_error = split.compute_mean(split.gain.over, result.criterion)
            bounds = [(incumbent_error - gain) / unit_size for gain in (split.gain.low, split.gain.high)]
            axes.plot(bounds, [index, index], color=HIGHLIGHT_COLOR, linewidth=1.5)
            errors += bounds
        text = format_number(mean_errors[index])
        axes.annotate(text, (max(errors), index), (5, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(arms)), arms)
    axis_label = f"validation {format_axis_label(result, result.criterion)}; lower is better"
    axes.set(xlabel=axis_label, ylim=(len(arms) - 0.4, -0.6), xmargin=0.08)


def draw_error_by_hour(axes: Axes, result: StudyResult) -> None:
    """Draw the validation error of the compared arms by the local hour of the cutoff."""
    schema = result.task.schema
    labels = result.validation_labels
    query_hours = get_hour_of_day(result.task.queries.local[result.validation.rows])
    hours = np.arange(query_hours.min(), query_hours.max() + 1)
    for arm, color in select_compared_arms(result).items():
        forecasts = [entry.forecast for entry in result.validation.entries[arm]]
        errors = np.full(len(hours), np.nan)
        for index, hour in enumerate(hours):
            mask = (query_hours == hour) & forecasts[0].is_covered
            if mask.any():
                errors[index] = np.mean(
                    [forecast.compute_error(result.criterion, labels, mask) for forecast in forecasts]
                )
        axes.plot(hours, errors / result.unit.size, "o-", color=color, label=arm, markersize=3.5)
    timezone_suffix = "" if schema.timezone_label is None else f" ({schema.timezone_label})"
    axes.set(
        xlabel=f"hour of the day at the cutoff{timezone_suffix}",
        ylabel=format_axis_label(result, result.criterion),
        xticks=hours,
        ylim=(0, None),
    )


def draw_error_by_label(axes: Axes, result: StudyResult) -> None:
    """Draw the validation MAE of the compared arms in each decile of the labels."""
    labels = result.validation_labels
    unit = result.unit
    deciles = split_into_deciles(labels)
    median_labels = [np.median(labels[rows]) / unit.size for rows in deciles]
    for arm, color in select_compared_arms(result).items():
        seed_losses = [entry.forecast.compute_losses("mae", labels) for entry in result.validation.entries[arm]]
        losses = np.mean(seed_losses, 0) / unit.size
        errors = [np.ma.masked_invalid(losses[rows]).mean() for rows in deciles]
        axes.plot(median_labels, errors, "o-", color=color, label=arm, markersize=3.5)
    axes.set(xlabel=f"median {unit.name} that it took", ylabel=format_axis_label(result, "mae"), ylim=(0, None))


def draw_learning_curves(axes: Axes, result: StudyResult) -> None:
    """Draw the validation error at each checkpoint of the compared learned arms, or else of the first learned arm."""
    learned_arms = [arm for arm, _ in result.runs]
    colors = {arm: color for arm, color in select_compared_arms(result).items() if arm in learned_arms}
    for arm, color in (colors or {learned_arms[0]: ROLE_COLORS["challenger"]}).items():
        curves = [run.model.curve for (label, _), run in result.runs.items() if label == arm]
        for index, curve in enumerate(curves):
            steps, errors = zip(*curve, strict=True)
            axes.plot(steps, errors, "o-", color=color, markersize=2.5, linewidth=1, label=arm if index == 0 else None)
    axes.set(xlabel="training step", ylabel="validation error")
