"""Tied events with a forecast after each: equality with the batch path, and the number of cell updates."""

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import COLUMNS
from tests.api.stream_helpers import STOPS, create_sorted_table, observe_row
from tinymesh.shell.streaming.assembler import QueryAssembler

TIE_COUNT = 100
TRIPS = [f"n{index:03}" for index in range(TIE_COUNT)]


@pytest.fixture
def table():
    return create_sorted_table()


def create_ties(table, stops, trips):
    """Return rows with `stops` and `trips`, all 60 seconds after `table`."""
    return pd.DataFrame({"time": int(table.time.max()) + 60, "stop": stops, "trip": trips, "line": "red"})


@pytest.mark.parametrize(
    ("stops", "trips", "max_calls_per_event"),
    [
        pytest.param(
            [*STOPS, *(f"x{index}" for index in range(94)), *STOPS[2:5]],
            [*(f"n{index % 97}" for index in range(100)), "a", "n0", "z"],
            3,
            id="distinct-nodes",
        ),
        pytest.param("s1", TRIPS, 3, id="one-node"),
        pytest.param("s1", [None] * TIE_COUNT, 2, id="equal-events"),
        pytest.param(["s1", "s2"] * 50, TRIPS, 3, id="two-nodes"),
        pytest.param("s1", [TRIPS[index ^ 1] for index in range(TIE_COUNT)], 4, id="swapped-pairs"),
        pytest.param([f"x{trip}" for trip in TRIPS], "one trip", 3, id="one-actor"),
    ],
)
def test_ties_take_amortized_constant_time(model, table, cell_calls, stops, trips, max_calls_per_event):
    ties = create_ties(table, stops, trips)
    stream = model.stream(table)
    for row in ties.itertuples():
        observe_row(stream, row)
        predictions = stream.predict(STOPS)
    assert len(cell_calls) < max_calls_per_event * len(ties)
    batch = model.predict(pd.concat([table, ties]), {"cutoff": predictions.cutoff, "stop": STOPS})
    np.testing.assert_allclose(predictions.quantiles, batch.quantiles, rtol=1e-4)


def test_transitions_of_ties_in_content_order_are_recorded_once(table, monkeypatch):
    model = tinymesh.fit(tinymesh.next_node(tinymesh.read_events(table, **COLUMNS)), steps=0)
    table = pd.concat([table, create_ties(table, "s0", TRIPS)])
    stream = model.stream(table)
    encoded_nodes = []
    encode_node = QueryAssembler.encode_node

    def record_node(assembler, node):
        encoded_nodes.append(node)
        return encode_node(assembler, node)

    monkeypatch.setattr(QueryAssembler, "encode_node", record_node)
    for row in create_ties(table, "s1", TRIPS).itertuples():
        observe_row(stream, row)
        stream.predict(actor=row.trip)
    assert len(encoded_nodes) < 10 * TIE_COUNT
