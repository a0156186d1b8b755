"""Training does not depend on a row's label, nor on data from the validation split onward."""

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import COLUMNS, FAST_TRAINING
from tests.synthetic_logs import START_TIME, simulate_shuttles

DAY = 86_400
MONDAY = 1_700_438_400
NODE_COUNT = 200
# Validation starts a four-hour bin, so that all bin sizes have the same validation error.
BOUNDARIES = {"validation_from": START_TIME + 35_200, "test_from": START_TIME + 45_000}


def create_daily_table(outcomes, days, delay):
    """Return a morning event for each node and day, and an event with its outcome `delay` seconds later."""
    day_index, node = np.divmod(np.arange(outcomes.size), NODE_COUNT)
    morning_time = MONDAY + DAY * np.take(days, day_index) + 30_000 + 7 * node
    return {
        "time": np.append(morning_time, morning_time + delay),
        "stop": np.tile(node, 2),
        "line": np.tile(node % 2, 2),
        "trip": np.arange(2 * len(node)),
        # The morning load is far from every outcome, so that the anchor's persistence weight stays zero.
        "load": np.append(np.full(len(node), 12), outcomes.ravel()),
    }


def build_daily_gap_task(outcomes, boundaries):
    gaps = np.round(1800 * np.exp(outcomes.ravel() / 8)).astype(int)
    log = tinymesh.read_events(create_daily_table(outcomes, range(len(outcomes)), gaps), **COLUMNS)
    return tinymesh.next_gap(log, max_gap=DAY / 2, **boundaries)


def build_daily_value_task(outcomes, boundaries):
    log = tinymesh.read_events(create_daily_table(outcomes, range(len(outcomes)), 1800), **COLUMNS, value="load")
    return tinymesh.next_value(log, max_gap=DAY / 2, **boundaries)


def build_weekly_query_task(outcomes, boundaries):
    """Return a task that queries each outcome on Monday, Tuesday and Wednesday, and labels it on Friday."""
    events = pd.DataFrame(create_daily_table(outcomes, 7 * np.arange(len(outcomes)), 4 * DAY))
    labels = events[outcomes.size :]
    # The hour varies by week, so that the medians are by node, across weekdays.
    hour = labels.trip // NODE_COUNT % 4 * 4
    queries = pd.concat([labels.assign(cutoff=labels.time - days * DAY + 3600 * hour + 60) for days in (4, 3, 2)])
    log = tinymesh.read_events(events, **COLUMNS, value="load")
    return tinymesh.from_queries(
        log, queries, cutoff="cutoff", node="stop", label="load", label_time="time", **boundaries
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("build_task", "period"),
    [(build_daily_gap_task, DAY), (build_daily_value_task, DAY), (build_weekly_query_task, 7 * DAY)],
)
def test_training_features_do_not_depend_on_the_label_of_their_row(build_task, period, seed):
    """Each node has so few labels that one changes its medians. Pooled scalars also change slightly."""
    rng = np.random.default_rng(seed)
    outcomes = rng.normal(0, 2, NODE_COUNT) + rng.normal(size=(9, NODE_COUNT))
    perturbed_periods = rng.integers(4, 7, 8)
    perturbed_nodes = rng.permutation(NODE_COUNT)[:8]
    # With seven training periods, the eight cross-fitting folds split open outcomes.
    boundaries = {"validation_from": MONDAY + 7 * period, "test_from": MONDAY + 8 * period}

    def compute_reads(sign):
        perturbed = outcomes.copy()
        perturbed[perturbed_periods, perturbed_nodes] = outcomes.mean(0)[perturbed_nodes] + sign * np.tile([2, -2], 4)
        task = build_task(perturbed, boundaries)
        return pd.DataFrame(task.table()), tinymesh.fit(task, steps=0).reads(task)

    rows, reads = compute_reads(-1)
    other_rows, other_reads = compute_reads(1)
    is_perturbed = ((rows.target - other_rows.target).abs() > 0).to_numpy()
    assert rows.cutoff.equals(other_rows.cutoff)
    assert set(rows.split[is_perturbed]) == {"train"}
    assert is_perturbed.sum() in (8, 24)

    differences = pd.DataFrame(np.abs(other_reads.matrix - reads.matrix), columns=reads.columns)
    if "survival_origin" in differences:
        # This column is many pooled deviations from zero, so its change is relative.
        differences["survival_origin"] /= np.abs(reads.matrix[:, reads.columns.index("survival_origin")])
    max_differences = differences[is_perturbed].max()
    assert max_differences[max_differences > 0.02].to_dict() == {}
    is_earlier = rows.cutoff < rows.node.map(rows[is_perturbed].groupby("node").cutoff.min())
    assert differences[is_earlier].max(axis=None) > 0.1, "the perturbed labels must affect other rows"


