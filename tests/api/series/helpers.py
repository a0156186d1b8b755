"""A simulated count series, and assertions about its models."""

import numpy as np
import pandas as pd

import tinymesh

HORIZON = 8
FAST_SETTINGS = {"steps": 60, "checkpoints": 1, "batch": 256}


def simulate_counts(step_count=300, start="2024-01-01"):
    """Return hourly counts with a season of six steps, an autoregressive log level, and 3% missing values."""
    rng = np.random.default_rng(0)
    log_level = np.zeros(step_count)
    for step in range(1, step_count):
        log_level[step] = 0.8 * log_level[step - 1] + rng.normal(0, 0.3)
    counts = rng.poisson(np.outer((1 + np.arange(step_count) % 6) * np.exp(log_level), [8, 2, 4])).astype(float)
    counts[rng.random(counts.shape) < 0.03] = np.nan
    index = pd.date_range(start, periods=step_count, freq="h", tz="America/New_York")
    return pd.DataFrame(counts, index, ["c", "01", "b"])


FRAME = simulate_counts()


def create_task(frame):
    return tinymesh.from_series(frame, horizon=HORIZON, day=6, period=18, edges=[("c", "01"), ("01", "b")])


def assert_stream_equals_batch(stream, model, series):
    """Assert that `stream` forecasts what `model` forecasts at the last cutoff of `series`."""
    actual = stream.predict().table()
    expected = model.predict(series).table()
    is_last_cutoff = expected["cutoff"] == expected["cutoff"].max()
    assert list(actual) == list(expected)
    for column in set(expected) - {"row", "prediction"}:
        np.testing.assert_array_equal(actual[column], expected[column][is_last_cutoff], column)
    np.testing.assert_allclose(actual["prediction"], expected["prediction"][is_last_cutoff], rtol=1e-4)
