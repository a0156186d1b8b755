"""Adaptive conformal scales of a stream's prediction intervals, updated once per group."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from rpds import HashTrieMap

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.evaluation.conformal import ConformalState, update_conformal_scale
from tinymesh.fold.index.actor_history import TransitionHistory
from tinymesh.fold.memory import Memory
from tinymesh.fold.records import Arrival, Event, Id
from tinymesh.shell.compiler.scalar_codegen import compile_scalar_function
from tinymesh.shell.inference.model import Model
from tinymesh.shell.streaming.model_fold import CellState

type ForecastsById = HashTrieMap[Id, tuple[float, ...]]
"""For each node or actor, a row of `Model.create_pending_rows`; an empty tuple if there is no forecast."""


class ReadPoint(NamedTuple):
    """The persistent state that queries about actors read at the rounded `cutoff`."""

    memory: Memory[CellState]
    transitions: TransitionHistory
    cutoff: int


class ForecastRequest(NamedTuple):
    """The unscored default query about the actor of `event`, which reads `point`."""

    point: ReadPoint
    event: Event


class DeferredLabel(NamedTuple):
    """An actor's `event`, and the `forecast` that it may label: a row, or an index into `Backlog.requests`."""

    forecast: tuple[float, ...] | int
    event: Event


class Backlog(NamedTuple):
    """Deferred work in the fold's order. `request_indices` locates each actor's latest one of `requests`."""

    requests: tuple[ForecastRequest, ...] = ()
    request_indices: HashTrieMap[Id, int] = HashTrieMap()
    labels: tuple[DeferredLabel, ...] = ()


class IntervalState(NamedTuple):
    """A `ConformalState` with a persistent map of the forecasts whose labels have not arrived.

    The other fields do not include the `backlog` yet.
    """

    scales: tuple[float, ...]
    previous_scales: tuple[float, ...]
    unlabeled_forecasts: ForecastsById
    backlog: Backlog = Backlog()

    @classmethod
    def from_conformal_state(cls, state: ConformalState | None, level_count: int) -> IntervalState:
        """Return the equivalent of `state`, or unit scales for `level_count` quantiles if it is None."""
        state = state or ConformalState((1.0,) * level_count)
        return cls(state.scales, state.previous_scales or state.scales, HashTrieMap(state.pending))

    def to_conformal_state(self) -> ConformalState:
        """Return this state, whose backlog is empty, as plain data in an order that does not depend on hashing."""
        return ConformalState(self.scales, tuple(sorted(self.unlabeled_forecasts.items())), self.previous_scales)


class ScaleUpdater:
    """Updates the conformal scales of `model` with the labels at the nodes of a group."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def update_scales(self, state: IntervalState, arrivals: Iterable[Arrival]) -> tuple[float, ...]:
        """Return the scales after `arrivals`, which are each node's last event of a group, in the fold's order."""
        measurement = self._model.feature_spec.measurement
        ticks_per_second = self._model.feature_spec.schema.ticks_per_second
        rate = self._model.adaptation_rate
        scales = state.scales
        for arrival in arrivals:
            forecast = state.unlabeled_forecasts.get(arrival.event.node)
            label = measurement.measure_arrival(arrival, ticks_per_second)
            if forecast and not math.isnan(label) and measurement.has_valid_gap(arrival, ticks_per_second):
                (scores,) = self._conformity_function(forecast[:-1], forecast[-1], label)
                scales = tuple(
                    [
                        scale if level == 0.5 else update_conformal_scale(scale, [score], level, rate)[0]
                        for scale, score, level in zip(scales, scores, self._model.output_levels, strict=True)
                    ]
                )
        return scales

    @cached_property
    def _conformity_function(self) -> Callable[..., list[list[float]]]:
        """`Model.compute_conformity_scores` for one row."""

        def compute_scores(outputs: FloatArray, anchor: FloatArray, label: FloatArray) -> list[FloatArray]:
            return [self._model.compute_conformity_scores(outputs, anchor, label)]

        return compile_scalar_function(compute_scores, (len(self._model.output_levels),), (), ())
