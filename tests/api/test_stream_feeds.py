"""Streams of late, repeated and tied events. All data is simulated."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import COLUMNS
from tests.api.stream_helpers import STOPS, create_sorted_table, observe_row
from tinymesh import InputError
from tinymesh.fold import OrderError


@pytest.fixture
def table():
    return create_sorted_table()


def test_late_and_repeated_events_match_batch_with_the_same_known_at(model, table, tmp_path):
    rng = np.random.default_rng(0)
    feed = pd.concat([table, table.sample(frac=0.2, random_state=0)], ignore_index=True)
    feed = feed.iloc[np.argsort(feed.time + rng.integers(0, 300, len(feed)), kind="stable")]
    distinct_rows = feed.drop_duplicates().assign(known_at=lambda frame: frame.time.cummax())
    assert (distinct_rows.known_at > distinct_rows.time).mean() > 0.2

    stream = model.stream(lateness=300)
    streamed_quantiles = []
    queries = []
    for index, row in enumerate(feed.itertuples()):
        observe_row(stream, row)
        if index % 25 == 0:
            cutoff = stream.latest.ingestion_time
            streamed_quantiles.append(stream.predict(STOPS, cutoff).quantiles)
            queries += [(cutoff, stop) for stop in STOPS]
        if index == 800:
            stream.save(tmp_path / "stream")
            stream = tinymesh.resume(tmp_path / "stream")

    duplicates = distinct_rows[::9].assign(known_at=lambda frame: frame.known_at + 5)
    log = tinymesh.read_events(pd.concat([distinct_rows, duplicates]), **COLUMNS, known_at="known_at")
    batch = model.predict(log, pd.DataFrame(queries, columns=["cutoff", "stop"]))
    assert log.masks["repeated_rows"] == 100
    np.testing.assert_allclose(np.vstack(streamed_quantiles), batch.quantiles, rtol=1e-4, atol=1e-3)


def test_late_event_error_reports_the_required_lateness(model, table):
    stream = model.stream(table, lateness=10)
    with pytest.raises(OrderError, match="lateness=25 seconds"):
        stream.observe(int(table.time.max()) - 25, "s0", actor="new", category="red")


def test_negative_lateness_is_rejected(model):
    with pytest.raises(InputError, match="lateness must be"):
        model.stream(lateness=-1)


def test_rejected_table_row_does_not_discard_the_other_rows(model, table):
    stream = model.stream(table[:500], lateness=30)
    poll = table[500:510].assign(trip=None)
    poll.loc[509, "time"] = table.time[499] - 31
    with pytest.raises(OrderError, match="1 rows were refused"):
        stream.advance(iter([table[:0], poll]))
    assert stream.memory.seen == 509


def test_repeated_events_are_ignored(model, table):
    reference = model.stream(table[:800])
    stream = model.stream(table[:800])
    stream.advance(table[790:800])
    for index, row in enumerate(table[800:].itertuples(), 800):
        observe_row(reference, row)
        if index % 20 == 0:
            stream.advance(table[index - 2 : index + 1])
        else:
            observe_row(stream, row)
            observe_row(stream, row)
    assert stream.predict(STOPS).quantiles.tolist() == reference.predict(STOPS).quantiles.tolist()


def test_gap_quantiles_are_at_least_the_elapsed_time(model, table):
    cutoff = int(table.time[799]) + 900
    elapsed = cutoff - table[:800].groupby("stop").time.max().to_numpy()
    assert (model.stream(table[:800]).predict(STOPS, cutoff).quantiles >= elapsed[:, None]).all()


def test_concurrent_forecasts_match_sequential_forecasts(model, table):
    stream = model.stream(table)
    expected = [stream.predict(stop).prediction[0] for stop in STOPS]
    assert len(set(expected)) == len(STOPS)
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            actual = list(pool.map(lambda stop: stream.predict(stop).prediction[0], STOPS * 100))
    finally:
        sys.setswitchinterval(switch_interval)
    assert actual == expected * 100
