"""User errors in `tinymesh mbta` print one line and write no output."""

import pandas as pd
import pytest


@pytest.fixture
def output_directory(tmp_path):
    yield tmp_path / "out"
    assert not (tmp_path / "out").exists()


@pytest.fixture
def data_directory(subway, tmp_path):
    return subway.copy(tmp_path / "it's a copy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--validation-from", "2020-01-01T00:00Z", "--test-from", "2026-07-26T00:00Z"), "train split has no targets"),
        (("--arms", "memory/ture"), "'memory/ture'"),
        (("--device", "abacus"), "unknown device"),
        (("--seeds", "0,x"), "--seeds: expected comma-separated ints, got '0,x'"),
        (("--simulated-days", "3"), "cannot be combined with data"),
    ],
)
def test_invalid_option(cli_error, data_directory, output_directory, options, message):
    assert message in cli_error("mbta", "--data", data_directory, "--out", output_directory, *options)


def test_directory_without_daily_files(cli_error, tmp_path, output_directory):
    assert "no daily files" in cli_error("mbta", "--data", tmp_path / "empty", "--out", output_directory)


def test_missing_column(cli_error, data_directory, output_directory):
    path = min((data_directory / "lamp").iterdir())
    pd.read_parquet(path).drop(columns="vehicle_id").to_parquet(path)
    assert f"{path} has no column 'vehicle_id'" in cli_error(
        "mbta", "--data", data_directory, "--out", output_directory
    )


def test_only_daily_file_has_no_rows(cli_error, subway, tmp_path, output_directory):
    path = min((subway / "lamp").iterdir())
    (tmp_path / "lamp").mkdir()
    pd.read_parquet(path)[:0].to_parquet(tmp_path / "lamp" / path.name)
    assert "2026-07-24 is empty" in cli_error("mbta", "--data", tmp_path, "--out", output_directory)


def test_truncated_file(cli_error, data_directory, output_directory):
    path = min((data_directory / "lamp").iterdir())
    path.write_bytes(path.read_bytes()[:50_000])
    assert f"cannot read {path}" in cli_error("mbta", "--data", data_directory, "--out", output_directory)
