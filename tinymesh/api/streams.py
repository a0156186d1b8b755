"""A model that ingests events one at a time."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from attrs import evolve
from numpy.typing import ArrayLike

from tinymesh.api.predictors import create_predictor
from tinymesh.api.series_streams import SeriesStream
from tinymesh.api.stream_arguments import ArgumentParser
from tinymesh.fold.common.errors import InputError, OrderError
from tinymesh.fold.common.time_units import DAY
from tinymesh.fold.config.schema import TICKS_PER_SECOND, Unit
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.features.status import mask_unavailable_forecasts
from tinymesh.fold.index.columns import Events, Queries
from tinymesh.fold.memory import Memory
from tinymesh.fold.records import Event, Id, to_tuple
from tinymesh.shell.forecasts.predictions import Predictions
from tinymesh.shell.inference.model import Model
from tinymesh.shell.inference.predictor import Predictor
from tinymesh.shell.nn.heads import Head
from tinymesh.shell.runtime.device import select_device
from tinymesh.shell.storage.model_file import load_model, save_model
from tinymesh.shell.storage.schema import StoredModel
from tinymesh.shell.streaming.boards import BoardBuilder
from tinymesh.shell.streaming.checkpoint import StreamCheckpoint
from tinymesh.shell.streaming.engine import StreamEngine
from tinymesh.shell.streaming.history import attach_poll_times, replay_history
from tinymesh.shell.streaming.ingestion import EventIngestor, StreamState
from tinymesh.shell.streaming.jumps import warn_of_rollback
from tinymesh.shell.streaming.model_fold import CellState
from tinymesh.shell.streaming.scorer import EngineState, StreamQueries, parse_covariates, parse_plans
from tinymesh.tasks.io.parsing import DEFAULT_NODE
from tinymesh.tasks.io.ticks import TimeLike, create_local_clock
from tinymesh.tasks.sources import EventBatch, create_source

MAX_BOARD_COUNT = 100
MAX_LATENESS_SECONDS = 30 * DAY


class Stream:
    """A model that ingests events as they arrive. `Forecaster.stream` and `resume` create one.

    It is thread-safe and can be pickled. Its state is one immutable value that each update replaces, so an error or an
    interrupt never leaves an event partially applied.
    """

    def __init__(self, model: Model, checkpoint: StreamCheckpoint) -> None:
        self.model = model
        self._source = create_source(model.feature_spec, model.tables)
        self._parser = ArgumentParser(model.feature_spec, self._source.node_column_count)
        self._engine = StreamEngine(model, create_local_clock(model.feature_spec.schema))
        self._ingestor = EventIngestor(self._engine, checkpoint.lateness)
        self._lock = threading.RLock()
        self._state = self._ingestor.restore_state(checkpoint)

    @classmethod
    def from_history(
        cls, model: Model, history: object, ticks_per_second: int, lateness: float, device: str | None
    ) -> Stream:
        """Return a stream after `history`, or an empty one if that is None. `lateness` is in seconds."""
        model = evolve(model, feature_spec=model.feature_spec.rescale_ticks(ticks_per_second))
        if history is None:
            lateness_ticks = round(lateness * model.feature_spec.schema.ticks_per_second)
            return cls(model, evolve(StreamCheckpoint.create_empty(), lateness=lateness_ticks))
        inputs = create_source(model.feature_spec, model.tables).read_history(history)
        model = evolve(model, feature_spec=model.feature_spec.rescale_ticks(inputs.ticks_per_second))

        def replay_events(events: Events, queries: Queries) -> tuple[Predictor, Queries]:
            return create_predictor(model, evolve(inputs, events=events, queries=queries), device)

        lateness_ticks = round(lateness * model.feature_spec.schema.ticks_per_second)
        checkpoint = replay_history(model, inputs.events, inputs.queries, lateness_ticks, replay_events)
        return cls(model, attach_poll_times(checkpoint, inputs.poll_times, model.feature_spec.schema.ticks_per_second))

    def __reduce__(self) -> tuple[object, ...]:
        return Stream, (self.model, self._ingestor.create_checkpoint(self._state))

    @property
    def latest(self) -> Event | None:
        """The last event that was ingested, or None."""
        return self._state.current.engine.group.latest

    @property
    def memory(self) -> Memory[CellState]:
        """The fold's memory after all ingested events."""
        with self._lock:
            return self._engine.compute_memory(self._state.current.engine)

    @property
    def parked(self) -> tuple[Event, ...]:
        """The events whose times are far ahead of later arrivals. Each is ingested when the stream reaches its time."""
        return self._state.parked

    def observe(
        self,
        time: TimeLike,
        node: Id | tuple[Id, ...] = DEFAULT_NODE,
        *,
        value: ArrayLike = (),
        actor: Id | None = None,
        category: str | Sequence[str] | None = None,
        episode: Id | None = None,
        known_at: TimeLike | None = None,
    ) -> None:
        """Ingest one event. A repeat of a recent event is ignored.

        Args:
            time: The event's time, in any form that the training table's time column accepts.
            node: The event's node; a tuple if it spans several columns. Omit it if the table had no node column.
            value: One number for each value column. NaN is a missing value.
            actor: The event's actor, if it has one.
            category: One label for each category column.
            episode: The event's episode. By default it is the one in progress.
            known_at: The time at which the event became known. By default it is `time`.

        Raises:
            OrderError: If the event is more than `lateness` behind the latest one, or its episode has ended.
            InputError: If an argument does not match the training table.
        """
        self._parser.validate_node(node)
        values = value if isinstance(value, tuple) else tuple(np.ravel(value).tolist())
        categories = () if category is None else to_tuple(category)
        with self._lock:
            latest = self.latest
            if episode is None and latest is not None:
                episode = latest.episode
            ticks = self._parser.parse_time(time, latest)
            known_ticks = None if known_at is None else self._parser.parse_time(known_at, latest)
            event = self._parser.normalizer.create_event(ticks, node, values, actor, categories, episode, known_ticks)
            self._commit_event(event)

    def advance(self, events: object) -> None:
        """Ingest several events.

        Args:
            events: A table with the training table's columns, in any row order; `Event` records with times in ticks;
                or an iterator of either. A model of vehicle positions takes any input of `read_positions`.

        Raises:
            OrderError: If an event is more than `lateness` behind the latest one. A table's other rows, or the
                preceding records, are still ingested.
            InputError: If the events do not match the training table.
        """
        if isinstance(events, Event):
            self._ingest_event(events)
        elif isinstance(events, Iterator) or is_event_sequence(events):
            assert isinstance(events, Iterable)
            for item in events:
                self.advance(item)
        else:
            self._ingest_table(events)

    def predict(
        self,
        nodes: Id | Iterable[Id] = DEFAULT_NODE,
        cutoff: TimeLike | None = None,
        *,
        actor: Id | Iterable[Id] | None = None,
        known: ArrayLike = (),
        plan: ArrayLike | None = None,
    ) -> Predictions:
        """Forecast from the events before `cutoff`.

        Args:
            nodes: One node or several. Omit it for a model of an actor's next step.
            cutoff: The time of the queries. By default it is one tick after the latest event.
            actor: One actor or several. A model of arrivals or next steps requires it. Several actors are paired
                with as many `nodes` in order, and a single node or actor applies to all queries.
            known: The known covariates, with shape (covariates,) or (queries, covariates).
            plan: The scheduled gap that ends at the next scheduled event and the wait for that event, in seconds or
                NaN, with shape (2,) or (queries, 2). An MBTA model that was fitted with a Schedule requires it.

        Returns:
            One row for each query.

        Raises:
            OrderError: If `cutoff` is before the latest event.
            InputError: If an argument is missing or does not match the model.
        """
        spec = self.model.feature_spec
        query_nodes, actors = self._parser.parse_subjects(nodes, actor)
        covariates = parse_covariates(spec, known, len(actors))
        plans = parse_plans(spec, plan, len(actors))
        with self._lock:
            ticks = self._parser.parse_cutoff(cutoff, self.latest)
            actors = self._source.resolve_actors(actors, self._state.current.poll_times)
            queries = StreamQueries(ticks, query_nodes, actors, covariates, plans)
            query = partial(self._forecast_queries, queries)
            state, (forecast, row_nodes) = self._ingestor.run_query(self._state, ticks, query)
            self._commit_state(state)
        return Predictions.from_forecast(
            self.model,
            mask_unavailable_forecasts(forecast),
            np.array(row_nodes, object),
            np.array([ticks] * len(actors)),
            np.array(actors, object),
        )

    def board(
        self, nodes: Id | Iterable[Id] | None = None, cutoff: TimeLike | None = None, *, count: int = 3
    ) -> Predictions:
        """Forecast the next arrivals at each node, for a model of `next_arrival`.

        Args:
            nodes: One node or several. By default, every stop.
            cutoff: The time of the queries. By default it is one tick after the latest event.
            count: The maximum number of arrivals for each node, from 1 to 100.

        Returns:
            The arrivals of each node, earliest first. A node with none has one row with the status `none_coming`.

        Raises:
            OrderError: If `cutoff` is before the latest event.
            InputError: If the model does not forecast arrivals, or `count` is invalid.
        """
        builder = self._board_builder
        if not (isinstance(count, int | np.integer) and 1 <= count <= MAX_BOARD_COUNT):
            raise InputError(f"count must be an integer from 1 to {MAX_BOARD_COUNT}, got {count!r}")
        board_nodes = builder.list_stops() if nodes is None else list(dict.fromkeys(self._parser.parse_nodes(nodes)))
        with self._lock:
            ticks = self._parser.parse_cutoff(cutoff, self.latest)
            query = partial(builder.build_board, cutoff=ticks, nodes=board_nodes, max_count=count)
            state, board = self._ingestor.run_query(self._state, ticks, query)
            self._commit_state(state)
        cutoffs = np.full(len(board.nodes), ticks)
        return Predictions.from_forecast(self.model, board.forecast, board.nodes, cutoffs, board.actors)

    def save(self, path: str | Path) -> None:
        """Write the model and the stream's state as one safetensors file, which `resume` loads.

        Args:
            path: The output file. An existing file is replaced atomically.
        """
        save_model(Path(path), StoredModel(self.model, self._ingestor.create_checkpoint(self._state)))

    @cached_property
    def _board_builder(self) -> BoardBuilder:
        return BoardBuilder(self._engine)

    def _forecast_queries(
        self, queries: StreamQueries, state: EngineState
    ) -> tuple[EngineState, tuple[Forecast, Sequence[Id | None]]]:
        """Return an equivalent of `state`, and the forecast with the node of each row."""
        state, forecast = self._engine.forecast_queries(state, queries)
        return state, (forecast, self._engine.scorer.resolve_nodes(state, queries))

    def _ingest_event(self, event: Event) -> None:
        event = self._parser.normalizer.normalize_event(event)
        with self._lock:
            self._commit_event(event)

    def _commit_event(self, event: Event) -> None:
        """Ingest the normalized `event`. The caller holds the lock."""
        if self.model.feature_spec.subject.is_relevant_event(event):
            self._commit_state(self._ingestor.ingest_event(self._state, event))

    def _ingest_table(self, table: object) -> None:
        """Ingest the rows of `table`. If they are unordered, an `OrderError` is raised only after the last."""
        errors = []
        with self._lock:
            batch = self._read_batch(table)
            last_time = 0
            for event in batch.events:
                last_time = event.ingestion_time
                try:
                    self._ingest_event(event)
                except OrderError as error:
                    if batch.is_ordered:
                        raise
                    errors.append(error)
            state = self._state
            # A snapshot whose events were parked must not affect the deduplication of valid snapshots.
            if not (state.parked and last_time > (state.timeline.time or 0)):
                self._commit_state(state.replace_current(state.current._replace(poll_times=batch.poll_times)))
        if errors:
            raise OrderError(f"{len(errors):,} rows were refused and the rest were ingested; the first: {errors[0]}")

    def _read_batch(self, table: object) -> EventBatch:
        """Read `table` with the poll times that apply after any rollback that its first event causes."""
        state = self._state
        batch = self._source.read_batch(table, state.current.poll_times)
        if not (batch.is_ordered and state.jumps):
            return batch
        events = list(batch.events)
        restored = self._ingestor.roll_back(state, events[0]) if events else state
        if restored is state:
            return evolve(batch, events=events)
        self._commit_state(restored)
        return self._source.read_batch(table, restored.current.poll_times)

    def _commit_state(self, state: StreamState) -> None:
        """Replace the stream's state with `state`, and then warn if it results from a rollback."""
        previous = self._state
        self._state = state
        warn_of_rollback(previous, state)


