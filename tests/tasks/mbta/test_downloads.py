"""Downloads of data files from a loopback server."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pandas as pd
import pytest

import tinymesh
from tests.bus_data import simulate_bus_graph
from tests.tasks.mbta.conftest import FIRST_DATE, LAST_DATE
from tinymesh.fold.common.errors import DownloadError
from tinymesh.tasks.io import download
from tinymesh.tasks.io.files import compute_checksum
from tinymesh.tasks.mbta.files import DAILY_DATASET, get_daily_path
from tinymesh.tasks.series import montevideo

DATE_OPTIONS = "--start", FIRST_DATE, "--end", LAST_DATE
UNUSABLE_RESPONSES = {
    "missing": lambda table: 404,
    "no bytes": lambda table: b"",
    "no rows": lambda table: table[:0].to_parquet(),
    "no columns": lambda table: table[:0][["trip_id"]].to_parquet(),
    "no subway": lambda table: table.assign(route_id="CR-1").to_parquet(),
}


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def create_unusable_response(server, kind):
    return UNUSABLE_RESPONSES[kind](pd.read_parquet(server.directory / get_daily_path(FIRST_DATE)))


def test_first_run_downloads_both_years_and_second_run_uses_the_cache(server, tmp_path, command, monkeypatch):
    monkeypatch.setenv("TINYMESH_DATA", str(tmp_path / "data"))
    arguments = "mbta", *DATE_OPTIONS, "--arms", "plan", "--out", tmp_path / "out"
    assert command(*arguments)[0] == 0
    assert len(server.requests) == 12
    assert len(json.loads((tmp_path / "out/protocol.json").read_text())["sources"]) == 12
    assert command(*arguments)[0] == 0
    assert len(server.requests) == 12


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (403, "HTTP 403"),
        (b"<html>Sign in</html>", "not a valid file"),
        ("truncate", "closed before the response was complete"),
        ("stall", "timed out"),
    ],
)
def test_failed_download_is_reported_and_resumable(server, tmp_path, cli_error, monkeypatch, fault, message):
    if fault == "stall":
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.7)
    server.faults[str(LAST_DATE)] = fault
    error = cli_error("mbta", "--data", tmp_path, *DATE_OPTIONS)
    assert message in error
    assert f"service date {LAST_DATE}" in error
    assert server.url in error
    assert str(tmp_path / get_daily_path(LAST_DATE)) in error
    assert list_files(tmp_path) == [get_daily_path(FIRST_DATE)]
    server.faults.clear()
    tinymesh.mbta(tmp_path, start=FIRST_DATE, end=LAST_DATE)
    assert sum(str(FIRST_DATE) in request for request in server.requests) == 1


@pytest.mark.parametrize("kind", UNUSABLE_RESPONSES)
def test_unusable_date_is_skipped_until_it_is_published(server, tmp_path, capsys, kind):
    server.faults[str(FIRST_DATE)] = create_unusable_response(server, kind)
    facts = tinymesh.mbta(tmp_path, start=FIRST_DATE, end=LAST_DATE).facts
    assert facts["service_dates"] == ["20260101"]
    assert facts["missing_dates"] == ["2025-12-31"]
    assert capsys.readouterr().err == "Skipping service dates whose files are missing or empty: 2025-12-31\n"
    assert [name for name in list_files(tmp_path) if "2026" not in name] == []
    server.faults.clear()
    facts = tinymesh.mbta(tmp_path, start=FIRST_DATE, end=LAST_DATE).facts
    assert facts["service_dates"] == ["20251231", "20260101"]
    assert facts["missing_dates"] == []


def test_skipped_dates_and_dates_without_plan_appear_in_every_output(server, tmp_path, command):
    server.faults["gtfs_archive/2025"] = 404
    date_options = "--start", "2025-12-28", "--end", "2026-01-02"
    status, _, stderr = command("mbta", "--data", tmp_path, *date_options, "--arms", "plan", "--out", tmp_path / "out")
    assert status == 0
    assert "empty: 2025-12-28 to 2025-12-30, 2026-01-02\n" in stderr
    assert "covers: 2025-12-31\n" in stderr
    skipped_dates = ["2025-12-28", "2025-12-29", "2025-12-30", "2026-01-02"]
    protocol = json.loads((tmp_path / "out/protocol.json").read_text())
    assert protocol["missing_dates"] == skipped_dates
    assert protocol["dates_without_plan"] == ["2025-12-31"]
    report = (tmp_path / "out/report.html").read_text()
    assert ", ".join(skipped_dates) in report
    assert "dates without plan" in report


@pytest.mark.parametrize(("kind", "message"), [("missing", "no such file"), ("no rows", "the file is empty")])
def test_range_without_usable_date_is_an_error(server, tmp_path, cli_error, kind, message):
    server.faults[DAILY_DATASET] = create_unusable_response(server, kind)
    error = cli_error("mbta", "--data", tmp_path, *DATE_OPTIONS)
    assert message in error
    assert f"{FIRST_DATE} to {LAST_DATE}" in error
    assert server.url in error
    assert str(tmp_path / get_daily_path(FIRST_DATE)) in error
    assert list_files(tmp_path) == []


def test_download_succeeds_after_transient_failures(server, tmp_path):
    server.faults[str(FIRST_DATE)] = [503, "truncate", None]
    assert "plan" in tinymesh.mbta(tmp_path, start=FIRST_DATE, end=FIRST_DATE).baseline_forecasts


@pytest.mark.parametrize(
    ("fault", "attempt_count"), [(503, 3), (429, 3), ("truncate", 3), (403, 1), (404, 1), (b"<html>", 1)]
)
def test_only_transient_failures_are_retried(server, tmp_path, fault, attempt_count):
    server.faults[str(FIRST_DATE)] = fault
    with pytest.raises(DownloadError):
        tinymesh.mbta(tmp_path, start=FIRST_DATE, end=FIRST_DATE)
    assert len(server.requests) == attempt_count
    assert list_files(tmp_path) == []


def test_redirects_do_not_count_as_retries(server, tmp_path):
    server.faults["file"] = [302, 302, 302, 503, 503, b"content"]
    download.download_file(f"{server.url}/file", tmp_path / "file", print)
    assert (tmp_path / "file").read_bytes() == b"content"


def test_proxy_is_read_from_the_environment(server, tmp_path, monkeypatch):
    server.faults["file"] = b"content"
    monkeypatch.setenv("http_proxy", server.url.removeprefix("http://"))
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    download.download_file(f"{server.url}/file", tmp_path / "file", print)
    assert server.requests == [f"{server.url}/file"]  # Only a proxy receives an absolute URL.


@pytest.fixture
def unreachable_server(monkeypatch):
    """A loopback port that is bound but not listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TINYMESH_MBTA_URL", f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(download, "BACKOFF_SECONDS", 0)
        yield


