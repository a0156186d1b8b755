"""A fitted model's traced cells as a pure `Fold`."""

import math
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tinymesh.fold.common.array_ops import NULL_INDEX, Float32Array
from tinymesh.fold.features.events import EVENT_FEATURES, EventContext
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.registry import stack_columns
from tinymesh.fold.records import Arrival, Cell, Event
from tinymesh.fold.step import Fold
from tinymesh.shell.compiler.scalar_codegen import compile_scalar_function
from tinymesh.shell.inference.model import Model
from tinymesh.shell.kernels.scan_ops import CellStepper

EMPTY_VECTOR = np.zeros(0, np.float32)


@frozen(eq=False)
class CellState:
    """The state of one node or actor.

    Attributes:
        hidden: The cell's padded state vector. It is empty if the model has no cell.
        inputs: The features of the latest event.
        measurement: The measurement of the latest event, or NaN.
        event_count: The number of events applied.
        first_time: The time of the first event applied, in ticks.
        last_time: The maximum time of the events applied, in ticks.
    """

    hidden: Float32Array
    inputs: Float32Array
    measurement: float
    event_count: int = 0
    first_time: int = 0
    last_time: int = 0


def get_event_values(event: Event) -> tuple[float, ...]:
    """Return `event.value` as a tuple."""
    return event.value if isinstance(event.value, tuple) else (event.value,)


class EventEncoder:
    """Computes the measurement and the features of one event."""

    def __init__(self, feature_spec: FeatureSpec) -> None:
        def compute_features(*columns: NDArray[Any]) -> list[Float32Array]:
            return [stack_columns(EVENT_FEATURES(feature_spec, EventContext(*columns)))]

        self._spec = feature_spec
        value_count = len(feature_spec.value_scaler.center)
        self._compute_features = compile_scalar_function(compute_features, (), (), (), (value_count,), (), ())
        self._last_call: tuple[Arrival | None, float, Float32Array] = (None, math.nan, EMPTY_VECTOR)

    def measure_event(self, arrival: Arrival) -> float:
        """Return the measurement of `arrival`, or NaN if it has none."""
        return self._spec.measurement.measure_arrival(arrival, self._spec.schema.ticks_per_second)

    def has_measurement(self, arrival: Arrival) -> bool:
        """Return whether the measurement of `arrival` is a number."""
        return not math.isnan(self.measure_event(arrival))

    def encode_event(self, arrival: Arrival) -> tuple[float, Float32Array]:
        """Return the measurement and features of `arrival`. The last result is cached, as two cells may need it."""
        last_arrival, measurement, features = self._last_call
        if last_arrival is arrival:
            return measurement, features
        event = arrival.event
        measurement = self.measure_event(arrival)
        (row,) = self._compute_features(
            measurement,
            arrival.gap or 0,
            event.ingestion_time - event.time,
            map(float, get_event_values(event)),
            NULL_INDEX if arrival.hop is None else arrival.hop,
            self._spec.context_reader.find_hop_edge(arrival),
        )
        features = np.array(row, np.float32)
        self._last_call = (arrival, measurement, features)
        return measurement, features


class CellUpdater:
    """Updates the state of the memory `name` ("node" or "actor") with the model's cell, if it has one."""

    def __init__(self, model: Model, name: str, encoder: EventEncoder) -> None:
        network = model.network
        spec = model.feature_spec
        cell = network.cells.get(name)
        self._encoder = encoder
        self._has_embeddings = cell is not None and bool(cell.embedding_size)
        self._node_rows = dict(zip(spec.vocabulary.nodes, spec.node_embedding_rows.tolist(), strict=False))
        self._category_rows = dict(zip(spec.vocabulary.categories, spec.category_embedding_rows.tolist(), strict=False))
        self._stepper = None
        if cell is not None:
            weights = network.flatten_weights(model.weights)
            self._stepper = CellStepper(cell, weights, network.get_weight_offset(name), network.embedding_offset)
        hidden = EMPTY_VECTOR if self._stepper is None else self._stepper.initial_state
        self.initial_state = CellState(hidden, EMPTY_VECTOR, math.nan)

    def update_state(self, state: CellState, arrival: Arrival) -> CellState:
        """Return the successor of `state` after `arrival`."""
        event = arrival.event
        measurement, inputs = self._encoder.encode_event(arrival)
        embedding_rows: tuple[int, ...] = ()
        if self._has_embeddings:
            embedding_rows = (self._node_rows.get(event.node, 0), self._category_rows.get(event.category, 0))
        hidden = EMPTY_VECTOR if self._stepper is None else self._stepper(state.hidden, inputs, embedding_rows)
        if not state.event_count:
            return CellState(hidden, inputs, measurement, 1, event.time, event.time)
        last_time = max(state.last_time, event.time)
        return CellState(hidden, inputs, measurement, state.event_count + 1, state.first_time, last_time)


def create_fold(model: Model) -> Fold[CellState]:
    """Return the record-by-record fold that is equivalent to the compiled replay of `model`."""
    encoder = EventEncoder(model.feature_spec)

    def create_cell(name: str) -> Cell[CellState]:
        updater = CellUpdater(model, name, encoder)
        return Cell(updater.initial_state, updater.update_state)

    return model.feature_spec.context_reader.create_fold(create_cell, encoder.has_measurement)
