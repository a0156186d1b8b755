"""The verdicts, warnings and statuses that report how reliable a result is."""

import re

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import FAST_TRAINING, fill_censored
from tests.synthetic_logs import START_TIME, simulate_shuttles
from tinymesh import InputError, TinymeshWarning

DAY = 86_400
DIVERGENT_SETTINGS = FAST_TRAINING | {"learning_rate": 10, "weight_decay": 10, "anneal": False}


def test_gain_that_is_not_significant_is_not_promoted(task):
    """Both arms have the same mean error, slightly below the baseline's, but one has a high variance."""
    is_validation = (task.split == 1) & ~np.isnan(task.target)
    baseline_task = task.with_arm("rival", fill_censored(task) + 20, baseline=True)
    drift = np.zeros(len(is_validation))
    drift[is_validation] = np.linspace(-15, 15, is_validation.sum())
    constant_study, drifting_study = (
        tinymesh.study(
            baseline_task.with_arm("mine", fill_censored(task) + 19 + offset),
            arms="temporal",
            test=True,
            seeds=[0],
            steps=0,
        )
        for offset in (0, drift)
    )
    assert constant_study.score("user/mine") == pytest.approx(drifting_study.score("user/mine"))
    assert constant_study.promoted
    assert not drifting_study.promoted
    assert drifting_study.outcome.test is None
    assert "its gain over rival could be chance (95% interval -" in str(drifting_study)


def test_verdict_for_a_user_arm_does_not_mention_seeds(task):
    task = task.with_arm("x", fill_censored(task) + 2).with_arm("x/permuted", fill_censored(task) + 1)
    study = tinymesh.study(task, arms="temporal", seeds=[0, 1], steps=0)
    verdict = str(study).splitlines()[-1]
    assert study.selected == "user/x"
    assert study.outcome.get_role("user/x/permuted") == "control"
    assert "user/x is promoted" in verdict
    assert "seed" not in verdict


@pytest.mark.parametrize("copy_count", [1, 2])
def test_study_summary_accounts_for_every_row_of_a_log_of_dates(copy_count):
    rng = np.random.default_rng(0)
    days = np.datetime64("2024-01-01") + rng.integers(200, size=1200).astype("timedelta64[D]")
    table = pd.DataFrame({"day": days, "shop": rng.integers(4, size=1200), "buyer": np.arange(1200)})
    log = tinymesh.read_events(pd.concat([table] * copy_count), time="day", node="shop", actor="buyer")
    line = str(tinymesh.study(tinymesh.next_gap(log), arms="temporal")).splitlines()[1]
    event_count, *row_counts = (int(count.replace(",", "")) for count in re.findall(r"\d[\d,]*", line))
    assert event_count == 1200
    assert sum(row_counts) == 1200 * copy_count
    assert f"same time as previous {table.duplicated(['day', 'shop']).sum()}" in line
    assert ("repeated rows 1,200" in line) == (copy_count == 2)


def test_fit_warns_of_divergence(task):
    with pytest.warns(TinymeshWarning, match="actor/true never beat step 0.* diverged, so lower learning_rate"):
        model = tinymesh.fit(task, **DIVERGENT_SETTINGS)
    assert model.best_step == 0


def test_study_reports_divergence(task):
    report = str(tinymesh.study(task, arms="topology/true", seeds=[0, 1], **DIVERGENT_SETTINGS))
    assert re.search(r"topology/true \(seed 0, 1\) never beat step 0.* diverged", report)


@pytest.fixture(scope="module")
def periodic_task():
    """A task with constant gaps and no edges."""
    table = {"time": START_TIME + 60 * np.arange(900), "stop": np.arange(900) % 3, "line": np.arange(900) % 2}
    return tinymesh.next_gap(tinymesh.read_events(table, time="time", node="stop", category="line"))


def test_fit_warns_if_training_does_not_improve_validation(periodic_task):
    with pytest.warns(TinymeshWarning, match="never beat step 0.* did not improve the validation metric"):
        tinymesh.fit(periodic_task, "topology/true", selection_metric="mae", **FAST_TRAINING)


def test_study_reports_a_control_with_no_edges(periodic_task):
    report = str(tinymesh.study(periodic_task, arms=["topology/true", "topology/reverse"], seeds=[0], steps=0))
    assert re.findall(r"(\S+) \(seed 0\) has no edges to read", report) == ["topology/reverse"]


@pytest.mark.filterwarnings("error")
def test_successful_fit_emits_no_warning(task):
    tinymesh.fit(task, **FAST_TRAINING).predict(task)


def test_out_of_distribution_queries_have_a_status_and_a_widened_interval(model, task):
    table = simulate_shuttles()
    last_time = table["time"][table["stop"] == "s4"].max()
    queries = {"cutoff": [last_time + 1, START_TIME, last_time + DAY, last_time + 1], "stop": ["s4", "s4", "s4", "s44"]}
    predictions = model.predict(table, queries)
    assert predictions.status.tolist() == ["ok", "no_history", "stale", "unknown_node"]
    assert "Not ok: no history 1, stale 1, unknown node 1." in str(predictions)

    marginal_lower, marginal_upper = np.nanquantile(task.target[task.split == 0], [0.1, 0.9])
    lower, _, upper = predictions.quantiles.T
    assert (lower[[1, 3]] <= marginal_lower + 1e-6).all()
    assert (upper[[1, 3]] >= marginal_upper - 1e-6).all()
    assert lower[2] >= DAY
    assert upper[2] >= DAY + marginal_upper - 1e-6

    stream = model.stream(table)
    assert stream.predict(["s4", "s44"]).status.tolist() == ["ok", "unknown_node"]
    assert stream.predict("s4", last_time + DAY).status.tolist() == ["stale"]


def test_table_with_no_known_node_is_rejected(model):
    table = simulate_shuttles()
    with pytest.raises(InputError, match="knows none of these nodes"):
        model.predict(table | {"stop": table["stop"] + "x"})


def test_idle_node_is_stale_while_other_nodes_are_active(model):
    table = pd.DataFrame(simulate_shuttles())
    queries = {"cutoff": [table.time[800]] * 2, "stop": ["s1", "s2"]}
    table = table[(table.stop != "s2") | (table.index < 600)]
    assert model.predict(table, queries).status.tolist() == ["ok", "stale"]
