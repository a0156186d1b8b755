"""Backtests: the folds, their independence of the future, and the result files."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import COLUMNS, FAST_TRAINING, OPTIONS, fill_censored
from tests.api.studies.helpers import read_files
from tests.synthetic_logs import START_TIME, simulate_shuttles
from tinymesh.fold import InputError
from tinymesh.fold.evaluation.splits import TEST
from tinymesh.shell.study.documents import serialize_backtest

BOUNDARIES = {"validation_from": START_TIME + 25_000, "test_from": START_TIME + 35_000}
FOLD_COUNT = 3


def create_task(events, **boundaries):
    return tinymesh.next_gap(tinymesh.read_events(events, **COLUMNS), **BOUNDARIES | boundaries)


def run_backtest(events, **options):
    return tinymesh.backtest(create_task(events), folds=FOLD_COUNT, seeds=[0], **FAST_TRAINING, **options)


def get_test_forecasts(outcome):
    """Return each arm's test predictions and quantiles."""
    return {
        arm: (entry.forecast.prediction, entry.forecast.quantiles) for arm, (entry,) in outcome.test.entries.items()
    }


@pytest.fixture(scope="module")
def result():
    return run_backtest(simulate_shuttles())


def test_folds_partition_the_test_period(result):
    task = create_task(simulate_shuttles())
    fold_tasks = [outcome.task for outcome in result.folds.outcomes]
    test_cutoffs = np.concatenate([fold.queries.cutoff[fold.split == TEST] for fold in fold_tasks])
    assert test_cutoffs.tolist() == task.queries.cutoff[task.split == TEST].tolist()
    validation_from, test_from = np.array([fold.boundaries for fold in fold_tasks]).T
    assert set(test_from - validation_from) == {10_000}
    last_resolved_cutoff = task.queries.cutoff[~np.isnan(task.target)].max()
    expected_starts = np.linspace(BOUNDARIES["test_from"], last_resolved_cutoff, FOLD_COUNT + 1)[:-1]
    assert test_from == pytest.approx(expected_starts, abs=2, rel=0)


@pytest.fixture(scope="module")
def new_stop_events():
    """Events in which a stop first appears after the training period of the first fold."""
    events = simulate_shuttles()
    events["stop"][(events["stop"] == "s3") & (events["time"] > BOUNDARIES["validation_from"])] = "new"
    return events


@pytest.fixture(scope="module")
def new_stop_result(new_stop_events):
    return run_backtest(new_stop_events)


@pytest.mark.filterwarnings("ignore::tinymesh.TinymeshWarning")
@pytest.mark.parametrize("arm", ["actor/true", "topology/true"])
@pytest.mark.parametrize("fold_index", range(FOLD_COUNT))
def test_fold_equals_independent_fit_with_its_boundaries(new_stop_events, new_stop_result, fold_index, arm):
    outcome = new_stop_result.folds.outcomes[fold_index]
    task = create_task(new_stop_events, **dict(zip(BOUNDARIES, outcome.task.boundaries, strict=True)))
    rows = task.get_split_rows(TEST)[: len(outcome.test.rows)]
    expected = tinymesh.fit(task, arm, **FAST_TRAINING).predict(task)
    predictions, quantiles = get_test_forecasts(outcome)[arm]
    np.testing.assert_allclose(predictions, expected.prediction[rows], rtol=1e-5)
    if expected.quantiles is not None:
        np.testing.assert_allclose(quantiles, expected.quantiles[rows], rtol=1e-5)
    assert new_stop_result.scores(arm)[fold_index] == pytest.approx(np.nanmean(np.abs(predictions - task.target[rows])))


def test_later_folds_add_new_nodes_to_vocabulary(new_stop_result):
    assert ["new" in outcome.task.vocabulary.nodes for outcome in new_stop_result.folds.outcomes] == [False, True, True]


def test_changing_later_events_does_not_change_earlier_folds(result):
    events = simulate_shuttles()
    last_fold_start = result.folds.outcomes[2].task.boundaries[1]
    # The final events determine the fold boundaries, so they are not changed.
    is_changed = (events["time"] >= last_fold_start) & (events["time"] < events["time"].max() - 3000)
    events["time"][is_changed] += np.random.default_rng(0).integers(100, size=is_changed.sum())
    events["line"][is_changed] = "a new line"
    events["stop"][is_changed & (events["stop"] == "s3") & (events["time"] > last_fold_start + 1000)] = "a new stop"
    changed_result = run_backtest(events)
    np.testing.assert_equal(
        [get_test_forecasts(outcome) for outcome in changed_result.folds.outcomes[:2]],
        [get_test_forecasts(outcome) for outcome in result.folds.outcomes[:2]],
    )
    assert changed_result.scores("actor/true")[0] == result.scores("actor/true")[0]
    assert changed_result.scores("actor/true")[2] != result.scores("actor/true")[2]


