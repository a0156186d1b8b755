"""A model of a regular series that ingests one step at a time."""

import threading
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from attrs import evolve
from numpy.typing import ArrayLike

from tinymesh.api.series_checkpoint import StreamTables, attach_tables, read_tables
from tinymesh.fold.common.errors import InputError, OrderError
from tinymesh.fold.common.time_units import HOUR
from tinymesh.fold.index.columns import recode_events
from tinymesh.fold.memory import Snapshot
from tinymesh.fold.records import Event, Id, to_tuple
from tinymesh.shell.forecasts.predictions import Predictions
from tinymesh.shell.inference.batch_replay import BatchReplay, MemoryStates
from tinymesh.shell.inference.model import Model
from tinymesh.shell.runtime.device import select_device
from tinymesh.shell.storage.model_file import save_model
from tinymesh.shell.storage.schema import StoredModel
from tinymesh.shell.streaming.checkpoint import StreamCheckpoint
from tinymesh.shell.streaming.engine import StreamEngine
from tinymesh.shell.streaming.jump_rules import JumpRules, Timeline
from tinymesh.shell.streaming.jumps import JumpRecord, JumpState, JumpTracker, warn_of_rollback
from tinymesh.shell.streaming.replay_memory import build_memory
from tinymesh.shell.streaming.scorer import EngineState, StreamQueries
from tinymesh.tasks.io.series import MAX_CELLS
from tinymesh.tasks.io.ticks import TimeLike
from tinymesh.tasks.io.time_grid import get_step_index
from tinymesh.tasks.io.timestamps import MICROSECONDS_PER_SECOND
from tinymesh.tasks.series.decayed_sums import DecayedSums
from tinymesh.tasks.series.row_parser import RowParser
from tinymesh.tasks.sources.series import SeriesSource


class SeriesState(NamedTuple):
    """The state of a series stream that a rollback restores. `sums` is None before the first step."""

    engine: EngineState
    sums: DecayedSums | None


