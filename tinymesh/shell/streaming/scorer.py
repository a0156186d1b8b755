"""The interface between a stream's engine and the scorer of one context reader."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from rpds import HashTrieMap

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.index.actor_history import TransitionHistory
from tinymesh.fold.records import Event, Id
from tinymesh.shell.streaming.conformal import ForecastsById, IntervalState
from tinymesh.shell.streaming.pending_group import PendingGroup

type Rows = Sequence[Sequence[float]]

MISSING_PLAN = (math.nan, math.nan)
NO_FORECASTS: ForecastsById = HashTrieMap()


class PendingTransitions(NamedTuple):
    """The transition history after a pending group's applied events, and their maximum content key."""

    history: TransitionHistory
    max_content_key: tuple[Any, ...]


class EngineState(NamedTuple):
    """The state of a stream after its events were put in time order.

    Attributes:
        group: The memory and the events at the latest time.
        intervals: The conformal state before `group`.
        transitions: The actor transitions before `group`.
        cached_forecasts: The forecasts made one tick after `group` since its last event was added.
        pending_transitions: The actor transitions after the applied events of `group`, if any were computed.
    """

    group: PendingGroup
    intervals: IntervalState
    transitions: TransitionHistory
    cached_forecasts: ForecastsById = NO_FORECASTS
    pending_transitions: PendingTransitions | None = None


class StreamQueries(NamedTuple):
    """Queries with one `cutoff` in ticks. Every other field has one item per query. Only a series has `ahead`."""

    cutoff: int
    nodes: Sequence[Id]
    actors: Sequence[Id | None]
    covariates: Rows
    plans: Rows
    ahead: Sequence[int] | None = None


class StreamScorer(Protocol):
    """Forecasts from an `EngineState`, and maintains the parts of it that only its context reader uses."""

    def prepare_event(self, state: EngineState, event: Event) -> Event:
        """Return `event` as it must enter `state.group`."""
        ...

    def close_group(self, state: EngineState, next_group: PendingGroup) -> EngineState:
        """Return the state in which `next_group`, of the same episode, follows `state.group`."""
        ...

    def flush_intervals(self, state: EngineState) -> IntervalState:
        """Return the equivalent of `state.intervals` with an empty backlog."""
        ...

    def forecast_queries(self, state: EngineState, queries: StreamQueries) -> tuple[EngineState, Forecast]:
        """Return an equivalent state with updated caches, and the forecast. No event may be after the cutoff."""
        ...

    def resolve_nodes(self, state: EngineState, queries: StreamQueries) -> Sequence[Id | None]:
        """Return the node that the forecast for each of `queries` refers to."""
        ...


def includes_group(group: PendingGroup, cutoff: int) -> bool:
    """Return whether a query at `cutoff` reads the events of `group`."""
    return group.latest is not None and cutoff > group.latest.ingestion_time


def get_visible_scales(state: EngineState, cutoff: int) -> tuple[float, ...]:
    """Return the conformal scales before the latest group that a query at `cutoff` reads."""
    if state.group.latest is None or includes_group(state.group, cutoff):
        return state.intervals.scales
    return state.intervals.previous_scales


def parse_covariates(feature_spec: FeatureSpec, known: ArrayLike, query_count: int) -> Rows:
    """Return one row of known covariates per query. A single row in `known` applies to all queries."""
    width = len(feature_spec.covariate_scaler.center)
    if not width and isinstance(known, tuple) and not known:
        return [()] * query_count
    values = parse_floats(known, "known")
    if values.shape not in ((width,), (query_count, width)):
        raise InputError(f"known must have shape ({width},) or ({query_count}, {width}), got {values.shape}")
    if width and np.isinf(values).any():
        raise InputError(f"known must contain finite numbers or NaN, got {known!r}")
    return broadcast_rows(values, query_count)


def parse_plans(feature_spec: FeatureSpec, plan: ArrayLike | None, query_count: int) -> Rows:
    """Return one (scheduled gap, wait) row per query. A single row in `plan` applies to all queries."""
    if plan is None:
        if feature_spec.needs_plan:
            raise InputError("plan is required because the model reads a timetable: pass (gap, wait) in seconds")
        return [MISSING_PLAN] * query_count
    values = parse_floats(plan, "plan")
    if values.shape not in ((2,), (query_count, 2)):
        raise InputError(f"plan must have shape (2,) or ({query_count}, 2), got {values.shape}")
    return broadcast_rows(values, query_count)


def parse_floats(values: ArrayLike, parameter: str) -> FloatArray:
    """Return `values` as an array of at least one dimension. `parameter` is its name in errors."""
    try:
        return np.array(values, np.float64, ndmin=1)
    except TypeError, ValueError:
        raise InputError(f"{parameter} must be numbers in the order of the model's columns, got {values!r}") from None


def broadcast_rows(values: FloatArray, row_count: int) -> Rows:
    """Return the rows of a matrix, or `row_count` copies of a vector."""
    rows: Rows = values.tolist() if values.ndim == 2 else [values.tolist()] * row_count
    return rows
