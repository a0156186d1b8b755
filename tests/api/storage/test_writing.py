"""`save` and `write`: atomic replacement, file modes, symbolic links, column names and write errors."""

import errno
import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import duckdb
import numpy as np
import pandas as pd
import pytest
from attrs import evolve

import tinymesh
from tests.stored.format_2 import DIRECTORY, create_events
from tinymesh.fold import InputError, WriteError
from tinymesh.fold.distributions.label_types import ClassLabels

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes, links and pipes")
READERS = {
    ".parquet": pd.read_parquet,
    ".csv": pd.read_csv,
    ".tsv": lambda path: pd.read_csv(path, sep="\t"),
}


@pytest.fixture(scope="module")
def stored_model():
    return tinymesh.load(DIRECTORY / "next-node.safetensors")


@pytest.fixture(scope="module")
def predictions(stored_model):
    return stored_model.predict(create_events())


@pytest.fixture(params=["model", "stream", "predictions"])
def write_file(request, stored_model, predictions):
    """Each public method that writes one file."""
    if request.param == "stream":
        return tinymesh.resume(DIRECTORY / "gap-topology.safetensors").save
    return stored_model.save if request.param == "model" else predictions.write


@requires_posix
@pytest.mark.parametrize("mode", [0o600, 0o666], ids=oct)
def test_file_mode_is_preserved(write_file, mode, tmp_path):
    path = tmp_path / "file.parquet"
    path.touch()
    path.chmod(mode)
    write_file(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_new_file_has_default_mode(stored_model, tmp_path):
    (tmp_path / "reference").touch()
    stored_model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "reference").stat().st_mode


@requires_posix
@pytest.mark.parametrize("target_exists", [True, False])
def test_symbolic_link_is_preserved(write_file, target_exists, tmp_path):
    if target_exists:
        (tmp_path / "target").write_bytes(b"old")
    link = tmp_path / "link.parquet"
    link.symlink_to("target")
    write_file(link)
    write_file(tmp_path / "reference.parquet")
    assert link.is_symlink()
    assert (tmp_path / "target").read_bytes() == (tmp_path / "reference.parquet").read_bytes()


@requires_posix
def test_named_pipe_is_written_and_not_replaced(predictions, tmp_path):
    path = tmp_path / "pipe.csv"
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader, ThreadPoolExecutor(1) as executor:
        # A second writer keeps the pipe open, so that the reader does not see its end early.
        with path.open("wb"):
            os.set_blocking(reader.fileno(), True)
            content = executor.submit(reader.read)
            predictions.write(path)
        assert content.result() == predictions.serialize_table(".csv")
    assert path.is_fifo()


def test_full_disk_raises_write_error_and_keeps_old_file(write_file, tmp_path, monkeypatch):
    path = tmp_path / "file.csv"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(WriteError, match=r"file\.csv: No space left on device") as error:
        write_file(path)
    assert error.value.errno == errno.ENOSPC
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"file.csv": b"old"}


def test_duckdb_write_failure_raises_write_error(predictions, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryDirectory", lambda: nullcontext(tmp_path / "missing"))
    with pytest.raises(WriteError) as error:
        predictions.write(tmp_path / "file.csv")
    assert isinstance(error.value.__cause__, duckdb.IOException)


def test_unknown_suffix_is_rejected(predictions, tmp_path):
    with pytest.raises(InputError, match=r"path must end in .* got '\.xlsx'"):
        predictions.write(tmp_path / "file.xlsx")


@pytest.mark.parametrize("suffix", READERS)
def test_class_columns_keep_exact_names_and_values(predictions, suffix, tmp_path, monkeypatch):
    class_names = "Open", "open", "open_1", 'a "b",\tc'
    monkeypatch.setattr(type(predictions), "_label_type", ClassLabels(class_names))
    evolve(predictions).write(tmp_path / f"file{suffix}")
    table = READERS[suffix](tmp_path / f"file{suffix}")
    np.testing.assert_allclose(table[[f"p_{name}" for name in class_names]], predictions.probabilities, rtol=1e-6)