def is_event_sequence(events: object) -> bool:
    """Return whether `events` is a sequence that contains only `Event` records."""
    return isinstance(events, Sequence | deque) and all(isinstance(item, Event) for item in events)


STREAM_TYPES: frozendict[str, type[Stream | SeriesStream]] = frozendict(events=Stream, steps=SeriesStream)
"""The stream class for each `Source.stream_kind`."""


def get_stream_type(model: Model) -> type[Stream | SeriesStream]:
    """Return the stream class for the source of `model`."""
    return STREAM_TYPES[create_source(model.feature_spec, model.tables).stream_kind]


def create_stream(
    model: Model, history: object, *, tick: Unit, lateness: float | timedelta, device: str | None
) -> Stream | SeriesStream:
    """Implement `Forecaster.stream`. `device` replays the `history`."""
    if tick not in TICKS_PER_SECOND:
        raise InputError(f"tick must be one of {list(TICKS_PER_SECOND)}, got {tick!r}")
    seconds = lateness.total_seconds() if isinstance(lateness, timedelta) else lateness
    if not (isinstance(seconds, int | float | np.number) and 0 <= seconds <= MAX_LATENESS_SECONDS):
        raise InputError(f"lateness must be from 0 to {MAX_LATENESS_SECONDS:,} seconds, got {lateness!r}")
    return get_stream_type(model).from_history(model, history, TICKS_PER_SECOND[tick], float(seconds), device)


def resume(path: str | Path, *, device: str | None = None, head: Head | None = None) -> Stream | SeriesStream:
    """Load a saved stream, in the state in which it was saved.

    Args:
        path: A file that `Stream.save` or `SeriesStream.save` wrote.
        device: A device name, which is only validated: a stream always runs on the CPU.
        head: The custom head of a model in a format 1 file, as for `load`.

    Returns:
        A `SeriesStream` if the model was fitted on a regular series, else a `Stream`.

    Raises:
        InputError: If the file is invalid, or contains a model without a stream's state.
    """
    select_device(device)
    stored = load_model(Path(path), head)
    if stored.checkpoint is None:
        raise InputError(f"{path} contains a model with no stream state: use `load(path).stream()` instead")
    return get_stream_type(stored.model)(stored.model, stored.checkpoint)