def perturb_future(table, rng):
    """Change the times, values and ids from validation onward, and add training-period rows that are known late."""
    validation_start = BOUNDARIES["validation_from"]
    is_future = table.known_at >= validation_start
    future = table[is_future].sample(frac=0.97, random_state=rng)
    shift = rng.integers(20, size=len(future))
    is_renamed = rng.random(len(future)) < 0.03
    future = future.assign(time=future.time + shift, known_at=future.known_at + shift, load=future.load * 1.2)
    future.loc[is_renamed, ["stop", "line"]] = "a new stop", "a new line"
    backfill = table[~is_future].sample(30, random_state=rng)
    known_at = [validation_start, validation_start + 5000, *(BOUNDARIES["test_from"] + rng.integers(5000, size=28))]
    backfill = backfill.assign(time=backfill.time - 60, known_at=known_at, load=20.0, trip="found")
    return pd.concat([table[~is_future], future, backfill])


def build_gap_task(table):
    return tinymesh.next_gap(tinymesh.read_events(table, **COLUMNS, known_at="known_at"), **BOUNDARIES)


def build_value_task(table):
    log = tinymesh.read_events(table, **COLUMNS, known_at="known_at", value=["load", "other"])
    return tinymesh.next_value(log, **BOUNDARIES)


def build_query_task(table):
    log = tinymesh.read_events(table, **COLUMNS, known_at="known_at", value=["load", "other"])
    columns = {"cutoff": "cutoff", "node": "stop", "actor": "trip", "label": "load", "label_time": "known_at"}
    return tinymesh.from_queries(log, table.assign(cutoff=table.time - 100), **columns, known="other", **BOUNDARIES)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("build_task", [build_gap_task, build_value_task, build_query_task])
def test_fitted_model_does_not_depend_on_data_from_validation_onward(build_task, seed):
    """Validation selects the checkpoint, so there is only one, which outperforms step 0 on both tables."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(simulate_shuttles(seed=seed))
    table = table.assign(known_at=table.time + 90 * (rng.random(900) < 0.1), other=rng.normal(size=900))
    task = build_task(table)
    model = tinymesh.fit(task, **FAST_TRAINING, checkpoints=1)
    other_model = tinymesh.fit(build_task(perturb_future(table, rng)), **FAST_TRAINING, checkpoints=1)
    assert model.best_step == other_model.best_step == FAST_TRAINING["steps"]
    assert model.best_score != other_model.best_score
    np.testing.assert_equal(other_model.weights, model.weights)
    np.testing.assert_array_equal(other_model.reads(task).matrix, model.reads(task).matrix)
    np.testing.assert_array_equal(other_model.predict(task).quantiles, model.predict(task).quantiles)


def test_fractional_second_in_the_last_event_does_not_change_earlier_forecasts():
    seconds_table = pd.DataFrame(simulate_shuttles()).sort_values("time")
    seconds_table["time"] = pd.to_datetime(seconds_table.time * 10**9)
    milliseconds_table = seconds_table.assign(time=seconds_table.time + pd.to_timedelta([0] * 899 + [500], "ms"))
    seconds_model, milliseconds_model = (
        tinymesh.fit(tinymesh.next_gap(tinymesh.read_events(table, **COLUMNS), **BOUNDARIES), **FAST_TRAINING)
        for table in (seconds_table, milliseconds_table)
    )
    expected = seconds_model.predict(seconds_table)
    actual = [
        seconds_model.predict(milliseconds_table),
        milliseconds_model.predict(milliseconds_table),
        milliseconds_model.predict(seconds_table),
    ]
    assert expected.rate == 1
    assert actual[0].rate == 1000
    np.testing.assert_allclose(
        [predictions.quantiles[:-1] for predictions in actual], [expected.quantiles[:-1]] * 3, rtol=1e-4
    )
