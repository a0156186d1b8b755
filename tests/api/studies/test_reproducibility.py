"""A study gives the same results across processes, devices and executors."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tinymesh
from tests.api.conftest import FAST_TRAINING
from tests.api.studies.helpers import read_files
from tests.bus_data import simulate_bus_graph, write_bus_graph


def get_validation_errors(result):
    return {arm: [entry.scores.mae for entry in entries] for arm, entries in result.outcome.validation.entries.items()}


def run_mbta_process(data_directory, output_directory, hash_seed):
    """Run a study in a process that has no clang on its PATH and gcc as CC, and return its stdout."""
    environment = {
        **os.environ,
        "PATH": "",
        "CC": "gcc",
        "XDG_CACHE_HOME": str(output_directory.with_name("a cache")),
        "PYTHONHASHSEED": str(hash_seed),
    }
    options = "--arms", "memory/true,actor/true", "--seeds", "0", "--set", "steps=100", "--test"
    arguments = [
        sys.executable,
        "-m",
        "tinymesh",
        "mbta",
        "--data",
        data_directory,
        "--out",
        output_directory,
        *options,
    ]
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True).stdout


def test_two_processes_without_clang_write_identical_files(subway, tmp_path):
    run_mbta_process(subway, tmp_path / "first", hash_seed=97)
    stdout = run_mbta_process(subway, tmp_path / "second", hash_seed=98)
    files = read_files(tmp_path / "first")
    assert read_files(tmp_path / "second") == files
    assert "SIMULATED" in stdout
    assert all(json.loads(content)["simulated"] for name, content in files.items() if name.endswith(".json"))


def create_mbta_task(directory):
    morning = {"validation_from": "2026-07-24T07:00-04:00", "test_from": "2026-07-24T07:30-04:00"}
    return tinymesh.mbta(tinymesh.simulate(directory / "subway", days=1), **morning)


def create_montevideo_task(directory):
    return tinymesh.montevideo(write_bus_graph(directory, simulate_bus_graph()))


@pytest.mark.parametrize(
    ("create_task", "arms"),
    [(create_mbta_task, ["memory/true", "actor/true"]), (create_montevideo_task, ["memory/true", "delayed/true"])],
    ids=["mbta", "montevideo"],
)
def test_device_matches_cpu(device, create_task, arms, tmp_path):
    if device == "CPU":
        pytest.skip("the CPU is the reference device")
    task = create_task(tmp_path)
    expected, actual = (
        get_validation_errors(tinymesh.study(task, arms=arms, seeds=[0], steps=20, batch=64, device=name))
        for name in ("CPU", device)
    )
    assert actual == {arm: pytest.approx(errors, rel=1e-3) for arm, errors in expected.items()}


def compute_study_errors(task, executor):
    result = tinymesh.study(task, arms=["memory/true", "actor/true"], seeds=[0, 1], executor=executor, **FAST_TRAINING)
    return get_validation_errors(result)


@pytest.fixture(scope="module")
def serial_errors(task):
    return compute_study_errors(task, None)


def test_thread_pool_matches_serial_run(task, serial_errors):
    with ThreadPoolExecutor(3) as executor:
        assert compute_study_errors(task, executor) == serial_errors


def test_dask_cluster_matches_serial_run(task, serial_errors):
    distributed = pytest.importorskip("dask.distributed")
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert compute_study_errors(task, client.get_executor()) == serial_errors
