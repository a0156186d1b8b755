"""The stream scorer for queries that read a node with its neighbors' messages or its candidate actors."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tinymesh.fold.common.array_ops import NULL_INDEX, Float32Array, FloatArray
from tinymesh.fold.common.forecast_status import OK
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.index.columns import Queries
from tinymesh.fold.memory import Memory
from tinymesh.fold.records import Event, Id, Message, Query, Read
from tinymesh.fold.step import Fold
from tinymesh.shell.compiler.ir import OUTPUT
from tinymesh.shell.compiler.scalar_codegen import compile_scalar_function
from tinymesh.shell.inference.model import HeadOutputs
from tinymesh.shell.streaming.assembler import QueryAssembler, Workspace, compute_idle_time
from tinymesh.shell.streaming.conformal import ForecastsById, IntervalState, ScaleUpdater
from tinymesh.shell.streaming.model_fold import CellState
from tinymesh.shell.streaming.pending_group import PendingGroup, apply_group
from tinymesh.shell.streaming.scorer import (
    MISSING_PLAN,
    EngineState,
    Rows,
    StreamQueries,
    get_visible_scales,
    includes_group,
)

SCALAR_DECODABLE_DISTRIBUTIONS = frozenset({"quantiles", "duration"})
"""The names of the distributions whose `decode_outputs` can be compiled to scalar arithmetic."""


class OutputRow(NamedTuple):
    """One row of `HeadOutputs`."""

    outputs: list[float]
    anchor: float
    status: int
    elapsed: float
    ahead: int


class NodeScorer:
    """A `StreamScorer` that assembles queries row by row, and adapts the prediction intervals."""

    def __init__(self, assembler: QueryAssembler, fold: Fold[CellState]) -> None:
        self._assembler = assembler
        self._fold = fold
        self._model = assembler.model
        self._spec = assembler.spec
        self._scale_updater = ScaleUpdater(assembler.model)
        self._candidate_count = assembler.spec.candidate_count
        self._zero_inputs = [0.0] * assembler.event_feature_count

    def prepare_event(self, state: EngineState, event: Event) -> Event:
        """Return `event` unchanged."""
        return event

    def close_group(self, state: EngineState, next_group: PendingGroup) -> EngineState:
        """Update the conformal scales with the labels in `state.group`, and store the forecasts that follow it."""
        if not self._model.has_adaptive_intervals:
            return EngineState(next_group, state.intervals, state.transitions)
        memory = next_group.base_memory
        assert memory.time is not None
        nodes = sorted({event.node for event in state.group.events})
        scales = self._scale_updater.update_scales(state.intervals, [memory.nodes[node].last for node in nodes])
        unlabeled_forecasts = state.intervals.unlabeled_forecasts
        if self._model.is_after_training(memory.time):
            forecasts = self._complete_forecasts(state.cached_forecasts, memory, memory.time + 1, nodes)
            for node in nodes:
                unlabeled_forecasts = unlabeled_forecasts.insert(node, forecasts.get(node, ()))
        intervals = IntervalState(scales, state.intervals.scales, unlabeled_forecasts)
        return EngineState(next_group, intervals, state.transitions)

    def flush_intervals(self, state: EngineState) -> IntervalState:
        """Return `state.intervals`, since no work is deferred."""
        return state.intervals

    def forecast_queries(self, state: EngineState, queries: StreamQueries) -> tuple[EngineState, Forecast]:
        """Return an equivalent state with updated caches, and the forecast for `queries`."""
        scales = get_visible_scales(state, queries.cutoff)
        if not includes_group(state.group, queries.cutoff):
            return state, self._decode_rows(self._score_queries(state.group.base_memory, queries), scales)
        group = apply_group(self._fold, state.group)
        rows = self._score_queries(group.memory, queries)
        forecasts = state.cached_forecasts
        if self._model.has_adaptive_intervals and group.memory.time == queries.cutoff - 1:
            for node, actor, row in zip(queries.nodes, queries.actors, rows, strict=True):
                if actor is None:
                    forecasts = forecasts.insert(node, self._get_pending_forecast(row))
        return EngineState(group, state.intervals, state.transitions, forecasts), self._decode_rows(rows, scales)

    def resolve_nodes(self, state: EngineState, queries: StreamQueries) -> Sequence[Id | None]:
        """Return the nodes of `queries`."""
        return queries.nodes

    def _get_pending_forecast(self, row: OutputRow) -> tuple[float, ...]:
        """Return the quantile outputs and the anchor of `row`, against which its label is scored."""
        return *row.outputs[: len(self._model.output_levels)], row.anchor

    def _complete_forecasts(
        self, forecasts: ForecastsById, memory: Memory[CellState], cutoff: int, nodes: Sequence[Id]
    ) -> ForecastsById:
        """Return `forecasts` with one at `cutoff` for each of `nodes`, unless the model needs a caller's plan."""
        missing_nodes = [node for node in nodes if node not in forecasts]
        if not missing_nodes or self._spec.needs_plan:
            return forecasts
        count = len(missing_nodes)
        queries = StreamQueries(cutoff, missing_nodes, [None] * count, [()] * count, [MISSING_PLAN] * count)
        for node, row in zip(missing_nodes, self._score_queries(memory, queries), strict=True):
            forecasts = forecasts.insert(node, self._get_pending_forecast(row))
        return forecasts

    def _score_queries(self, memory: Memory[CellState], queries: StreamQueries) -> list[OutputRow]:
        """Run the head on what each of `queries` reads from `memory`."""
        assembler = self._assembler
        cutoff = assembler.round_cutoff(queries.cutoff)
        local_time = assembler.clock(np.array([cutoff])).item()
        idle_time = compute_idle_time(memory, cutoff)
        plans = queries.plans if self._spec.timetable is None else self._look_up_plans(cutoff, queries.nodes)
        workspace = assembler.get_workspace(len(queries.nodes))
        row_fields = []
        for index, node in enumerate(queries.nodes):
            read = self._fold.read(memory, Query(cutoff, node, memory.episode, queries.actors[index]))
            context, candidate_inputs, embedding_row, *fields = assembler.row_function(
                (cutoff, assembler.encode_node(node), local_time, idle_time),
                queries.covariates[index],
                plans[index],
                *self._collect_node_fields(read),
                self._collect_candidate_fields(read),
            )
            workspace.write_row(index, context, candidate_inputs, embedding_row)
            self._write_states(workspace, index, read)
            row_fields.append((*fields, queries.ahead[index] if queries.ahead else 0))
        outputs = workspace.run_head().tolist()
        return [OutputRow(row, *fields) for row, fields in zip(outputs, row_fields, strict=True)]

    def _look_up_plans(self, cutoff: int, nodes: Sequence[Id]) -> Rows:
        codes = np.array([self._assembler.encode_node(node) for node in nodes])
        queries = Queries.from_columns(np.full(len(codes), cutoff), codes)
        plans: Rows = self._spec.attach_plan(queries, None, queries.actor).plan.tolist()
        return plans

    def _collect_node_fields(self, read: Read[CellState]) -> tuple[tuple[float, ...], list[float]]:
        """Return the scalar fields of `NodeColumns` for `read`, and its latest event's features."""
        total_weight = weighted_measurement = weighted_age = 0.0
        for message in read.messages:
            total_weight += message.weight
            weighted_measurement += message.weight * message.state.measurement
            weighted_age += message.weight * message.age
        upstream = weighted_measurement / (total_weight or math.nan)
        upstream_age = weighted_age / (total_weight or math.nan)
        if (last := read.last) is None:
            return (NULL_INDEX, math.nan, math.nan, upstream, upstream_age), self._zero_inputs
        spec = self._spec
        persistence = spec.measurement.measure_arrival(last, spec.schema.ticks_per_second)
        age = read.query.cutoff - last.event.ingestion_time
        latest_inputs = read.state.inputs.tolist() if self._candidate_count else self._zero_inputs
        return (self._assembler.encode_category(last.event), persistence, age, upstream, upstream_age), latest_inputs

    def _collect_candidate_fields(self, read: Read[CellState]) -> Rows:
        """Return the fields of `CandidateObservations` for `read`, with one row per candidate."""
        rows = [self._assembler.missing_candidate] * self._candidate_count
        for index, candidate in enumerate(read.candidates):
            state = candidate.state
            category = self._assembler.encode_category(candidate.last.event)
            fields = (True, candidate.edge, candidate.age, candidate.passed, category, state.measurement)
            rows[index] = (*fields, *state.inputs.tolist())
        return rows

    def _write_states(self, workspace: Workspace, index: int, read: Read[CellState]) -> None:
        """Copy the state vectors in `read` to the rows of query `index`."""
        if (node_states := workspace.states.get("node")) is not None:
            node_states[index] = read.state.hidden
        if workspace.messages.size:
            workspace.messages[index] = compute_mean_state(read.messages)
        if (actor_states := workspace.states.get("actor")) is not None:
            candidate_count = self._candidate_count
            first_row = index * candidate_count
            if len(read.candidates) < candidate_count:
                actor_states[first_row : first_row + candidate_count] = 0
            for row, candidate in enumerate(read.candidates, first_row):
                actor_states[row] = candidate.state.hidden

    def _decode_rows(self, rows: Sequence[OutputRow], scales: Sequence[float]) -> Forecast:
        """Return `Model.create_forecast` of `rows`. One row with status `OK` takes a scalar fast path."""
        model = self._model
        outputs, anchor, status, elapsed, _ = rows[0]
        if len(rows) > 1 or status != OK or self._spec.distribution.name not in SCALAR_DECODABLE_DISTRIBUTIONS:
            columns = HeadOutputs(*map(np.array, zip(*rows, strict=True)))
            return model.create_forecast(columns, np.array(scales) if model.has_adaptive_intervals else None)
        names, decode_row = self._row_decoder
        values = decode_row(outputs, anchor, elapsed, scales)
        fields: dict[str, Any] = {name: np.array([value]) for name, value in zip(names, values, strict=True)}
        return Forecast(**fields, quantile_levels=model.quantile_levels, status=np.zeros(1, np.int64))

    @cached_property
    def _row_decoder(self) -> tuple[list[str], Callable[..., list[Any]]]:
        """The names of a forecast's columns, and `Model.decode_outputs` for one row, which returns their values."""
        model = self._model
        names: list[str] = []

        def decode_columns(
            outputs: FloatArray, anchor: FloatArray, elapsed: FloatArray, scales: FloatArray
        ) -> list[FloatArray]:
            active_scales = scales if model.has_adaptive_intervals else None
            forecast = model.decode_outputs(outputs, anchor, elapsed, np.zeros(1, np.int64), active_scales)
            names.extend(forecast.columns)
            return list(forecast.columns.values())

        output_count = len(model.network.head.outputs[OUTPUT])
        return names, compile_scalar_function(decode_columns, (output_count,), (), (), (len(model.output_levels),))


def compute_mean_state(messages: Sequence[Message[CellState]]) -> Float32Array | float:
    """Return the weighted mean of the state vectors of `messages`, or zero if there is none."""
    if len(messages) == 1:
        return messages[0].state.hidden
    total_weight = sum([message.weight for message in messages])
    terms = [message.state.hidden * (message.weight / total_weight) for message in messages]
    return sum(terms[1:], terms[0]) if terms else 0.0
