"""The vectorized indices equal the record-by-record fold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.synthetic_logs import create_random_log, fit_reach
from tinymesh.fold import Cell, Events, Fold, InputError, Names, Queries, Relation
from tinymesh.fold.common.array_ops import NULL_INDEX, create_chunk_slices
from tinymesh.fold.index.asof_join import Horizon, Messages, Sequences, partition_queries
from tinymesh.fold.index.candidates import ActorLocationIndex
from tinymesh.fold.index.event_deltas import Gaps
from tinymesh.fold.targets import LABEL_DEFINITIONS

SEEDS = st.integers(0, 2**32)
LAST_ARRIVAL_CELL = Cell(None, lambda _, arrival: arrival)


@given(SEEDS, st.sampled_from([0, 10**12, 2**61]))
def test_asof_join_equals_the_fold(seed, time_shift):
    events, queries, relation = create_random_log(seed)
    events.time[events.episode == 1] += time_shift
    queries.cutoff[queries.episode == 1] += time_shift
    reads = Fold(LAST_ARRIVAL_CELL, relation).reads(events.records(), queries.records(events.names))
    padded_records = [*events.records(), None]
    sequences = Sequences.from_events(events, events.node)
    horizon = Horizon.from_queries(events, queries)

    latest_rows = sequences.rows[sequences.find_latest(queries.node, horizon)]
    assert [padded_records[row] for row in latest_rows] == [read.state and read.state.event for read in reads]

    messages = Messages.from_relation(relation, sequences, queries.node, horizon, slice(0, len(queries)))
    assert messages.counts.tolist() == [len(read.messages) for read in reads]
    expected_events = [message.state.event for read in reads for message in read.messages]
    assert [padded_records[row] for row in sequences.rows[messages.position]] == expected_events
    weights = [np.array([message.weight for message in read.messages]) for read in reads]
    np.testing.assert_allclose(messages.weight, [*(row / row.sum()) for row in weights])


@given(SEEDS, st.sampled_from([5, 10**5]))
def test_candidate_index_equals_the_fold(seed, chunk_size):
    events, queries, _ = create_random_log(seed, event_count=300, actor_count=12)
    reach = fit_reach(events)
    records = list(events.records())
    reads = Fold(LAST_ARRIVAL_CELL, None, LAST_ARRIVAL_CELL, reach).reads(records, queries.records(events.names))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("tinymesh.fold.index.candidates.PAIR_CHUNK_SIZE", chunk_size)
        index = ActorLocationIndex.from_events(events, reach)
        candidates = index.find_candidates(queries, Horizon.from_queries(events, queries))
    assert any(len(read.candidates) == reach.candidates for read in reads)
    for read, *columns in zip(reads, candidates.row, candidates.edge, candidates.passed, strict=True):
        actual = [(records[row], edge, passed) for row, edge, passed in zip(*columns, strict=True) if row != NULL_INDEX]
        assert actual == [(candidate.last.event, candidate.edge, candidate.passed) for candidate in read.candidates]


@given(SEEDS, st.sampled_from(["gap", "value"]))
def test_vectorized_measurements_equal_those_of_arrivals(seed, label_name):
    events, _, _ = create_random_log(seed)
    measurement = LABEL_DEFINITIONS[label_name](max_gap=4).measurement
    expected = []
    Fold(Cell(None, lambda _, arrival: expected.append(measurement.measure_arrival(arrival, 1)))).reads(
        events.records(), []
    )
    gaps = Gaps.from_events(events, Sequences.from_events(events, events.node))
    np.testing.assert_array_equal(measurement.measure_events(events, gaps, 1), expected)


@given(SEEDS)
def test_find_latest_is_invariant_to_query_chunking(seed):
    rng = np.random.default_rng(seed)
    events = Events.from_columns(Names(range(6)), rng.integers(900, size=600), rng.choice([1, 2, 4], 600))
    queries = Queries.from_columns(np.sort(rng.integers(-50, 950, size=1000)), rng.integers(NULL_INDEX, 6, size=1000))
    sequences = Sequences.from_events(events, events.node)
    horizon = Horizon.from_queries(events, queries)
    chunks = [sequences.find_latest(queries.node[rows], horizon[rows]) for rows in create_chunk_slices(1000, 100)]
    np.testing.assert_array_equal(np.concatenate(chunks), sequences.find_latest(queries.node, horizon))


def test_too_many_incidences_are_rejected():
    star = Relation.from_codes(range(100_001), np.arange(1, 100_001), np.zeros(100_000, np.int64), np.ones(100_000))
    with pytest.raises(InputError, match="limit"):
        partition_queries(star, np.zeros(30_000, np.int64))
