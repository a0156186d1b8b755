"""Simulated tickets whose durations have a known distribution, and a model of them."""

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.synthetic_logs import START_TIME

DAY = 86_400
END_TIME = 90 * DAY
TICKET_COUNT = 5000
# Every model here has these sizes, so that they share their compiled kernels.
SMALL_MODEL = {"hidden": 4, "embedding": 4, "window": 2, "widths": (16,), "steps": 600, "learning_rate": 0.01}


def simulate_tickets(durations, outcomes="closed", seed=0):
    """Return the events before `END_TIME` of tickets that open at uniform times and last `durations` seconds."""
    count = len(durations)
    opened = np.random.default_rng(seed).integers(0, END_TIME, count)
    events = pd.DataFrame(
        {
            "time": np.append(opened, opened + np.ceil(durations)),
            "node": np.append(["open"] * count, np.broadcast_to(outcomes, count)),
            "actor": np.tile(np.arange(count), 2),
        }
    )
    events = events[events.time < END_TIME]
    return events.assign(time=START_TIME + events.time.astype(int))


def read_tickets(events):
    return tinymesh.read_events(events, time="time", node="node", actor="actor")


def predict_open_tickets(model, events, elapsed=1):
    """Forecast the 300 latest tickets `elapsed` seconds after they open, as if none of them had closed."""
    opened = events[events.node == "open"].nlargest(300, "time")
    history = events[~events.actor.isin(opened.actor) | (events.node == "open")]
    return model.predict(history, {"actor": opened.actor, "cutoff": opened.time + elapsed})


@pytest.fixture(scope="package")
def tickets():
    """70% of the tickets close, after a lognormal time with a median of 5 days and a log deviation of 0.6."""
    rng = np.random.default_rng(1)
    durations = 5 * DAY * rng.lognormal(0, 0.6, TICKET_COUNT)
    return simulate_tickets(np.where(rng.random(TICKET_COUNT) < 0.7, durations, np.inf))


@pytest.fixture(scope="package")
def ticket_task(tickets):
    return tinymesh.next_gap(read_tickets(tickets), of="actor")


@pytest.fixture(scope="package")
def ticket_model(ticket_task):
    return tinymesh.fit(ticket_task, **SMALL_MODEL)
