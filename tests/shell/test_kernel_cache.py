"""The disk cache of compiled kernels."""

import pytest

from tests.shell.subprocess_runner import run_python

PROGRAM = "import tinymesh; print(tinymesh.GruMemory(1, 4).reads([1, 2], [0, 0], [1.0, 1.0]).state[1])"


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache") / "é"


@pytest.fixture(scope="module")
def expected_output(cache_directory):
    """The output of a first run, which fills the cache."""
    return run_python(PROGRAM, XDG_CACHE_HOME=cache_directory)


def test_corrupt_and_empty_entries_are_recompiled(cache_directory, expected_output):
    paths = sorted((cache_directory / "tinygrad/tinymesh").iterdir())
    contents = [path.read_bytes() for path in paths]
    paths[0].write_bytes(contents[0][:-500] + bytes(64) + contents[0][-436:-1])
    paths[1].write_bytes(b"")
    assert run_python(PROGRAM, XDG_CACHE_HOME=cache_directory) == expected_output
    assert [path.read_bytes() for path in paths] == contents


def test_kernels_run_with_an_unwritable_cache_and_another_cpu_renderer(tmp_path, expected_output):
    regular_file = tmp_path / "file"
    regular_file.touch()
    assert run_python(PROGRAM, XDG_CACHE_HOME=regular_file / "cache", DEV="CPU:LLVM") == expected_output
