"""Helpers shared by the stream tests."""

import itertools

import pandas as pd

from tests.synthetic_logs import simulate_shuttles

STOPS = [f"s{index}" for index in range(6)]


def create_sorted_table():
    """Return the simulated shuttle events as a frame in time order."""
    return pd.DataFrame(simulate_shuttles()).sort_values("time", ignore_index=True)


def observe_row(stream, row):
    """Pass one `row` of a shuttle table to `stream.observe`."""
    stream.observe(row.time, row.stop, actor=row.trip, category=row.line)


def get_forecast_matrix(predictions):
    """Return the quantiles of `predictions`, or the point forecasts as one column."""
    return predictions.prediction[:, None] if predictions.quantiles is None else predictions.quantiles


def sort_forecasts(predictions):
    """Return one forecast for each distinct (episode, cutoff, node), in that order."""
    table = pd.DataFrame(predictions.table())
    keys = [name for name in ("episode", "cutoff", "node") if name in table]
    rows = table.drop_duplicates(keys).sort_values(keys).index
    return get_forecast_matrix(predictions)[rows]


def collect_forecasts(stream, events):
    """Ingest each group of `events` in reverse order, and return the forecasts for the group's nodes."""
    forecasts = []
    for _, tied_events in itertools.groupby(events, lambda event: (event.episode, event.ingestion_time)):
        group = list(tied_events)
        stream.advance(group[::-1])
        forecasts.extend(get_forecast_matrix(stream.predict(sorted({event.node for event in group}))))
    return forecasts
