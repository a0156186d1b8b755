"""Shared fixtures. tinygrad and DuckDB are imported lazily, so that the core's tests run without them."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tinymesh
from tinymesh.fold import DeviceError
lazy from tinymesh.cli import main
lazy from tinymesh.shell.runtime.device import select_device

# tinygrad exports its default device when the first tensor is created, and subprocesses would inherit it.
os.environ.setdefault("DEV", "CPU")
# PoCL takes far longer to optimize a training kernel than the tests take to run it.
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")
os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """A function that returns the real data directory, or skips the test if the named dataset is not in it."""
    if not (data_directory := os.environ.get("TINYMESH_DATA")):
        pytest.skip("real data is unavailable: set TINYMESH_DATA to its directory")

    def require_dataset(name):
        if not Path(data_directory, name).exists():
            pytest.skip(f"TINYMESH_DATA has no {name}")
        return Path(data_directory).absolute()

    return require_dataset


@pytest.fixture(scope="session")
def devices():
    """The names of the usable devices. OpenCL is required if TINYMESH_TEST_CL is set."""
    try:
        return ["CPU", select_device("CL").name]
    except DeviceError:
        if os.environ.get("TINYMESH_TEST_CL"):
            raise
        return ["CPU"]


@pytest.fixture(scope="session", params=["CPU", "CL"])
def device(request, devices):
    """The name of each usable device."""
    if request.param not in devices:
        pytest.skip("OpenCL is unavailable")
    return request.param


@pytest.fixture(scope="session")
def subway(tmp_path_factory):
    """A data directory with three simulated subway days."""
    return tinymesh.simulate(tmp_path_factory.mktemp("subway"), days=3)


@pytest.fixture
def command(capsys):
    """A function that runs the command line, and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def cli_error(command):
    """A function that runs a command, asserts that it fails with a usage error, and returns its one-line message."""

    def run_invalid_command(*arguments):
        status, stdout, stderr = command(*arguments)
        assert status == 2, stderr
        assert stdout == ""
        assert len(stderr.splitlines()) == 1, stderr
        return stderr

    return run_invalid_command
