"""The result of training one arm with one seed, its test forecasts, and warnings about it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from attrs import evolve, frozen
from toolz import merge_with

from tinymesh.fold.common.json_types import Json
from tinymesh.fold.config.arms import Arm
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.evaluation.splits import TEST, VALIDATION
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.fold.task import Task
from tinymesh.shell.inference.batch_replay import BatchReplay, MemoryStates
from tinymesh.shell.inference.loss_evaluation import LossEvaluator, LossGraph
from tinymesh.shell.inference.model import Model
from tinymesh.shell.inference.predictor import Predictor
from tinymesh.shell.runtime.device import Device
from tinymesh.shell.training.dataset import collect_labels


class SplitForecaster(Protocol):
    """Forecasts the labeled queries of a split from a trained model's predictor."""

    def forecast_queries(self, predictor: Predictor, labeled: LabeledQueries) -> Forecast:
        """Return the forecast of `labeled`. Its labels are read only to compute per-row scores."""


@frozen
class HeadForecaster:
    """Forecasts with the model's head. With a `loss_graph`, it also computes each label's likelihood."""

    loss_graph: LossGraph | None

    def forecast_queries(self, predictor: Predictor, labeled: LabeledQueries) -> Forecast:
        """Return the forecast of `labeled`, with the per-row scores that need the full distribution."""
        forecast = predictor.predict_queries(labeled.queries)
        if self.loss_graph is None:
            return forecast
        spec = predictor.model.feature_spec
        chunks = []
        start = 0
        for batch in predictor.iterate_batches(labeled.queries):
            labels = collect_labels(spec, labeled[np.arange(start, start + len(batch.buffers))], batch)
            loss_inputs = spec.distribution.create_loss_inputs("survival", spec.link_function, labels)
            tables = predictor.states.build_tables(batch)
            chunks.append(LossEvaluator(self.loss_graph, predictor.states, tables, loss_inputs)())
            start += len(batch.buffers)
        terms = merge_with(np.concatenate, chunks)
        log_grid = np.where(np.isnan(labeled.labels), 0, np.log(spec.distribution.event_grid or 1))
        return evolve(
            forecast, log_likelihood=terms["log_likelihood"] - log_grid, censored_log_loss=terms.get("class_log_loss")
        )


@frozen(eq=False)
class EstimatorForecaster:
    """Forecasts with an external `estimator` on the model's reads, in place of its head."""

    estimator: Any

    def forecast_queries(self, predictor: Predictor, labeled: LabeledQueries) -> Forecast:
        """Return the estimator's forecast of `labeled`."""
        label_type = predictor.model.feature_spec.distribution.label_type
        return label_type.apply_estimator(self.estimator, predictor.compute_reads(labeled.queries).matrix)


@frozen(eq=False)
class TrainingRun:
    """A trained `model` with its validation `forecast`, `metadata` for the results, and `warnings` for the user."""

    model: Model
    forecast: Forecast
    metadata: Mapping[str, Json]
    warnings: Sequence[str]
    forecaster: SplitForecaster

    @property
    def estimator(self) -> Any:
        """The external estimator that replaces the model's head, or None."""
        return getattr(self.forecaster, "estimator", None)


def predict_test_split(runs: Sequence[TrainingRun], device: Device, task: Task) -> list[Forecast]:
    """Return the test forecast of each of one arm's `runs`. Adaptive intervals also see the validation labels."""
    first_run = runs[0]
    replay = BatchReplay.from_events(device, first_run.model.feature_spec, task.events)
    first_split = VALIDATION if first_run.model.has_adaptive_intervals and first_run.estimator is None else TEST
    rows = np.flatnonzero(task.split >= first_split)

    def predict_run(run: TrainingRun) -> Forecast:
        predictor = Predictor(run.model, MemoryStates.from_model(replay, run.model), task.clock)
        return run.forecaster.forecast_queries(predictor, task.get_labeled(rows))[task.split[rows] == TEST]

    return list(map(predict_run, runs))


def list_fit_warnings(model: Model, arm: Arm) -> list[str]:
    """Return the warnings about the `model` of `arm`, each worded to follow the arm's label."""
    warnings = []
    errors = [error for _, error in model.curve]
    if model.best_step == 0 and len(errors) > 1:
        is_stable = errors[-1] - errors[0] <= abs(errors[0])
        cause = "did not improve the validation metric" if is_stable else "diverged, so lower learning_rate"
        warnings.append(f"never beat step 0, and forecasts as it did untrained: its training {cause}")
    if not model.feature_spec.context_reader.edge_count and arm.relation in ("reverse", "permuted"):
        warnings.append("has no edges to read, so it is no control: it equals the true arm")
    return warnings
