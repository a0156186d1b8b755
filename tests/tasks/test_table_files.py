"""Lists, directories and patterns of files, and the limits on their size."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.synthetic_logs import simulate_shuttles
from tinymesh import InputError, cli
from tinymesh.tasks.io import delimited, loading

FRAME = pd.DataFrame(simulate_shuttles(trips=12, stops=3))
ROOT = Path(tinymesh.__file__).parent.parent


def read_records(source):
    return list(tinymesh.read_events(source, time="time", node="stop", actor="trip", value="load").events.records())


def write_frame(frame, path):
    getattr(frame, f"to_{path.suffix[1:]}")(path)


@pytest.fixture(params=["csv", "parquet"])
def files(request, tmp_path):
    """`FRAME` in three files with different columns, in a directory that also has files to ignore."""
    directory = tmp_path / "it's [all] here"
    directory.mkdir()
    parts = FRAME[:10], FRAME[10:20].iloc[:, ::-1].rename(columns=str.upper), FRAME[20:].assign(extra=1)
    paths = [directory / f"part{index}.{request.param}" for index in range(3)]
    for part, path in zip(parts, paths, strict=True):
        write_frame(part, path)
    for name in "README.txt", "_SUCCESS", f"._part0.{request.param}":
        (directory / name).write_text("no table")
    return paths


SOURCE_FACTORIES = {
    "list": lambda files: files,
    "list with a duplicate": lambda files: [*map(str, files), files[0]],
    "directory": lambda files: files[0].parent,
    "parent directory": lambda files: files[0].parent.parent,
    "pattern": lambda files: f"{files[0].parent.parent}/*/part*{files[0].suffix}",
}


@pytest.mark.parametrize("create_source", SOURCE_FACTORIES.values(), ids=SOURCE_FACTORIES)
def test_several_files_are_one_table(files, create_source):
    assert read_records(create_source(files)) == read_records(FRAME)


def test_missing_column_error_names_the_file(files):
    write_frame(FRAME.drop(columns="load"), files[1])
    with pytest.raises(InputError, match=r"part1.* has no column 'load'"):
        read_records(files)


def test_invalid_cell_error_names_the_file_and_its_row(files):
    write_frame(FRAME.assign(load=np.r_[1, np.inf, np.ones(34)]), files[1])
    with pytest.raises(InputError, match=rf"part1{files[1].suffix}, data row 2, column 'load'"):
        read_records(files)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (".", "both Parquet and text"),
        ("corrupt.pq", "it is damaged"),
        ("truncated.csv.gz", "not a complete gzip file"),
        ("empty", "holds no CSV"),
        ("*.tsv", "no file matches"),
        ("absent.csv", "is not a file"),
    ],
)
def test_invalid_path_is_rejected(tmp_path, name, message):
    content = FRAME.to_parquet()
    (tmp_path / "corrupt.pq").write_bytes(content[:4] + bytes(400) + content[404:])
    (tmp_path / "truncated.csv.gz").write_bytes(gzip.compress(FRAME.to_csv().encode())[:-20])
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        read_records(tmp_path / name)


def test_size_limit_applies_only_to_compressed_files(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_DECOMPRESSED_BYTES", 100)
    FRAME.to_csv(tmp_path / "events.csv")
    FRAME.to_csv(tmp_path / "events.csv.gz")
    assert read_records(tmp_path / "events.csv") == read_records(FRAME)
    with pytest.raises(InputError, match="decompresses to over"):
        read_records(tmp_path / "events.csv.gz")


def test_row_count_is_limited(monkeypatch):
    monkeypatch.setattr(loading, "MAX_ROWS", 10)
    with pytest.raises(InputError, match="36 rows, and the limit is 10"):
        read_records(FRAME)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
def test_small_file_is_read_under_an_address_space_limit():
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (3_500_000 * 1024,) * 2); import tinymesh; "
        "print(len(tinymesh.read_events('examples/simulated_departures.csv', time='time', node='stop')))"
    )
    process = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.stdout == f"{len(pd.read_csv(ROOT / 'examples/simulated_departures.csv'))}\n", process.stderr


@pytest.mark.parametrize(
    ("node_options", "expected_node"), [([], "all"), (["--node", "line", "--node", "direction"], "Red:1")]
)
def test_command_line_accepts_several_files_and_columns(tmp_path, node_options, expected_node):
    timestamps = pd.date_range("2024-11-02", periods=96, freq="h", tz="America/New_York")
    frame = pd.DataFrame({"day": timestamps.date, "clock": timestamps.time, "line": "Red", "direction": 1})
    paths = [str(tmp_path / name) for name in ("a.csv", "b.csv")]
    frame[:50].to_csv(paths[0])
    frame[50:].to_csv(paths[1])
    options = ["--time", "day", "--time", "clock", "--timezone", "America/New_York", "--repeated-hour", "in_order"]
    task = cli.create_table_task(cli.create_parser().parse_args(["study", *paths, *options, *node_options]))
    assert task.events.time.tolist() == [timestamp.timestamp() for timestamp in timestamps]
    assert task.vocabulary.nodes == (expected_node,)
