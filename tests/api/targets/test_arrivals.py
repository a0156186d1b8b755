"""The `next_arrival` target."""

import attrs
import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.targets.helpers import fit_target

DOWNSTREAM_STOPS = ["s2", "s3", "s4", "s5"]


def get_second_event_time(table):
    """Return the time at which trip t140 is known to be at s1."""
    return table.query("trip == 't140'").known.iloc[1]


def test_queries_target_first_visit_of_node_ahead():
    events = {
        "time": [0, 10, 30, 60, 5000, 100, 110, 130, 160],
        "node": [*"abcbd", *"abcb"],
        "actor": [*"xxxxx", *"yyyy"],
    }
    log = tinymesh.read_events(events, time="time", node="node", actor="actor")
    table = tinymesh.next_arrival(log, (1, 3), max_gap=3600, validation_from=99, test_from=9999).table()
    rows = list(zip(*(table[column] for column in ("actor", "cutoff", "node", "target")), strict=True))
    # The third event ahead is at b, whose first visit is at time 10. The arrival at d exceeds max_gap.
    assert rows[:4] == [("x", 1, "b", 9), ("x", 1, "b", 9), ("x", 11, "c", 19), ("x", 31, "b", 29)]
    assert np.isfinite(table["target"]).sum() == 8


def test_only_downstream_stops_have_forecasts():
    table, _, model = fit_target("arrival")
    stops = [*DOWNSTREAM_STOPS, "s1", "s0", "bs3", "nowhere", "s3"]
    queries = pd.DataFrame(
        {"cutoff": get_second_event_time(table) + 50, "stop": stops, "trip": ["t140"] * 8 + ["t999"]}
    )
    predictions = model.predict(table, queries)
    assert predictions.status.tolist() == ["ok"] * 4 + ["passed"] * 2 + ["unreachable"] * 2 + ["unknown_actor"]
    assert np.isnan(predictions.prediction[4:]).all()
    assert np.isnan(predictions.quantiles[4:]).all()
    np.testing.assert_allclose(predictions.prediction[:4], [250, 550, 850, 1150], atol=70)


@pytest.fixture(scope="module")
def perturbed_model():
    """The arrival model with unit Gaussian noise on its weights. `varies` is an input mask, and is unchanged."""
    model = fit_target("arrival").model
    rng = np.random.default_rng(0)
    weights = {name: array + rng.normal(0, 1, array.shape).astype(np.float32) for name, array in model.weights.items()}
    return tinymesh.Forecaster(attrs.evolve(model.model, weights=weights | {"varies": model.weights["varies"]}))


@pytest.mark.parametrize("elapsed", range(1, 280, 40))
def test_separate_forecasts_are_monotonic_along_route(perturbed_model, elapsed):
    table = fit_target("arrival").table
    query = {"cutoff": [get_second_event_time(table) + elapsed], "trip": ["t140"]}
    quantiles = np.vstack(
        [perturbed_model.predict(table, query | {"stop": [stop]}).quantiles for stop in DOWNSTREAM_STOPS]
    )
    assert quantiles.min() >= 0
    assert (np.diff(quantiles, axis=0) >= 0).all()


def test_run_times_adapt_after_training():
    table, _, model = fit_target("arrival")
    delays = np.where((table.index >= 780) & (table.stop.str[-1] >= "3"), 200, 0)
    table = table.assign(time=table.time + delays, known=table.known + delays)
    queries = table.query("stop == 's2'").assign(cutoff=lambda frame: frame.known + 1, stop="s3")
    before_slowdown, after_slowdown = model.predict(table, queries).prediction[[60, -1]]
    assert before_slowdown < 330
    assert after_slowdown > 400
