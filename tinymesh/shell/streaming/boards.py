"""Arrival boards: the next actors at each of a list of nodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Int64Array,
    concatenate_ranges,
    get_run_bounds,
    mark_run_starts,
)
from tinymesh.fold.common.forecast_status import NONE_COMING, UNKNOWN_NODE
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.features.status import mask_unavailable_forecasts
from tinymesh.fold.index.columns import LastObservation
from tinymesh.fold.records import Id
from tinymesh.shell.streaming.actor_scorer import ActorScorer
from tinymesh.shell.streaming.engine import StreamEngine, validate_cutoff
from tinymesh.shell.streaming.scorer import EngineState


class Board(NamedTuple):
    """The forecast, node and actor of each row of a board."""

    forecast: Forecast
    nodes: NDArray[np.object_]
    actors: NDArray[np.object_]


class BoardBuilder:
    """Builds the boards of an arrival model. The constructor raises `InputError` for any other model."""

    def __init__(self, engine: StreamEngine) -> None:
        self._routes = engine.assembler.spec.subject.get_routes()
        self._assembler = engine.assembler
        self._scorer = ActorScorer(engine.assembler, engine.fold)
        self._node_names = engine.assembler.spec.vocabulary.nodes

    def list_stops(self) -> list[Id]:
        """Return the nodes at which actors arrive."""
        return [self._node_names[code] for code in np.flatnonzero(self._routes.is_stop).tolist()]

    def build_board(
        self, state: EngineState, cutoff: int, nodes: Sequence[Id], max_count: int
    ) -> tuple[EngineState, Board]:
        """Return an equivalent state, and the first `max_count` arrivals at each of the distinct `nodes`."""
        validate_cutoff(state, cutoff)
        state, reads = self._scorer.read_actors(state, cutoff)
        board_codes = np.array([self._assembler.encode_node(node) for node in nodes], np.int64)
        actor_indices, node_codes = self._find_approaching_actors(reads.observations, board_codes)
        index_by_code = np.zeros(len(self._node_names) + 1, np.int64)
        index_by_code[board_codes] = np.arange(len(nodes))

        # Each node gets a placeholder query for the last actor, None. It is shown only if no actor is approaching.
        placeholder_index = len(reads.actors) - 1
        node_indices = np.append(index_by_code[node_codes], np.arange(len(nodes)))
        node_codes = np.append(node_codes, board_codes)
        actor_indices = np.append(actor_indices, np.full(len(nodes), placeholder_index))
        forecast = mask_unavailable_forecasts(self._scorer.forecast_pairs(reads, actor_indices, node_codes))
        assert forecast.status is not None
        placeholder_status = np.where(node_codes < len(self._node_names), NONE_COMING, UNKNOWN_NODE)
        status = np.where(actor_indices == placeholder_index, placeholder_status, forecast.status)

        order = np.lexsort((forecast.prediction, node_indices))
        starts, lengths = get_run_bounds(mark_run_starts(node_indices[order]))
        rows = order[concatenate_ranges(starts, np.clip(lengths - 1, 1, max_count))]
        return state, Board(
            evolve(forecast, status=status)[rows],
            np.array(nodes, object)[node_indices[rows]],
            np.array(reads.actors, object)[actor_indices[rows]],
        )

    def _find_approaching_actors(
        self, observations: LastObservation, board_codes: Int64Array
    ) -> tuple[Int64Array, Int64Array]:
        """Return the actor index and node code of each pair of an active actor and a board node on its route."""
        routes = self._routes
        locations = routes.encode_location(observations.node, observations.category)
        timeouts = routes.actor_timeout.take(observations.node, mode="clip")
        active_indices = np.flatnonzero((locations != NULL_INDEX) & (observations.age <= timeouts))
        first_legs, leg_counts = routes.get_outgoing_legs(locations[active_indices])
        node_codes = routes.legs[concatenate_ranges(first_legs, leg_counts)] % routes.node_count
        is_on_board = np.isin(node_codes, board_codes)
        return np.repeat(active_indices, leg_counts)[is_on_board], node_codes[is_on_board]
