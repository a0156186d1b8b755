"""The `study` function and its result."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from pathlib import Path
from typing import Unpack, override

from attrs import frozen

from tinymesh.api.models import TASK_REQUIRED_MESSAGE, Forecaster
from tinymesh.fold.common.errors import InputError, require_type
from tinymesh.fold.config.arms import Arm, parse_quantile_levels
from tinymesh.fold.config.settings import SettingOverrides, Settings
from tinymesh.fold.evaluation import splits
from tinymesh.fold.task import Task
from tinymesh.shell.nn.cells import Cell
from tinymesh.shell.nn.durations import DurationFamily
from tinymesh.shell.nn.heads import Head
from tinymesh.shell.nn.losses import Loss
from tinymesh.shell.nn.pools import Pool
from tinymesh.shell.study.documents import METRICS
from tinymesh.shell.study.html_report import embed_page, render_study_report
from tinymesh.shell.study.output_directory import lock_output_directory, publish_study, resolve_output_directory
from tinymesh.shell.study.plan import StudyPlan
from tinymesh.shell.study.protocol import create_protocol
from tinymesh.shell.study.results import StudyResult
from tinymesh.shell.study.runner import run_studies
from tinymesh.shell.study.text_report import format_study

type Arms = str | Arm | Sequence[str | Arm]


@frozen(eq=False, repr=False)
class Study:
    """A finished study. It prints as tables and a decision, and displays its report in a notebook.

    Attributes:
        outcome: The forecasts, scores and training runs of every arm and seed.
        folder: The output directory, or None if no files were written.
    """

    outcome: StudyResult
    folder: Path | None
    _device: str

    @override
    def __repr__(self) -> str:
        return format_study(self.outcome)

    def _repr_html_(self) -> str:
        return embed_page(self.report())

    @property
    def selected(self) -> str:
        """The label of the best challenger on validation, or of the best arm if no challenger ran."""
        return self.outcome.decision.selected

    @property
    def promoted(self) -> bool:
        """Whether the selected arm passed the gate."""
        return self.outcome.decision.promoted

    @property
    def model(self) -> Forecaster:
        """The model of the selected arm's best seed on validation.

        Raises:
            InputError: The selected arm is a baseline, holds fixed predictions or has an external learner.
        """
        if (model := self.outcome.best_model) is None:
            raise InputError(
                f"the selected arm, {self.selected}, has no model that tinymesh can run: train another arm with `fit`"
            )
        return Forecaster(model, self._device)

    def score(self, arm: str, metric: str | None = None, split: str = "validation") -> float:
        """Return the mean of a metric over an arm's seeds.

        Args:
            arm: The label of the arm, such as `"actor/true"`.
            metric: The name of the metric; by default `"mae"`, or `"log_loss"` for classes.
            split: `"validation"` or `"test"`.

        Returns:
            The mean, or NaN if the arm lacks that metric.

        Raises:
            InputError: `metric` is unknown, or `arm` was not scored on `split`.
        """
        metric = metric or self.outcome.task.selection_criteria.default_metric
        validate_metric(metric)
        for split_result in self.outcome.scored_splits:
            if split_result.name == split and arm in split_result.entries:
                return split_result.compute_mean(arm, metric)
        raise InputError(f"the arm {arm} was not scored on the {split} split")

    def report(self) -> str:
        """Return the report as one self-contained HTML page."""
        return render_study_report(self.outcome)


def study(
    task: Task,
    *,
    arms: Arms | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    test: bool = False,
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
) -> Study:
    """Train a task's arms, compare them on validation, and optionally score the promoted arm on the test split.

    Args:
        task: The task, such as the result of `next_gap`.
        arms: Arm labels and custom `Arm` objects; by default all arms of `task`. A challenger also runs the baselines
            and the incumbent.
        seeds: The seeds with which each learned arm is trained.
        test: Whether to score the test split, if the gate allows it.
        out: The output directory. With neither `out` nor `under`, no files are written.
        under: The parent of an output directory that is named after the study's title and protocol.
        device: The device name; by default the environment variable `DEV`, or else the CPU.
        cell: A custom recurrent cell. Like `pool`, `head`, `loss` and `quantiles`, it applies to every learned arm
            that accepts it, except the incumbent's family.
        pool: A custom pooling of the candidate actors.
        head: A custom head.
        loss: A custom training loss.
        distribution: The family of a duration's distribution, as for `fit`.
        selection_metric: The validation metric that selects each checkpoint, as for `fit`.
        quantiles: The quantile levels to forecast.
        executor: An executor that runs one training job for each arm and seed; by default they run serially.
        progress: Whether to show a progress bar.
        settings: The settings; by default `task.settings`.
        **changes: Overrides of `settings`, as for `fit`.

    Returns:
        The finished study. A failed gate is a result, not an error.

    Raises:
        InputError: An argument is invalid, or has no effect on the selected arms.
        FolderError: The output directory is locked, or holds another study or a scored test.
        WriteError: A result file cannot be written.
    """
    require_type(task, Task, TASK_REQUIRED_MESSAGE)
    parts = {
        "cell": cell,
        "pool": pool,
        "head": head,
        "loss": loss,
        "distribution": distribution,
        "selection_metric": selection_metric,
        "quantiles": parse_quantile_levels(quantiles),
    }
    plan = StudyPlan.from_arguments(task, list_arms(arms), seeds, settings or task.settings, changes, device, parts)
    if test:
        splits.require_targets(task.split, splits.TEST)
    protocol = create_protocol(plan)
    directory = resolve_output_directory(out, under, protocol)
    with nullcontext() if directory is None else lock_output_directory(directory, protocol):
        (result,) = run_studies([plan], [protocol], "gated" if test else "sealed", executor, progress)
        if directory is not None:
            publish_study(directory, result)
    return Study(result, directory, plan.device)


def list_arms(arms: Arms | None) -> list[str | Arm] | None:
    """Return the `arms` argument as a list, or None if it is None."""
    if arms is None:
        return None
    return list(arms) if isinstance(arms, Iterable) and not isinstance(arms, str) else [arms]


def validate_metric(metric: str) -> None:
    """Raise `InputError` unless `metric` is the name of a metric."""
    if metric not in METRICS:
        raise InputError(f"there is no metric {metric!r}: metric must be one of {', '.join(METRICS)}")
