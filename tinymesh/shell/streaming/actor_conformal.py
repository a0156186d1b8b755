"""Adaptive conformal scales of a stream whose queries name an actor.

One call of the head costs as much as several events. So closing a group only records the persistent state that its
forecasts read, and they are scored in one batch once the backlog is full, or a query depends on one of them.
"""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from rpds import HashTrieMap

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.fold.common.forecast_status import UNKNOWN_ACTOR
from tinymesh.fold.evaluation.conformal import accumulate_conformal_scales
from tinymesh.fold.memory import Memory
from tinymesh.fold.records import Event, Id
from tinymesh.fold.step import get_content_key
from tinymesh.fold.targets.label_feedback import ActorFeedback
from tinymesh.shell.inference.model import HeadOutputs
from tinymesh.shell.streaming.assembler import QueryAssembler
from tinymesh.shell.streaming.conformal import (
    Backlog,
    DeferredLabel,
    ForecastRequest,
    ForecastsById,
    IntervalState,
    ReadPoint,
)
from tinymesh.shell.streaming.model_fold import CellState

MAX_BACKLOG_SIZE = 120
"""The number of requests at which they are scored. Most batches then fit a workspace of 128 rows."""

type RequestScorer = Callable[[Sequence[ForecastRequest], Int64Array], HeadOutputs]
"""Runs the head on each request, at the node with the corresponding code."""


class ActorScaleUpdater:
    """Updates the conformal scales of `assembler.model` with each actor's next event."""

    def __init__(self, assembler: QueryAssembler, score_requests: RequestScorer) -> None:
        self._assembler = assembler
        self._model = assembler.model
        self._feedback = cast(ActorFeedback, assembler.model.label_feedback)
        self._score_requests = score_requests

    def record_group(self, state: IntervalState, events: Sequence[Event], point: ReadPoint) -> IntervalState:
        """Return `state` with the labels in the closed group of `events`, and the requests that read `point`."""
        first_events: dict[Id, Event] = {}
        last_events: dict[Id, Event] = {}
        for event in sorted(events, key=get_content_key) if len(events) > 1 else events:
            if event.actor is not None and not event.masked:
                first_events.setdefault(event.actor, event)
                last_events[event.actor] = event
        requests, request_indices, labels = state.backlog
        new_labels = []
        for actor, event in first_events.items():
            forecast = request_indices.get(actor, state.unlabeled_forecasts.get(actor, ()))
            if forecast != ():
                new_labels.append(DeferredLabel(forecast, event))
        if self._model.is_after_training(events[0].ingestion_time):
            for index, actor in enumerate(last_events, len(requests)):
                request_indices = request_indices.insert(actor, index)
            requests += tuple([ForecastRequest(point, event) for event in last_events.values()])
        backlog = Backlog(requests, request_indices, (*labels, *new_labels))
        state = IntervalState(state.scales, state.scales, state.unlabeled_forecasts, backlog)
        return self.flush_backlog(state, point.memory) if len(requests) >= MAX_BACKLOG_SIZE else state

    def flush_backlog(self, state: IntervalState, memory: Memory[CellState]) -> IntervalState:
        """Return the equivalent of `state` with an empty backlog. `memory` follows the latest closed group."""
        return self.apply_labels(self._score_backlog(state, memory), memory)

    def apply_labels(self, state: IntervalState, memory: Memory[CellState]) -> IntervalState:
        """Return the equivalent of `state` whose scales include every label up to `memory`."""
        if any(isinstance(label.forecast, int) for label in state.backlog.labels):
            state = self._score_backlog(state, memory)
        if not state.backlog.labels:
            return state
        model = self._model
        level_count = len(model.output_levels)
        forecasts, events = zip(*state.backlog.labels, strict=True)
        time, event_time, node, _ = self._encode_events(events)
        conditions = np.array([forecast[level_count + 1 :] for forecast in forecasts], np.int64)
        labels = self._feedback.measure_labels(conditions, time, event_time, node)
        rows = np.flatnonzero(~np.isnan(labels))
        outputs = np.array([forecast[: level_count + 1] for forecast in forecasts])[rows]
        scores = model.compute_conformity_scores(outputs[:, :-1], outputs[:, -1], labels[rows])
        scales = accumulate_conformal_scales(
            scores, np.zeros_like(rows), model.output_levels, model.adaptation_rate, state.scales
        )
        history = [state.scales, *map(tuple, scales[:-1].tolist())]
        previous_scales = history[np.count_nonzero(time[rows] != memory.time)]
        return IntervalState(history[-1], previous_scales, state.unlabeled_forecasts, state.backlog._replace(labels=()))

    def _score_backlog(self, state: IntervalState, memory: Memory[CellState]) -> IntervalState:
        """Return `state` with each request replaced by its forecast."""
        requests, request_indices, labels = state.backlog
        if not requests:
            return state
        rows = self._compute_forecasts(requests)
        forecasts = state.unlabeled_forecasts.update({actor: rows[index] for actor, index in request_indices.items()})
        labels = tuple(
            DeferredLabel(row, event)
            for forecast, event in labels
            if (row := rows[forecast] if isinstance(forecast, int) else forecast)
        )
        return state._replace(
            unlabeled_forecasts=remove_expired_forecasts(forecasts, memory), backlog=Backlog(labels=labels)
        )

    def _compute_forecasts(self, requests: Sequence[ForecastRequest]) -> list[tuple[float, ...]]:
        """Return the value in `ForecastsById` of each of `requests`."""
        time, event_time, node, category = self._encode_events([request.event for request in requests])
        query_node = self._feedback.find_query_nodes(node, category)
        head = self._score_requests(requests, query_node)
        rows = self._model.create_pending_rows(head, self._feedback.create_conditions(time, event_time, query_node))
        return [row if status < UNKNOWN_ACTOR else () for row, status in zip(rows, head.status.tolist(), strict=True)]

    def _encode_events(self, events: Sequence[Event]) -> Int64Array:
        """Return `[4, events]`: the ingestion times, event times, node codes and category codes of `events`."""
        assembler = self._assembler
        rows = [
            (event.ingestion_time, event.time, assembler.encode_node(event.node), assembler.encode_category(event))
            for event in events
        ]
        return np.array(rows, np.int64).T


def remove_expired_forecasts(forecasts: ForecastsById, memory: Memory[CellState]) -> ForecastsById:
    """Drop the `forecasts` of actors that have left `memory` once they are the majority, in amortized constant time."""
    if len(forecasts) <= 2 * len(memory.actors):
        return forecasts
    return HashTrieMap({actor: row for actor, row in forecasts.items() if actor in memory.actors})
