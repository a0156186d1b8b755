"""Fitting, loading and applying one model."""

import warnings
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from attrs import evolve

from tinymesh.api.predictors import create_predictions, create_predictor
from tinymesh.api.streams import Stream, create_stream
from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.array_ops import Float32Array
from tinymesh.fold.common.errors import InputError, TinymeshWarning, require_type
from tinymesh.fold.config.arms import Arm
from tinymesh.fold.config.schema import DateOrder, DecimalMark, RepeatedHour, Unit
from tinymesh.fold.config.settings import SettingOverrides
from tinymesh.fold.evaluation.splits import TRAIN_ONLY_BOUNDARIES
from tinymesh.fold.task import Task
from tinymesh.shell.forecasts.explanations import Explanation, explain_queries
from tinymesh.shell.forecasts.predictions import Predictions
from tinymesh.shell.inference.model import LearningCurve, Model, TrainingSummary
from tinymesh.shell.inference.reads import Reads
from tinymesh.shell.nn.cells import Cell
from tinymesh.shell.nn.durations import DurationFamily
from tinymesh.shell.nn.heads import Head
from tinymesh.shell.nn.losses import Loss
from tinymesh.shell.nn.pools import Pool
from tinymesh.shell.runtime.device import select_device
from tinymesh.shell.storage import model_file
from tinymesh.shell.storage.schema import StoredModel
from tinymesh.shell.study.plan import assign_parts, resolve_settings, validate_custom_arm, validate_seeds
from tinymesh.shell.training.loop import Callback, compute_step_budget
from tinymesh.shell.training.runs import list_fit_warnings
from tinymesh.shell.training.trainer import Trainer
from tinymesh.tasks.inference_inputs import InferenceInputs
from tinymesh.tasks.io.log import Log, align_timetable_ids
from tinymesh.tasks.sources import create_source

TASK_REQUIRED_MESSAGE = "a task is needed, such as the result of `next_gap(read_events(...))`"


