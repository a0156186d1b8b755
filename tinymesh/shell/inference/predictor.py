"""Forecasts of a fitted model for any events and queries, in bulk."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Self

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Int64Array,
    IntArray,
    argsort_stable,
    create_chunk_slices,
    mask_to_indexer,
)
from tinymesh.fold.common.forecast_status import UNKNOWN_ACTOR
from tinymesh.fold.evaluation.conformal import ConformalState
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.index.asof_join import Horizon
from tinymesh.fold.index.columns import Clock, Events, Queries, recode_events, remap_codes
from tinymesh.fold.targets.label_feedback import FeedbackLabels
from tinymesh.shell.inference.batch_conformal import (
    ScaleHistory,
    exclude_last_group,
    find_held_out_labels,
    match_queries,
)
from tinymesh.shell.inference.batch_replay import BatchReplay, MemoryStates, QueryBatch
from tinymesh.shell.inference.executors import ForwardExecutor
from tinymesh.shell.inference.model import HeadOutputs, Model
from tinymesh.shell.inference.reads import Reads, flatten_reads
from tinymesh.shell.runtime.device import Device
from tinymesh.shell.runtime.heap import release_free_memory

QUERY_CHUNK_SIZE = 500_000


def score_batch(states: MemoryStates, batch: QueryBatch) -> HeadOutputs:
    """Run the network of `states` on `batch`."""
    tables = states.build_tables(batch)
    executor = ForwardExecutor(states.replay.device, states.network, states.weights, tables, states.memories)
    return HeadOutputs.from_buffers(executor(), batch.buffers)


@frozen(eq=False)
class Predictor:
    """A `model` with its memory `states` over a log. `prepared` is any queries whose batch is already built."""

    model: Model
    states: MemoryStates
    clock: Clock
    prepared: tuple[Queries, QueryBatch] | None = None

    @classmethod
    def from_events(cls, model: Model, device: Device, events: Events, clock: Clock) -> Self:
        """Replay `events`, whose codes are those of `model`."""
        replay = BatchReplay.from_events(device, model.feature_spec, events)
        return cls(model, MemoryStates.from_model(replay, model), clock)

    @property
    def replay(self) -> BatchReplay:
        """The indexed log."""
        return self.states.replay

    def predict_queries(self, queries: Queries) -> Forecast:
        """Forecast each of `queries` from the events before its cutoff."""
        time_resolution = self.model.feature_spec.time_resolution
        accumulator = ScaleAccumulator(self) if self.model.has_adaptive_intervals else None
        forecast = partial(self._forecast_independently, accumulator)
        return self.replay.index.asof_index.answer_queries(queries, time_resolution, forecast)

    def resolve_nodes(self, queries: Queries) -> Int64Array:
        """Return the node of each of `queries`. For an actor's next step that is its last node, or `NULL_INDEX`."""
        return self.replay.index.asof_index.resolve_nodes(queries)

    def score_queries(self, queries: Queries) -> HeadOutputs:
        """Return the head's outputs for `queries`."""
        chunks = map(partial(score_batch, self.states), self.iterate_batches(queries))
        return concatenate_chunks(HeadOutputs.concatenate_rows, chunks)

    def compute_reads(self, queries: Queries) -> Reads:
        """Return the inputs of the head and the pool for `queries`."""
        chunks = [flatten_reads(self.model, self.states, batch) for batch in self.iterate_batches(queries)]
        return Reads(np.concatenate([chunk.matrix for chunk in chunks]), chunks[0].columns)

    def compute_conformal_state(self, queries: Queries) -> ConformalState | None:
        """Return a stream's conformal state after a log of one episode, or None if intervals do not adapt.

        If each query must supply its plan, only the labels of `queries` count.
        """
        model = self.model
        events = self.replay.events
        if not (model.has_adaptive_intervals and len(events)):
            return None
        queries = queries if model.feature_spec.needs_plan else queries[:0]
        outputs = self.score_queries(queries)
        open_rows = model.label_feedback.find_open_rows(self.replay.index.asof_index)
        open_rows = open_rows[model.is_after_training(events.time[open_rows])]
        scored_indexes, head = self.score_after_events(open_rows, queries, outputs)
        ids, conditions = model.label_feedback.describe_open_rows(events, open_rows[scored_indexes])
        pending = tuple(zip(ids, model.create_pending_rows(head, conditions), strict=True))
        full_horizon = Horizon(np.zeros(1, np.int64), np.array([len(events)]))
        history = ScaleAccumulator(self).extend_history(queries, outputs, len(events))
        (scales,) = history.find_scales(full_horizon).tolist()
        (previous_scales,) = history.find_scales(exclude_last_group(events, full_horizon)).tolist()
        return ConformalState(tuple(scales), pending, tuple(previous_scales))

    def _forecast_independently(self, accumulator: ScaleAccumulator | None, queries: Queries) -> Forecast:
        """Forecast `queries` with no constraints between them."""
        return concatenate_chunks(Forecast.concatenate_rows, self._iterate_forecasts(accumulator, queries))

    def _iterate_forecasts(self, accumulator: ScaleAccumulator | None, queries: Queries) -> Iterator[Forecast]:
        """Yield the forecast of each chunk of `queries`, with the conformal scales of any `accumulator` applied."""
        model = self.model
        chunks = create_chunk_slices(len(queries), QUERY_CHUNK_SIZE) or [slice(0)]
        if accumulator is None:
            outputs = self.score_queries(queries)
            return (model.create_forecast(outputs[rows]) for rows in chunks)
        events = self.replay.events
        horizon = exclude_last_group(events, Horizon.from_queries(events, queries))
        outputs = self.score_queries(queries)
        history = accumulator.extend_history(queries, outputs, int(horizon.end.max(initial=0)))
        return (model.create_forecast(outputs[rows], history.find_scales(horizon[rows])) for rows in chunks)

    def score_after_events(
        self, event_rows: IntArray, queries: Queries, outputs: HeadOutputs
    ) -> tuple[Int64Array, HeadOutputs]:
        """Score the query one tick after each of `event_rows`, reusing the `outputs` of `queries`.

        Return the indexes into `event_rows` that have a forecast, and their outputs. A model that needs a plan can
        only score those among `queries`.
        """
        required = self.model.label_feedback.create_queries(self.replay.events, event_rows, self.clock)
        indexes, head = self._score_with_reuse(required, queries, outputs)
        has_forecast = mask_to_indexer(head.status < UNKNOWN_ACTOR)
        return indexes[has_forecast], head[has_forecast]

    def _score_with_reuse(
        self, required: Queries, queries: Queries, outputs: HeadOutputs
    ) -> tuple[Int64Array, HeadOutputs]:
        """Return the indexes of the `required` queries that can be scored, and their outputs."""
        match_rows = match_queries(queries, required)
        matched = np.flatnonzero(match_rows != NULL_INDEX)
        unmatched = np.flatnonzero(match_rows == NULL_INDEX)
        if self.model.feature_spec.needs_plan or not len(unmatched):
            return matched, outputs[match_rows[matched]]
        combined = HeadOutputs.concatenate_rows([outputs[match_rows[matched]], self.score_queries(required[unmatched])])
        return np.arange(len(required)), combined[argsort_stable(np.append(matched, unmatched))]

    def iterate_batches(self, queries: Queries) -> Iterable[QueryBatch]:
        """Return the batches of consecutive chunks of `queries`, each built when it is needed."""
        if self.prepared is not None and queries is self.prepared[0]:
            return [self.prepared[1]]
        return map(self.replay.build_query_batch, queries.iterate_chunks(QUERY_CHUNK_SIZE))


