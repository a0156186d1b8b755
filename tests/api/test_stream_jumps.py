"""Streams that receive timestamps far ahead of the other events. All data is simulated."""

import pickle

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import COLUMNS
from tests.api.stream_helpers import STOPS, create_sorted_table, observe_row
from tinymesh import TinymeshWarning
from tinymesh.fold import OrderError
from tinymesh.shell.storage.model_file import load_model

HOUR = 3600
DAY = 24 * HOUR
YEAR = 365 * DAY

ignore_rollbacks = pytest.mark.filterwarnings("ignore::tinymesh.TinymeshWarning")


@pytest.fixture
def table():
    return create_sorted_table()


@pytest.mark.parametrize("history_length", [0, 800])
def test_event_with_a_wrong_year_is_parked(model, table, history_length, tmp_path):
    history = table[:history_length] if history_length else None
    reference = model.stream(history)
    stream = model.stream(history)
    stream.observe("2203-11-16 09:00:00", "s0", actor="t", category="red")
    stream.save(tmp_path / "stream")
    stream = tinymesh.resume(tmp_path / "stream")
    reference.advance(table[history_length:][:50])
    with pytest.warns(TinymeshWarning, match="parked"):
        stream.advance(table[history_length:][:50])
    assert stream.predict(STOPS).quantiles.tolist() == reference.predict(STOPS).quantiles.tolist()
    assert [event.actor for event in stream.parked] == ["t"]


def test_parked_event_is_ingested_when_the_stream_reaches_its_time(model, table):
    table.loc[850:, "time"] += 40_000
    stream = model.stream(table[:845])
    with pytest.warns(TinymeshWarning):
        for row in table.iloc[[850, *range(845, 850), *range(851, 900)]].itertuples():
            observe_row(stream, row)
    assert not stream.parked
    np.testing.assert_allclose(stream.predict(STOPS).quantiles, model.stream(table).predict(STOPS).quantiles, rtol=1e-4)


def test_confirmed_jump_is_not_rolled_back(model, table):
    table.loc[850:, "time"] += 40_000
    stream = model.stream(table[:845])
    stream.advance(table[845:])
    with pytest.raises(OrderError):
        stream.observe(int(table.time[849]) + 1, "s0", actor="t", category="red")


def test_wrong_years_in_the_history_and_in_repeated_polls_are_parked_once(model, table):
    stray_rows = [100, 200, 300, 400]
    history = table[:500].copy()
    history.loc[stray_rows, "time"] += 366 * DAY
    reference = model.stream(history.drop(stray_rows))
    reference.advance(table[500:510])
    stream = model.stream(history, lateness=600)
    with pytest.warns(TinymeshWarning):
        for index in range(500, 510):
            stream.advance(table[index - 3 : index + 1])
            stream.advance(history[300:301])
    cutoff = int(table.time[509]) + 1
    with pytest.warns(TinymeshWarning):
        predictions = stream.predict(STOPS, cutoff)
    np.testing.assert_allclose(predictions.quantiles, reference.predict(STOPS, cutoff).quantiles, rtol=1e-4)
    assert len(stream.parked) == len(stray_rows)


