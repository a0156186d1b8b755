"""Forecasts after the last scheduled time of a model's timetable. All data is simulated."""

import functools

import numpy as np
import pandas as pd
import pytest
from attrs import evolve

import tinymesh
from tests.api.conftest import COLUMNS, FAST_TRAINING
from tests.api.stream_helpers import create_sorted_table, observe_row
from tests.synthetic_logs import simulate_shuttles
from tinymesh.shell.runtime.device import select_device
from tinymesh.shell.training.trainer import Trainer

WEEK = 7 * 86_400
TABLE = create_sorted_table()
TIMETABLE = TABLE[:800].assign(time=TABLE.time // 10 * 10)
TASK_BUILDERS = {
    "gap": tinymesh.next_gap,
    "wait": tinymesh.next_wait,
    "arrival": tinymesh.next_arrival,
    "actor-gap": functools.partial(tinymesh.next_gap, of="actor"),
}


def create_task(target):
    timetable = tinymesh.read_events(TIMETABLE, **COLUMNS)
    return TASK_BUILDERS[target](tinymesh.read_events(TABLE, **COLUMNS), timetable=timetable)


def create_dataset(target, family):
    task = create_task(target)
    return Trainer(task, task.settings, select_device("CPU")).get_dataset(tinymesh.Arm(family, like=family))


@pytest.fixture(scope="module")
def gap_model():
    return tinymesh.fit(create_task("gap"), **FAST_TRAINING)


@pytest.mark.parametrize(
    ("target", "family"),
    [("gap", "memory"), ("wait", "topology"), ("arrival", "actor"), ("actor-gap", "actor")],
)
def test_training_includes_samples_with_a_hidden_plan(target, family):
    dataset = create_dataset(target, family)
    column = dataset.spec.column_names["queries"].index("has_planned_wait")
    has_plan = dataset.train.buffers.context[:, column]
    assert not has_plan[-len(has_plan) // 10 :].any()


def test_expired_timetable_gives_no_plan_for_a_reused_actor_id():
    spec = create_dataset("arrival", "actor").spec
    log = tinymesh.read_events(
        pd.DataFrame(simulate_shuttles(5)).assign(time=lambda frame: frame.time + WEEK), **COLUMNS
    )
    rows = np.arange(len(log.events))
    events, queries = spec.subject.create_default_queries(log.events, rows, np.copy, spec.vocabulary)

    def read_plan(feature_spec):
        return feature_spec.context_reader.index_events(feature_spec, events).read_queries(queries).queries.plan

    assert np.isnan(read_plan(spec)).all()
    assert not np.isnan(read_plan(evolve(spec, timetable_expires=False))).any()


def test_status_reports_the_expiry_and_the_forecast_remains(gap_model):
    end_time = TIMETABLE.time.max()
    predictions = gap_model.predict(TABLE, {"cutoff": [end_time, end_time + 1], "stop": ["s1", "s1"]})
    assert predictions.status.tolist() == ["ok", "timetable_expired"]
    assert np.isfinite(predictions.quantiles).all()


def test_replacing_the_timetable_clears_the_status(gap_model):
    renewed_model = gap_model.with_timetable(tinymesh.read_events(TABLE, **COLUMNS))
    assert set(renewed_model.predict(TABLE).status[:-1]) == {"ok"}


def test_stream_of_a_loaded_model_reports_the_expiry_as_batch_does(gap_model, tmp_path):
    gap_model.save(tmp_path / "model")
    stream = tinymesh.load(tmp_path / "model").stream(TABLE[:790])
    results = []
    for row in TABLE[790:810].itertuples():
        observe_row(stream, row)
        results.append(stream.predict(row.stop))
    batch = gap_model.predict(TABLE)
    statuses = [result.status[0] for result in results]
    assert set(statuses) == {"ok", "timetable_expired"}
    assert statuses == batch.status[790:810].tolist()
    np.testing.assert_allclose([result.quantiles[0] for result in results], batch.quantiles[790:810], rtol=1e-4)