class ScaleAccumulator:
    """The conformal scales over the log of `predictor`. It scores each label once, when a chunk of queries needs it."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._history = ScaleHistory.create_empty(predictor.model)
        self._end_row = 0

    @cached_property
    def _labels(self) -> FeedbackLabels:
        return find_held_out_labels(self._predictor.model, self._predictor.replay.index.asof_index)

    def extend_history(self, queries: Queries, outputs: HeadOutputs, end_row: int) -> ScaleHistory:
        """Return a history of at least the labels before `end_row`, reusing the `outputs` of `queries`."""
        model = self._predictor.model
        new_labels = slice(*self._labels.label_rows.searchsorted([self._end_row, end_row]))
        origin_rows, label_rows, labels = self._labels.select_rows(new_labels)
        for chunk in create_chunk_slices(len(labels), QUERY_CHUNK_SIZE):
            indexes, head = self._predictor.score_after_events(origin_rows[chunk], queries, outputs)
            scores = model.compute_conformity_scores(head.outputs, head.anchor, labels[chunk][indexes])
            events = self._predictor.replay.events
            self._history = self._history.append_scores(model, events, label_rows[chunk][indexes], scores)
        self._end_row = max(self._end_row, end_row)
        return self._history


def concatenate_chunks[Chunk](concatenate: Callable[[list[Chunk]], Chunk], chunks: Iterable[Chunk]) -> Chunk:
    """Apply `concatenate` to `chunks`, and return the memory that they occupied to the system."""
    first, *others = chunks
    if not others:
        return first
    release_free_memory()
    result = concatenate([first, *others])
    del others
    release_free_memory()
    return result


def recode_inputs(model: Model, events: Events, queries: Queries) -> tuple[Events, Queries]:
    """Return `events` and `queries` with the codes of `model` for the nodes and categories that it knows."""
    events, node_codes = recode_events(events, model.feature_spec.vocabulary)
    return events, evolve(queries, node=remap_codes(node_codes, queries.node))
