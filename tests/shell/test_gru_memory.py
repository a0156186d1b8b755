"""`GruMemory` against the pure fold."""

import attrs
import numpy as np
import pytest

import tinymesh
from tests.synthetic_logs import create_random_log
from tinymesh.fold import Fold, InputError
from tinymesh.fold.common.array_ops import NULL_INDEX

TORCH_SHAPES = {"weight_ih_l0": (12, 1), "weight_hh_l0": (12, 4), "bias_ih_l0": 12, "bias_hh_l0": 12}


def create_skewed_log(seed):
    """Return events, queries and a relation in which one node has 40% of the events, and most have at most one."""
    events, queries, relation = create_random_log(seed, event_count=700, node_count=200, duration=150, width=3)
    events = attrs.evolve(
        events,
        names=attrs.evolve(events.names, actors=()),
        actor=np.full_like(events.actor, NULL_INDEX),
        category=np.zeros_like(events.category),
        delay=np.zeros_like(events.delay),
    )
    return events.sort_rows(), attrs.evolve(queries, actor=np.full_like(queries.actor, NULL_INDEX)), relation


def compute_reads(memory, events, queries, relation, event_rows=slice(None), time_shift=0):
    return memory.reads(
        events.time[event_rows] + time_shift,
        events.node[event_rows],
        events.values[event_rows],
        episode=events.episode[event_rows],
        edges=(relation.source, relation.target, relation.weight),
        queries=(queries.cutoff + time_shift, queries.node, queries.episode),
    )


def average_messages(read, field):
    weights = [message.weight for message in read.messages]
    return np.average([getattr(message, field) for message in read.messages], 0, weights)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hidden_size", [1, 4, 7, 33])
def test_reads_equal_the_pure_fold(device, hidden_size, seed):
    memory = tinymesh.GruMemory(3, hidden_size, seed=hidden_size, device=device)
    events, queries, relation = create_skewed_log(seed)
    expected = Fold(memory.cell(), relation).reads(events.records(), queries.records(events.names))
    actual = compute_reads(memory, events, queries, relation, np.random.default_rng(seed).permutation(len(events)))
    np.testing.assert_allclose(actual.state, [read.state for read in expected], atol=3e-6)
    np.testing.assert_array_equal(actual.age, [np.nan if read.age is None else read.age for read in expected])
    has_messages = np.array([bool(read.messages) for read in expected])
    mean_states = [average_messages(read, "state") for read in expected if read.messages]
    mean_ages = [average_messages(read, "age") for read in expected if read.messages]
    np.testing.assert_allclose(actual.neighbours[has_messages], mean_states, atol=3e-6)
    np.testing.assert_allclose(actual.neighbour_age[has_messages], mean_ages, atol=3e-6)
    assert not actual.neighbours[~has_messages].any()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("select_events", "select_queries", "time_shift"),
    [
        pytest.param(lambda _: slice(None, None, -1), lambda _: slice(None), 10**12, id="reversed and shifted"),
        pytest.param(lambda events: events.time < 70, lambda queries: queries.cutoff <= 70, 0, id="truncated"),
        pytest.param(lambda events: events.episode == 1, lambda queries: queries.episode == 1, 0, id="one episode"),
    ],
)
def test_reads_are_bitwise_invariant(select_events, select_queries, time_shift, seed):
    memory = tinymesh.GruMemory(3, 4)
    events, queries, relation = create_skewed_log(seed)
    expected = attrs.astuple(compute_reads(memory, events, queries, relation))
    actual = attrs.astuple(compute_reads(memory, events, queries, relation, select_events(events), time_shift))
    query_rows = select_queries(queries)
    np.testing.assert_equal([field[query_rows] for field in actual], [field[query_rows] for field in expected])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_are_not_mutated(dtype):
    events, _, _ = create_skewed_log(0)
    values = events.values.astype(dtype)
    tinymesh.GruMemory(3, 4).reads(events.time, events.node, values)
    np.testing.assert_array_equal(values, events.values)


def test_empty_log_reads_zero_states():
    assert tinymesh.GruMemory(1, 4).reads([], [], [], queries=([5], [0])).state.tolist() == [[0, 0, 0, 0]]


@pytest.mark.parametrize("edges", [([0, 2], [1, 3]), [(0, 1), (2, 3)]], ids=["columns", "rows"])
def test_edges_are_parsed_as_columns_or_rows(edges):
    reads = tinymesh.GruMemory(1, 4).reads([1, 2, 3, 5], [0, 1, 2, 3], [1.0] * 4, edges=edges)
    np.testing.assert_array_equal(reads.neighbour_age, [np.nan, 1, np.nan, 2])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"time": [1.5, 2]}, "event times must be a flat array of integers, got float64"),
        ({"time": [-(2**62), 2**62]}, r"event times must be within 2\*\*62"),
        ({"node": [-1, 0]}, "event nodes must be from 0"),
        ({"node": [0]}, "must have the same length, got 2, 1 and 2"),
        ({"values": [1.0, np.inf]}, "got inf at row 1, column 0"),
        ({"edges": np.array([[0, 1], [2, 3]])}, "edges must be a tuple of columns"),
    ],
)
def test_invalid_arrays_are_rejected(overrides, message):
    arguments = {"time": [1, 2], "node": [0, 0], "values": [1.0, 1.0]}
    with pytest.raises(InputError, match=message):
        tinymesh.GruMemory(1, 4).reads(**arguments | overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weight_ih_l1": np.ones((12, 4))}, "one-layer"),
        ({"bias_ih_l0": np.full(12, np.nan)}, "must be finite"),
        ({"bias_ih_l0": np.ones(3)}, r"must have shape \(12,\), got \(3,\)"),
    ],
)
def test_invalid_weights_are_rejected(overrides, message):
    weights = {name: np.ones(shape) for name, shape in TORCH_SHAPES.items()}
    with pytest.raises(InputError, match=message):
        tinymesh.GruMemory(1, 4, weights=weights | overrides)
