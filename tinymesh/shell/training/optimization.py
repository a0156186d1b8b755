"""Initializing a model for a dataset, and optimizing its weights on a device."""

import numpy as np
from attrs import evolve

from tinymesh.fold.distributions.link_function import LossInputs
from tinymesh.fold.evaluation.conformal import choose_learning_rate
from tinymesh.shell.compiler.parameter_layout import EMBEDDING
from tinymesh.shell.inference.batch_replay import MemoryStates, run_scan
from tinymesh.shell.inference.executors import TrainStep
from tinymesh.shell.inference.model import Model
from tinymesh.shell.nn.decoder import NONCONSTANT_MASK
from tinymesh.shell.runtime.device import DeviceArray, allocate_aligned
from tinymesh.shell.training.checkpoint_scoring import SCORER_FACTORIES, ValidationInputs
from tinymesh.shell.training.dataset import TrainingDataset
from tinymesh.shell.training.loop import Callback, Schedule, run_training_loop
from tinymesh.shell.training.model_spec import TracedModel

WEIGHT_STREAM = 0
BATCH_STREAM = 1
MESSAGE_STREAM = 3
"""With the seed, each of these numbers selects an independent random stream. Dropout uses stream 2."""


def initialize_model(
    dataset: TrainingDataset,
    traced: TracedModel,
    arm_label: str,
    seed: int,
    quantile_levels: tuple[float, ...] = (),
    embedding_std: float = 0.0,
) -> Model:
    """Return an untrained model of `traced` for `dataset`, with weights drawn from `seed`."""
    rng = np.random.default_rng([seed, WEIGHT_STREAM])
    weights = traced.initialize_weights(dataset.spec.embedding_count, embedding_std, rng)
    if traced.spec.sizes.context:
        weights[NONCONSTANT_MASK] = dataset.compute_nonconstant_mask()
    trainable_count = sum(array.size for name, array in weights.items() if name in traced.trainable_names)
    return Model(
        arm=arm_label,
        seed=seed,
        title=dataset.task.title,
        simulated=dataset.task.simulated,
        feature_spec=dataset.spec,
        network=traced.network,
        weights=weights,
        quantile_levels=quantile_levels,
        marginal_quantiles=np.nanquantile(dataset.labels.labels[: dataset.scored_count], quantile_levels),
        adaptation_rate=choose_learning_rate(dataset.task.estimate_pending_count()),
        training_summary=dataset.summary,
        parameter_count=trainable_count - traced.network.embedding_size,
        tables=dataset.task.tables,
        longest_duration=np.inf if traced.survival_graph is None else dataset.labels.longest_duration,
        survival_graph=traced.survival_graph,
    )


class Optimization:
    """The device state of one fit of `model`, whose graphs are `traced`, to `dataset`. `metric` selects checkpoints."""

    def __init__(self, dataset: TrainingDataset, model: Model, traced: TracedModel, metric: str) -> None:
        self._dataset = dataset
        self._model = model
        self._traced = traced
        network = traced.network
        replay = dataset.replay
        self._weights = DeviceArray(replay.device, network.flatten_weights(model.weights))
        self._scans = {name: replay.create_scan(name, cell) for name, cell in network.memories}
        self._rescan_memories()
        memories = {name: (scan.states, scan.inputs) for name, scan in self._scans.items()}
        self._states = MemoryStates(replay, network, self._weights, memories)
        self._train_tables = self._states.build_tables(dataset.train)
        self._validation_tables = self._states.build_tables(dataset.validation)
        inputs = ValidationInputs(dataset, model, traced, self._states, self._validation_tables)
        self._score_validation = SCORER_FACTORIES[metric](inputs, metric)

    def run_schedule(self, loss_inputs: LossInputs, schedule: Schedule, callback: Callback | None = None) -> Model:
        """Train the model, and return it with its best checkpoint's weights; with no validation, its last one's."""
        model = self._model
        traced = self._traced
        network = traced.network
        if traced.backward.steps and self._train_tables.messages.host.size:
            self._dataset.train.sample_messages(np.random.default_rng([model.seed, MESSAGE_STREAM]))
        trainable_mask = network.flatten_weights(
            {name: np.full_like(array, name in traced.trainable_names) for name, array in model.weights.items()}
        )
        loss_table = allocate_aligned(loss_inputs.table.shape, np.float32)
        loss_table[:] = loss_inputs.table
        del loss_inputs
        train_step = TrainStep(
            network,
            traced.backward,
            self._weights,
            trainable_mask,
            self._train_tables,
            loss_table,
            self._states.memories,
            self._refresh_training_states,
            schedule.refresh_interval,
            model.seed,
        )
        with np.errstate(all="ignore"):
            best, curve = run_training_loop(train_step, schedule, lambda: self._compute_error(train_step), callback)
        weights = network.unflatten_weights(best.weights, len(model.weights.get(EMBEDDING, [0])))
        return evolve(model, weights=weights, best_step=best.step, curve=curve)

    def _rescan_memories(self) -> None:
        """Recompute every memory's states with the current weights."""
        for name, scan in self._scans.items():
            run_scan(scan, self._traced.network, name, self._weights)

    def _refresh_training_states(self) -> None:
        """Recompute the states and messages that training reads, if the cells are being trained."""
        if self._traced.backward.steps:
            self._rescan_memories()
            self._states.gather_message_states(self._dataset.train, self._train_tables)

    def _compute_error(self, train_step: TrainStep) -> float:
        """Return the validation error. With no validation rows, it falls with each finite step of `train_step`."""
        dataset = self._dataset
        if not len(dataset.validation_rows):
            return -train_step.step_count if np.isfinite(self._weights.copy_to_host()).all() else np.nan
        if self._traced.backward.steps:
            self._rescan_memories()
            self._states.gather_message_states(dataset.validation, self._validation_tables)
        return self._score_validation()