class SeriesStream:
    """A model of a regular series that ingests one step at a time. `Forecaster.stream` and `resume` create one.

    It is thread-safe and can be pickled. An error or an interrupt never leaves a step partially applied.
    """

    def __init__(self, model: Model, checkpoint: StreamCheckpoint) -> None:
        self.model = attach_tables(model, StreamTables())
        source = SeriesSource(model.feature_spec, self.model.tables)
        self._featurizer = source.featurizer
        self._grid = source.grid
        self._row_parser = RowParser(self.nodes)
        self._engine = StreamEngine(self.model, self._featurizer.compute_clock_seconds)
        self._lock = threading.RLock()
        step_seconds = self._featurizer.compute_clock_seconds(np.array([1])).item()
        self._tracker = JumpTracker(
            JumpRules.from_series_model(model, step_seconds), self._append_step, lambda _state, _step: False
        )
        self._state = self._restore_state(read_tables(model.tables, len(self.nodes)), checkpoint)

    @classmethod
    def from_history(
        cls, model: Model, history: object, ticks_per_second: int, lateness: float, device: str | None
    ) -> SeriesStream:
        """Return a stream after `history`, or an empty one if that is None. Its ticks are always steps."""
        if lateness:
            raise InputError(f"lateness must be 0 because a series ingests its steps in order, got {lateness:g}")
        if history is None:
            return cls(attach_tables(model, StreamTables()), StreamCheckpoint.create_empty())
        spec = model.feature_spec
        source = SeriesSource(spec, model.tables)
        series = source.read_series(history)
        initial_sums = source.featurizer.create_initial_sums(series.first_step)
        events, sums = source.featurizer.advance_steps(initial_sums, series.values)
        replay = BatchReplay.from_events(select_device(device), spec, recode_events(events, spec.vocabulary)[0])
        memory = build_memory(MemoryStates.from_model(replay, model))
        return cls(attach_tables(model, StreamTables(sums.take_last())), StreamCheckpoint(Snapshot.of(memory), ()))

    def __reduce__(self) -> tuple[object, ...]:
        return SeriesStream, self._export_state()

    def __repr__(self) -> str:
        position = "before its first step" if self.cutoff is None else f"at cutoff {self.cutoff}"
        return f"SeriesStream({self.model.arm}, for {self.model.title!r}, {position})"

    @property
    def nodes(self) -> tuple[str, ...]:
        """The nodes, in the order of a row."""
        return self._featurizer.node_names

    @property
    def cutoff(self) -> int | None:
        """The index of the next step, counted from the first training row; None before the first step."""
        return None if (sums := self._state.current.sums) is None else sums.cutoff

    def observe(self, values: ArrayLike | Mapping[Any, float | None], time: TimeLike | None = None) -> None:
        """Ingest one step.

        Args:
            values: One count for each of `nodes`, or a mapping by node. NaN, None and omitted nodes are missing.
            time: The step's time, for a dated series; any skipped steps are missing. By default it is the next step.
                It is required for the first step of a dated series. An undated one starts where training did.

        Raises:
            OrderError: If `time` is not after the latest step, unless that step is far ahead and is parked instead.
            InputError: If `values` or `time` does not match the training series.
        """
        row = self._row_parser.parse_row(values)
        with self._lock:
            previous = self._state
            if (step := self._find_step(time)) is not None:
                self._state = self._tracker.add_event(previous, Event(step, "", tuple(row.tolist())))
                warn_of_rollback(previous, self._state)

    def predict(self, nodes: Id | Iterable[Id] | None = None) -> Predictions:
        """Forecast the steps after the latest one.

        Args:
            nodes: One node or several. By default, all.

        Returns:
            One row for each node and step ahead.

        Raises:
            InputError: If a node is unknown, or the stream has no step yet.
        """
        horizon = self._featurizer.horizon
        rows = (np.array(self._find_columns(nodes))[:, None] * horizon + np.arange(horizon)).ravel()
        actors = [None] * len(rows)
        with self._lock:
            engine_state, sums = self._state.current
            if sums is None:
                raise InputError("the stream has no step yet: observe one, or create the stream with a history")
            queries = self._featurizer.build_queries(sums)[rows]
            row_nodes = np.array(self.nodes, object)[queries.node]
            engine_state, forecast = self._engine.forecast_queries(
                engine_state,
                StreamQueries(
                    sums.cutoff,
                    row_nodes.tolist(),
                    actors,
                    queries.known.tolist(),
                    queries.plan.tolist(),
                    queries.ahead.tolist(),
                ),
            )
            self._state = self._state.replace_current(SeriesState(engine_state, sums))
        ahead = queries.ahead if horizon > 1 else None
        return Predictions.from_forecast(
            self.model, forecast, row_nodes, queries.cutoff, np.array(actors, object), ahead=ahead
        )

    def save(self, path: str | Path) -> None:
        """Write the model and the stream's state as one safetensors file, which `resume` loads.

        Args:
            path: The output file. An existing file is replaced atomically.
        """
        save_model(Path(path), StoredModel(*self._export_state()))

    def _export_state(self) -> tuple[Model, StreamCheckpoint]:
        """Return the constructor arguments of an equal stream."""
        state = self._state
        record = state.to_record()
        checkpoint = evolve(
            self._engine.create_checkpoint(state.current.engine), reapplied_indices=record.reapplied_indices
        )
        sums_before_jump = None
        if state.jumps:
            engine_state, sums_before_jump = state.jumps[0].state
            checkpoint = evolve(checkpoint, before_jump=self._engine.create_checkpoint(engine_state))
        tables = StreamTables(state.current.sums, sums_before_jump, record.events, record.parked)
        return attach_tables(self.model, tables), checkpoint

    def _restore_state(self, tables: StreamTables, checkpoint: StreamCheckpoint) -> JumpState[SeriesState]:
        current = before = SeriesState(self._engine.restore_state(checkpoint), tables.sums)
        if checkpoint.before_jump is not None:
            before = SeriesState(self._engine.restore_state(checkpoint.before_jump), tables.sums_before_jump)
        timeline = Timeline(time=None if before.sums is None else before.sums.cutoff - 1, episode=None, mean_step=1)
        record = JumpRecord(tables.jump_steps, tables.parked_steps, checkpoint.reapplied_indices)
        return self._tracker.restore_state(current, before, timeline, record)

    def _find_columns(self, nodes: Id | Iterable[Id] | None) -> list[int]:
        if nodes is None:
            return list(range(len(self.nodes)))
        if not (columns := [self._row_parser.get_column_index(node) for node in to_tuple(nodes)]):
            raise InputError("nodes must contain at least one node")
        return columns

    def _find_step(self, time: TimeLike | None) -> int | None:
        """Return the index of the step at `time`; None in the second pass of an hour that the clock repeats."""
        cutoff = self.cutoff
        if time is None:
            if cutoff is None and self._grid is not None:
                raise InputError("the first step's time is required because the training series had dates")
            return cutoff or 0
        if self._grid is None:
            raise InputError("time must be None because the training series had no dates: pass NaN for a missing step")
        step, is_repeated_hour = get_step_index(time, self._grid, self.model.feature_spec.schema)
        lag = 0 if cutoff is None else (cutoff - step) * self._grid.step
        return None if is_repeated_hour and 0 < lag <= HOUR * MICROSECONDS_PER_SECOND else step

    def _append_step(self, state: SeriesState, step: Event) -> SeriesState:
        """Return `state` after `step`, an event whose time is the step's index and whose value is its row."""
        sums = state.sums or self._featurizer.create_initial_sums(step.time)
        if skipped_count := self._count_skipped_steps(sums.cutoff, step.time):
            sums = self._featurizer.skip_steps(sums, skipped_count)
        events, sums = self._featurizer.advance_steps(sums, np.array([step.value]))
        return SeriesState(reduce(self._engine.append_event, events.records(), state.engine), sums.take_last())

    def _count_skipped_steps(self, cutoff: int, step: int) -> int:
        if step < cutoff:
            raise OrderError(f"time is step {step}, but the next step is {cutoff}: a stream only moves forward")
        if (skipped_count := step - cutoff) * len(self.nodes) > MAX_CELLS:
            raise InputError(f"time skips {skipped_count:,} steps, over the limit of {MAX_CELLS:,} cells")
        return skipped_count
