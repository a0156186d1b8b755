"""Custom quantile levels, and prediction intervals that adapt to the labels."""

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import COLUMNS, OPTIONS
from tests.synthetic_logs import START_TIME, simulate_shuttles
from tinymesh import InputError

QUANTILE_LEVELS = 0.05, 0.3, 0.35, 0.975
TRAINING_END_ROW = 4000
SCALE_CHANGE_ROW = 5000
ROW_COUNT = 14_000


def create_noise_table(scale=1.0):
    """Return skewed noise around a median that alternates between 1 and -1, scaled from `SCALE_CHANGE_ROW` on."""
    row = np.arange(ROW_COUNT)
    noise = np.random.default_rng(0).exponential(size=ROW_COUNT) - np.log(2)
    median = 1 - 2 * (row // 4 % 2)
    value = median + noise * np.where(row < SCALE_CHANGE_ROW, 1, scale)
    return pd.DataFrame({"time": START_TIME + 10 * row, "node": row % 4, "value": value, "day": 0})


@pytest.fixture(scope="module")
def quantile_model():
    log = tinymesh.read_events(create_noise_table(), time="time", node="node", value="value", episode="day")
    task = tinymesh.next_value(
        log, validation_from=START_TIME + 10 * TRAINING_END_ROW, test_from=START_TIME + 10 * SCALE_CHANGE_ROW
    )
    settings = {"steps": 600, "learning_rate": 0.01, "anneal": True, "batch": 256}
    return tinymesh.fit(task, "topology/true", quantiles=QUANTILE_LEVELS[::-1], **settings)


def compute_empirical_levels(model, table, rows):
    """Return the fraction of labels in `rows` that lie below each predicted quantile."""
    return (table.value.shift(-4).to_numpy()[rows, None] < model.predict(table).quantiles[rows]).mean(0)


def compute_interval_widths(model, table):
    """Return the distance between the outermost quantiles for each row of `table`."""
    quantiles = model.predict(table).quantiles
    return quantiles[:, -1] - quantiles[:, 0]


def test_quantile_columns_are_sorted_and_named_by_percent(quantile_model):
    predictions = quantile_model.predict(create_noise_table())
    assert predictions.levels == QUANTILE_LEVELS
    assert [name for name in predictions.table() if name.startswith("q")] == ["q5", "q30", "q35", "q97_5"]


def test_quantiles_are_calibrated_on_the_training_split(quantile_model):
    levels = compute_empirical_levels(quantile_model, create_noise_table(), slice(TRAINING_END_ROW - 4))
    assert levels == pytest.approx(QUANTILE_LEVELS, abs=0.02)


def test_prediction_is_the_median_even_if_that_level_is_not_requested(quantile_model):
    table = create_noise_table()
    assert (table.value.shift(-4) < quantile_model.predict(table).prediction).mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("quantiles", [(0, 0.5), (10, 90), (0.5, np.nan), 0.9, "0.1,0.9", np.arange(1, 21) / 21])
def test_invalid_quantile_levels_are_rejected(task, quantiles):
    with pytest.raises(InputError, match="levels between 0 and 1"):
        tinymesh.fit(task, quantiles=quantiles)


@pytest.mark.parametrize("scale", [3, 1 / 3])
def test_coverage_recovers_after_the_noise_scale_changes(quantile_model, scale):
    lower, *_, upper = compute_empirical_levels(quantile_model, create_noise_table(scale), slice(-3000, -4))
    assert (lower, upper) == pytest.approx((0.05, 0.975), abs=0.02)


def test_coverage_recovers_after_travel_time_variance_increases(model):
    table = pd.DataFrame(simulate_shuttles(900))
    table["time"] += 2 * 86_400 + np.random.default_rng(0).integers(-130, 130, len(table))
    task = tinymesh.next_gap(tinymesh.read_events(table, **COLUMNS))
    lower, _, upper = model.predict(task).quantiles.T
    is_covered = (lower <= task.target) & (task.target <= upper)
    assert is_covered[:100].mean() < 0.7
    assert is_covered[-3000:].mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("scale", [0, 0.1, 1, 1e6])
def test_quantiles_never_cross(quantile_model, scale):
    """Each level adapts independently, and 0.3 and 0.35 are close enough to cross."""
    predictions = quantile_model.predict(create_noise_table(scale))
    assert (np.diff(np.insert(predictions.quantiles, 3, predictions.prediction, axis=1)) >= 0).all()


@pytest.mark.parametrize("seed", range(2))
def test_intervals_do_not_depend_on_later_events(quantile_model, seed):
    table = create_noise_table(3)
    row = int(np.random.default_rng(seed).integers(SCALE_CHANGE_ROW, ROW_COUNT - 100))
    is_future = table.index >= row
    truncated = table[~is_future]
    perturbed = table.assign(time=table.time + 7 * is_future, value=table.value.mask(is_future, 99))
    relabeled = table.assign(value=table.value.mask(table.index == row, -50 * np.sign(table.value[row] + 1e-9)))

    expected = quantile_model.predict(table).quantiles
    relabeled_quantiles = quantile_model.predict(relabeled).quantiles
    np.testing.assert_array_equal(quantile_model.predict(truncated).quantiles, expected[:row])
    np.testing.assert_array_equal(quantile_model.predict(perturbed).quantiles[:row], expected[:row])
    np.testing.assert_array_equal(relabeled_quantiles[:row], expected[:row])
    assert (relabeled_quantiles[row + 50] != expected[row + 50]).any(), "the label must affect later intervals"

    query = {"cutoff": [table.time[row]], "node": [1], "day": [0]}
    np.testing.assert_array_equal(
        quantile_model.predict(relabeled, query).quantiles, quantile_model.predict(table, query).quantiles
    )


def test_intervals_do_not_depend_on_other_queries(quantile_model):
    table = create_noise_table(3)
    queries = table.assign(cutoff=table.time + 1)[-5:]
    expected = quantile_model.predict(table).quantiles[-5:]
    np.testing.assert_allclose(quantile_model.predict(table, queries).quantiles, expected, rtol=1e-5)


def test_conformal_scales_reset_in_each_episode(quantile_model):
    table = create_noise_table(5).assign(day=lambda frame: (frame.index >= ROW_COUNT - 100).astype(int))
    widths = compute_interval_widths(quantile_model, table)
    np.testing.assert_allclose(widths[-100:], compute_interval_widths(quantile_model, table[-100:]), rtol=1e-5)
    assert np.median(widths[-200:-100]) > 2 * np.median(widths[-100:])


def test_conformal_scales_ignore_training_labels(quantile_model):
    table = create_noise_table(5)
    expected = compute_interval_widths(quantile_model, table[TRAINING_END_ROW - 100 :])[90:]
    actual = compute_interval_widths(quantile_model, table)[TRAINING_END_ROW - 10 :]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("forecast_period", [1, 7])
def test_streamed_intervals_match_batch_at_any_forecast_frequency(quantile_model, tmp_path, forecast_period):
    table = create_noise_table(3)[: SCALE_CHANGE_ROW + 600]
    table = table.assign(day=(table.index >= SCALE_CHANGE_ROW + 500).astype(int))
    stream = quantile_model.stream(table[: SCALE_CHANGE_ROW + 200])
    quantiles_by_row = {}
    for row in table[SCALE_CHANGE_ROW + 200 :].itertuples():
        stream.observe(row.time, row.node, value=row.value, episode=row.day)
        if row.Index == SCALE_CHANGE_ROW + 350:
            stream.save(tmp_path / "stream")
            stream = tinymesh.resume(tmp_path / "stream")
        if row.Index % forecast_period == 0:
            quantiles_by_row[row.Index] = stream.predict(row.node).quantiles[0]
    expected = quantile_model.predict(table).quantiles[list(quantiles_by_row)]
    np.testing.assert_allclose(list(quantiles_by_row.values()), expected, atol=1e-3)


def test_study_reports_interval_coverage_by_slice_and_hour(command, csv, task, tmp_path):
    directory = tmp_path / "study"
    arguments = "--arms", "actor/true", "--seeds", "0", "--set", "steps=150", "--set", "batch=256", "--test"
    status, output, _ = command("study", csv, *OPTIONS, *arguments, "--quantiles", "0.05,0.95", "--out", directory)
    assert status == 0
    assert "in its interval" in output
    rows = pd.read_parquet(directory / "predictions.parquet").query("arm == 'actor/true'")
    assert rows.q10.isna().all()
    predictions = tinymesh.load(directory / "model.safetensors").predict(task)
    np.testing.assert_allclose(rows[["q5", "q95"]], predictions.quantiles[task.split > 0], rtol=1e-5)

    test_rows = rows.query("split == 'test'")
    test_rows = test_rows.dropna(subset="target")
    is_covered = test_rows.target.between(test_rows.q5, test_rows.q95)
    (scores,) = pd.read_json(directory / "test.json", typ="series")["arms"]["actor/true"]["seeds"]
    assert scores["band_coverage"] == pytest.approx(is_covered.mean())
    coverage_by_hour = {int(hour): metrics["band_coverage"] for hour, metrics in scores["slices"]["hour"].items()}
    assert coverage_by_hour == pytest.approx(is_covered.groupby(test_rows.cutoff // 3600 % 24).mean().to_dict())
    scores_by_line = scores["slices"]["category"]
    assert list(scores_by_line) == ["blue", "red"]
    covered_count = sum(metrics["band_coverage"] * metrics["count"] for metrics in scores_by_line.values())
    assert covered_count == pytest.approx(is_covered.sum())