def test_unreachable_server_is_an_error(unreachable_server, tmp_path, cli_error):
    assert "cannot be reached" in cli_error("mbta", "--data", tmp_path, *DATE_OPTIONS)
    assert list_files(tmp_path) == []


def test_offline_study_continues_without_schedule(unreachable_server, server_directory, tmp_path, command):
    (tmp_path / "lamp").mkdir()
    (server_directory / get_daily_path(FIRST_DATE)).copy_into(tmp_path / "lamp")
    options = "--start", FIRST_DATE, "--end", FIRST_DATE, "--arms", "anchor", "--out", tmp_path / "out"
    status, stdout, stderr = command("mbta", "--data", tmp_path, *options)
    assert status == 0
    assert "without the 2025 Schedule" in stderr
    assert "plan is unavailable" in stdout


@pytest.mark.skipif(os.name == "nt", reason="requires POSIX signals")
def test_sigint_exits_without_traceback_or_partial_file(server, tmp_path):
    server.faults[str(LAST_DATE)] = "stall"
    arguments = [sys.executable, "-m", "tinymesh", "mbta", "--data", tmp_path, *map(str, DATE_OPTIONS)]
    with subprocess.Popen(
        arguments, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        assert server.stall_started.wait(60)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "interrupted" in stderr
    assert "Traceback" not in stderr
    assert list_files(tmp_path) == [get_daily_path(FIRST_DATE)]


def test_concurrent_runs_read_identical_files(server, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: tinymesh.mbta(tmp_path, start=FIRST_DATE, end=LAST_DATE), range(2))
    assert first.facts == second.facts
    paths = [path for path in list_files(tmp_path) if path.endswith("parquet")]
    assert first.facts["sources"] == {path: compute_checksum(server.directory / path) for path in paths}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--start", date.today() - timedelta(3), "--end", date.today() + timedelta(1)), "not finished"),
        (("--start", LAST_DATE, "--end", FIRST_DATE), "on or after"),
        (("--start", "03/04/2025", "--end", LAST_DATE), "start must be an ISO 8601 date"),
        (("--start", FIRST_DATE), "must both be set"),
    ],
)
def test_invalid_dates_send_no_request(server, tmp_path, cli_error, options, message):
    assert message in cli_error("mbta", "--data", tmp_path, *options)
    assert server.requests == []


def test_montevideo_download_requires_matching_checksum(server, tmp_path, cli_error, monkeypatch):
    served_path = tmp_path / "served"
    served_path.write_text(json.dumps(simulate_bus_graph()))
    server.faults["bus"] = served_path.read_bytes()
    monkeypatch.setattr(montevideo, "URL", f"{server.url}/bus.json")
    assert "checksum" in cli_error("montevideo", "--data", tmp_path / "data")
    assert list_files(tmp_path / "data") == []
    monkeypatch.setattr(montevideo, "SHA256", compute_checksum(served_path))
    assert tinymesh.montevideo(tmp_path / "data").facts["population"]["nodes"] == 5
