"""The history of named actors: their last observations, and the latest transition values under each key.

`ActorHistory` computes it for a whole log, and `record_transitions` incrementally for a stream.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from attrs import frozen
from rpds import HashTrieMap

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Float32Array,
    FloatArray,
    Int64Array,
    Mapper,
    append_sentinel_row,
    create_chunk_slices,
    map_serially,
)
from tinymesh.fold.index.asof_join import Horizon, Sequences
from tinymesh.fold.index.columns import ColumnarRecord, Events, LastObservation, Queries

type TransitionHistory = HashTrieMap[int, tuple[float, ...]]
"""The latest transition values of each key, newest first."""

type SummaryLookup = Callable[[Int64Array, Int64Array], FloatArray]
"""A function from keys and query indices to the summary of each key's history before that query's cutoff."""

WINDOW_ELEMENT_CHUNK_SIZE = 2**18
QUERY_CHUNK_SIZE = 8192


@frozen(eq=False)
class ActorFeatures(ColumnarRecord):
    """The features of each query's actor. `summaries` is `[queries, columns]`; `anchor` is NaN with no forecast."""

    age: FloatArray
    event_count: Int64Array
    elapsed: FloatArray
    status: Int64Array
    summaries: FloatArray
    anchor: FloatArray


class TransitionModel(Protocol):
    """Defines the key and value that a transition records, and the features that are derived from them."""

    @property
    def history_length(self) -> int:
        """The number of values that are retained for each key."""

    def encode_transitions(
        self, origin: Int64Array, node: Int64Array, seconds: FloatArray, /
    ) -> tuple[Int64Array, FloatArray]:
        """Return the key, or `NULL_INDEX`, and the value of each transition from `origin` to `node`."""

    def summarize_history(self, windows: FloatArray, /) -> FloatArray:
        """Reduce `windows`, `[keys, history_length]` with the newest first and NaN padding, to `[keys, columns]`."""

    def compute_actor_features(
        self, queries: Queries, observations: LastObservation, lookup: SummaryLookup, ticks_per_second: int, /
    ) -> ActorFeatures:
        """Return the features of `queries`, reading summaries through `lookup`."""


