"""The one training loop, which keeps the checkpoint with the lowest validation error."""

import itertools
from collections.abc import Callable

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import Float32Array, FloatArray, Int64Array
from tinymesh.fold.config.presets import STEP_RANGE
from tinymesh.fold.config.settings import Training
from tinymesh.shell.inference.executors import TrainStep
from tinymesh.shell.inference.model import LearningCurve

DEFAULT_EPOCHS = 6
WARMUP_STEPS = 50
SAMPLE_CHUNK_SIZE = 2**20

type BatchSampler = Callable[[range], Int64Array]
"""Returns the sample indexes of consecutive steps, `[steps, batch]`."""
type Callback = Callable[[int, float], object]
"""Receives each checkpoint's step and validation error. It stops training by returning True, or by raising."""


@frozen(eq=False)
class Checkpoint:
    """The flat `weights` at one `step`, with their validation `error`."""

    step: int
    error: float
    weights: Float32Array


@frozen(eq=False)
class Schedule:
    """`step_count` steps of `training` on batches from `sampler`. States are rescanned every `refresh_interval`."""

    training: Training
    step_count: int
    sampler: BatchSampler
    refresh_interval: int

    def compute_learning_rates(self, steps: range) -> FloatArray:
        """Return the learning rate of each of `steps`: constant, or a linear warmup and then a linear decay."""
        step = np.array(steps)
        if not self.training.anneal:
            return np.full(len(step), self.training.learning_rate)
        factor: FloatArray = np.minimum((step + 1) / WARMUP_STEPS, 1 - step / self.step_count)
        return self.training.learning_rate * factor


def compute_step_budget(training: Training, sample_count: int) -> int:
    """Return `training.steps`, or by default `DEFAULT_EPOCHS` passes over `sample_count`, within `STEP_RANGE`."""
    if training.steps is not None:
        return training.steps
    return int(np.clip(DEFAULT_EPOCHS * sample_count // training.batch, *STEP_RANGE))


def create_uniform_sampler(rows: Int64Array, batch_size: int, rng: np.random.Generator) -> BatchSampler:
    """Return a sampler that draws batches from `rows` with replacement."""
    return lambda steps: rows[rng.integers(len(rows), size=(len(steps), batch_size))]


def run_training_loop(
    train_step: TrainStep, schedule: Schedule, compute_error: Callable[[], float], callback: Callback | None = None
) -> tuple[Checkpoint, LearningCurve]:
    """Follow `schedule`, and return the earliest checkpoint with the lowest error, step 0 included, and the curve."""
    training = schedule.training
    steps_per_chunk = max(SAMPLE_CHUNK_SIZE // training.batch, 1)
    checkpoint_steps = {
        schedule.step_count * index // training.checkpoints for index in range(training.checkpoints + 1)
    }
    best: Checkpoint | None = None
    curve = []
    for start, stop in itertools.pairwise([0, *sorted(checkpoint_steps)]):
        for first_step in range(start, stop, steps_per_chunk):
            steps = range(first_step, min(first_step + steps_per_chunk, stop))
            train_step.run_steps(schedule.sampler(steps), schedule.compute_learning_rates(steps), training.weight_decay)
        error = compute_error()
        curve.append((stop, error))
        if best is None or error < best.error:
            best = Checkpoint(stop, error, train_step.weights.copy_to_host().copy())
        if callback is not None and callback(stop, error):
            break
    assert best is not None
    return best, tuple(curve)
