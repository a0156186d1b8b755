"""Simulated logs, and one cached model for each target."""

import functools
from typing import NamedTuple

import numpy as np
import pandas as pd

import tinymesh
from tests.api.conftest import COLUMNS, FAST_TRAINING
from tests.synthetic_logs import simulate_cases, simulate_shuttles

PROCESS_COLUMNS = {"time": "time", "node": "stop", "actor": "trip"}


class FittedTarget(NamedTuple):
    table: pd.DataFrame
    task: tinymesh.Task
    model: tinymesh.Forecaster


def simulate_two_lines():
    """Return departures on two lines with disjoint stops. Some events are tied, and some are known late."""
    table = pd.DataFrame(simulate_shuttles())
    table["time"] = table.time // 20 * 20
    table.loc[table.line == "blue", "stop"] = "b" + table.stop
    return table.assign(known=table.time + np.where(table.index % 7 == 0, 15, 0))


@functools.cache
def fit_target(target):
    """Fit a model of "wait" or "arrival" on the two lines, or of "node" or "actor-gap" on a process log."""
    if target in ("wait", "arrival"):
        table = simulate_two_lines()
        log = tinymesh.read_events(table, **COLUMNS, known_at="known")
        task = tinymesh.next_wait(log, 60) if target == "wait" else tinymesh.next_arrival(log, ahead=(1, 3))
        return FittedTarget(table, task, tinymesh.fit(task, **FAST_TRAINING))
    table = pd.DataFrame(simulate_cases())
    table["known"] = table.time
    log = tinymesh.read_events(table, **PROCESS_COLUMNS)
    task = tinymesh.next_node(log) if target == "node" else tinymesh.next_gap(log, of="actor")
    return FittedTarget(table, task, tinymesh.fit(task))


def sample_queries(table, query_count=150):
    """Return queries sorted by cutoff, each shortly after an event in the last fifth of `table` and for its actor."""
    rng = np.random.default_rng(0)
    events = table.iloc[rng.integers(len(table) * 4 // 5, len(table), query_count)]
    offsets = rng.integers(0, 400, query_count)
    cutoffs = events.time.to_numpy() + np.where(rng.random(query_count) < 0.7, offsets, 0)
    later_stops = table.stop[np.minimum(events.index + 2, len(table) - 1)]
    stops = np.where(rng.random(query_count) < 0.8, later_stops, "s1")
    queries = pd.DataFrame({"cutoff": cutoffs, "stop": stops, "trip": events.trip.to_numpy()})
    return queries.sort_values("cutoff", ignore_index=True)
