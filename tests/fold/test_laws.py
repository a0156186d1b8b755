"""The seven laws of the fold, as seeded property tests."""

import pickle
import random
import tracemalloc

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toolz import concat, last, partition_all

from tests.synthetic_logs import create_random_log, fit_reach
from tinymesh.fold import Cell, Event, Fold, Group, Memory, Query, Snapshot, hold_back, in_order, last_value
from tinymesh.fold.grouping import create_group, get_group_key

SEEDS = st.integers(0, 2**32)


def append_arrival(history, arrival):
    """Append the time-invariant fields of `arrival` to `history`, so that any difference in order affects a read."""
    event = arrival.event
    return (*history, (event.node, event.value, event.actor, arrival.gap, arrival.hop, arrival.origin, arrival.tied))


def create_scenario(seed):
    """Return a fold that records every arrival, with random event and query records."""
    events, queries, relation = create_random_log(seed)
    fold = Fold(Cell((), append_arrival), relation, Cell((), append_arrival), fit_reach(events))
    return fold, list(events.records()), list(queries.records(events.names))


def get_time_invariant_fields(read):
    candidates = [(candidate.state, candidate.age, candidate.edge, candidate.passed) for candidate in read.candidates]
    return read.state, read.age, read.messages, candidates


def shift_event(event, ticks):
    known_at = None if event.known_at is None else event.known_at + ticks
    return attrs.evolve(event, time=event.time + ticks, known_at=known_at)


def filter_visible_events(events, node, query):
    return [
        event
        for event in events
        if event.node == node and event.episode == query.episode and event.ingestion_time < query.cutoff
    ]


@given(SEEDS)
def test_1_query_reads_exactly_the_events_before_its_cutoff(seed):
    fold, events, queries = create_scenario(seed)
    for read in fold.reads(events, queries):
        expected = [event.value for event in filter_visible_events(events, read.query.node, read.query)]
        assert [value for _, value, *_ in read.state] == expected


@given(SEEDS, st.integers(5, 55))
def test_1_later_events_change_no_read(seed, cutoff):
    fold, events, queries = create_scenario(seed)
    past_queries = [query for query in queries if query.cutoff <= cutoff]
    past_events = [event for event in events if event.ingestion_time < cutoff]
    future_events = [event for event in events if event.ingestion_time >= cutoff]
    delayed_events = [shift_event(event, 3) for event in future_events]
    changed_events = [attrs.evolve(event, value=99.0) for event in future_events]
    extra_events = [Event(cutoff, query.node, 9.0, "a0", ("x",), query.episode) for query in queries]
    expected = fold.reads(events, past_queries)
    assert fold.reads(past_events, past_queries) == expected
    assert fold.reads(past_events + delayed_events, past_queries) == expected
    assert fold.reads(past_events + changed_events, past_queries) == expected
    assert fold.reads(past_events + future_events + extra_events, past_queries) == expected


@given(SEEDS)
def test_2_reads_are_invariant_to_row_order(seed):
    fold, events, queries = create_scenario(seed)
    assert len({(*get_group_key(event), event.node) for event in events}) < len(events), "the log has no ties"
    shuffled_events = random.Random(seed).sample(events, len(events))
    assert fold.reads(shuffled_events, queries) == fold.reads(events, queries)


@given(SEEDS)
def test_3_age_is_cutoff_minus_last_update(seed):
    fold, events, queries = create_scenario(seed)

    def compute_age(node, query):
        times = [event.ingestion_time for event in filter_visible_events(events, node, query)]
        return query.cutoff - max(times) if times else None

    for read in fold.reads(events, queries):
        assert read.age == compute_age(read.query.node, read.query)
        for message in read.messages:
            assert message.age == compute_age(message.source, read.query)
        for candidate in read.candidates:
            assert candidate.age == read.query.cutoff - candidate.last.event.ingestion_time
            assert 0 < candidate.age <= fold.reach.max_age


