"""Downloads and refreshes of the MBTA Schedule archive."""

import os
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.tasks.mbta.conftest import LAST_DATE
from tinymesh.fold.common.errors import DownloadError
from tinymesh.tasks.mbta.files import SCHEDULE_COLUMNS, get_daily_path, get_schedule_path


def create_task(directory):
    return tinymesh.mbta(directory, start=LAST_DATE, end=LAST_DATE)


def read_with_validity(path, start, end):
    return pd.read_parquet(path).assign(gtfs_active_date=start, gtfs_end_date=end)


@pytest.mark.parametrize(
    ("fetch_date", "last_feed_start", "is_stale"),
    [
        ("2025-12-31", 20251220, True),
        ("2025-12-31", 20260101, True),
        (None, 20251220, True),
        ("invalid", 20251220, True),
        ("2026-01-01", 20251220, False),
        (None, 20260102, False),
    ],
)
def test_only_stale_schedule_is_refreshed_once(server, tmp_path, fetch_date, last_feed_start, is_stale):
    create_task(tmp_path)
    trips_path = tmp_path / get_schedule_path(2026, "trips")
    last_feed = read_with_validity(trips_path, last_feed_start, last_feed_start + 10_000)[:1].assign(trip_id="local")
    pd.concat([read_with_validity(trips_path, 20251201, 20261201), last_feed]).to_parquet(trips_path)
    trips_path.with_name("fetched-for.txt").unlink()
    if fetch_date:
        trips_path.with_name("fetched-for.txt").write_text(fetch_date)
    if not is_stale:
        os.utime(trips_path, (1e9, 1e9))
    server.requests.clear()
    assert "plan" in create_task(tmp_path).baseline_forecasts
    assert "plan" in create_task(tmp_path).baseline_forecasts
    assert len(server.requests) == (len(SCHEDULE_COLUMNS) if is_stale else 0)
    assert ("local" not in set(pd.read_parquet(trips_path).trip_id)) == is_stale


def test_schedule_is_valid_for_dates_finished_before_its_download(server, tmp_path):
    create_task(tmp_path)
    next_date = LAST_DATE + timedelta(1)
    daily_table = pd.read_parquet(server.directory / get_daily_path(LAST_DATE))
    server.faults[str(next_date)] = daily_table.assign(service_date=20260102).to_parquet()
    assert tinymesh.mbta(tmp_path, start=LAST_DATE, end=next_date).facts["service_dates"] == ["20260101", "20260102"]
    assert sum("trips" in request for request in server.requests) == 1


def test_failed_refresh_keeps_the_schedule_usable_and_stale(server, tmp_path, capsys):
    assert create_task(tmp_path).simulated
    (tmp_path / "gtfs_archive/2026/fetched-for.txt").unlink()
    server.faults["calendar_dates"] = [403, None]
    assert "plan" in create_task(tmp_path).baseline_forecasts
    assert "Continuing with the saved 2026 Schedule" in capsys.readouterr().err
    create_task(tmp_path)
    assert sum("trips" in request for request in server.requests) == 2


@pytest.mark.parametrize("is_published", [False, True], ids=["archive is absent", "archive starts later"])
def test_early_january_uses_the_previous_archive(server, tmp_path, is_published):
    expected_plan = create_task(tmp_path / "reference").queries.plan
    for table in SCHEDULE_COLUMNS:
        path = get_schedule_path(2026, table)
        previous_archive = read_with_validity(server.directory / path, 20251220, 20261220)
        server.faults[get_schedule_path(2025, table)] = previous_archive.to_parquet()
        current_archive = previous_archive.assign(gtfs_active_date=20260106, gtfs_end_date=20270106)
        server.faults[path] = current_archive.to_parquet() if is_published else 404
    for task in create_task(tmp_path / "data"), tinymesh.mbta(tmp_path / "data"):
        assert "plan" in task.baseline_forecasts
        assert task.facts["dates_without_plan"] == []
        assert get_schedule_path(2025, "trips") in task.facts["sources"]
        np.testing.assert_array_equal(task.queries.plan, expected_plan)


def test_forbidden_schedule_is_an_error(server, tmp_path):
    server.faults["gtfs"] = 403
    with pytest.raises(DownloadError, match="HTTP 403"):
        create_task(tmp_path)


def test_unpublished_schedule_is_reported(server, tmp_path, capsys):
    server.faults["gtfs"] = 404
    task = create_task(tmp_path)
    assert task.facts["dates_without_plan"] == ["2026-01-01"]
    assert "plan" in task.unavailable
    assert "no Schedule covers: 2026-01-01" in capsys.readouterr().err
