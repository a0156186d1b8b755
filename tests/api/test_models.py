"""Fitting a model and forecasting with it."""

import itertools

import numpy as np
import pandas as pd
import pytest
from tinygrad import nn

import tinymesh
from tests.api.conftest import COLUMNS, OPTIONS
from tests.synthetic_logs import START_TIME, simulate_shuttles
from tinymesh.fold import InputError
from tinymesh.fold.evaluation.metrics import Forecast


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ({"cutoff": [START_TIME * 1000], "stop": ["s0"]}, "far beyond"),
        (pd.DataFrame({"cutoff": [START_TIME, None], "stop": ["s0", None]}), "row 2, column 'cutoff'"),
    ],
)
def test_invalid_cutoffs_are_rejected(model, queries, message):
    with pytest.raises(InputError, match=message):
        model.predict(pd.DataFrame(simulate_shuttles()), queries)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda log, task: tinymesh.next_gap(log, edges=(["s0", "s1"], ["s1", "s2"])), "edges must be a list"),
        (lambda log, task: tinymesh.next_gap(pd.DataFrame(simulate_shuttles())), "come from `read_events`"),
        (lambda log, task: tinymesh.fit(log), "a task is needed"),
        (lambda log, task: tinymesh.study(task, seeds=3), "seeds must be a list"),
        (lambda log, task: tinymesh.fit(task, head=nn.Linear(3, 3), steps=0), "must make a head"),
    ],
)
def test_arguments_of_the_wrong_type_are_rejected(task, call, message):
    with pytest.raises(InputError, match=message):
        call(tinymesh.read_events(simulate_shuttles(), **COLUMNS), task)


def test_millisecond_ticks_give_nearly_the_same_forecasts(model):
    table = simulate_shuttles()
    predictions = model.predict({**table, "time": table["time"] + 0.25})
    assert predictions.rate == 1000
    np.testing.assert_allclose(predictions.prediction, model.predict(table).prediction, rtol=0.03)


def test_actor_model_outperforms_its_controls_at_downstream_stops(task):
    """From the third stop on, the next trip has already been observed at an upstream stop."""
    is_downstream = (task.split == 1) & (task.table()["node"] >= "s2")
    actor_error, *control_errors = (
        np.nanmean(np.abs(tinymesh.fit(task, arm).predict(task).prediction - task.target)[is_downstream])
        for arm in ("actor/true", "actor/reverse", "topology/true")
    )
    assert actor_error < 0.6 * min(control_errors)


def test_quantiles_are_ordered_and_positive_for_unknown_ids(model):
    table = {
        "time": [1, 2, 3, 10**9],
        "stop": ["s0", "?", "s0", "s5"],
        "trip": ["x", "x", "y", "y"],
        "line": ["red", "?", "red", "red"],
    }
    quantiles = model.predict(table, {"cutoff": [0, 3, 4, 2 * 10**9], "stop": ["s1", "?", "never", "s5"]}).quantiles
    assert np.isfinite(quantiles).all()
    assert (quantiles > 0).all()
    assert (np.diff(quantiles) >= 0).all()


@pytest.mark.parametrize("build_task", [tinymesh.next_gap, tinymesh.next_value])
def test_single_constant_node_gives_finite_scores(build_task):
    table = {"time": np.arange(60) * 10, "node": ["a"] * 60, "value": np.zeros(60), "actor": ["x"] * 60}
    log = tinymesh.read_events(table, time="time", node="node", value="value", actor="actor")
    study = tinymesh.study(build_task(log), seeds=[0], steps=5, batch=16)
    assert all(np.isfinite(study.score(arm)) for arm in study.outcome.validation.entries)


def test_cell_weights_depend_on_training_and_on_the_seed(task, monkeypatch):
    checkpoint_numbers = itertools.count()
    monkeypatch.setattr(Forecast, "compute_error", lambda *_: -next(checkpoint_numbers))
    # The output layer is initialized to zero, so gradients reach the cells at step 2 and the embeddings at step 3.
    initial = tinymesh.fit(task, seed=0, steps=0).weights
    trained = tinymesh.fit(task, seed=0, steps=3).weights
    reseeded = tinymesh.fit(task, seed=1, steps=3).weights
    names = "node.weight_hh", "actor.weight_hh", "actor.weight_ih"
    assert min((trained[name] != initial[name]).mean() for name in names) > 0.5
    assert min((trained[name] != reseeded[name]).mean() for name in names) > 0.5


