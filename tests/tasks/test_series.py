"""The splits, baselines and argument validation of `from_series`."""

import math
from statistics import fmean

import numpy as np
import pytest

import tinymesh
from tinymesh.fold.common.array_ops import append_sentinel_row


def get_baseline_forecast(task, arm):
    baseline = task.baseline_forecasts[arm]
    return append_sentinel_row(baseline.table, np.nan)[baseline.index]


@pytest.mark.parametrize("period", [4, 16], ids=["all phases in training", "fallback to node mean"])
def test_control_scores_match_reference_implementation(device, period, subtests):
    series = [[step % 4 + step % 3, 5] for step in range(21)]
    training_steps = range(1, 15)
    validation_steps = range(15, 17)

    def compute_phase_mean(target_step, node):
        steps = [step for step in training_steps if step % period == target_step % period]
        return fmean(series[step][node] for step in steps or training_steps)

    controls = {
        "zero": lambda step, node: 0,
        "persistence": lambda step, node: series[step - 1][node],
        "daily": lambda step, node: series[step - 2][node],
        "hour_of_week": compute_phase_mean,
    }
    study = tinymesh.study(tinymesh.from_series(series, day=2, period=period), arms="zero", device=device)
    for arm, control in controls.items():
        errors = [control(step, node) - series[step][node] for step in validation_steps for node in range(2)]
        with subtests.test(arm):
            assert study.score(arm, "mae") == pytest.approx(fmean(map(abs, errors)))
            assert study.score(arm, "rmse") == pytest.approx(math.sqrt(fmean(error**2 for error in errors)))


@pytest.fixture(scope="module", params=[0, 0.5], ids=["counts", "values"])
def series(request):
    return np.random.default_rng(0).poisson(9, (101, 2)) + request.param


@pytest.fixture(scope="module")
def task(series):
    """A task whose horizon exceeds both its day and its period."""
    return tinymesh.from_series(series, day=2, period=4, horizon=6)


@pytest.fixture(scope="module")
def query_keys(task):
    """The cutoff, target step and column of each query."""
    table = task.table()
    return list(zip(table["cutoff"], table["cutoff"] + table["ahead"] - 1, map(int, table["node"]), strict=True))


def test_label_is_value_at_target_step(series, task, query_keys):
    assert task.table()["target"].tolist() == [series[step, node] for _, step, node in query_keys]


@pytest.mark.parametrize(("arm", "lag"), [("persistence", 1), ("daily", 2), ("weekly", 4)])
def test_lagged_control_uses_latest_lag_multiple_before_cutoff(series, task, query_keys, arm, lag):
    expected = [
        next((series[step, node] for step in range(target_step, -1, -lag) if step < cutoff), np.nan)
        for cutoff, target_step, node in query_keys
    ]
    np.testing.assert_array_equal(get_baseline_forecast(task, arm), expected)


def test_hour_of_week_is_training_mean_at_target_phase(series, task, query_keys):
    expected = [
        fmean(series[step, node] for step in range(1, 71) if step % 4 == target_step % 4)
        for _, target_step, node in query_keys
    ]
    np.testing.assert_allclose(get_baseline_forecast(task, "hour_of_week"), expected)


@pytest.mark.parametrize(
    ("split", "steps"), [("train", range(1, 71)), ("validation", range(71, 81)), ("test", range(81, 101))]
)
def test_split_contains_cutoff_and_target_step(task, query_keys, split, steps):
    actual = {query_keys[row][:2] for row in np.flatnonzero(task.table()["split"] == split)}
    assert actual == {(cutoff, step) for cutoff in steps for step in steps if 0 <= step - cutoff < 6}


def test_queries_across_split_boundaries_are_counted(task):
    assert task.facts["straddling"] == 2 * 2 * 15


@pytest.mark.parametrize(
    ("shape", "horizon", "message"),
    [
        *(((100, 2), horizon, "horizon must be an integer") for horizon in (0, -1, 1.5, True, "2", None)),
        ((101, 2), 11, "exceeds the 10 validation steps"),
        ((20_000, 2), 501, "20,040,000 queries, over the limit"),
    ],
)
def test_invalid_horizon_is_rejected(shape, horizon, message):
    with pytest.raises(tinymesh.InputError, match=message):
        tinymesh.from_series(np.ones(shape), horizon=horizon)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nodes": ["a", "a"]}, "nodes must be 2 distinct names"),
        ({"day": 5, "period": 4}, "got day=5 and period=4"),
        ({"edges": [(0, 7)]}, "edges contains '7'"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(tinymesh.InputError, match=message):
        tinymesh.from_series(np.ones((30, 2)), **arguments)


def test_exact_tie_selects_first_control():
    task = tinymesh.from_series([[step % 2 - 0.5] for step in range(40)], day=2, period=4)
    study = tinymesh.study(task, arms="zero", test=True)
    assert study.score("daily") == study.score("weekly") == study.score("hour_of_week") == 0
    assert study.selected == "daily"
    assert list(study.outcome.test.entries) == ["daily"]


def fit_delayed_edge(delay, horizon):
    """Return the `delayed/true` metadata of a series whose node 1 is 0.8 times node 0 `delay` steps earlier."""
    signal = np.random.default_rng(0).normal(size=2000 + delay)
    values = np.stack([signal[delay:], 0.8 * signal[:-delay]], 1)
    task = tinymesh.from_series(values, day=2, period=4, horizon=horizon, edges=[(0, 1)])
    return task.baseline_forecasts["delayed/true"].metadata


def test_delayed_edges_recover_simulated_lag():
    assert fit_delayed_edge(delay=3, horizon=1) == {"lag": 3, "alpha": pytest.approx(0.8, abs=0.01)}


def test_delayed_edges_use_only_lags_before_cutoff():
    metadata = fit_delayed_edge(delay=4, horizon=30)
    assert metadata["lag"][3] == 4
    assert metadata["alpha"][3] == pytest.approx(0.8, abs=0.01)
    assert all(lag >= ahead for ahead, lag in enumerate(metadata["lag"], 1))
    assert np.abs(metadata["alpha"][4:]).max() < 0.1
