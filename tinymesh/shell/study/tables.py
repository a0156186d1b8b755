"""The tables that the text and HTML reports share. Each is a header row followed by data rows."""

import math
from statistics import fmean

from toolz import unique

from tinymesh.fold.evaluation import splits
from tinymesh.shell.forecasts.formatting import (
    MISSING_CELL,
    Table,
    format_interval_name,
    format_number,
    format_percentage,
)
from tinymesh.shell.forecasts.units import DisplayUnit
from tinymesh.shell.study.results import BacktestResult, SplitResult, StudyResult

METRIC_NAMES = frozendict(
    mae="MAE",
    rmse="RMSE",
    censored_mae="censored MAE",
    censored_log_loss="censored log loss",
    macro_mae="macro MAE",
    p90_error="p90 error",
    log_loss="log loss",
    macro_log_loss="macro log loss",
)
SLICE_RATE_HEADERS = frozendict(accuracy="{}'s accuracy", band_coverage="in {}'s interval")
"""The header, with a field for the arm, of each metric that a slice reports as a percentage."""


def create_arm_table(result: StudyResult, split: SplitResult) -> Table:
    """Return a row of mean metrics for each arm, without the columns that no arm has."""
    arm_levels = [entries[0].forecast.quantile_levels for entries in split.entries.values()]
    interval_names = {format_interval_name(levels) for levels in arm_levels if len(levels) > 1}
    interval_header = f"in {interval_names.pop()}" if len(interval_names) == 1 else "in its interval"
    rows = [format_arm_cells(result, split, arm, interval_header) for arm in split.entries]
    header = [name for name in rows[0] if any(row[name] != MISSING_CELL for row in rows)]
    return [header, *([row[name] for name in header] for row in rows)]


def format_arm_cells(result: StudyResult, split: SplitResult, arm: str, interval_header: str) -> dict[str, str]:
    """Return the cells of `arm` by column header."""
    format_error = result.unit.format_value
    mae = format_error(split.compute_mean(arm, "mae"))
    median_mae = format_error(split.compute_mean(arm, "q50_mae"))
    seed_errors = [getattr(entry.scores, result.criterion) for entry in split.entries[arm] if entry.seed is not None]
    return {
        "arm": arm,
        "role": result.get_role(arm),
        "censored MAE": format_error(split.compute_mean(arm, "censored_mae")),
        "censored log loss": format_number(split.compute_mean(arm, "censored_log_loss")),
        "log loss": format_number(split.compute_mean(arm, "log_loss")),
        "accuracy": format_percentage(split.compute_mean(arm, "accuracy")),
        "AUC": format_number(split.compute_mean(arm, "auc")),
        "MAE": mae,
        "RMSE": format_error(split.compute_mean(arm, "rmse")),
        "MAE of q50": MISSING_CELL if median_mae == mae else median_mae,
        "p90 error": format_error(split.compute_mean(arm, "p90_error")),
        "log-likelihood": format_number(split.compute_mean(arm, "log_likelihood")),
        interval_header: format_percentage(split.compute_mean(arm, "band_coverage")),
        "coverage": format_percentage(split.compute_mean(arm, "coverage")),
        f"{METRIC_NAMES[result.criterion]} by seed": "  ".join(map(format_error, seed_errors)) or MISSING_CELL,
    }


def create_slice_table(
    split: SplitResult, slicing: str, arms: list[str], error_metric: str, unit: DisplayUnit
) -> Table:
    """Return a row for each slice: its label count, the error of each of `arms`, and their coverage or accuracy."""
    slices_by_arm = {
        arm: [entry.scores.slices[slicing] for entry in split.entries[arm]] for arm in arms if arm in split.entries
    }
    rate_columns = [
        (arm, metric)
        for arm in slices_by_arm
        for metric in SLICE_RATE_HEADERS
        if not math.isnan(split.compute_mean(arm, metric))
    ]

    def compute_slice_mean(arm: str, label: str, metric: str) -> float | None:
        seed_slices = slices_by_arm[arm]
        return fmean(getattr(slices[label], metric) for slices in seed_slices) if label in seed_slices[0] else None

    first_slices = next((seed_slices[0] for seed_slices in slices_by_arm.values()), {})
    rows = [
        [
            label,
            f"{scores.count:,}",
            *(unit.format_value(compute_slice_mean(arm, label, error_metric)) for arm in slices_by_arm),
            *(format_percentage(compute_slice_mean(arm, label, metric)) for arm, metric in rate_columns),
        ]
        for label, scores in first_slices.items()
    ]
    rate_headers = [SLICE_RATE_HEADERS[metric].format(arm) for arm, metric in rate_columns]
    return [[f"{METRIC_NAMES[error_metric]} by {slicing}", "targets", *slices_by_arm, *rate_headers], *rows]


def create_backtest_tables(result: BacktestResult) -> dict[str, Table]:
    """Return by title the table of folds, and those of each arm's test error and interval coverage by fold."""
    unit = result.outcomes[0].unit
    criterion = result.outcomes[0].criterion
    unit_suffix = f" in {unit.name}" if unit.name else ""
    fold_rows = [format_fold_cells(index, fold_result) for index, fold_result in enumerate(result.outcomes)]
    tables: dict[str, Table] = {"Folds": [["fold", "test from", *splits.SPLITS, "promoted"], *fold_rows]}
    header = ["arm", *(f"fold {index}" for index in range(len(result.outcomes))), "mean"]
    error_metrics = unique([criterion, criterion.removeprefix("censored_")])
    for title, metric, format_value in (
        *((f"Test {METRIC_NAMES[metric]}{unit_suffix}", metric, unit.format_value) for metric in error_metrics),
        ("Share of the test targets in the interval", "band_coverage", format_percentage),
    ):
        means = {arm: result.compute_means(arm, metric) for arm in unique(*test.entries for test in result.tests)}
        rows = [
            [arm, *map(format_value, values), format_value(fmean(values))]
            for arm, values in means.items()
            if not all(map(math.isnan, values))
        ]
        if rows:
            tables[title] = [header, *rows]
    return tables


def format_fold_cells(fold_index: int, result: StudyResult) -> list[str]:
    """Return a fold's index, the start of its test period, the sizes of its splits and its promoted arm."""
    task = result.task
    split_sizes = [f"{count:,}" for count in splits.count_splits(task.split).values()]
    test_start = task.schema.format_time(task.boundaries[1] / task.schema.ticks_per_second)
    return [str(fold_index), test_start, *split_sizes, result.decision.selected if result.decision.promoted else "none"]
