"""Memory use: chunked prediction equals unchunked prediction, and training releases its event indexes."""

import tracemalloc

import numpy as np
import pytest

import tinymesh
from tinymesh.fold.config.arms import Arm
from tinymesh.fold.targets import LabelDefinition
from tinymesh.shell.inference import predictor
from tinymesh.shell.runtime.device import select_device
from tinymesh.shell.training import dataset
from tinymesh.shell.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::tinymesh.fold.common.errors.TinymeshWarning")

STOP_COUNT = 10
# The inputs and states of the node and actor memories take 128 bytes per event.
MAX_BYTES_PER_EVENT = 150


def simulate_trip_log(trip_count):
    """Return a log of `trip_count` trips that each visit `STOP_COUNT` stops."""
    rng = np.random.default_rng(0)
    trip, stop = np.divmod(np.arange(STOP_COUNT * trip_count), STOP_COUNT)
    start_times = np.cumsum(rng.integers(120, 600, trip_count))
    times = start_times[:, None] + np.cumsum(rng.integers(80, 120, (trip_count, STOP_COUNT)), 1)
    table = {"time": times.ravel(), "stop": stop, "trip": trip}
    return tinymesh.read_events(table, time="time", node="stop", actor="trip")


@pytest.fixture(scope="module")
def trip_log():
    return simulate_trip_log(200)


@pytest.fixture(scope="module")
def trip_model(trip_log):
    return tinymesh.fit(tinymesh.next_gap(trip_log), steps=20)


@pytest.mark.parametrize("has_queries", [False, True])
def test_predictions_do_not_depend_on_the_query_chunk_size(monkeypatch, trip_log, trip_model, has_queries):
    events = trip_log.events
    query_table = {"cutoff": events.time[::-3] + 1, "stop": np.array(events.names.nodes)[events.node[::-3]]}
    queries = query_table if has_queries else None
    expected = trip_model.predict(trip_log, queries).quantiles
    monkeypatch.setattr(predictor, "QUERY_CHUNK_SIZE", 130)
    np.testing.assert_array_equal(trip_model.predict(trip_log, queries).quantiles, expected)


def test_event_indexes_are_released_before_the_training_loop(monkeypatch):
    monkeypatch.setattr(LabelDefinition, "max_training_rows", 500)
    monkeypatch.setattr(dataset, "MAX_VALIDATION_ROWS", 500)
    log = simulate_trip_log(10_000)
    task = tinymesh.next_gap(log)
    allocated_bytes = []

    def record_memory_and_stop(*_):
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        return True

    def fit_to_first_checkpoint():
        trainer = Trainer(task, task.settings, select_device("CPU"))
        trainer.fit_arm(Arm.from_label("actor/true"), 0, record_memory_and_stop)

    fit_to_first_checkpoint()  # Fill the kernel caches, so that they are not measured.
    tracemalloc.start()
    try:
        fit_to_first_checkpoint()
    finally:
        tracemalloc.stop()
    assert allocated_bytes[-1] < MAX_BYTES_PER_EVENT * len(log)