class Forecaster:
    """A fitted model on a device, as returned by `fit`, `load` and `Study.model`.

    Args:
        model: The feature specification, traced network and weights.
        device: The device for batch inference, such as "CPU"; by default tinygrad's `DEV` variable, else the CPU.

    Attributes:
        model: The immutable `model`.

    Raises:
        DeviceError: If `device` is unknown or unusable.
    """

    def __init__(self, model: Model, device: str | None = None) -> None:
        self.model = model
        self._device = select_device(device).name

    def __repr__(self) -> str:
        model = self.model
        parts = [model.arm, f"seed {model.seed}", f"for {model.title!r}"]
        if model.simulated:
            parts.append("fitted on simulated data")
        if (summary := model.training_summary) is not None:
            first, last = map(model.feature_spec.schema.format_time, (summary.first, summary.last))
            parts.append(f"learned from {summary.targets:,} targets between {first} and {last}")
        return f"Forecaster({', '.join(parts)})"

    @property
    def learned(self) -> TrainingSummary | None:
        """The number of training `targets`, and their time range from `first` to `last`; None for a format 1 file."""
        return self.model.training_summary

    @property
    def weights(self) -> dict[str, Float32Array]:
        """A copy of each weight array by its attribute path, such as `actor.weight_ih` or `head.out.bias`."""
        return {name: weights.copy() for name, weights in self.model.weights.items()}

    @property
    def curve(self) -> LearningCurve:
        """`(step, validation error)` for each checkpoint. The error is the `selection_metric` of `fit`."""
        return self.model.curve

    @property
    def best_step(self) -> int | None:
        """The optimizer step of the selected checkpoint; None for a format 1 file."""
        return self.model.best_step

    @property
    def best_score(self) -> float:
        """The validation error of the selected checkpoint; NaN if it is unknown."""
        return next((error for step, error in self.curve if step == self.best_step), float("nan"))

    def predict(
        self,
        events: object,
        queries: object = None,
        *,
        date_order: DateOrder | None = None,
        decimal: DecimalMark | None = None,
        repeated_hour: RepeatedHour | None = None,
        encoding: str | None = None,
    ) -> Predictions:
        """Replay `events` from empty memory, and forecast each query from the events before its cutoff.

        Args:
            events: A `Task`, or data of the kind that the model was fitted on: a table or log with the training
                columns, vehicle positions, an MBTA data directory, or a `[steps, nodes]` series. It should include
                enough history to fill the memory.
            queries: A table with a `cutoff` column and the target's key columns, or with the query columns of
                training. If None, the queries are those of the task, or there is one after each event.
            date_order: The order of day, month and year in text dates; by default as in training.
            decimal: The decimal mark of text numbers; by default as in training.
            repeated_hour: The rule for local times that occur twice; by default as in training.
            encoding: The encoding of text files; by default as in training.

        Returns:
            One row per query, in input order. `prediction` has shape `[queries]`, `quantiles` has shape
            `[queries, levels]`, and for a class target `probabilities` has shape `[queries, classes]`.

        Raises:
            InputError: If `events` or `queries` cannot be parsed or do not match the training data.

        Warns:
            TinymeshWarning: If `events` is a task that holds out rows on which the model was fitted or selected.
        """
        inputs = self._read_inputs(
            events, queries, date_order=date_order, decimal=decimal, repeated_hour=repeated_hour, encoding=encoding
        )
        predictor, encoded_queries = create_predictor(self.model, inputs, self._device)
        task = events if isinstance(events, Task) else None
        predictions = create_predictions(predictor, encoded_queries, inputs, task)
        if task is not None and (leaked_count := task.count_leaked_rows(predictions.seen)):
            warnings.warn(
                f"the model has seen the labels of {leaked_count:,} rows that the task holds out: "
                "exclude them from any score",
                TinymeshWarning,
                stacklevel=2,
            )
        return predictions

    def reads(self, events: object, queries: object = None) -> Reads:
        """Return the features and memory states that `predict` passes to the pool and head.

        Args:
            events: As for `predict`.
            queries: As for `predict`.

        Returns:
            A float32 `matrix` of shape `[queries, columns]`, in the row order of `predict`, and its `columns` names.

        Raises:
            InputError: As for `predict`.
        """
        predictor, encoded_queries = create_predictor(self.model, self._read_inputs(events, queries), self._device)
        return predictor.compute_reads(encoded_queries)

    def explain(self, events: object, queries: object = None) -> Explanation:
        """Attribute each forecast of `predict` to the actors that it reads.

        Args:
            events: As for `predict`.
            queries: As for `predict`.

        Returns:
            One row per query and actor, with the actor's `last_node`, `last_seen` time, `age` and typical `travel`
            time in seconds, its `effect` on the forecast, and its `weight` among the query's actors.

        Raises:
            InputError: If the model reads no actors, or as for `predict`.
        """
        inputs = self._read_inputs(events, queries)
        predictor, encoded_queries = create_predictor(self.model, inputs, self._device)
        row_indices = np.arange(len(encoded_queries)) if inputs.row_indices is None else inputs.row_indices
        return explain_queries(predictor, encoded_queries, row_indices)

    def with_timetable(self, timetable: Log) -> Forecaster:
        """Return a copy of the model that looks up another timetable, such as one for later dates.

        Args:
            timetable: A log of planned events from `read_gtfs` or `read_events`, with the model's node ids.

        Returns:
            A model with the same weights and device.

        Raises:
            InputError: If the model was fitted without `timetable=`, or `timetable` does not match its nodes.
        """
        feature_spec = self.model.feature_spec
        if feature_spec.timetable is None:
            raise InputError("with_timetable requires a model that was fitted on a task with timetable=")
        log = align_timetable_ids(timetable, feature_spec.vocabulary)
        replacement = Timetable.from_events(log.events, log.schema.ticks_per_second, feature_spec.vocabulary)
        return Forecaster(evolve(self.model, feature_spec=evolve(feature_spec, timetable=replacement)), self._device)

    def stream(self, history: object = None, *, tick: Unit = "s", lateness: float | timedelta = 0) -> Stream | Any:
        """Create a stream, which updates the model's memory one event or series step at a time.

        Args:
            history: Data to initialize the memory with, in any form that `predict` accepts. If None, it starts empty.
            tick: The time resolution of the stream. That of the training data or `history` applies if it is finer.
            lateness: The maximum time, in seconds and up to 30 days, by which an event may precede the latest one.
                A late event is ingested as known at the latest time. It must be 0 for a series.

        Returns:
            A `SeriesStream` if the model was fitted on a regular series, else a `Stream`.

        Raises:
            InputError: If `tick` or `lateness` is invalid, or `history` does not match the training data.
        """
        return create_stream(self.model, history, tick=tick, lateness=lateness, device=self._device)

    def save(self, path: str | Path) -> None:
        """Write the model atomically as one safetensors file, which `load` reads.

        Args:
            path: The file to create or replace.
        """
        model_file.save_model(Path(path), StoredModel(self.model))

    def _read_inputs(self, events: object, queries: object, **parse_overrides: str | None) -> InferenceInputs:
        feature_spec = self.model.feature_spec
        feature_spec = evolve(feature_spec, schema=feature_spec.schema.override_parse_options(**parse_overrides))
        return create_source(feature_spec, self.model.tables).read_inputs(events, queries)


