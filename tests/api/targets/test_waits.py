"""The `next_wait` target."""

from itertools import pairwise

import numpy as np

from tests.api.targets.helpers import fit_target, sample_queries


def test_queries_are_at_multiples_of_interval():
    table, task, _ = fit_target("wait")
    expected = {
        (stop, cutoff, end - cutoff)
        for stop, times in table.groupby("stop").time
        for start, end in pairwise(sorted(times))
        for cutoff in range((start // 60 + 1) * 60, end + 1, 60)
    }
    rows = set(zip(*(task.table()[column] for column in ("node", "cutoff", "target")), strict=True))
    resolved = {row for row in rows if not np.isnan(row[2])}
    assert resolved <= expected
    assert {row[:2] for row in expected - resolved} <= {row[:2] for row in rows - resolved}
    assert all(
        any(cutoff < time <= cutoff + wait for time in task.boundaries) for _, cutoff, wait in expected - resolved
    )


def test_node_without_events_has_no_history_status():
    table, _, model = fit_target("wait")
    assert model.stream(table[:1]).predict("s4").status == ["no_history"]


def test_forecasts_are_accurate_at_arbitrary_cutoffs():
    table, _, model = fit_target("wait")
    predictions = model.predict(table, sample_queries(table, 600).query("stop not in ('s0', 'bs0')"))
    assert predictions.quantiles.min() >= 0
    assert np.nanmedian(np.abs(predictions.prediction - predictions.happened())) < 40
