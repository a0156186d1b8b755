"""Training a task's learned arms, with the work that seeds and arms have in common done once."""

from collections.abc import Hashable

import numpy as np
from attrs import evolve
from toolz import keyfilter

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.json_types import Json
from tinymesh.fold.config.arms import MEMORYLESS, Arm
from tinymesh.fold.config.settings import Settings, Training
from tinymesh.fold.distributions.distribution import Distribution
from tinymesh.fold.evaluation import conformal
from tinymesh.fold.evaluation.metrics import DEFAULT_QUANTILE_LEVELS
from tinymesh.fold.evaluation.splits import VALIDATION
from tinymesh.fold.features.context_reader import ContextReader
from tinymesh.fold.features.fitting import FeatureFitter, count_prior_columns
from tinymesh.fold.features.training_split import TrainingSplit
from tinymesh.fold.readers import get_reader_type
from tinymesh.fold.task import Task
from tinymesh.shell.inference.batch_replay import MemoryStates
from tinymesh.shell.inference.model import HeadOutputs, Model
from tinymesh.shell.inference.predictor import Predictor, score_batch
from tinymesh.shell.inference.reads import flatten_reads
from tinymesh.shell.nn.context_blocks import CONTEXT_BLOCKS
from tinymesh.shell.nn.decoder import OUTPUT_LAYERS
from tinymesh.shell.nn.shapes import DecoderSizes
from tinymesh.shell.runtime.device import Device
from tinymesh.shell.training.checkpoint_scoring import resolve_selection_metric
from tinymesh.shell.training.dataset import ScanLayout, TrainingDataset
from tinymesh.shell.training.loop import Callback, Schedule, compute_step_budget, create_uniform_sampler
from tinymesh.shell.training.model_spec import ModelSpec, TracedModel, trace_model
from tinymesh.shell.training.optimization import BATCH_STREAM, Optimization, initialize_model
from tinymesh.shell.training.pretraining import create_readout_spec, pretrain_cell
from tinymesh.shell.training.runs import (
    EstimatorForecaster,
    HeadForecaster,
    SplitForecaster,
    TrainingRun,
    list_fit_warnings,
)