@frozen(eq=False)
class ActorHistory:
    """The actor history of a log. An actor's sequence in `runs` ends after `max_age` ticks without an event."""

    model: TransitionModel
    events: Events
    runs: Sequences
    max_age: int
    ticks_per_second: int
    mapper: Mapper = map_serially

    def find_last_observations(self, queries: Queries, horizon: Horizon) -> LastObservation:
        """Return the last observation of each query's actor within `horizon`."""
        node, category, ingestion_time, event_time = self._padded_columns
        position = self.runs.find_latest(queries.actor, horizon)
        is_recent = queries.cutoff - ingestion_time[self.runs.rows[position]] <= self.max_age
        position = np.where(is_recent & (queries.actor != NULL_INDEX), position, NULL_INDEX)
        row = self.runs.rows[position]
        event_count = self._run_depths[position]
        ticks_per_second = np.where(row == NULL_INDEX, np.nan, self.ticks_per_second)
        run_start_time = event_time[self.runs.rows[position - event_count + 1]]
        return LastObservation(
            node=node[row],
            category=category[row],
            age=(queries.cutoff - event_time[row]) / ticks_per_second,
            event_count=event_count,
            elapsed=(event_time[row] - run_start_time) / ticks_per_second,
        )

    def compute_actor_features(
        self, queries: Queries, horizon: Horizon, observations: LastObservation
    ) -> ActorFeatures:
        """Return the features of `queries`, from the transitions within `horizon`."""
        sequences, _ = self._transitions
        summaries = self._summaries

        def compute_chunk(rows: slice) -> ActorFeatures:
            def lookup_summaries(keys: Int64Array, query_index: Int64Array) -> FloatArray:
                position = sequences.find_latest(np.maximum(keys, 0), horizon[rows][query_index])
                return summaries.take(np.where(keys == NULL_INDEX, NULL_INDEX, position), 0).astype(np.float64)

            return self.model.compute_actor_features(
                queries[rows], observations[rows], lookup_summaries, self.ticks_per_second
            )

        chunks = create_chunk_slices(len(queries), QUERY_CHUNK_SIZE) or [slice(0)]
        return ActorFeatures.concatenate_rows(list(self.mapper(compute_chunk, chunks)))

    def get_transition_history(self) -> TransitionHistory:
        """Return the history after all events, which must belong to one episode."""
        sequences, _ = self._transitions
        positions = sequences.get_last_positions()
        keys = (sequences.keys[positions] >> sequences.shift).tolist()
        windows = self._gather_windows(positions, sequences.compute_depths())
        return HashTrieMap(
            {key: tuple(window[~np.isnan(window)].tolist()) for key, window in zip(keys, windows, strict=True)}
        )

    @cached_property
    def _padded_columns(self) -> list[Int64Array]:
        columns = self.events.node, self.events.category, self.events.time, self.events.event_time
        return [append_sentinel_row(column, NULL_INDEX) for column in columns]

    @cached_property
    def _run_depths(self) -> Int64Array:
        return self.runs.compute_depths()

    @cached_property
    def _transitions(self) -> tuple[Sequences, FloatArray]:
        """The transitions grouped by key, and the value at each position."""
        events = self.events
        previous_rows = self.runs.get_previous_rows(len(events))
        seconds = (events.event_time - events.event_time[previous_rows]) / self.ticks_per_second
        keys, values = self.model.encode_transitions(events.node[previous_rows], events.node, seconds)
        sequences = Sequences.from_events(events, keys, (previous_rows != NULL_INDEX) & (keys != NULL_INDEX))
        return sequences, append_sentinel_row(values, np.nan)[sequences.rows]

    @cached_property
    def _summaries(self) -> Float32Array:
        """The summary after each transition, followed by the summary of an empty history."""
        sequences, _ = self._transitions
        depths = sequences.compute_depths()

        def summarize_chunk(rows: slice) -> Float32Array:
            return summarize_windows(self.model, self._gather_windows(np.arange(rows.start, rows.stop), depths))

        chunks = create_chunk_slices(len(sequences) + 1, WINDOW_ELEMENT_CHUNK_SIZE // self.model.history_length)
        return np.concatenate(list(self.mapper(summarize_chunk, chunks)))

    def _gather_windows(self, positions: Int64Array, depths: Int64Array) -> FloatArray:
        _, values = self._transitions
        lags = np.arange(self.model.history_length)
        is_in_window = lags < depths[positions, None]
        rows = positions[:, None] - lags
        rows = np.where(is_in_window, rows, NULL_INDEX)
        return values[rows]


def summarize_windows(model: TransitionModel, windows: FloatArray) -> Float32Array:
    """Return the summaries of `windows` in float32, the precision that batch and streaming inference share."""
    return model.summarize_history(windows).astype(np.float32)


def record_transitions(
    model: TransitionModel, history: TransitionHistory, transitions: Sequence[tuple[int, int, float]]
) -> TransitionHistory:
    """Return `history` updated with `transitions`, which are `(origin, node, seconds)` in the fold's order."""
    if not transitions:
        return history
    keys, values = model.encode_transitions(*map(np.array, zip(*transitions, strict=True)))
    for key, value in zip(keys.tolist(), values.tolist(), strict=True):
        if key != NULL_INDEX:
            history = history.insert(key, (value, *history.get(key, ())[: model.history_length - 1]))
    return history


def create_summary_lookup(model: TransitionModel, history: TransitionHistory) -> SummaryLookup:
    """Return the lookup for queries whose cutoffs are after every transition in `history`."""

    def lookup_summaries(keys: Int64Array, _query_index: Int64Array) -> FloatArray:
        unique_keys, inverse = np.unique(keys, return_inverse=True)
        windows = np.full((len(unique_keys), model.history_length), np.nan)
        for window, key in zip(windows, unique_keys.tolist(), strict=True):
            values = history.get(key, ())
            window[: len(values)] = values
        return summarize_windows(model, windows).astype(np.float64)[inverse]

    return lookup_summaries
