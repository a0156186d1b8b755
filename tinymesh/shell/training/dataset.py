"""The training and validation samples of one feature spec on a device, which arms and seeds share."""

from typing import Self

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import Float32Array, Int64Array, mask_to_indexer, subsample_evenly
from tinymesh.fold.distributions.distribution import LossName, TrainingLabels
from tinymesh.fold.distributions.link_function import LossInputs
from tinymesh.fold.evaluation.splits import TRAIN, VALIDATION
from tinymesh.fold.features.context_reader import TrainingSamples
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.replay_index import QueryReads
from tinymesh.fold.features.training_split import TrainingSplit
from tinymesh.fold.index.columns import Events, Queries
from tinymesh.fold.targets.label_builder import attach_labels
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.fold.task import Task
from tinymesh.shell.inference.batch_replay import BatchReplay, QueryBatch, ScanSource
from tinymesh.shell.inference.model import TrainingSummary
from tinymesh.shell.runtime.device import Device
from tinymesh.shell.runtime.heap import release_free_memory

MAX_VALIDATION_ROWS = 250_000
"""Checkpoints are scored on at most this many validation queries."""


@frozen
class ScanLayout:
    """The memories that a model scans, and whether their cells receive embeddings."""

    memory_names: tuple[str, ...]
    has_embeddings: bool


@frozen(eq=False, kw_only=True)
class TrainingDataset:
    """The batches of a `task` for one `spec`.

    Attributes:
        replay: The log with its scan tables. Training reads no index, so its index is only computed if it is used.
        labels: The labels of `train`. The first `scored_count` are the task's; the others are sampled or synthetic.
        trainable_rows: The rows of `train` from which batches are drawn.
        validation_rows: The task's rows that `validation` holds.
    """

    task: Task
    spec: FeatureSpec
    replay: BatchReplay
    train: QueryBatch
    labels: TrainingLabels
    scored_count: int
    trainable_rows: Int64Array
    validation: QueryBatch
    validation_rows: Int64Array
    summary: TrainingSummary

    @classmethod
    def from_split(cls, device: Device, split: TrainingSplit, spec: FeatureSpec, layout: ScanLayout) -> Self:
        """Build the batches and scan tables. Each stage is freed before the next one allocates its output."""
        task = split.task
        is_usable = spec.distribution.mark_usable_labels(task.target)
        rows = subsample_evenly(
            np.flatnonzero(is_usable & (task.split == TRAIN)), task.label_definition.max_training_rows
        )
        validation_rows = subsample_evenly(np.flatnonzero(is_usable & (task.split == VALIDATION)), MAX_VALIDATION_ROWS)
        samples = spec.context_reader.augment_samples(spec, split, collect_samples(split, rows))
        labeled = samples.labeled
        if not (is_usable := spec.distribution.mark_usable_labels(labeled.labels)).all():
            labeled = labeled[np.flatnonzero(is_usable)]
        logs = (select_visible_events(task), *samples.logs)
        validation, reads, source = read_samples(device, spec, logs, labeled.queries, task.queries[validation_rows])
        release_free_memory()
        train = QueryBatch.from_reads(device, spec, reads)
        trainable_rows = spec.context_reader.select_trainable_rows(spec, reads)
        del reads
        release_free_memory()
        tables = {name: source.build_table(name, has_embeddings=layout.has_embeddings) for name in layout.memory_names}
        del source
        release_free_memory()
        return cls(
            task=task,
            spec=spec,
            replay=evolve(BatchReplay.from_events(device, spec, *logs), scan_tables=frozendict(tables)),
            train=train,
            labels=collect_labels(spec, labeled, train),
            scored_count=len(rows),
            trainable_rows=trainable_rows,
            validation=validation,
            validation_rows=validation_rows,
            summary=summarize_training(task),
        )

    def __len__(self) -> int:
        return len(self.labels.labels)

    def compute_nonconstant_mask(self) -> Float32Array:
        """Return one for each query column that varies over the training samples, and zero for the others."""
        context = self.train.buffers.context
        mask: Float32Array = (context.min(0) != context.max(0)).astype(np.float32)
        return mask

    def create_loss_inputs(self, loss: LossName | None) -> LossInputs:
        """Return the inputs of the built-in `loss` for the training samples, or of a custom loss if it is None."""
        return self.spec.distribution.create_loss_inputs(loss, self.spec.link_function, self.labels)


def collect_labels(spec: FeatureSpec, labeled: LabeledQueries, batch: QueryBatch) -> TrainingLabels:
    """Return the labels of `labeled` with the anchor of its `batch`."""
    censoring = labeled.get_censoring()
    return TrainingLabels(labeled.labels, batch.buffers.anchor, spec.time_scale, censoring.duration, censoring.limit)


def collect_samples(split: TrainingSplit, rows: Int64Array) -> TrainingSamples:
    """Return the task's training queries in `rows`, followed by any that its label definition samples."""
    task = split.task
    definition = task.label_definition
    labeled = task.get_labeled(rows)
    if (sampled_queries := definition.sample_training_queries(split.timeline, len(rows))) is not None:
        labeled = labeled.append_rows(attach_labels(definition, split.timeline, sampled_queries))
    return TrainingSamples(labeled)


def select_visible_events(task: Task) -> Events:
    """Return the events of `task` that a training or validation query can read."""
    last_cutoff = task.queries.cutoff[task.split <= VALIDATION].max()
    return task.events[mask_to_indexer(task.is_training_event | (task.events.time < last_cutoff))]


def read_samples(
    device: Device, spec: FeatureSpec, logs: tuple[Events, ...], train: Queries, validation: Queries
) -> tuple[QueryBatch, QueryReads, ScanSource]:
    """Index `logs`, and return the batch of `validation`, the reads of `train`, and the source of the scan tables."""
    replay = BatchReplay.from_events(device, spec, *logs)
    return replay.build_query_batch(validation), replay.index.read_queries(train), ScanSource.from_index(replay.index)


def summarize_training(task: Task) -> TrainingSummary:
    """Return the number and the time range of the training labels of `task`."""
    is_train = task.split == TRAIN
    ticks_per_second = task.schema.ticks_per_second
    return TrainingSummary(
        targets=int(is_train.sum()),
        first=int(task.queries.cutoff[is_train].min()) / ticks_per_second,
        last=int(task.label_time[is_train].max()) / ticks_per_second,
        validated_until=int(task.label_time[task.split <= VALIDATION].max()) / ticks_per_second,
    )