class Trainer:
    """Trains the arms of `task`. It caches only the last dataset, so arms that share one should run consecutively."""

    def __init__(self, task: Task, settings: Settings, device: Device) -> None:
        self.task = task
        self.settings = settings
        self.device = device
        self._fitter = FeatureFitter(TrainingSplit(task))
        self._readers: dict[Hashable, ContextReader] = {}
        self._datasets: dict[Hashable, TrainingDataset] = {}
        self._pretrained_models: dict[Hashable, Model] = {}

    def run_arm(self, arm: Arm, seed: int, callback: Callback | None = None) -> TrainingRun:
        """Train `arm` with `seed`, and forecast the validation split."""
        model, traced, metadata = self.fit_arm(arm, seed, callback)
        dataset = self.get_dataset(arm)
        states = MemoryStates.from_model(dataset.replay, model)
        forecaster: SplitForecaster
        if arm.learner is None:
            forecaster = HeadForecaster(None if model.survival_graph is None else traced.loss_graph)
            warnings = list_fit_warnings(model, arm)
        else:
            forecaster = EstimatorForecaster(arm.learner(seed))
            reads = flatten_reads(model, states, dataset.train).matrix[: dataset.scored_count]
            labels = dataset.labels.labels[: dataset.scored_count]
            self.task.label_type.fit_estimator(forecaster.estimator, reads, labels)
            warnings = []
        rows = self.task.get_split_rows(VALIDATION)
        labeled = self.task.get_labeled(rows)
        prepared = (labeled.queries, dataset.validation) if len(rows) == len(dataset.validation_rows) else None
        forecast = forecaster.forecast_queries(Predictor(model, states, self.task.clock, prepared), labeled)
        metadata |= {"step": model.best_step, "parameters": model.parameter_count, "work": count_work(dataset, model)}
        return TrainingRun(model, forecast, metadata, warnings, forecaster)

    def refit_arm(self, arm: Arm, trial: Model, trial_budget: int) -> Model:
        """Train `arm` without validation, for the fraction of `trial_budget` at which the model `trial` did best."""
        model, *_ = self.fit_arm(arm, trial.seed, budget_fraction=(trial.best_step or 0) / (trial_budget or 1))
        return evolve(model, best_step=trial.best_step, curve=trial.curve)

    def fit_arm(
        self, arm: Arm, seed: int, callback: Callback | None = None, budget_fraction: float = 1.0
    ) -> tuple[Model, TracedModel, dict[str, Json]]:
        """Train `arm` with `seed` for `budget_fraction` of its steps. Return its model, graphs and metadata."""
        training = self.settings.get_training(arm)
        distribution = self._choose_distribution(arm)
        metric = resolve_selection_metric(self.task, arm, distribution)
        default_levels = DEFAULT_QUANTILE_LEVELS if arm.family.has_default_intervals and arm.loss is None else ()
        levels = distribution.resolve_levels(arm.quantiles, default_levels)
        dataset = self.get_dataset(arm)
        spec = create_model_spec(arm, dataset, training, levels)
        traced = trace_model(spec, seed)
        model = initialize_model(dataset, traced, arm.label, seed, levels, training.embedding_spread)
        metadata: dict[str, Json] = {}
        if spec.frozen:
            pretrained = self._get_pretrained_model(dataset, spec, training, seed)
            cell_weights = keyfilter(lambda name: name.startswith("node."), pretrained.weights)
            model = evolve(model, weights={**model.weights, **cell_weights})
            metadata["encoder_curve"] = pretrained.curve
        schedule = Schedule(
            training,
            round(budget_fraction * compute_step_budget(training, len(dataset))),
            create_uniform_sampler(dataset.trainable_rows, training.batch, np.random.default_rng([seed, BATCH_STREAM])),
            refresh_interval=max(len(dataset) // (2 * training.batch), 1),
        )
        model = Optimization(dataset, model, traced, metric).run_schedule(
            dataset.create_loss_inputs(spec.loss_name), schedule, callback
        )
        return calibrate_model(dataset, model), traced, metadata

    def get_dataset(self, arm: Arm) -> TrainingDataset:
        """Return the dataset of `arm`, which replaces the cached one if they differ."""
        settings = self.settings.resolve_for_arm(arm)
        training = self.settings.get_training(arm)
        reader_key = (arm.like, settings.candidates, settings.max_age)
        if reader_key not in self._readers:
            reader_type = get_reader_type(arm.family, self.task.label_definition.subject)
            self._readers[reader_key] = reader_type.fit_split(self._fitter.split, arm.family, settings)
        reader = self._readers[reader_key]
        has_embeddings = training.embedding > 0 and not is_pretrained(arm, training)
        layout = ScanLayout(reader.memory_names if training.hidden else (), has_embeddings)
        relation_name = "true" if arm.relation == MEMORYLESS else arm.relation
        distribution = self._choose_distribution(arm)
        if (key := (reader_key, relation_name, layout, distribution)) not in self._datasets:
            self._datasets.clear()
            spec = self._fitter.fit_spec(
                reader.create_control(relation_name, self.task.permutation_groups), distribution
            )
            self._datasets[key] = TrainingDataset.from_split(self.device, self._fitter.split, spec, layout)
        return self._datasets[key]

    def _choose_distribution(self, arm: Arm) -> Distribution:
        """Return the task's distribution. A custom loss or learner cannot use censored labels, so it gets theirs."""
        return self.task.label_definition.distribution if arm.loss or arm.learner else self.task.distribution

    def _get_pretrained_model(self, dataset: TrainingDataset, spec: ModelSpec, training: Training, seed: int) -> Model:
        """Return the readout that pretrains the cell of `spec`. It reads no relation, so a family's arms share it."""
        readout_spec = create_readout_spec(dataset, spec)
        if (key := (readout_spec, training, seed)) not in self._pretrained_models:
            self._pretrained_models[key] = pretrain_cell(dataset, readout_spec, training, seed)
        return self._pretrained_models[key]


def is_pretrained(arm: Arm, training: Training) -> bool:
    """Return whether the cell of `arm` is pretrained and frozen. By default it is, unless there are embeddings."""
    if "pretrain" in arm.family.unused_settings or not training.hidden:
        return False
    return not training.embedding if training.pretrain is None else training.pretrain


def create_model_spec(arm: Arm, dataset: TrainingDataset, training: Training, levels: tuple[float, ...]) -> ModelSpec:
    """Return the model of `arm` for `dataset`, with the sizes of `training` and quantiles at `levels`."""
    features = dataset.spec
    reader = features.context_reader
    distribution = features.distribution
    context_block = CONTEXT_BLOCKS[reader.name]
    if arm.cell is not None and not training.hidden:
        raise InputError(f"{arm.label} has a cell and hidden=0, so the cell would have no effect")
    if arm.pool is not None and "pool" not in context_block.parts:
        raise InputError(f"{arm.label} has a pool, which would have no effect, as each query names its actor")
    memories = reader.memory_names if training.hidden and arm.relation != MEMORYLESS else ()
    sizes = DecoderSizes(
        context=len(features.column_names["queries"]),
        embedding=training.embedding,
        hidden=training.hidden if memories else 0,
        slots=reader.candidate_count,
        candidate_input_size=len(features.column_names["candidates"]),
        levels=distribution.get_output_levels(levels),
        classes=len(distribution.label_type.classes),
        priors=count_prior_columns(features),
    )
    loss_name = distribution.get_loss_name(levels)
    loss_inputs = dataset.create_loss_inputs(None if arm.loss else loss_name)
    return ModelSpec(
        sizes=sizes,
        loss=arm.loss or loss_name,
        exponential=loss_inputs.exponential,
        loss_width=loss_inputs.table.shape[1],
        widths=training.widths,
        activation=training.activation,
        memories=memories,
        event_inputs=len(features.column_names["events"]),
        window=training.window,
        timed=bool(memories) and context_block.encodes_time,
        frozen=is_pretrained(arm, training),
        cell=arm.cell,
        pool=arm.pool,
        head=arm.head,
        family=arm.distribution,
        context_block=context_block,
        output_layer=OUTPUT_LAYERS[distribution.name],
    )


def calibrate_model(dataset: TrainingDataset, model: Model) -> Model:
    """Fit the parts of the intervals of `model` that training left unfitted, on the training samples of `dataset`."""

    def score_training_samples() -> HeadOutputs:
        return score_batch(MemoryStates.from_model(dataset.replay, model), dataset.train)

    labels = dataset.labels.labels
    if model.quantile_levels:
        dispersion = dataset.spec.distribution.fit_dispersion(
            lambda: model.create_forecast(score_training_samples()).prediction, labels, dataset.train.buffers.ahead
        )
        model = evolve(model, dispersion=dispersion)
    if model.best_step == 0 and len(model.output_levels) > 1:
        rows = dataset.trainable_rows[~np.isnan(labels[dataset.trainable_rows])]
        head = score_training_samples()[rows]
        scores = model.compute_conformity_scores(head.outputs, head.anchor, labels[rows])
        model = evolve(model, calibration=conformal.fit_conformal_scales(scores, model.output_levels))
    return model


def count_work(dataset: TrainingDataset, model: Model) -> dict[str, Json]:
    """Return how many edges and messages `model` reads on validation, and the size of its node memory."""
    node_cell = model.network.cells.get("node")
    return {
        "edges": dataset.spec.context_reader.edge_count,
        "edge_incidences": dataset.validation.incidence_count,
        "messages_available": dataset.validation.message_count,
        "node_state_values": len(dataset.spec.vocabulary.nodes) * (1 if node_cell is None else node_cell.state_size),
    }
