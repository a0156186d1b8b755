"""Prediction intervals of targets about one actor adapt to the labels among the events."""

import numpy as np
import pandas as pd
import pytest
from attrs import evolve

import tinymesh
from tests.api.targets.helpers import fit_target
from tests.synthetic_logs import simulate_cases, simulate_shuttles
from tinymesh.fold.targets import subjects

TIME_OFFSET = 14 * 86_400

pytestmark = pytest.mark.parametrize("target", ["arrival", "actor-gap"])


def simulate_shifted_log(target, actor_count):
    """Return events after the training of `target`, whose durations vary more than those of training."""
    rng = np.random.default_rng(1)
    if target == "arrival":
        table = pd.DataFrame(simulate_shuttles(actor_count, seed=1))
        table["stop"] = table.stop.mask(table.line == "blue", "b" + table.stop)
        extra_seconds = rng.integers(-80, 81, len(table))
    else:
        table = pd.DataFrame(simulate_cases(actor_count, seed=1))
        extra_seconds = rng.choice([-25, 0, 60], len(table))
    time = (table.time + TIME_OFFSET + pd.Series(extra_seconds).groupby(table.trip).cumsum()) // 20 * 20
    return table.assign(time=time, known=time).sort_values("time", kind="stable", ignore_index=True)


def create_queries(table):
    """Return a query after each event of `table` that has a successor, at the node of that successor."""
    next_stop = table.groupby("trip").stop.shift(-1)
    return pd.DataFrame({"cutoff": table.time + 1, "stop": next_stop, "trip": table.trip}).dropna()


def compute_late_coverage(model, table):
    """Return the interval coverage of the last 1,500 queries on `table`."""
    predictions = model.predict(table, create_queries(table))
    labels = predictions.happened()
    is_covered = (predictions.quantiles[:, 0] <= labels) & (labels <= predictions.quantiles[:, -1])
    return is_covered[~np.isnan(labels)][-1500:].mean()


def test_coverage_recovers_after_the_variance_increases(target):
    model = fit_target(target).model
    table = simulate_shifted_log(target, 1000)
    static_model = tinymesh.Forecaster(evolve(model.model, feedback_names=()), None)
    assert compute_late_coverage(static_model, table) < 0.65
    assert compute_late_coverage(model, table) == pytest.approx(0.8, abs=0.04)


def test_intervals_do_not_depend_on_the_order_or_chunking_of_queries(target, monkeypatch):
    model = fit_target(target).model
    table = simulate_shifted_log(target, 60)
    queries = create_queries(table)
    expected = model.predict(table, queries).quantiles
    monkeypatch.setattr(subjects, "ACTOR_QUERY_CHUNK_SIZE", 100)
    np.testing.assert_allclose(model.predict(table, queries).quantiles, expected, rtol=1e-5)
    np.testing.assert_allclose(model.predict(table, queries[::-2]).quantiles, expected[::-2], rtol=1e-5)


def test_intervals_do_not_depend_on_labels_at_or_after_the_cutoff(target):
    model = fit_target(target).model
    table = simulate_shifted_log(target, 60)
    query = create_queries(table)[250:251].assign(cutoff=lambda frame: frame.cutoff + 19)
    expected = model.predict(table[table.time < query.cutoff.item()], query).quantiles
    np.testing.assert_array_equal(model.predict(table, query).quantiles, expected)


@pytest.mark.parametrize("forecast_period", [3, 170])
def test_streamed_intervals_match_batch_across_save_and_resume(target, forecast_period, tmp_path):
    model = fit_target(target).model
    table = simulate_shifted_log(target, 80)[:450]
    # Each event is followed by a query at its own time, which must not read its group.
    queries = create_queries(table).assign(cutoff=lambda frame: frame.cutoff - 1)
    queries = queries[(queries.index >= 100) & (queries.index % forecast_period == 0)]
    stream = model.stream(table[:100])
    quantiles = []
    for row in table[100:].itertuples():
        stream.observe(row.time, row.stop, actor=row.trip, category=getattr(row, "line", None))
        if row.Index == 320:
            stream.save(tmp_path / "stream")
            stream = tinymesh.resume(tmp_path / "stream")
        if row.Index in queries.index:
            quantiles.append(stream.predict(queries.stop[row.Index], row.time, actor=row.trip).quantiles[0])
    np.testing.assert_allclose(quantiles, model.predict(table, queries).quantiles, rtol=1e-4, atol=1e-3)
