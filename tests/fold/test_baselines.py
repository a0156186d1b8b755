"""The seasonal and time-of-day baselines."""

import numpy as np
import pytest

from tinymesh.fold import Events, Fold, Names, Queries, ring_buffer, seasonal_controls
from tinymesh.fold.baselines.time_of_day import TimeOfDayNeighbors
from tinymesh.fold.common.array_ops import take_with_default
from tinymesh.fold.common.time_units import DAY


@pytest.mark.parametrize(("name", "lag"), [("persistence", 1), ("daily", 2), ("weekly", 6)])
def test_lagged_baseline_equals_a_ring_buffer_read(name, lag):
    series = np.random.default_rng(0).integers(9, size=(20, 3)) * 1.0
    step, node = np.divmod(np.arange(series.size), 3)
    events = Events.from_columns(Names((0, 1, 2)), step, node, values=series.reshape(-1, 1))
    queries = Queries.from_columns(step + 1, node)
    labels = np.roll(series, -1, 0).ravel()
    baseline = seasonal_controls(events, queries, labels, np.arange(30), day=2, period=6)[name]
    reads = Fold(ring_buffer(6)).reads(events.records(), queries.records(events.names))
    expected = [read.state[-lag] if len(read.state) >= lag else np.nan for read in reads]
    np.testing.assert_array_equal(take_with_default(baseline.table, baseline.index, np.nan), expected)


def test_time_of_day_median_excludes_the_query_day_and_other_day_types():
    first_monday = 4 * DAY
    local_seconds = first_monday + DAY * np.array([0, 1, 2, 5]) + 30_000
    queries = Queries.from_columns(local_seconds, np.zeros(4, np.int64))
    neighbors = TimeOfDayNeighbors.from_labels(queries, np.array([10.0, 20, 40, 999]), np.zeros((4, 2)))
    medians, _, _ = neighbors.compute_medians(queries.node, local_seconds, 60)
    np.testing.assert_array_equal(medians, [30, 25, 15, np.nan])
