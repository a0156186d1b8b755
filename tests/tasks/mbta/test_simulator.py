"""The simulated subway, and determinism of the task that is built from it."""

import duckdb
import numpy as np
import pytest

import tinymesh
from tinymesh.shell.study.protocol import compute_content_hash


@pytest.fixture(scope="module")
def task(subway):
    return tinymesh.mbta(subway)


@pytest.mark.parametrize(("seed", "is_identical"), [(0, True), (1, False)])
def test_seed_determines_the_daily_file(subway, tmp_path, seed, is_identical):
    reference_path = min((subway / "lamp").iterdir())
    path = tinymesh.simulate(tmp_path, days=1, seed=seed) / "lamp" / reference_path.name
    assert (path.read_bytes() == reference_path.read_bytes()) == is_identical


@pytest.mark.parametrize("mask", ["ambiguous_order_trips", "duplicate_alias", "simultaneous_groups", "label_mismatch"])
def test_simulated_files_contain_data_errors(task, mask):
    assert task.facts["masks"][mask] > 0


def test_simulated_network_has_weekends_added_trips_and_merges(task):
    assert task.simulated
    assert 240 < task.facts["population"]["nodes"] < 260
    friday_count, saturday_count, _ = np.bincount(task.events.episode)
    assert friday_count > 1.2 * saturday_count
    assert set(task.slicings["schedule"].codes) == {0, 1}
    assert max(map(len, task.relation.incoming.values())) > 1


def test_three_dates_are_split_by_date(task):
    assert task.split.tolist() == task.queries.episode.tolist()


@pytest.fixture(params=[1, 4])
def thread_count(request, monkeypatch):
    connect = duckdb.connect
    monkeypatch.setattr(duckdb, "connect", lambda config: connect(config={**config, "threads": request.param}))


def test_mbta_task_is_independent_of_thread_count(task, subway, thread_count):
    assert compute_content_hash(tinymesh.mbta(subway)) == compute_content_hash(task)


def test_tied_values_are_independent_of_thread_count(thread_count):
    events = {"t": [1, 5, 10, 10, 15, 20, 25], "n": ["a"] * 7, "v": [0, 1, 7, 3, 0, 0, 0]}
    queries = {"t": [2, 11, 21], "n": ["a"] * 3, "y": [2, 2, 2]}
    log = tinymesh.read_events(events, time="t", node="n", value="v")
    task = tinymesh.from_queries(
        log, queries, cutoff="t", node="n", label="y", label_time="t", validation_from=5, test_from=20
    )
    persistence = task.baseline_forecasts["persistence"]
    assert persistence.table[persistence.index[1]] == 7
