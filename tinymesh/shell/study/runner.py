"""The study runner: train the arms, select one on validation, and score the test split if the policy allows."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Literal

from tqdm.auto import tqdm

from tinymesh.fold.baselines.forecast import BaselineForecast
from tinymesh.fold.common.array_ops import FloatArray, Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.time_units import get_hour_of_day
from tinymesh.fold.distributions.label_types import ClassLabels, NumericLabels
from tinymesh.fold.evaluation import splits
from tinymesh.fold.evaluation.metrics import Forecast, Slicing
from tinymesh.fold.evaluation.model_selection import Decision, ResultsByArm, SeedResult, compute_gain_over, select_model
from tinymesh.shell.kernels.scan_ops import gather_baseline_forecast
from tinymesh.shell.runtime.device import Device, select_device
from tinymesh.shell.study.plan import Job, StudyPlan
from tinymesh.shell.study.protocol import StudyProtocol
from tinymesh.shell.study.results import SplitResult, StudyResult
from tinymesh.shell.training.runs import TrainingRun, predict_test_split
from tinymesh.shell.training.trainer import Trainer

type TestPolicy = Literal["sealed", "gated", "open"]
"""Which arms are scored on the test split: none, those that model selection allows, or all."""

HOUR_LABELS = tuple(f"{hour:02}" for hour in range(24))


def run_studies(
    plans: Sequence[StudyPlan],
    protocols: Sequence[StudyProtocol],
    test_policy: TestPolicy,
    executor: Executor | None,
    show_progress: bool,
) -> list[StudyResult]:
    """Train the learned arms of all `plans`, and then evaluate each plan. `protocols` has an item for each plan."""
    progress_bar = tqdm(
        train_serially(plans) if executor is None else train_on_executor(plans, executor),
        desc="training (simulated data)" if plans[0].task.simulated else "training",
        total=sum(len(plan.jobs) for plan in plans),
        leave=False,
        disable=not show_progress,
        unit="model",
        mininterval=2,
        delay=2,
    )
    runs = iter(list(progress_bar))
    return [
        evaluate_plan(plan, protocol, {job: next(runs) for job in plan.jobs}, test_policy)
        for plan, protocol in zip(plans, protocols, strict=True)
    ]


def create_trainer(plan: StudyPlan) -> Trainer:
    """Return a trainer for the task, settings and device of `plan`."""
    return Trainer(plan.task, plan.settings, select_device(plan.device))


def train_serially(plans: Sequence[StudyPlan]) -> Iterator[TrainingRun]:
    """Yield the run of each job of `plans`, in order. The jobs of a plan share a trainer and its datasets."""
    for plan in plans:
        trainer = create_trainer(plan)
        for label, seed in plan.jobs:
            yield trainer.run_arm(plan.learned_arms[label], seed)


def train_job(plan: StudyPlan, label: str, seed: int) -> TrainingRun:
    """Train one arm with one seed. The arguments are picklable, so any worker can run it."""
    return create_trainer(plan).run_arm(plan.learned_arms[label], seed)


def train_on_executor(plans: Sequence[StudyPlan], executor: Executor) -> Iterator[TrainingRun]:
    """Submit all jobs of `plans` to `executor`, and yield their runs in order."""
    futures = [executor.submit(train_job, plan, *job) for plan in plans for job in plan.jobs]
    try:
        yield from (future.result() for future in futures)
    finally:
        for future in futures:
            future.cancel()


def evaluate_plan(
    plan: StudyPlan, protocol: StudyProtocol, runs: Mapping[Job, TrainingRun], test_policy: TestPolicy
) -> StudyResult:
    """Select an arm on validation. Test labels are read only for the arms that `test_policy` allows."""
    task = plan.task
    rows = task.get_split_rows(splits.VALIDATION)
    entries = score_arms(plan, rows, plan.arm_labels, {job: run.forecast for job, run in runs.items()})
    if not entries:
        raise InputError(f"{plan.arm_labels[0]} covers no validation target, and no other arm ran")
    uncovered_arms = {label: "it covers no validation target" for label in plan.arm_labels if label not in entries}
    decision = select_model(entries, task.target[rows], task.selection_criteria)
    test_arms = {"sealed": (), "gated": decision.testable_arms, "open": tuple(entries)}[test_policy]
    return StudyResult(
        task=task,
        protocol=protocol,
        validation=SplitResult("validation", rows, entries, decision.gain),
        decision=decision,
        test=score_test_split(plan, runs, test_arms, decision) if test_arms else None,
        is_test_requested=test_policy != "sealed",
        runs=runs,
        unavailable={**task.unavailable, **uncovered_arms},
    )


def score_test_split(
    plan: StudyPlan, runs: Mapping[Job, TrainingRun], arm_labels: Sequence[str], decision: Decision
) -> SplitResult:
    """Score the arms `arm_labels` on the test split."""
    task = plan.task
    rows = task.get_split_rows(splits.TEST)
    forecasts: dict[Job, Forecast] = {}
    for label in plan.learned_arms.keys() & arm_labels:
        jobs = [(label, seed) for seed in plan.seeds]
        seed_forecasts = predict_test_split([runs[job] for job in jobs], select_device(plan.device), task)
        forecasts.update(zip(jobs, seed_forecasts, strict=True))
    entries = score_arms(plan, rows, arm_labels, forecasts)
    gain = None
    if decision.promoted and decision.incumbent is not None and decision.incumbent in entries:
        criterion = task.selection_criteria.criteria[0]
        gain = compute_gain_over(entries, decision.selected, decision.incumbent, task.target[rows], criterion)
    return SplitResult("test", rows, entries, gain)


def gather_class_probabilities(device: Device, baseline: BaselineForecast, rows: Int64Array) -> FloatArray:
    """Return the `[rows, classes]` probabilities of `baseline`, gathered on the host."""
    return baseline.table[baseline.index[rows]]


BASELINE_GATHERS = frozendict(
    {NumericLabels.name: gather_baseline_forecast, ClassLabels.name: gather_class_probabilities}
)


def forecast_baseline(plan: StudyPlan, label: str, rows: Int64Array) -> Forecast:
    """Return the forecast of the baseline `label` for `rows` of the task."""
    label_type = plan.task.label_type
    gather_rows = BASELINE_GATHERS[label_type.name]
    return label_type.create_forecast(
        gather_rows(select_device(plan.device), plan.task.baseline_forecasts[label], rows)
    )


def score_arms(
    plan: StudyPlan, rows: Int64Array, arm_labels: Sequence[str], learned_forecasts: Mapping[Job, Forecast]
) -> ResultsByArm:
    """Score the arms `arm_labels` on `rows` of the task, omitting any forecast that covers no row."""
    task = plan.task
    labels = task.target[rows]
    slicings = {name: Slicing(slicing.codes[rows], slicing.labels) for name, slicing in task.slicings.items()}
    slicings["hour"] = Slicing(get_hour_of_day(task.queries.local[rows]), HOUR_LABELS)
    entries: dict[str, list[SeedResult]] = {}
    for arm in arm_labels:
        for seed in (None,) if arm in task.baseline_forecasts else plan.seeds:
            forecast = forecast_baseline(plan, arm, rows) if seed is None else learned_forecasts[arm, seed]
            forecast = task.attach_censoring(forecast, rows)
            if forecast.is_covered.any():
                scores = task.label_type.score_forecast(
                    forecast, labels, slicings, task.selection_criteria.macro_slicing
                )
                entries.setdefault(arm, []).append(SeedResult(arm, seed, forecast, scores))
    return entries
