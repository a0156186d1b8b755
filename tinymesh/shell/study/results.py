"""The results of a study and of a backtest."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean

from attrs import field, frozen

from tinymesh.fold.common.array_ops import FloatArray, Int64Array
from tinymesh.fold.config.arms import Role, parse_arm_label
from tinymesh.fold.evaluation.metrics import Criterion, Gain
from tinymesh.fold.evaluation.model_selection import Decision, ResultsByArm, SeedResult
from tinymesh.fold.task import Task
from tinymesh.shell.forecasts.units import DisplayUnit, choose_display_unit
from tinymesh.shell.inference.model import Model
from tinymesh.shell.study.plan import Job
from tinymesh.shell.study.protocol import StudyProtocol
from tinymesh.shell.training.runs import TrainingRun


@frozen(eq=False)
class SplitResult:
    """The forecasts and scores of each arm and seed on one split, whose queries are `rows` of the task."""

    name: str
    rows: Int64Array = field(repr=False)
    entries: ResultsByArm = field(repr=False)
    gain: Gain | None

    def compute_mean(self, arm: str, metric: str) -> float:
        """Return the mean of `metric` over the seeds of `arm`, or NaN if the arm lacks that metric."""
        values = [getattr(entry.scores, metric, None) for entry in self.entries[arm]]
        return fmean(math.nan if value is None else value for value in values)


@frozen(eq=False)
class StudyResult:
    """A finished study. `test` is None while the test split is sealed."""

    task: Task
    protocol: StudyProtocol = field(repr=False)
    validation: SplitResult
    decision: Decision = field(repr=False)
    test: SplitResult | None
    is_test_requested: bool
    runs: Mapping[Job, TrainingRun] = field(repr=False)
    unavailable: Mapping[str, str]

    @property
    def scored_splits(self) -> tuple[SplitResult, ...]:
        """The validation split, and the test split if it was scored."""
        return (self.validation,) if self.test is None else (self.validation, self.test)

    @property
    def criterion(self) -> Criterion:
        """The metric that selects the best arm."""
        return self.task.selection_criteria.criteria[0]

    @cached_property
    def unit(self) -> DisplayUnit:
        """The unit in which reports show labels and errors."""
        return choose_display_unit(self.task)

    @property
    def validation_labels(self) -> FloatArray:
        """The labels of the validation split; NaN if censored."""
        return self.task.target[self.validation.rows]

    @property
    def best_entry(self) -> SeedResult:
        """The seed of the selected arm with the lowest validation error."""
        entries = self.validation.entries[self.decision.selected]
        return min(entries, key=lambda entry: getattr(entry.scores, self.criterion))

    @property
    def best_model(self) -> Model | None:
        """The model of `best_entry`; None for a baseline or an arm with an external learner."""
        entry = self.best_entry
        if entry.seed is None:
            return None
        run = self.runs[entry.arm, entry.seed]
        return run.model if run.estimator is None else None

    def get_role(self, arm: str) -> Role:
        """Return the role of `arm` in this study, where only the arm to beat counts as the incumbent."""
        if arm in (self.decision.incumbent, self.task.selection_criteria.incumbent):
            return "incumbent"
        role = parse_arm_label(arm).role
        return "control" if role == "incumbent" else role


@frozen(eq=False)
class BacktestResult:
    """The study of each fold of a backtest. Every arm is scored on every fold's test split."""

    protocol: StudyProtocol
    outcomes: Sequence[StudyResult]

    @property
    def tests(self) -> list[SplitResult]:
        """The test split of each fold."""
        return [result.test for result in self.outcomes if result.test is not None]

    def compute_means(self, arm: str, metric: str) -> list[float]:
        """Return each fold's mean of `metric` over the seeds of `arm`, or NaN where the arm was not scored."""
        return [test.compute_mean(arm, metric) if arm in test.entries else math.nan for test in self.tests]
