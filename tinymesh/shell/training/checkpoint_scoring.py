"""The metrics that can select a checkpoint: those of a forecast, and the terms of the loss."""

from collections.abc import Callable
from typing import Any

from attrs import frozen

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.arms import Arm
from tinymesh.fold.distributions.distribution import Distribution
from tinymesh.fold.task import Task
from tinymesh.shell.inference.batch_replay import MemoryStates
from tinymesh.shell.inference.executors import ForwardExecutor, SampleTables
from tinymesh.shell.inference.loss_evaluation import LossEvaluator
from tinymesh.shell.inference.model import HeadOutputs, Model
from tinymesh.shell.training.dataset import TrainingDataset, collect_labels
from tinymesh.shell.training.model_spec import TracedModel

type Scorer = Callable[[], float]
"""Returns the validation error of the current weights."""


@frozen(eq=False)
class ValidationInputs:
    """The `tables` of the validation batch of `dataset`, and the `states` that training updates."""

    dataset: TrainingDataset
    model: Model
    traced: TracedModel
    states: MemoryStates
    tables: SampleTables


def create_forecast_scorer(inputs: ValidationInputs, criterion: Any) -> Scorer:
    """Return a scorer that decodes the forecasts and computes their `criterion`."""
    dataset = inputs.dataset
    states = inputs.states
    rows = dataset.validation_rows
    executor = ForwardExecutor(states.replay.device, states.network, states.weights, inputs.tables, states.memories)

    def compute_error() -> float:
        forecast = inputs.model.create_forecast(HeadOutputs.from_buffers(executor(), dataset.validation.buffers))
        return dataset.task.attach_censoring(forecast, rows).compute_error(criterion, dataset.task.target[rows])

    return compute_error


def create_loss_scorer(inputs: ValidationInputs, term_name: str) -> Scorer:
    """Return a scorer that averages the loss term `term_name`."""
    dataset = inputs.dataset
    spec = dataset.spec
    labels = collect_labels(spec, dataset.task.get_labeled(dataset.validation_rows), dataset.validation)
    loss_inputs = spec.distribution.create_loss_inputs(inputs.traced.spec.loss_name, spec.link_function, labels)
    evaluator = LossEvaluator(inputs.traced.loss_graph, inputs.states, inputs.tables, loss_inputs)
    return lambda: float(evaluator()[term_name].mean())


SCORER_FACTORIES: frozendict[str, Callable[[ValidationInputs, str], Scorer]] = frozendict(
    mae=create_forecast_scorer,
    rmse=create_forecast_scorer,
    log_loss=create_forecast_scorer,
    censored_mae=create_forecast_scorer,
    loss=create_loss_scorer,
)


def resolve_selection_metric(task: Task, arm: Arm, distribution: Distribution) -> str:
    """Return the metric that selects the checkpoints of `arm`: its own, its custom loss, or the task's."""
    metrics = distribution.selection_metrics
    if arm.selection_metric is None:
        criterion = task.selection_criteria.criteria[0]
        return "loss" if arm.loss else distribution.get_selection_metric(criterion)
    if arm.selection_metric not in metrics:
        raise InputError(
            f"selection_metric must be one of {', '.join(metrics)} for this target, got {arm.selection_metric!r}"
        )
    return arm.selection_metric
