"""Examples of the fold's step, replay and ordering errors."""

import itertools

import numpy as np
import pytest
from toolz import concat, partition_all, take

import tinymesh
from tinymesh.fold import (
    Cell,
    Event,
    Fold,
    Group,
    InputError,
    Memory,
    OrderError,
    Query,
    Relation,
    groups,
    in_order,
    last_value,
    moving_average,
    ring_buffer,
)

FOLD = Fold(last_value())


@pytest.fixture
def memory():
    """The memory after one event at time 5."""
    return FOLD.step(Memory(), Group(5, (Event(5, "a", 1.0),)))[1]


@pytest.mark.parametrize("chunk_size", [1, 2, 5])
def test_reads_do_not_depend_on_chunk_size(chunk_size):
    chunks = partition_all(chunk_size, [Event(time, "a", float(time)) for time in range(1, 6)])
    results = Fold(ring_buffer(2)).replay(groups(concat(chunks), [Query(time, "a") for time in range(1, 7)]))
    assert [read.state for reads, _ in results for read in reads] == [(), (1,), (1, 2), (2, 3), (3, 4), (4, 5)]


@pytest.mark.parametrize("stride", [1, -1])
def test_query_does_not_read_neighbor_events_at_its_cutoff(stride):
    fold = Fold(last_value(), Relation.of([("a", "b"), ("b", "a")]))
    events = [Event(10, "a", 1.0), Event(10, "b", 2.0)][::stride]
    reads = fold.reads(events, [Query(10, "a"), Query(10, "b"), Query(11, "a")])
    assert [[message.state for message in read.messages] for read in reads] == [[], [], [2.0]]


@pytest.mark.parametrize(
    "convert_value",
    [tuple, list, np.array, lambda row: np.array([row]), lambda row: (np.array(row), 0.0)],
    ids=["tuple", "list", "vector", "matrix", "nested"],
)
def test_tied_events_are_ordered_by_the_elements_of_their_values(convert_value):
    sorted_rows = [1.0, 2.0], [1.0, np.inf], [1.0, np.nan], [3.0, 0.0]
    events = [Event(1, "a", convert_value(row)) for row in sorted_rows]
    for permuted_events in itertools.permutations(events):
        (read,) = Fold(ring_buffer(4)).reads(permuted_events, [Query(2, "a")])
        assert list(map(id, read.state)) == [id(event.value) for event in events]


def test_reads_accepts_the_events_of_a_log():
    table = {"time": [3, 1, 2], "node": ["a", "a", "b"], "load": [30.0, 10.0, 20.0]}
    log = tinymesh.read_events(table, time="time", node="node", value="load")
    reads = FOLD.reads(log.events, [Query(3, "a"), Query(4, "a"), Query(4, "b")])
    assert [(read.state, read.age) for read in reads] == [(10.0, 2), (30.0, 1), (20.0, 2)]


def test_messages_follow_edge_direction():
    def read_messages(source_value, destination_value):
        fold = Fold(last_value(), Relation.of([("a", "b")]))
        events = [Event(1, "a", source_value), Event(1, "b", destination_value)]
        return [read.messages for read in fold.reads(events, [Query(2, "a"), Query(2, "b")])]

    assert read_messages(1.0, 2.0)[1] != read_messages(5.0, 2.0)[1]
    assert read_messages(1.0, 2.0) == read_messages(1.0, 5.0)


@pytest.mark.parametrize(("cutoff", "is_visible"), [(19, False), (20, False), (21, True)])
def test_event_affects_only_later_cutoffs(cutoff, is_visible):
    reads = [FOLD.reads([Event(5, "a", 0.0), Event(20, "a", value)], [Query(cutoff, "a")]) for value in (1.0, 2.0)]
    assert (reads[0] != reads[1]) == is_visible


def test_late_event_is_applied_at_known_at():
    reads = FOLD.reads([Event(1, "a", 7.0, known_at=5)], [Query(5, "a"), Query(6, "a")])
    assert [(read.state, read.age) for read in reads] == [(None, None), (7.0, 1)]


def test_known_at_before_event_time_is_rejected():
    with pytest.raises(InputError, match="known_at must be at least the event's time 5, got 1"):
        FOLD.reads([Event(5, "a", known_at=1)], [])


def test_earlier_group_is_rejected_and_memory_is_unchanged(memory):
    with pytest.raises(OrderError, match="time 3 is out of order after time 5"):
        FOLD.step(memory, Group(3, (Event(3, "a", 2.0),)))
    assert FOLD.read(memory, Query(6, "a")).state == 1.0


@pytest.mark.parametrize("group", [Group(5, events=(Event(5, "b"),)), Group(5, queries=(Query(5, "a"),))])
def test_second_group_at_the_same_time_is_rejected(memory, group):
    with pytest.raises(OrderError, match="time 5 is out of order after time 5"):
        FOLD.step(memory, group)


def test_cutoff_at_the_memory_time_is_rejected(memory):
    with pytest.raises(OrderError, match="cutoff 5"):
        FOLD.read(memory, Query(5, "a"))


def test_finished_episode_cannot_resume():
    stream = [Group(1, (Event(1, "a", episode=episode),), episode=episode) for episode in ("x", "y", "x")]
    with pytest.raises(OrderError, match="episode 'x' cannot resume"):
        list(FOLD.replay(stream))


@pytest.mark.parametrize(
    "group",
    [Group(1, events=(Event(2, "a"),)), Group(1, queries=(Query(2, "a"),)), Group(1, (Event(1, "a", episode="x"),))],
)
def test_record_with_another_group_key_is_rejected(group):
    with pytest.raises(InputError, match="does not belong"):
        FOLD.step(Memory(), group)


@pytest.mark.parametrize("ticks_per_second", [1, 1000])
def test_adjacent_epoch_timestamps_form_separate_groups(ticks_per_second):
    events = (Event((1_700_000_000 + offset) * ticks_per_second, "a") for offset in (0, 1, 60))
    assert len(list(groups(events))) == 3


def test_times_beyond_int64_are_sorted_exactly():
    events = [Event(2**63 + offset, "a", offset) for offset in (1, 0, -1, -2)]
    assert [group.time - 2**63 for group in in_order(events)] == [-2, -1, 0, 1]


def test_replay_is_lazy():
    infinite_groups = groups(Event(time, "a", 1.0) for time in itertools.count())
    assert [memory.time for _, memory in take(3, FOLD.replay(infinite_groups))] == [0, 1, 2]


@pytest.mark.parametrize(
    ("cell", "expected_state", "expected_age"),
    [
        (moving_average(0.5), 2.0, 7),
        (Cell(0.0, lambda total, arrival: total + arrival.value, accepts=lambda arrival: arrival.value > 0), 12.0, 8),
    ],
    ids=["moving average", "filtered sum"],
)
def test_cell_determines_state_and_age(cell, expected_state, expected_age):
    events = [Event(time, "a", value) for time, value in enumerate([4.0, 8.0, -2.0])]
    (read,) = Fold(cell).reads(events, [Query(9, "a")])
    assert read.state == expected_state
    assert read.age == expected_age
