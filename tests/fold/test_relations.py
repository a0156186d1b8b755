"""Relations, the reach relation, and their controls."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.synthetic_logs import create_random_log
from tinymesh.fold import Events, InputError, Names, Reach, Relation

SEEDS = st.integers(0, 2**32)
NODE_COUNT = 12
LEFT = ("left",)
RIGHT = ("right",)


def get_edge_set(relation):
    return set(zip(relation.source.tolist(), relation.target.tolist(), relation.weight.tolist(), strict=True))


def list_degrees(relation, group_codes):
    out_degrees = np.bincount(relation.source, minlength=NODE_COUNT)
    weighted_in_degrees = np.bincount(relation.target, relation.weight, NODE_COUNT)
    return sorted(zip(group_codes, out_degrees, weighted_in_degrees, strict=True))


@given(SEEDS)
def test_permuted_control_is_seeded_and_preserves_degrees_within_groups(seed):
    _, _, relation = create_random_log(seed, node_count=NODE_COUNT)
    group_codes = np.arange(NODE_COUNT) % 3
    permuted = relation.permuted(seed, group_codes)
    assert list_degrees(permuted, group_codes) == list_degrees(relation, group_codes)
    assert get_edge_set(permuted) == get_edge_set(relation.permuted(seed, group_codes))
    assert get_edge_set(permuted) != get_edge_set(relation)
    np.testing.assert_array_equal(relation.permuted(seed).label_components(), relation.label_components())


@given(SEEDS)
def test_reverse_and_self_controls_have_the_expected_edges(seed):
    _, _, relation = create_random_log(seed, node_count=NODE_COUNT)
    reversed_edges = {(destination, source, weight) for source, destination, weight in get_edge_set(relation)}
    assert get_edge_set(relation.reverse()) == reversed_edges
    assert get_edge_set(relation.loops()) == {(node, node, 1.0) for node in range(NODE_COUNT)}


def test_negative_edge_weight_is_rejected():
    with pytest.raises(InputError, match="positive"):
        Relation.of([("a", "b", -1.0)])


def test_reach_distinguishes_branches_and_follows_reversals():
    routes = [0, 1, 2, 1], [0, 1, 3, 1]
    rows = [
        (1000 * trip + 10 * index, node, trip, trip % 2)
        for trip in range(8)
        for index, node in enumerate(routes[trip % 2])
    ]
    time, node, actor, category = np.array(rows).T
    names = Names(tuple("abcd"), tuple(range(8)), (LEFT, RIGHT))
    reach = Reach.learn(Events.from_columns(names, time, node, actor=actor, category=category), names, 2)
    edges = reach.incoming_locations
    assert set(edges["c"]) == {("a", LEFT), ("b", LEFT)}
    assert reach.travel[edges["c"]["a", LEFT]] == 20
    assert reach.chance[edges["b"]["d", RIGHT]] == 1
    assert reach.chance[edges["c"]["b", LEFT]] == 0.5
    assert ("c", LEFT) in reach.reverse().incoming_locations["a"]