def fit(
    task: Task,
    arm: str | Arm | None = None,
    *,
    cell: Cell | None = None,
    pool: Pool | None = None,
    head: Head | None = None,
    loss: Loss | None = None,
    distribution: DurationFamily | None = None,
    selection_metric: str | None = None,
    quantiles: Iterable[float] | None = None,
    all_data: bool = False,
    seed: int = 0,
    device: str | None = None,
    callback: Callback | None = None,
    **changes: Unpack[SettingOverrides],
) -> Forecaster:
    """Train one arm on the training split, and select the checkpoint with the lowest validation error.

    Args:
        task: The result of a task function, such as `next_gap` or `from_series`.
        arm: The label of a learned arm, or a custom `Arm`. The default is `actor/true` if the task has that arm,
            else `memory/true`.
        cell: A recurrent cell in plain tinygrad. `cell(inputs, hidden)` returns a function that maps
            `[batch, inputs]` event features and a state to the next state. The default is a GRU.
        pool: A function that maps `[batch, slots, width]` candidate actors and a `[batch, slots]` mask to
            `[batch, width]`, or a class that is constructed from `width`. The default is `nn.SoftmaxPool`.
        head: A decoder in plain tinygrad. `head(inputs, outputs)` returns a function that maps `[batch, inputs]` to
            `[batch, outputs]`. The default is an MLP.
        loss: A function that maps `[batch, outputs]` forecasts and `[batch]` labels to `[batch]` losses. The default
            depends on the target. A custom loss is trained on the labels that are not censored.
        distribution: The family of a duration's distribution, in plain tinygrad, such as `nn.Weibull()`. The default
            is `nn.LogLogisticMixture()`.
        selection_metric: The validation metric that selects the checkpoint: "loss" for the training loss; "mae", "rmse"
            or "censored_mae" for numbers; "log_loss" for classes. The default is "loss" for a duration, a next node or
            a custom loss, and otherwise the task's metric.
        quantiles: The quantile levels to forecast, each between 0 and 1; by default 0.1, 0.5 and 0.9.
        all_data: Whether to then retrain on the labels of all splits, for the training length that validation selected.
        seed: The seed of the initial weights and the batch order.
        device: The device, such as "CPU"; by default tinygrad's `DEV` variable, else the CPU.
        callback: Called as `callback(step, validation_error)` at each checkpoint. Returning True stops the training.
        **changes: Overrides of `task.settings`.
            `widths` and `activation`: the sizes of the head's hidden layers, and "tanh" or "relu".
            `hidden` and `window`: the size of a cell's state, and the number of events that gradients flow through.
            `embedding` and `embedding_spread`: the size of the node embeddings, and their initial scale.
            `steps`, `batch` and `checkpoints`: the number of optimizer steps, rows per step, and validations.
            `learning_rate`, `anneal` and `weight_decay`: Adam's rate, whether it decays to zero, and the weight decay.
            `pretrain`: whether a `memory` arm without embeddings pretrains and freezes its cell.
            `candidates` and `max_age`: the number of actors that a query reads, and their maximum age in seconds.

    Returns:
        The fitted model.

    Raises:
        InputError: If `arm` is not a learned arm of `task`, a setting is invalid or has no effect on the arm, or a
            custom part cannot be traced.
        DeviceError: If `device` is unknown or unusable.

    Warns:
        TinymeshWarning: If no checkpoint beats step 0, or a control arm has no edges.

    Examples:
        >>> import tinymesh
        >>> table = {"time": [60 * index + index % 3 for index in range(200)], "node": ["a", "b"] * 100}
        >>> task = tinymesh.next_gap(tinymesh.read_events(table, time="time", node="node"))
        >>> [step for step, _ in fit(task, steps=20, checkpoints=2).curve]
        [0, 10, 20]
    """
    require_type(task, Task, TASK_REQUIRED_MESSAGE)
    parts = {
        "cell": cell,
        "pool": pool,
        "head": head,
        "loss": loss,
        "distribution": distribution,
        "selection_metric": selection_metric,
        "quantiles": quantiles,
    }
    (arm,) = assign_parts([resolve_arm(task, arm or task.default_arm)], parts).values()
    if arm.learner is not None:
        raise InputError(
            "arm.learner is supported only by `study`: use that, or fit the learner on `model.reads(task)`"
        )
    trainer = Trainer(task, resolve_settings(task.settings, changes, [arm]), select_device(device))
    (seed,) = validate_seeds([seed])
    model, *_ = trainer.fit_arm(arm, seed, callback)
    for message in list_fit_warnings(model, arm):
        warnings.warn(f"{arm.label} {message}", TinymeshWarning, stacklevel=2)
    if all_data:
        step_budget = compute_step_budget(trainer.settings.get_training(arm), len(trainer.get_dataset(arm)))
        trainer = Trainer(task.rebuild_with_boundaries(TRAIN_ONLY_BOUNDARIES), trainer.settings, trainer.device)
        model = trainer.refit_arm(arm, model, step_budget)
    return Forecaster(model, device)


def resolve_arm(task: Task, arm: str | Arm) -> Arm:
    """Return `arm` as an `Arm`, if `task` can train it."""
    if isinstance(arm, Arm):
        return validate_custom_arm(task, arm)
    if arm not in task.learned_arms:
        raise InputError(
            f"{arm!r} is not a learned arm of the task, which has: {', '.join(task.learned_arms) or 'none'}"
        )
    return Arm.from_label(arm)


def load(path: str | Path, *, device: str | None = None, head: Head | None = None) -> Forecaster:
    """Load a model from a safetensors file, without running any code from it.

    Args:
        path: A file that `Forecaster.save`, a stream's `save` or a study wrote. A stream's memory is ignored.
        device: The device for batch inference, such as "CPU"; by default tinygrad's `DEV` variable, else the CPU.
        head: The custom head that the model was trained with. Only a format 1 file with a custom head requires it.

    Returns:
        The model, which gives the same forecasts as when it was saved.

    Raises:
        InputError: If the file is missing, damaged or from a later release, or `head` does not match it.
        DeviceError: If `device` is unknown or unusable.
    """
    return Forecaster(model_file.load_model(Path(path), head).model, device)