def create_feed(start_time, count, step=60):
    """Return `count` valid rows that start after the time `start_time`, `step` seconds apart."""
    index = np.arange(count)
    columns = {"time": start_time + step * (index + 1), "stop": np.take(STOPS, index % 6), "trip": index // 6}
    return pd.DataFrame(columns).assign(trip=lambda frame: "n" + frame.trip.astype(str), line="red")


def observe_rows(stream, table):
    for row in table.itertuples():
        observe_row(stream, row)


def assert_equals_batch(stream, model, table):
    """Assert that the forecasts of `stream` just after `table` are those of the batch path on `table`."""
    cutoff = int(table.time.max()) + 1
    expected = model.predict(table, {"cutoff": [cutoff] * len(STOPS), "stop": STOPS})
    np.testing.assert_allclose(stream.predict(STOPS, cutoff).quantiles, expected.quantiles, rtol=1e-4)


@ignore_rollbacks
@pytest.mark.parametrize("history_length", [0, 800])
@pytest.mark.parametrize(
    ("stray_rows", "offsets"),
    [
        pytest.param([0], 10 * HOUR, id="first-ten-hours"),
        pytest.param([60], 10 * HOUR, id="ten-hours"),
        pytest.param([140], 20 * 60, id="twenty-minutes"),
        pytest.param(range(0, 149, 2), YEAR, id="alternating-years"),
        pytest.param(range(0, 149, 2), 10 * HOUR, id="alternating-hours"),
        pytest.param(range(100), YEAR, id="consecutive-years"),
        pytest.param(range(40, 140), 10 * HOUR, id="corrected-clock"),
        pytest.param(range(40, 140), YEAR * np.arange(1, 101), id="increasing-years"),
        pytest.param(range(40, 140), YEAR * np.arange(100, 0, -1), id="decreasing-years"),
        pytest.param(range(40, 140), [10 * HOUR] + [YEAR] * 99, id="hours-then-years"),
    ],
)
def test_strays_do_not_affect_valid_events(model, table, history_length, stray_rows, offsets):
    history = table[:history_length]
    feed = create_feed(int(table.time[799]), 150)
    valid_rows = feed.drop(stray_rows)
    feed.loc[stray_rows, "time"] += offsets
    stream = model.stream(history if history_length else None)
    observe_rows(stream, feed)
    assert len(stream.parked) == len(stray_rows)
    assert_equals_batch(stream, model, pd.concat([history, valid_rows]))


@ignore_rollbacks
@pytest.mark.parametrize("use_history", [False, True], ids=["advance", "history"])
@pytest.mark.parametrize("year_rows", [[], range(0, 800, 4)], ids=["hours", "hours-and-years"])
def test_strays_in_a_table_do_not_block_later_events(model, table, use_history, year_rows, tmp_path):
    stray_table = table[:800].copy()
    stray_table.loc[year_rows, "time"] += YEAR
    stray_table.loc[799, "time"] += 10 * HOUR
    stream = model.stream(stray_table if use_history else None)
    if not use_history:
        stream.advance(stray_table)
    stream.save(tmp_path / "stream")
    stream = tinymesh.resume(tmp_path / "stream")
    stream.advance(table[800:])
    assert_equals_batch(stream, model, table.drop([*year_rows, 799]))


@ignore_rollbacks
def test_valid_events_after_a_pause_roll_back_a_stray(model, table):
    feed = create_feed(int(table.time.max()) + 6 * HOUR, 5)
    stream = model.stream(table)
    stream.observe(int(table.time.max()) + 10 * HOUR, "s0", actor="stray", category="red")
    observe_rows(stream, feed)
    assert_equals_batch(stream, model, pd.concat([table, feed]))


@ignore_rollbacks
def test_cutoff_in_a_real_pause_discards_no_event(model, table):
    feed = create_feed(int(table.time.max()) + 6 * HOUR, 5)
    stream = model.stream(table)
    observe_rows(stream, feed)
    assert_equals_batch(stream, model, table)
    assert_equals_batch(stream, model, pd.concat([table, feed]))


@ignore_rollbacks
def test_time_per_stray_is_amortized_constant(model, table, cell_calls):
    feed = create_feed(int(table.time.max()), 600)
    feed.loc[::2, "time"] += YEAR
    observe_rows(model.stream(table), feed)
    assert len(cell_calls) < 20 * len(feed)


@ignore_rollbacks
def test_reapplied_strays_do_not_confirm_a_jump_after_resuming(model, table, tmp_path):
    feed = create_feed(int(table.time.max()), 72)
    feed.loc[::2, "time"] += 10 * HOUR
    stream = model.stream(table)
    observe_rows(stream, feed[:-1])
    stream.save(tmp_path / "stream")
    stream = tinymesh.resume(tmp_path / "stream")
    observe_rows(stream, feed[-1:])
    assert_equals_batch(stream, model, pd.concat([table, feed[1::2]]))


@ignore_rollbacks
@pytest.mark.parametrize("is_resumed", [False, True])
def test_parked_event_that_a_stray_made_due_is_parked_again(model, table, is_resumed):
    feed = create_feed(int(table.time.max()), 60)
    stream = model.stream(table)
    stream.observe(int(feed.time.max()) + 30, "s0", actor="early", category="red")
    observe_rows(stream, feed[:-1])
    stream.observe(int(feed.time.max()) + YEAR, "s0", actor="stray", category="red")
    if is_resumed:
        stream = pickle.loads(pickle.dumps(stream))
    observe_rows(stream, feed[-1:])
    assert [event.actor for event in stream.parked] == ["early", "stray"]


@ignore_rollbacks
def test_real_jump_past_many_parked_events_ingests_them(model, table):
    feed = create_feed(int(table.time.max()), 200)
    feed.loc[::2, "time"] += DAY
    next_day = create_feed(int(feed.time.max()), 40)
    stream = model.stream(table)
    observe_rows(stream, pd.concat([feed, next_day]))
    assert not stream.parked
    assert stream.memory.seen == len(table) + len(feed) + len(next_day)


@pytest.mark.parametrize("history_length", [0, 800])
def test_event_with_a_past_year_is_rejected(model, table, history_length):
    stream = model.stream(table[:history_length] if history_length else None)
    stream.advance(table[800:810])
    with pytest.raises(OrderError):
        stream.observe(int(table.time[810]) - YEAR, "s0", actor="stray", category="red")


def test_confirmed_jumps_are_not_stored(model, table, tmp_path):
    stream = model.stream(table)
    observe_rows(stream, create_feed(int(table.time.max()) + HOUR, 130))
    stream.save(tmp_path / "stream")
    assert load_model(tmp_path / "stream", None).checkpoint.before_jump is None


@pytest.fixture(scope="module")
def episode_model():
    log = tinymesh.read_events(create_sorted_table().assign(day="first"), **COLUMNS, episode="day")
    return tinymesh.fit(tinymesh.next_gap(log), "memory/true", steps=0)


@ignore_rollbacks
@pytest.mark.parametrize(
    ("stray_episode", "valid_episode"), [("second", "second"), ("wrong date", "first"), ("first", "second")]
)
def test_stray_at_an_episode_boundary_blocks_no_event(episode_model, table, stray_episode, valid_episode):
    end_time = int(table.time.max())
    stream = episode_model.stream(table.assign(day="first"))
    stream.observe(end_time + YEAR, "s0", category="red", episode=stray_episode)
    stream.observe(end_time + 60, "s0", category="red", episode=valid_episode)
    assert (stream.memory.time, stream.memory.episode) == (end_time + 60, valid_episode)


@ignore_rollbacks
def test_stray_in_the_history_does_not_reopen_its_episode(episode_model, table):
    history = table.assign(day=np.where(table.index < 500, "first", "second"))
    history.loc[100, "time"] += YEAR
    assert episode_model.stream(history).memory.episode == "second"


@pytest.fixture(scope="module")
def counts():
    hours = pd.date_range("2024-01-01", periods=300, freq="h")
    return pd.DataFrame(np.random.default_rng(0).poisson(9.0, (300, 2)), hours, ["a", "b"])


@pytest.fixture(scope="module")
def series_model(counts):
    return tinymesh.fit(tinymesh.from_series(counts), steps=0)


@pytest.mark.parametrize("offset_hours", [10, 365 * 24])
def test_stray_series_step_does_not_affect_valid_steps(series_model, counts, offset_hours, tmp_path):
    stream = series_model.stream(counts[:280])
    with pytest.warns(TinymeshWarning, match="parked"):
        for index, (time, row) in enumerate(counts[280:].iterrows()):
            if index in (0, 3):
                stream.observe([50, 50], time + pd.Timedelta(hours=offset_hours))
                stream.save(tmp_path / "stream")
                stream = tinymesh.resume(tmp_path / "stream")
            stream.observe(row.tolist(), time)
    np.testing.assert_allclose(stream.predict().prediction, series_model.stream(counts).predict().prediction, rtol=1e-4)
