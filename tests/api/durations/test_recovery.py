"""Fits recover known distributions from censored, simulated durations."""

from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.durations.conftest import (
    DAY,
    SMALL_MODEL,
    TICKET_COUNT,
    predict_open_tickets,
    read_tickets,
    simulate_tickets,
)

SAMPLERS = {
    "lognormal": lambda rng, count: rng.lognormal(0, 0.8, count),
    "exponential": lambda rng, count: rng.exponential(1 / np.log(2), count),
    "weibull": lambda rng, count: rng.weibull(2, count) / np.log(2) ** 0.5,
}


@pytest.mark.parametrize(
    ("family", "median_days", "censored_share"),
    [("lognormal", 4.2, 0.1), ("exponential", 14, 0.33), ("weibull", 20, 0.37), ("lognormal", 34, 0.6)],
)
def test_survival_matches_the_true_distribution(family, median_days, censored_share):
    rng = np.random.default_rng(2)
    events = simulate_tickets(median_days * DAY * SAMPLERS[family](rng, TICKET_COUNT))
    task = tinymesh.next_gap(read_tickets(events), of="actor")
    open_rows = pd.DataFrame(task.table()).query("split == 'train' and node == 'open'")
    assert open_rows.target.isna().mean() == pytest.approx(censored_share, abs=0.04)
    forecast = predict_open_tickets(tinymesh.fit(task, **SMALL_MODEL), events)
    reference = median_days * DAY * SAMPLERS[family](rng, 100_000)
    horizons = np.quantile(reference, [0.1, 0.3, 0.5, 0.65])
    survival = [forecast.compute_survival(horizon).mean() for horizon in horizons]
    assert survival == pytest.approx([0.9, 0.7, 0.5, 0.35], abs=0.06)


def test_quantiles_are_conditional_on_the_event(ticket_model, tickets):
    forecast = predict_open_tickets(ticket_model, tickets)
    expected_days = [5 * np.exp(0.6 * NormalDist().inv_cdf(level)) for level in forecast.levels]
    assert np.median(forecast.quantiles, 0) / DAY == pytest.approx(expected_days, rel=0.12)
    assert forecast.event_probability.mean() == pytest.approx(0.7, abs=0.05)


def test_forecast_is_conditional_on_elapsed_time(ticket_model, tickets):
    forecast = predict_open_tickets(ticket_model, tickets, 5 * DAY)
    # Half of the 70% have closed, so the others' median is the 75% quantile.
    assert forecast.event_probability.mean() == pytest.approx(0.35 / 0.65, abs=0.06)
    assert np.median(forecast.prediction) / DAY == pytest.approx(5 * np.exp(0.6 * 0.6745), rel=0.1)


def test_competing_risks_depend_on_elapsed_time():
    rng = np.random.default_rng(3)
    is_approved = rng.random(TICKET_COUNT) < 0.6
    durations = np.where(is_approved, 25, 2) * DAY * rng.lognormal(0, 0.3, TICKET_COUNT)
    events = simulate_tickets(durations, np.where(is_approved, "approved", "rejected"))
    model = tinymesh.fit(tinymesh.next_node(read_tickets(events)), **SMALL_MODEL)
    fresh, overdue = (predict_open_tickets(model, events, elapsed).table() for elapsed in (1, 8 * DAY))
    assert fresh["p_approved"].mean() == pytest.approx(0.6, abs=0.07)
    assert overdue["p_approved"].mean() > 0.95


def test_dates_are_intervals_of_a_day():
    rng = np.random.default_rng(4)
    days = rng.geometric(0.3, (400, 40)).cumsum(1)
    orders = pd.DataFrame({"time": (19_000 + days[days < 100]) * DAY, "node": "a", "actor": np.nonzero(days < 100)[0]})
    model = tinymesh.fit(tinymesh.next_gap(read_tickets(orders), of="actor"), **SMALL_MODEL)
    forecast = model.predict(orders, {"actor": np.arange(400), "cutoff": np.full(400, 19_080 * DAY)})
    survival = [forecast.compute_survival(days * DAY).mean() for days in (1, 2, 5)]
    assert survival == pytest.approx([0.7, 0.7**2, 0.7**5], abs=0.04)
    assert (forecast.quantiles % DAY == 0).all()


def test_censored_column_removes_the_bias_of_dropouts():
    rng = np.random.default_rng(5)
    events = simulate_tickets(np.full(TICKET_COUNT, np.inf))
    hours, dropout_hours = 20 * rng.lognormal(0, 0.7, TICKET_COUNT), rng.exponential(35, TICKET_COUNT)
    queries = events.assign(cutoff=events.time + 1, hours=np.minimum(hours, dropout_hours), lost=dropout_hours < hours)
    queries["known"] = queries.cutoff + (3600 * queries.hours).astype(int)
    task = tinymesh.from_queries(
        read_tickets(events),
        queries,
        cutoff="cutoff",
        node="node",
        label="hours",
        label_time="known",
        kind="duration",
        censored="lost",
    )
    assert task.facts["straddling"] == 0
    forecast = tinymesh.fit(task, "topology/true", steps=300, batch=512, learning_rate=0.01).predict(task)
    assert np.median(forecast.prediction) == pytest.approx(20, rel=0.1)
    assert forecast.compute_survival(20).mean() == pytest.approx(0.5, abs=0.04)
