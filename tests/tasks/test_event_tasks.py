"""The labels, splits and edges of a task that is built from an event table."""

import numpy as np
import pytest

import tinymesh
from tests.synthetic_logs import START_TIME, simulate_shuttles
from tinymesh import InputError

SPLIT_OPTIONS = {"max_gap": 100, "validation_from": 211, "test_from": 235}
LATE_EVENTS = {"t": [0, 10, 20, 30, 40, 50], "k": [2, 25, 21, 30, 40, 50], "n": ["a"] * 6}


@pytest.fixture(scope="module")
def tied_log():
    times = [0, 10, 20, 20, 30, 40, 200, 210, 220, 230, 240, 250]
    return tinymesh.read_events({"t": times, "n": ["a"] * 12, "v": np.arange(12) - 5}, time="t", node="n", value="v")


@pytest.fixture(scope="module")
def shuttle_log():
    table = simulate_shuttles(trips=40, stops=3)
    table["stop"][-1] = "new"
    return tinymesh.read_events(table, time="time", node="stop", actor="trip", category="line", value="load")


def test_next_gap_masks_ties_and_long_gaps(tied_log):
    task = tinymesh.next_gap(tied_log, **SPLIT_OPTIONS)
    assert task.queries.cutoff.tolist() == [1, 31, 201, 211, 221, 231, 241]
    assert task.facts["masks"]["simultaneous"] == 2
    assert task.facts["masks"]["above_max_gap"] == 1


def test_next_gap_censors_a_label_that_crosses_a_split_boundary(tied_log):
    task = tinymesh.next_gap(tied_log, **SPLIT_OPTIONS)
    assert task.table()["split"].tolist() == ["train"] * 3 + ["validation"] * 3 + ["test"]
    assert np.flatnonzero(np.isnan(task.target)).tolist() == [5]
    assert task.facts["straddling"] == 0


def test_next_value_labels_are_the_following_values(tied_log):
    assert tinymesh.next_value(tied_log, **SPLIT_OPTIONS).target.tolist() == [-4, 0, 2, 3, 4, 6]


def test_query_follows_the_ingestion_time_of_a_late_event():
    log = tinymesh.read_events(LATE_EVENTS, time="t", node="n", known_at="k")
    task = tinymesh.next_gap(log, validation_from=31, test_from=41)
    assert task.queries.cutoff.tolist() == [3, 22, 31, 41]
    assert task.facts["masks"]["known_before_cutoff"] == 1


def test_known_at_before_the_event_time_is_rejected():
    with pytest.raises(InputError, match="row 3, column 'k'"):
        tinymesh.read_events({**LATE_EVENTS, "k": [0, 10, 19, 30, 40, 50]}, time="t", node="n", known_at="k")


def test_edges_are_learned_from_training_transitions(shuttle_log):
    task = tinymesh.next_gap(shuttle_log)
    sources = {node: [source for source, _ in edges] for node, edges in task.relation.incoming.items()}
    assert sources == {"s1": ["s0"], "s2": ["s1"]}
    assert "new" not in task.vocabulary.nodes


@pytest.mark.parametrize(
    "edges", [tinymesh.read_edges({"source": ["s2"], "target": ["s0"], "w": [0.5]}, weight="w"), [("s2", "s0", 0.5)]]
)
def test_explicit_edges_replace_learned_edges(shuttle_log, edges):
    assert tinymesh.next_gap(shuttle_log, edges=edges).relation.incoming == {"s0": (("s2", 0.5),)}


def test_edges_between_unknown_nodes_are_rejected(shuttle_log):
    with pytest.raises(InputError, match="no edge touches"):
        tinymesh.next_gap(shuttle_log, edges=[("x", "y")])


def test_label_time_before_the_cutoff_is_rejected(shuttle_log):
    queries = {"cutoff": [START_TIME + 5], "stop": ["s0"], "y": [1.0], "label_time": [START_TIME]}
    with pytest.raises(InputError, match="before the query's cutoff"):
        tinymesh.from_queries(shuttle_log, queries, cutoff="cutoff", node="stop", label="y", label_time="label_time")
