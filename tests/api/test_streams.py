"""Streams against the batch path, and validation of their arguments."""

import json
import subprocess
import sys

import attrs
import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import COLUMNS, FAST_TRAINING
from tests.api.stream_helpers import collect_forecasts, observe_row, sort_forecasts
from tests.synthetic_logs import START_TIME, simulate_shuttles
from tinymesh.fold import InputError, OrderError


def create_irregular_table():
    """Return events with ties, delays, two episodes, missing actors and ids that training does not contain."""
    rng = np.random.default_rng(0)
    table = simulate_shuttles()
    table["time"] = table["time"] // 120 * 120
    table["day"] = (np.arange(900) >= 420).astype(int)
    table["time"][0] -= 1  # Forecasts would otherwise be rounded to the grid, which hides differences.
    table["known_at"] = table["time"] + 120 * (rng.random(900) < 0.1)
    table["stop"][-40::7] = "new"
    table["line"][-60::5] = "green"
    table["trip"][::31] = None
    table["other"] = rng.normal(size=900)
    return table


@pytest.mark.parametrize("arm", ["topology/true", "memory/true", "actor/true", "actor/permuted"])
@pytest.mark.parametrize(
    ("build_task", "value_columns"),
    [(tinymesh.next_gap, None), (tinymesh.next_value, ["load", "other"])],
    ids=["gap", "value"],
)
def test_stream_matches_batch(tmp_path, arm, build_task, value_columns):
    log = tinymesh.read_events(
        create_irregular_table(), **COLUMNS, episode="day", known_at="known_at", value=value_columns
    )
    model = tinymesh.fit(build_task(log), arm, **FAST_TRAINING)
    events = list(log.events.records())
    expected = sort_forecasts(model.predict(log))
    assert np.isfinite(expected).all()
    assert len(np.unique(expected)) > 100
    np.testing.assert_allclose(collect_forecasts(model.stream(), events), expected, rtol=1e-4, atol=1e-4)

    split_row = next(row for row in range(600, 900) if events[row].ingestion_time != events[row - 1].ingestion_time)
    model.stream(attrs.evolve(log, events=log.events[:split_row])).save(tmp_path / "stream")
    actual = collect_forecasts(tinymesh.resume(tmp_path / "stream"), events[split_row:])
    np.testing.assert_allclose(actual, expected[-len(actual) :], rtol=1e-4, atol=1e-4)


def test_stream_resumes_in_a_new_process(model, tmp_path):
    rows = [(START_TIME + 100 * index, f"s{index % 3}", f"t{index // 2}") for index in range(6)]
    stream = model.stream()
    for index, (time, stop, trip) in enumerate(rows):
        if index == 3:
            stream.save(tmp_path / "stream")
        stream.observe(time, stop, actor=trip, category="red")
    program = f"""
import sys, tinymesh
stream = tinymesh.resume(sys.argv[1])
for time, stop, trip in {rows[3:]}:
    stream.observe(time, stop, actor=trip, category="red")
print([stream.predict(["s1", "s4"]).quantiles.tolist() for _ in range(2)])"""
    process = subprocess.run([sys.executable, "-c", program, tmp_path / "stream"], capture_output=True, check=True)
    assert json.loads(process.stdout) == [stream.predict(["s1", "s4"]).quantiles.tolist()] * 2


def test_observe_defaults_to_the_current_episode():
    table = {**simulate_shuttles(), "day": np.arange(900) // 78 + 1}
    task = tinymesh.next_gap(tinymesh.read_events(table, **COLUMNS, episode="day"))
    stream = tinymesh.fit(task, "memory/true", steps=0).stream(table)
    stream.observe(int(table["time"].max()) + 1, "s0", category="red")
    assert stream.memory.episode == "12"
    assert len(stream.memory.nodes) == 6


def test_float_and_boolean_ids_match_in_a_frame_a_csv_file_and_a_stream(tmp_path):
    index = np.arange(900)
    frame = pd.DataFrame(simulate_shuttles())
    frame = frame.assign(
        stop=(index % 6).astype(float), line=frame.line == "red", trip=np.where(index % 31, index // 6, np.nan)
    ).sort_values("time")
    frame.to_csv(tmp_path / "events.csv")
    model = tinymesh.fit(tinymesh.next_gap(tinymesh.read_events(frame, **COLUMNS)), **FAST_TRAINING)
    batch = model.predict(frame)
    assert model.predict(tmp_path / "events.csv").prediction.tolist() == batch.prediction.tolist()
    stream = model.stream()
    for row in frame.itertuples():
        observe_row(stream, row)
    assert stream.predict(row.stop).prediction[0] == pytest.approx(batch.prediction[-1], rel=1e-4)


def test_cutoff_at_an_event_time_excludes_that_event(model):
    stream = model.stream()
    stream.observe(5, "s0", actor="t", category="red")
    assert stream.predict("s1").prediction != stream.predict("s1", 5).prediction
    assert stream.predict("s1", 5).prediction == model.stream().predict("s1", 5).prediction


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (
            lambda stream: stream.observe(START_TIME - 2, "s0", category="red"),
            OrderError,
            f"is out of order after time {START_TIME}",
        ),
        (lambda stream: stream.observe(START_TIME + 4, "s0"), InputError, "1 categories"),
        (lambda stream: stream.observe("2024-01-01T00:00:09.5Z", "s0", category="red"), InputError, "finer than"),
        (lambda stream: stream.observe(START_TIME + 1, None, category="red"), InputError, "has no node"),
        (lambda stream: stream.observe(START_TIME + 1, category="red"), InputError, "node is required"),
        (lambda stream: stream.observe(START_TIME * 1000, "s0", category="red"), InputError, "far beyond"),
        (lambda stream: stream.observe(pd.NaT, "s0", category="red"), InputError, "NaT is not a time"),
        (lambda stream: stream.predict("s1", START_TIME - 1), OrderError, f"cutoff {START_TIME - 1}"),
        (lambda stream: stream.predict(), InputError, "node is required"),
    ],
)
def test_invalid_call_raises_and_leaves_the_stream_unchanged(model, call, error_type, message):
    stream = model.stream()
    stream.observe(START_TIME, "s0", actor="t", category="red")
    expected = stream.predict("s1").prediction
    with pytest.raises(error_type, match=message):
        call(stream)
    assert stream.latest.time == START_TIME
    assert stream.predict("s1").prediction == expected


@pytest.fixture(scope="module")
def numeric_id_model():
    table = pd.DataFrame(simulate_shuttles()).replace({"s0": "1.1", "s1": "007", "red": "2.5"})
    return tinymesh.fit(tinymesh.next_gap(tinymesh.read_events(table, **COLUMNS)), steps=0)


@pytest.mark.parametrize(
    ("node", "category", "expected"),
    [
        ("1.10", "2.50", ("1.10", "2.50")),
        ("7", "02.5", ("7", "02.5")),
        (1.1, 2.5, ("1.1", "2.5")),
        (7, "x", ("007", "x")),
    ],
)
def test_text_ids_match_exactly_and_numbers_match_by_value(numeric_id_model, node, category, expected):
    stream = numeric_id_model.stream()
    stream.observe(START_TIME, node, category=category)
    assert (stream.latest.node, *stream.latest.category) == expected
    table = {"time": [START_TIME], "stop": ["s2"], "trip": ["t"], "line": ["blue"]}
    batch = numeric_id_model.predict(table, {"cutoff": [START_TIME + 1], "stop": [node]})
    assert stream.predict(node).node.tolist() == batch.node.tolist()
