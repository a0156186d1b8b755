"""Models that read a timetable, in the batch path and in a stream. All data is simulated."""

from functools import partial

import attrs
import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import COLUMNS, FAST_TRAINING
from tests.api.stream_helpers import STOPS, create_sorted_table, observe_row
from tests.synthetic_logs import simulate_shuttles
from tinymesh import InputError

WEEK = 7 * 86_400


@pytest.fixture
def table():
    return create_sorted_table()


def create_timetable(table):
    """Return the events of `table` as a log, with times rounded down to 10 seconds."""
    return tinymesh.read_events(table.assign(time=table.time // 10 * 10), **COLUMNS)


def compute_first_stop_error(model, table):
    """Return the median absolute error of `model` at the first stop of `table`."""
    predictions = model.predict(table)
    return np.nanmedian(np.abs(predictions.prediction - predictions.happened())[predictions.node == "s0"])


@pytest.mark.parametrize(
    "build_task",
    [tinymesh.next_gap, tinymesh.next_wait, tinymesh.next_arrival, partial(tinymesh.next_gap, of="actor")],
    ids=["gap", "wait", "arrival", "actor_gap"],
)
def test_plan_baseline_is_exact_for_an_exact_timetable(table, build_task):
    log = tinymesh.read_events(table, **COLUMNS)
    study = tinymesh.study(build_task(log, timetable=log), arms="plan")
    assert study.score("plan") == 0
    assert study.score("plan", "coverage") >= 1 - study.score("plan", "censored_share") - 1e-9


def test_plan_baseline_is_exact_for_arrivals_on_a_loop():
    laps = {"time": np.arange(300) * 60, "stop": STOPS * 50, "trip": ["only"] * 300}
    log = tinymesh.read_events(laps, time="time", node="stop", actor="trip")
    assert tinymesh.study(tinymesh.next_arrival(log, (1, 5), timetable=log), arms="plan").score("plan") == 0


def test_timetable_with_disjoint_nodes_is_rejected(table):
    log = tinymesh.read_events(table, **COLUMNS)
    with pytest.raises(InputError, match="none of the events' nodes"):
        tinymesh.next_gap(log, timetable=create_timetable(table.assign(stop="x" + table.stop)))


def test_saved_timetable_is_used_by_streams_and_can_be_replaced(table, tmp_path):
    task = tinymesh.next_gap(tinymesh.read_events(table, **COLUMNS), timetable=create_timetable(table))
    tinymesh.fit(task, **FAST_TRAINING).save(tmp_path / "model")
    model = tinymesh.load(tmp_path / "model")
    stream = model.stream(table[:800])
    streamed_quantiles = []
    for row in table[800:].itertuples():
        observe_row(stream, row)
        streamed_quantiles.append(stream.predict(row.stop).quantiles[0])
    np.testing.assert_allclose(streamed_quantiles, model.predict(table).quantiles[800:], rtol=1e-4)

    next_week = pd.DataFrame(simulate_shuttles(seed=1)).assign(time=lambda frame: frame.time + WEEK)
    assert compute_first_stop_error(model.with_timetable(create_timetable(next_week)), next_week) < 25
    assert compute_first_stop_error(model, next_week) > 60


def test_stream_of_a_model_with_an_mbta_schedule_requires_plan(subway):
    task = tinymesh.mbta(subway)
    model = tinymesh.fit(task, **FAST_TRAINING)
    row = len(task.target) - 5000
    node = task.table()["node"][row]
    stream = model.stream(attrs.evolve(task, events=task.events[task.events.time < task.queries.cutoff[row]]))
    with pytest.raises(InputError, match="timetable"):
        stream.predict(node)
    predictions = stream.predict(node, plan=task.queries.plan[row])
    np.testing.assert_allclose(predictions.quantiles[0], model.predict(task).quantiles[row], rtol=1e-4)
