"""Pretraining a node cell through a linear readout, after which it is frozen, as in the published `memory` arms."""

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Int64Array,
    argsort_stable,
    concatenate_ranges,
    get_run_bounds,
    mark_run_starts,
)
from tinymesh.fold.config.settings import Training
from tinymesh.shell.inference.model import Model
from tinymesh.shell.nn.context_blocks import ContextBlock
from tinymesh.shell.nn.decoder import NONCONSTANT_MASK
from tinymesh.shell.nn.shapes import DecoderSizes
from tinymesh.shell.training.dataset import TrainingDataset
from tinymesh.shell.training.loop import Schedule
from tinymesh.shell.training.model_spec import ModelSpec, trace_model
from tinymesh.shell.training.optimization import Optimization, initialize_model

MAX_SEQUENCES = 1024
SEQUENCES_PER_BATCH = 256
MAX_WINDOWS_PER_SEQUENCE = 128
REFRESH_INTERVAL = 16


def create_readout_spec(dataset: TrainingDataset, spec: ModelSpec) -> ModelSpec:
    """Return the model that pretrains the cell of `spec`. It does not depend on the head or the loss of `spec`."""
    distribution = dataset.spec.distribution
    loss = distribution.get_loss_name(())
    # An output layer that reads query columns needs them as an input. `pretrain_cell` masks them from the head.
    column_count = spec.sizes.context if spec.output_layer.trailing_column_count else 0
    levels = distribution.get_output_levels(())
    return evolve(
        spec,
        sizes=DecoderSizes(context=column_count, hidden=spec.sizes.hidden, levels=levels, classes=spec.sizes.classes),
        loss=loss,
        exponential=dataset.create_loss_inputs(loss).exponential,
        widths=(),
        frozen=False,
        head=None,
        context_block=ContextBlock,
    )


def pretrain_cell(dataset: TrainingDataset, readout_spec: ModelSpec, training: Training, seed: int) -> Model:
    """Train `readout_spec` for one epoch. Return the trained or the initial model, whichever validates better."""
    traced = trace_model(readout_spec, seed)
    positions = dataset.train.buffers.get_state_positions(0)
    sequence_ids = positions - dataset.train.buffers.get_state_depths(0)
    batches = create_sequential_batches(positions, sequence_ids, training.window)
    schedule = Schedule(
        evolve(training, checkpoints=1, anneal=False), len(batches), lambda steps: batches[steps], REFRESH_INTERVAL
    )
    model = initialize_model(dataset, traced, "read-out", seed)
    model = evolve(model, weights={**model.weights, NONCONSTANT_MASK: 0 * model.weights[NONCONSTANT_MASK]})
    metric = dataset.spec.distribution.get_selection_metric(dataset.task.selection_criteria.criteria[0])
    loss_inputs = dataset.create_loss_inputs(readout_spec.loss_name)
    return Optimization(dataset, model, traced, metric).run_schedule(loss_inputs, schedule)


def create_sequential_batches(positions: Int64Array, sequence_ids: Int64Array, bptt_length: int) -> Int64Array:
    """Return batches that advance through a fixed subset of the sequences, `bptt_length` samples of each per step.

    `positions` and `sequence_ids` give each sample's node state. A batch is padded with `NULL_INDEX`.
    """
    samples = np.flatnonzero(positions != NULL_INDEX)
    samples = samples[argsort_stable(positions[samples])]
    starts, lengths = get_run_bounds(mark_run_starts(sequence_ids[samples]))
    selected = np.random.default_rng(0).permutation(len(starts))[:MAX_SEQUENCES]
    batch_size = SEQUENCES_PER_BATCH * bptt_length
    batches = [np.zeros((0, batch_size), np.int64)]
    for first in range(0, len(selected), SEQUENCES_PER_BATCH):
        group = selected[first : first + SEQUENCES_PER_BATCH]
        counts = np.minimum(lengths[group], MAX_WINDOWS_PER_SEQUENCE * bptt_length)
        step, offset = np.divmod(concatenate_ranges(np.zeros_like(counts), counts), bptt_length)
        columns = np.repeat(np.arange(len(group)), counts) * bptt_length + offset
        group_batches = np.full((int(step.max()) + 1, batch_size), NULL_INDEX)
        group_batches[step, columns] = samples[concatenate_ranges(starts[group], counts)]
        batches.append(group_batches)
    return np.concatenate(batches)
