"""Refitting with `all_data=True`, and the record of which labels a model was trained on."""

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import COLUMNS, FAST_TRAINING, OPTIONS
from tests.synthetic_logs import simulate_shuttles
from tinymesh import InputError, TinymeshWarning
from tinymesh.shell.inference.executors import TrainStep

DAY = 86_400


@pytest.fixture(scope="module")
def refitted_model(task):
    return tinymesh.fit(task, all_data=True, **FAST_TRAINING)


def test_learned_describes_the_training_split(task, model):
    rows = pd.DataFrame(task.table())
    training_rows = rows[rows.split == "train"]
    assert model.learned.targets == len(training_rows)
    assert model.learned.first == simulate_shuttles()["time"].min() + 1
    assert model.learned.last == task.boundaries[0] - 1
    assert model.predict(task).seen.tolist() == [None if split == "test" else split for split in rows.split]


def test_learned_describes_all_labels_after_refitting_and_loading(refitted_model, tmp_path):
    times = simulate_shuttles()["time"]
    refitted_model.save(tmp_path / "model")
    summary = tinymesh.load(tmp_path / "model").learned
    assert (summary.targets, summary.first, summary.last) == (900 - 1, times.min() + 1, times.max())
    assert "learned from 899 targets between 2023-11-14" in repr(refitted_model)


def test_refit_learns_nodes_that_appear_after_the_training_split():
    table = simulate_shuttles()
    table["stop"][630:] += " north"
    next_day = simulate_shuttles(seed=1)
    next_day |= {"time": next_day["time"] + DAY, "stop": next_day["stop"] + " north"}
    next_day["stop"][0] = "s0"
    task = tinymesh.next_gap(tinymesh.read_events(table, **COLUMNS))
    next_task = tinymesh.next_gap(tinymesh.read_events(next_day, **COLUMNS))
    split_predictions = tinymesh.fit(task, **FAST_TRAINING).predict(next_task)
    refit_predictions = tinymesh.fit(task, all_data=True, **FAST_TRAINING).predict(next_task)
    is_resolved = ~np.isnan(next_task.target)
    assert set(split_predictions.status[is_resolved]) == {"unknown_node"}
    assert set(refit_predictions.status[is_resolved]) == {"ok"}
    split_error = np.nanmean(np.abs(split_predictions.prediction - next_task.target))
    assert np.nanmean(np.abs(refit_predictions.prediction - next_task.target)) < 0.8 * split_error


@pytest.mark.parametrize("stop_step", [45, 150])
def test_refit_trains_for_the_best_validation_step_count(task, monkeypatch, stop_step):
    executors = []
    run_steps = TrainStep.run_steps

    def record_executor(executor, *arguments):
        executors.append(executor)
        return run_steps(executor, *arguments)

    monkeypatch.setattr(TrainStep, "run_steps", record_executor)
    model = tinymesh.fit(task, all_data=True, callback=lambda step, _: step >= stop_step, **FAST_TRAINING)
    assert executors[0] is not executors[-1]
    assert executors[0].step_count == stop_step
    assert executors[-1].step_count == model.best_step


def test_predictions_for_training_labels_cannot_enter_a_study(task, model, refitted_model):
    with pytest.warns(TinymeshWarning, match=f"has seen the labels of {(task.split > 0).sum()} rows"):
        predictions = refitted_model.predict(task)
    with pytest.raises(InputError, match="has seen the labels"):
        task.with_arm("leaked", predictions)
    assert task.with_arm("valid", model.predict(task)).user_arms == ["user/valid"]


def test_predictions_for_validation_labels_cannot_enter_a_test_split(task, model):
    boundaries = {"validation_from": task.boundaries[0], "test_from": sum(task.boundaries) // 2}
    earlier_task = tinymesh.next_gap(tinymesh.read_events(simulate_shuttles(), **COLUMNS), **boundaries)
    with pytest.warns(TinymeshWarning), pytest.raises(InputError, match="has seen the labels"):
        earlier_task.with_arm("tuned", model.predict(earlier_task))


def test_fit_command_trains_on_all_data(command, cli_error, csv, refitted_model, tmp_path):
    arguments = "fit", csv, *OPTIONS, "--set", "steps=150", "--set", "batch=256", "--out", tmp_path / "model"
    status, output, error_output = command(*arguments)
    assert (status, error_output) == (0, "")
    assert "learned from 899 targets" in output
    np.testing.assert_equal(tinymesh.load(tmp_path / "model").weights, refitted_model.weights)
    assert "exists already" in cli_error(*arguments)