def test_executor_matches_serial_run(result):
    with ThreadPoolExecutor(3) as executor, mock.patch.object(executor, "submit", wraps=executor.submit) as submit:
        parallel_result = run_backtest(simulate_shuttles(), executor=executor)
    assert json.dumps(serialize_backtest(parallel_result.folds)) == json.dumps(serialize_backtest(result.folds))
    assert submit.call_count == FOLD_COUNT * 2


def test_every_arm_is_scored_when_gate_fails(task):
    result = tinymesh.backtest(task, folds=2, seeds=[0], steps=0)
    assert not any(outcome.decision.promoted for outcome in result.folds.outcomes)
    assert np.isfinite([result.scores(arm) for arm in ("persistence", "temporal", "topology/true", "actor/true")]).all()


def test_mbta_task_with_timetable_is_backtested(subway):
    task = tinymesh.mbta(subway)
    result = tinymesh.backtest(task, folds=2, arms=["plan", "anchor"])
    assert sum(len(test.rows) for test in result.folds.tests) == (task.split == TEST).sum()
    assert np.isfinite(result.scores("plan")).all()
    assert "SIMULATED" in str(result)
    assert "SIMULATED" in result.report()


@pytest.mark.parametrize(
    ("fold_count", "message"),
    [
        (0, "folds must be an integer from 1 to 100, got 0"),
        (2.5, "folds must be an integer from 1 to 100, got 2.5"),
        (100, r"in fold \d+ of 100, the test split has no targets"),
    ],
)
def test_invalid_fold_count_is_rejected(task, fold_count, message):
    with pytest.raises(InputError, match=message):
        tinymesh.backtest(task, folds=fold_count)


def test_fixed_user_predictions_are_rejected(task):
    with pytest.raises(InputError, match="which no fold can refit"):
        tinymesh.backtest(task.with_arm("fixed", fill_censored(task)))


@pytest.mark.parametrize(
    ("arm", "metric", "message"),
    [("memory/true", "mae", "memory/true did not run"), ("actor/true", "unknown", "there is no metric")],
)
def test_scores_rejects_unknown_arm_or_metric(result, arm, metric, message):
    with pytest.raises(InputError, match=message):
        result.scores(arm, metric)


def assert_metric_is_reported(fold_means, metric, number_format, stdout, directory):
    """Check that `backtest.json`, the report and `stdout` show `fold_means` for the arm `actor/true`."""
    folds = json.loads((directory / "backtest.json").read_text())["folds"]
    assert [fold["test"]["arms"]["actor/true"]["mean"][metric] for fold in folds] == pytest.approx(fold_means.tolist())
    page = (directory / "report.html").read_text("utf-8")
    assert all(format(mean, number_format) in stdout for mean in fold_means)
    assert all(format(mean, number_format) in page for mean in fold_means)


def test_backtest_command_matches_api_and_its_files(command, cli_error, csv, result, tmp_path):
    directory = tmp_path / "out"
    boundary_options = "--validation-from", "2023-11-15T05:10:00Z", "--test-from", "2023-11-15T07:56:40Z"
    training_options = "--seeds", "0", "--set", "steps=150", "--set", "batch=256"
    arguments = "backtest", csv, *OPTIONS, *boundary_options, *training_options, "--folds", 3, "--out", directory
    status, stdout, _ = command(*arguments)
    assert status == 0
    assert stdout == f"{result}\n"
    assert set(read_files(directory)) == {"protocol.json", "backtest.json", "predictions.parquet", "report.html"}

    rows = pd.read_parquet(directory / "predictions.parquet").query("split == 'test' and arm == 'actor/true'")
    rows = rows.dropna(subset="target")
    errors = (rows.prediction - rows.target).abs().groupby(rows.fold).mean()
    coverages = rows.target.between(rows.q10, rows.q90).groupby(rows.fold).mean()
    assert_metric_is_reported(errors, "mae", ".4g", stdout, directory)
    assert_metric_is_reported(coverages, "band_coverage", ".1%", stdout, directory)
    assert "already opened" in cli_error(*arguments)