def test_mbta_models_have_the_published_sizes(subway):
    task = tinymesh.mbta(subway)
    topology = tinymesh.fit(task, "topology/true", steps=0)
    memory = tinymesh.fit(task, "memory/true", steps=0)
    assert (len(topology.reads(task).columns), topology.model.parameter_count) == (20, 353)
    assert (len(memory.reads(task).columns), memory.model.parameter_count) == (27, 465)
    np.testing.assert_allclose(topology.predict(task).prediction, task.baseline_forecasts["anchor"].table)
    assert len(topology.predict(subway)) > len(task.queries)


def test_reads_are_a_float32_matrix_with_distinct_column_names(model, task):
    reads = model.reads(task)
    assert reads.matrix.shape == (len(task.queries), len(set(reads.columns)))
    assert reads.matrix.dtype == np.float32
    assert {"state0", "actor0_state7", "actor3_remaining"} <= set(reads.columns)


def test_predictions_convert_to_parquet_and_numpy(model, task, tmp_path):
    predictions = model.predict(task)
    predictions.write(tmp_path / "predictions.parquet")
    frame = pd.read_parquet(tmp_path / "predictions.parquet")
    assert frame.pop("actor").isna().all()
    pd.testing.assert_frame_equal(frame, pd.DataFrame(predictions.table()).drop(columns="actor"))
    assert np.asarray(predictions).shape == task.target.shape


def test_later_calls_do_not_overwrite_earlier_predictions(model):
    table = pd.DataFrame(simulate_shuttles())
    queries = pd.DataFrame({"cutoff": table.time + 1, "stop": table.stop})
    chunks = [model.predict(table, queries[start : start + 200]).prediction for start in range(0, 900, 200)]
    assert np.concatenate(chunks).tolist() == model.predict(table, queries).prediction.tolist()


def test_custom_queries_use_known_covariates_and_a_named_actor():
    table = pd.DataFrame(simulate_shuttles(400))
    bonus = np.arange(len(table)) % 5 * 10.0
    queries = table.assign(cutoff=table.time - 100, bonus=bonus, label=table.load + bonus)[table.stop != "s0"]
    log = tinymesh.read_events(table, **COLUMNS, value="load")
    task = tinymesh.from_queries(
        log, queries, cutoff="cutoff", node="stop", label="label", label_time="time", known="bonus", actor="trip"
    )
    model = tinymesh.fit(task, steps=600)
    batch = model.predict(table, queries.drop(columns="label"))
    assert np.abs(batch.prediction - queries.label)[-300:].mean() < 2.5

    query = queries.iloc[-1]
    stream = model.stream(table[table.time < query.cutoff])
    predictions = stream.predict(query.stop, query.cutoff, actor=query.trip, known=[query.bonus])
    assert predictions.prediction[0] == pytest.approx(batch.prediction[-1], abs=1e-3)


def test_predict_command_reproduces_the_study_predictions(command, cli_error, csv, tmp_path):
    directory = tmp_path / "study"
    model_path = directory / "model.safetensors"
    output_path = tmp_path / "predictions.csv"
    arguments = "--arms", "actor/true", "--seeds", "0", "--set", "steps=50", "--out", directory
    assert command("study", csv, *OPTIONS, *arguments)[0] == 0
    assert command("predict", model_path, csv, "--out", output_path)[0] == 0
    assert command("predict", model_path, csv)[1] == output_path.read_text()

    study_rows = pd.read_parquet(directory / "predictions.parquet").query("arm == 'actor/true'")
    matched_rows = study_rows.merge(pd.read_csv(output_path), on=["node", "cutoff"])
    assert len(matched_rows) > 100
    np.testing.assert_allclose(matched_rows.prediction_x, matched_rows.prediction_y, rtol=1e-6)
    assert "exists already" in cli_error("predict", model_path, csv, "--out", output_path)
    assert "no column 'time'" in cli_error("predict", model_path, output_path)


def test_predictions_preserve_the_row_order_and_actors_of_the_table(model):
    table = pd.DataFrame(simulate_shuttles())
    order = np.random.default_rng(0).permutation(900)
    shuffled = table.iloc[order]
    predictions = pd.DataFrame(model.predict(pd.concat([shuffled[:1], shuffled])).table())
    assert predictions.row.tolist() == [0, *range(2, 901)], "the duplicate row must be dropped"
    assert predictions.actor.tolist() == shuffled.trip.tolist()
    assert predictions.node.tolist() == shuffled.stop.tolist()
    assert predictions.cutoff.tolist() == (shuffled.time + 1).tolist()
    np.testing.assert_array_equal(predictions.prediction, model.predict(table).prediction[order])
