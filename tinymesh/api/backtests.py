"""The `backtest` function and its result."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from pathlib import Path
from typing import Unpack, override

from attrs import frozen

from tinymesh.api.models import TASK_REQUIRED_MESSAGE
from tinymesh.api.studies import Arms, list_arms, validate_metric
from tinymesh.fold.common.errors import InputError, require_type
from tinymesh.fold.config.arms import parse_quantile_levels
from tinymesh.fold.config.settings import SettingOverrides, Settings
from tinymesh.fold.task import Task
from tinymesh.shell.nn.cells import Cell
from tinymesh.shell.nn.durations import DurationFamily
from tinymesh.shell.nn.heads import Head
from tinymesh.shell.nn.losses import Loss
from tinymesh.shell.nn.pools import Pool
from tinymesh.shell.study.backtest import create_fold_tasks
from tinymesh.shell.study.html_report import embed_page, render_backtest_report
from tinymesh.shell.study.output_directory import lock_output_directory, publish_backtest, resolve_output_directory
from tinymesh.shell.study.plan import StudyPlan
from tinymesh.shell.study.protocol import create_protocol
from tinymesh.shell.study.results import BacktestResult
from tinymesh.shell.study.runner import run_studies
from tinymesh.shell.study.text_report import format_backtest


@frozen(eq=False, repr=False)
class Backtest:
    """A finished backtest. It prints the error and interval coverage by fold, and displays its report in a notebook.

    Attributes:
        folds: The results; `folds.outcomes` has the study of each fold.
        folder: The output directory, or None if no files were written.
    """

    folds: BacktestResult
    folder: Path | None

    @override
    def __repr__(self) -> str:
        return format_backtest(self.folds)

    def _repr_html_(self) -> str:
        return embed_page(self.report())

    def scores(self, arm: str, metric: str = "mae") -> list[float]:
        """Return an arm's test metric in each fold.

        Args:
            arm: The label of the arm, such as `"actor/true"`.
            metric: The name of the metric.

        Returns:
            For each fold the mean over the arm's seeds, or NaN if the arm lacks that metric there.

        Raises:
            InputError: `metric` is unknown, or `arm` did not run.
        """
        validate_metric(metric)
        if not any(arm in test.entries for test in self.folds.tests):
            raise InputError(f"the arm {arm} did not run in this backtest")
        return self.folds.compute_means(arm, metric)

    def report(self) -> str:
        """Return the report as one self-contained HTML page."""
        return render_backtest_report(self.folds)


def backtest(
    task: Task,
    folds: int = 3,
    *,
    arms: Arms | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    out: str | Path | None = None,
    under: str | Path | None = None,
    device: str | None = None,
    cell: Cell | None = None,
    pool: Pool | None = None,
    head: Head | None = None,
    loss: Loss | None = None,
    distribution: DurationFamily | None = None,
    selection_metric: str | None = None,
    quantiles: Iterable[float] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    settings: Settings | None = None,
    **changes: Unpack[SettingOverrides],
) -> Backtest:
    """Divide a task's test period into equal folds, and for each fold refit everything on the data before it.

    Every arm is scored on every fold, whether or not it passes the gate, so a backtest opens the test split.

    Args:
        task: The task, such as the result of `next_gap`.
        folds: The number of folds, from 1 to 100.
        arms: Arm labels and custom `Arm` objects; by default the arm that `fit` trains. A challenger also runs the
            baselines and the incumbent.
        seeds: The seeds with which each learned arm is trained in each fold.
        out: The output directory. With neither `out` nor `under`, no files are written.
        under: The parent of an output directory that is named after the backtest's title and protocol.
        device: The device name, as for `study`.
        cell: A custom recurrent cell, as for `study`.
        pool: A custom pooling of the candidate actors, as for `study`.
        head: A custom head, as for `study`.
        loss: A custom training loss, as for `study`.
        distribution: The family of a duration's distribution, as for `fit`.
        selection_metric: The validation metric that selects each checkpoint, as for `fit`.
        quantiles: The quantile levels to forecast.
        executor: An executor that runs one training job for each fold, arm and seed; by default they run serially.
        progress: Whether to show a progress bar.
        settings: The settings; by default `task.settings`.
        **changes: Overrides of `settings`, as for `fit`.

    Returns:
        The finished backtest.

    Raises:
        InputError: An argument is invalid, a fold has an empty split, or `task` has fixed user predictions.
        FolderError: The output directory is locked, or holds another study or a scored test.
        WriteError: A result file cannot be written.
    """
    require_type(task, Task, TASK_REQUIRED_MESSAGE)
    arm_list = list_arms(arms) or ([task.default_arm] if task.learned_arms else None)
    parts = {
        "cell": cell,
        "pool": pool,
        "head": head,
        "loss": loss,
        "distribution": distribution,
        "selection_metric": selection_metric,
        "quantiles": parse_quantile_levels(quantiles),
    }
    full_plan, *fold_plans = (
        StudyPlan.from_arguments(planned_task, arm_list, seeds, settings or task.settings, changes, device, parts)
        for planned_task in (task, *create_fold_tasks(task, folds))
    )
    protocol = {**create_protocol(full_plan), "folds": len(fold_plans)}
    directory = resolve_output_directory(out, under, protocol)
    with nullcontext() if directory is None else lock_output_directory(directory, protocol):
        fold_protocols = [create_protocol(plan) for plan in fold_plans]
        result = BacktestResult(protocol, run_studies(fold_plans, fold_protocols, "open", executor, progress))
        if directory is not None:
            publish_backtest(directory, result)
    return Backtest(result, directory)
