"""A task, a fitted model and a CSV file of the simulated shuttles."""

import numpy as np
import pytest

import tinymesh
from tests.synthetic_logs import format_csv, simulate_shuttles
from tinymesh.shell.kernels.scan_ops import CellStepper

COLUMNS = {"time": "time", "node": "stop", "actor": "trip", "category": "line"}
OPTIONS = "--time", "time", "--node", "stop", "--actor", "trip", "--category", "line"
FAST_TRAINING = {"steps": 150, "batch": 256}


def fill_censored(task):
    """Return the labels of `task`, with the censoring time in place of a censored one."""
    return np.fmax(task.target, task.table()["censored_at"])


@pytest.fixture(scope="session")
def task():
    return tinymesh.next_gap(tinymesh.read_events(simulate_shuttles(), **COLUMNS))


@pytest.fixture(scope="session")
def model(task):
    return tinymesh.fit(task, **FAST_TRAINING)


@pytest.fixture
def csv(tmp_path):
    path = tmp_path / "events.csv"
    path.write_text(format_csv(simulate_shuttles()))
    return path


@pytest.fixture
def cell_calls(monkeypatch):
    """A list that gets one item for each cell update."""
    calls = []
    update_cell = CellStepper.__call__

    def record_call(*arguments):
        calls.append(None)
        return update_cell(*arguments)

    monkeypatch.setattr(CellStepper, "__call__", record_call)
    return calls