@given(SEEDS, st.integers(1, 40))
def test_4_chunked_replay_with_snapshots_equals_one_replay(seed, chunk_size):
    fold, events, queries = create_scenario(seed)
    expected = list(concat(reads for reads, _ in fold.replay(in_order(events, queries))))
    checkpoint = pickle.dumps((Snapshot.of(Memory()), ()))
    actual = []
    for chunk in partition_all(chunk_size, sorted([*events, *queries], key=get_group_key)):
        snapshot, pending_records = pickle.loads(checkpoint)
        memory = snapshot.restore()
        complete_groups, pending_records = hold_back(pending_records, chunk)
        for group in complete_groups:
            reads, memory = fold.step(memory, group)
            actual += reads
        checkpoint = pickle.dumps((Snapshot.of(memory), pending_records))
    final_reads, _ = fold.step(memory, create_group(pending_records))
    assert [*actual, *final_reads] == expected


@given(SEEDS)
def test_4_reads_without_actor_states_equal_replay(seed):
    actor_fold, events, queries = create_scenario(seed)
    filtering_cell = Cell((), append_arrival, accepts=lambda arrival: not arrival.after_tie)
    fold = Fold(filtering_cell, actor_fold.relation)
    shuffled_queries = random.Random(seed).sample(queries, len(queries))
    reads_by_query = {read.query: read for reads, _ in fold.replay(in_order(events, queries)) for read in reads}
    assert fold.reads(events, shuffled_queries) == [reads_by_query[query] for query in shuffled_queries]


@given(SEEDS)
def test_5_episode_starts_with_empty_memory(seed):
    fold, events, queries = create_scenario(seed)
    episode_events = [event for event in events if event.episode == "e1"]
    episode_queries = [query for query in queries if query.episode == "e1"]
    assert fold.reads(events, episode_queries) == fold.reads(episode_events, episode_queries)


@given(SEEDS)
def test_5_step_does_not_mutate_its_arguments(seed):
    fold, events, queries = create_scenario(seed)
    memory = Memory()
    for group in in_order(events, queries):
        serialized_arguments = pickle.dumps((Snapshot.of(memory), group))
        reads, next_memory = fold.step(memory, group)
        assert pickle.loads(serialized_arguments) == (Snapshot.of(memory), group)
        assert fold.step(memory, group)[0] == reads
        memory = next_memory


@given(SEEDS)
def test_6_reads_are_invariant_to_a_time_shift(seed):
    fold, events, queries = create_scenario(seed)
    shifted_events = [shift_event(event, 10**12) for event in events]
    shifted_queries = [attrs.evolve(query, cutoff=query.cutoff + 10**12) for query in queries]
    expected = list(map(get_time_invariant_fields, fold.reads(events, queries)))
    assert list(map(get_time_invariant_fields, fold.reads(shifted_events, shifted_queries))) == expected


@given(SEEDS)
def test_7_memory_is_bounded_by_nodes_and_live_actors(seed):
    events, _, relation = create_random_log(seed)
    fold = Fold(last_value(), relation, last_value(), fit_reach(events))
    rng = random.Random(seed)
    unique_actor_events = [Event(time, f"n{rng.randrange(6)}", 1.0, f"actor-{time}") for time in range(300)]
    _, memory = last(fold.replay(in_order(unique_actor_events)))
    assert len(memory.nodes) == 6
    assert len(memory.actors) == len(memory.expiry)
    assert len(memory.actors) <= fold.reach.max_age + 1
    assert sum(map(len, memory.visits.values())) <= 6 * 3


@pytest.mark.parametrize("node_count", [100, 30_000])
def test_7_step_shares_structure_with_the_previous_memory(node_count):
    fold = Fold(last_value())
    _, memory = fold.step(Memory(), Group(0, tuple(Event(0, node, 1.0) for node in range(node_count))))
    tracemalloc.start()
    _, next_memory = fold.step(memory, Group(1, (Event(1, 7, 2.0),), (Query(1, 7),)))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10_000
    assert next_memory.nodes[8] is memory.nodes[8]
    assert memory.nodes[7].state == 1.0
    assert next_memory.nodes[7].state == 2.0
