"""Explanations, data frames and plots of forecasts."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.api.targets.helpers import fit_target, sample_queries


def test_explanation_attributes_wait_to_approaching_actor():
    table, _, model = fit_target("wait")
    event = table.query("trip == 't140' and stop == 's2'").iloc[0]
    cutoff = event.known + 100
    explanation = model.explain(table, {"cutoff": [cutoff], "stop": ["s3"]}).to_pandas()
    top_row = explanation.loc[explanation.weight.idxmax()]
    assert top_row.actor == "t140"
    assert top_row.last_node == "s2"
    assert top_row.last_seen.timestamp() == event.time
    assert top_row.age == cutoff - event.time
    assert top_row.travel == 300
    assert top_row.effect < 0
    assert explanation.weight.sum() == pytest.approx(1)


@pytest.fixture
def queries():
    """Queries in descending cutoff order, with extra columns. `status` collides with an output column."""
    return sample_queries(fit_target("wait").table).assign(rider=range(150), status="custom")[::-1]


def test_pandas_output_has_query_columns_as_of_predict(queries):
    table, _, model = fit_target("wait")
    expected_cutoffs = pd.to_datetime(queries.cutoff, unit="s", utc=True).tolist()
    predictions = model.predict(table, queries)
    queries.loc[:, "rider"] = -1
    frame = predictions.to_pandas()
    assert frame.rider.tolist() == list(range(150))[::-1]
    assert set(frame.query_status) == {"custom"}
    assert frame.cutoff.tolist() == expected_cutoffs


def test_polars_output_has_timestamps_and_query_file_columns(queries, tmp_path):
    table, _, model = fit_target("wait")
    queries.to_csv(tmp_path / "queries.csv", index=False)
    frame = model.predict(table, tmp_path / "queries.csv").to_polars()
    assert frame["cutoff"].dtype == pl.Datetime("ms", "UTC")
    assert frame["trip"].to_list() == queries.trip.tolist()


def test_plot_shows_forecasts_and_labels(queries):
    table, _, model = fit_target("wait")
    predictions = model.predict(table, queries)
    forecast_line, label_line = predictions.plot("s3").lines
    rows = np.flatnonzero(predictions.node == "s3")
    assert sorted(forecast_line.get_ydata()) == sorted(predictions.prediction[rows])
    assert np.nansum(label_line.get_ydata()) == np.nansum(predictions.happened()[rows]) > 0
