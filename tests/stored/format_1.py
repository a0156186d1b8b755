"""The inputs of the models that release 0.1.0 stored in `format-1-*.safetensors`, all from simulated data."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from attrs import field, frozen

import tinymesh
from tests.stored.format_2 import CustomHead
from tests.synthetic_logs import simulate_shuttles

DIRECTORY = Path(__file__).parent
ROW_STRIDE = 23


def create_events():
    """Return three days of trips. Every ninth event is reported 40 s late."""
    events = pd.DataFrame(simulate_shuttles(60, stops=4))
    events["load"] += 30 * (events.line == "red")
    events["time"] += np.arange(240) // 60 * 80_000
    return events.assign(known=events.time + 40 * (np.arange(240) % 9 == 0))


def create_query_arguments():
    """Return the events, and one query 100 s before each."""
    events = create_events()
    return events, events.assign(at=events.time - 100, bonus=np.arange(240) % 5 * 10.0)


def create_series_arguments():
    """Return `[200, 2]` Poisson counts with a season of 6 steps and a trend."""
    rates = np.outer(1 + np.arange(200) % 6, [1, 3]) * np.linspace(1, 2, 200)[:, None]
    return (np.random.default_rng(0).poisson(rates),)


@frozen
class StoredCase:
    """How to query a stored model. Without `create_arguments` it forecasts after each event."""

    create_arguments: Callable | None = None
    head: type | None = None
    has_stream: bool = True
    event_value: object = ()
    stream_query: dict = field(factory=dict)


CASES = {
    "topology-gap": StoredCase(),
    "actor-gap": StoredCase(),
    "actor-no-cells": StoredCase(),
    "actor-value": StoredCase(event_value=2.5),
    "memory-value": StoredCase(event_value=2.5),
    "actor-queries": StoredCase(
        create_query_arguments, event_value=2.5, stream_query={"known": [20.0], "actor": "t58"}
    ),
    "actor-own-head": StoredCase(head=CustomHead),
    "memory-own-head": StoredCase(head=CustomHead),
    "series": StoredCase(create_series_arguments, has_stream=False),
}


def to_matrix(predictions):
    """Return the point forecasts and any quantiles as columns."""
    quantile_columns = [] if predictions.quantiles is None else [predictions.quantiles]
    return np.column_stack([predictions.prediction, *quantile_columns])


def predict_batch(model, case):
    """Return the batch forecasts in the order of 0.1.0: queries as given, and events by time and node."""
    if case.create_arguments is not None:
        return to_matrix(model.predict(*case.create_arguments()))
    predictions = model.predict(create_events())
    rows = pd.DataFrame(predictions.table()).drop_duplicates(["cutoff", "node"]).sort_values(["cutoff", "node"]).index
    return to_matrix(predictions)[rows]


def compute_forecasts(name):
    """Return a sample of a stored model's batch forecasts, followed by its stream's after one more event."""
    case = CASES[name]
    path = DIRECTORY / f"format-1-{name}.safetensors"
    matrices = [predict_batch(tinymesh.load(path, head=case.head), case)[::ROW_STRIDE]]
    if case.has_stream:
        stream = tinymesh.resume(path, head=case.head)
        stream.observe(stream.latest.ingestion_time + 60, "s2", actor="t58", category="red", value=case.event_value)
        matrices.append(to_matrix(stream.predict("s2", **case.stream_query)))
    return np.vstack(matrices)
