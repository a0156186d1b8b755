"""Published figures and validation accuracy on real data. The tests are skipped without that data."""

import json
import subprocess
import sys

import attrs
import numpy as np
import pytest

import tinymesh
from tests.api.stream_helpers import collect_forecasts, sort_forecasts
from tinymesh.fold.evaluation.splits import TEST, VALIDATION

NEW_YORK_PATH = "nyc-subway/departures.parquet"
MBTA_MASKS = {
    "rapid_transit_rows": 38_607,
    "ambiguous_order_trips": 2,
    "ambiguous_order_rows": 11,
    "simultaneous_groups": 13,
    "simultaneous_events": 26,
}
MONTEVIDEO_MAE_AND_RMSE = {
    "zero": (0.617618, 2.923249),
    "persistence": (0.487187, 1.555442),
    "daily": (0.559640, 1.875419),
    "weekly": (0.443103, 1.383088),
    "hour_of_week": (0.394855, 1.134036),
    "delayed/true": (0.398313, 1.133975),
    "delayed/reverse": (0.398905, 1.133462),
    "delayed/permuted": (0.401152, 1.133179),
}
RESUME_PROGRAM = """
import sys, numpy, tinymesh
from tests.api.stream_helpers import collect_forecasts
events_path, stream_path, output_path, start, end = sys.argv[1:]
events = tinymesh.read_events(events_path, time="time", node="stop", actor="trip", category="route").events
events = events[(events.time >= int(start)) & (events.time < int(end))]
numpy.save(output_path, collect_forecasts(tinymesh.resume(stream_path), events.records()))
"""


def test_mbta_study_reproduces_published_figures(data, tmp_path):
    task = tinymesh.mbta(data("lamp/2024-02-07-subway-on-time-performance-v1.parquet"))
    result = tinymesh.study(task, out=tmp_path)
    protocol = json.loads((tmp_path / "protocol.json").read_text())
    assert MBTA_MASKS.items() <= protocol["masks"].items()
    assert protocol["population"] == {"events": 35_748, "nodes": 241, "targets": 35_461}
    assert protocol["target_seconds"] == 16_715_814
    assert protocol["splits"] == {"train": 19_969, "validation": 5_709, "test": 9_311}
    assert protocol["edges"] == {"count": 246, "total_affinity": 18_735}
    assert result.score("persistence", "covered") == 5_705
    assert round(result.score("persistence"), 3) == 221.908
    assert result.selected == "actor/true"
    assert result.promoted
    assert len(result.outcome.validation.entries) == 15
    assert result.score("actor/true") <= min(65, result.score("topology/true") / 2)
    assert all(comparison.passed for comparison in result.outcome.decision.controls if comparison.arm == "actor/true")


@pytest.fixture(scope="module")
def montevideo_task(data):
    return tinymesh.montevideo(data("montevideo/montevideo_bus.json"))


def test_montevideo_study_reproduces_published_scores(montevideo_task):
    result = tinymesh.study(montevideo_task, arms=["delayed/true", "delayed/reverse", "delayed/permuted"], test=True)
    scores = [(result.score(arm, "mae"), result.score(arm, "rmse")) for arm in MONTEVIDEO_MAE_AND_RMSE]
    np.testing.assert_allclose(scores, list(MONTEVIDEO_MAE_AND_RMSE.values()), rtol=0, atol=2e-6)
    assert not result.promoted
    assert list(result.outcome.test.entries) == ["hour_of_week"]
    assert result.score("hour_of_week", "mae", "test") == pytest.approx(0.453352, abs=2e-6)
    assert result.score("hour_of_week", "rmse", "test") == pytest.approx(1.224738, abs=2e-6)


@pytest.mark.parametrize(
    ("relation", "lag", "alpha"), [("true", 1, 0.024279), ("reverse", 3, 0.026643), ("permuted", 3, 0.057031)]
)
def test_montevideo_delayed_edges_have_published_parameters(montevideo_task, relation, lag, alpha):
    metadata = montevideo_task.baseline_forecasts[f"delayed/{relation}"].metadata
    assert metadata == {"lag": lag, "alpha": pytest.approx(alpha, abs=2e-6)}


@pytest.mark.parametrize(
    ("split", "row_count", "zero_fraction"), [(VALIDATION, 49_950, 0.824324), (TEST, 100_575, 0.795029)]
)
def test_montevideo_splits_have_published_sizes(montevideo_task, split, row_count, zero_fraction):
    labels = montevideo_task.target[montevideo_task.get_split_rows(split)]
    assert len(labels) == row_count
    assert round((labels == 0).mean(), 6) == zero_fraction


def test_montevideo_node_memory_is_promoted(montevideo_task):
    result = tinymesh.study(montevideo_task, arms="memory/true", seeds=[0])
    assert result.promoted
    assert result.score("memory/true", "rmse") <= 1.01


def test_new_york_stream_matches_batch_across_a_restart(data, tmp_path):
    events_path = data(NEW_YORK_PATH) / NEW_YORK_PATH
    log = tinymesh.read_events(events_path, time="time", node="stop", actor="trip", category="route")
    task = tinymesh.next_gap(
        log, max_gap=7200, validation_from="2025-09-26T00:00-04:00", test_from="2025-10-01T00:00-04:00"
    )
    assert np.bincount(task.split[~np.isnan(task.target)]).tolist() == [726_853, 190_666, 196_329]
    result = tinymesh.study(task, arms="actor/true", seeds=[0])
    assert result.promoted
    assert result.score("actor/true") <= 45

    events = log.events
    start_time = task.facts["boundaries"]["test_from"]
    restart_time = start_time + 7 * 3600
    end_time = start_time + 9 * 3600
    stream = result.model.stream(attrs.evolve(log, events=events[events.time < start_time]))
    actual = collect_forecasts(stream, events[(events.time >= start_time) & (events.time < restart_time)].records())
    stream.save(tmp_path / "stream")
    arguments = events_path, tmp_path / "stream", tmp_path / "resumed.npy", restart_time, end_time
    subprocess.run([sys.executable, "-c", RESUME_PROGRAM, *map(str, arguments)], check=True)
    actual.extend(np.load(tmp_path / "resumed.npy"))
    batch = result.model.predict(attrs.evolve(log, events=events[events.time < end_time], row_indices=None))
    assert len(actual) > 9000
    np.testing.assert_allclose(actual, sort_forecasts(batch)[-len(actual) :], rtol=1e-4, atol=1e-3)
