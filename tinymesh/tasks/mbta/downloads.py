"""Downloads of the daily files and Schedule tables that a range of service dates requires."""

import os
import sys
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from tinymesh.fold.common.errors import DownloadError, InputError
from tinymesh.tasks.gtfs.service_days import encode_date, list_dates
from tinymesh.tasks.io.download import UnpublishedError, UnreachableError, download_file
from tinymesh.tasks.io.sql import connect, translate_duckdb_errors
from tinymesh.tasks.io.timezones import get_timezone
from tinymesh.tasks.mbta.coverage import format_date_ranges
from tinymesh.tasks.mbta.files import (
    DAILY_COLUMNS,
    DAILY_DATASET,
    SCHEDULE_COLUMNS,
    SIMULATION_MARKER,
    TIMEZONE,
    create_schedule_view,
    create_view,
    get_daily_path,
    get_schedule_path,
    has_subway_rows,
)
from tinymesh.tasks.mbta.schedule import iterate_archive_years, read_feed_dates

DEFAULT_BASE_URL = "https://performancedata.mbta.com/lamp"
SERVICE_END_TIME = time(5)
MAX_DATE_COUNT = 732


def parse_service_dates(start: date | str | None, end: date | str | None) -> list[date]:
    """Return every date from `start` to `end`, all of which must be finished service dates."""
    if start is None or end is None:
        raise InputError(f"start and end must both be set or both be omitted, got start={start} and end={end}")
    first_date = parse_date(start, "start")
    last_date = parse_date(end, "end")
    if not 0 <= (last_date - first_date).days < MAX_DATE_COUNT:
        raise InputError(
            f"end must be on or after start, and within {MAX_DATE_COUNT} days of it, got {first_date} to {last_date}"
        )
    if last_date > (last_finished_date := get_last_finished_date()):
        raise InputError(f"service date {last_date} is not finished: end must be {last_finished_date} or earlier")
    return list_dates(first_date, last_date)


def parse_date(value: date | str, parameter: str) -> date:
    """Return `value` as a date. `parameter` names it in the error message."""
    try:
        return date.fromisoformat(value) if isinstance(value, str) else date(value.year, value.month, value.day)
    except ValueError:
        raise InputError(f"{parameter} must be an ISO 8601 date such as 2026-07-24, got {value!r}") from None


def get_last_finished_date() -> date:
    """Return the latest finished service date. Each ends at `SERVICE_END_TIME` on the next day in Boston."""
    now = datetime.now(get_timezone(TIMEZONE))
    return now.date() - timedelta(1 if now.time() >= SERVICE_END_TIME else 2)


def download_missing_files(directory: Path, service_dates: Sequence[date]) -> None:
    """Download the files for `service_dates` that `directory` lacks. `TINYMESH_MBTA_URL` overrides the base URL."""
    base_url = os.environ.get("TINYMESH_MBTA_URL", DEFAULT_BASE_URL).rstrip("/")
    missing_dates = [day for day in service_dates if not (directory / get_daily_path(day)).exists()]
    if (directory / SIMULATION_MARKER).exists():
        if missing_dates:
            raise InputError(
                f"{directory} contains simulated data and has no file for {missing_dates[0]}: "
                "download real dates to another directory"
            )
        return
    unpublished_errors = download_daily_files(base_url, directory, missing_dates)
    published_dates = [day for day in service_dates if day not in unpublished_errors]
    if not published_dates:
        prefix = f"none of {format_date_ranges(service_dates)} is published; " if len(service_dates) > 1 else ""
        raise DownloadError(f"{prefix}service date {service_dates[0]}: {unpublished_errors[service_dates[0]]}")
    for year, year_dates in iterate_archive_years(directory, published_dates):
        try:
            update_schedule(base_url, directory, year, year_dates[-1])
        except UnpublishedError as error:
            print(f"The {year} Schedule is not published: {error}", file=sys.stderr)
        except UnreachableError as error:
            if missing_dates or len(list_missing_tables(directory, year)) < len(SCHEDULE_COLUMNS):
                raise
            print(f"Continuing without the {year} Schedule: {error}", file=sys.stderr)


def download_daily_files(base_url: str, directory: Path, service_dates: Sequence[date]) -> dict[date, UnpublishedError]:
    """Download the daily files, and return the error for each absent or empty one.

    Nothing is saved for those dates, because their files may be published later.
    """
    unpublished_errors = {}
    for day in tqdm(service_dates, "downloading", leave=False, unit="day", delay=2):
        path = directory / get_daily_path(day)
        try:
            download_file(f"{base_url}/{DAILY_DATASET}/{path.name}", path, validate_daily_file)
        except UnpublishedError as error:
            unpublished_errors[day] = error
        except DownloadError as error:
            raise DownloadError(f"service date {day}: {error}") from None
    return unpublished_errors


def list_missing_tables(directory: Path, year: int) -> list[str]:
    """Return the Schedule tables for `year` that `directory` lacks."""
    return [table for table in SCHEDULE_COLUMNS if not (directory / get_schedule_path(year, table)).exists()]


def update_schedule(base_url: str, directory: Path, year: int, last_date: date) -> None:
    """Complete the Schedule for `year`, and download it again if it may lack the feed that applied on `last_date`."""
    if missing_tables := list_missing_tables(directory, year):
        download_schedule_tables(base_url, directory, year, missing_tables)
    feed_dates = read_feed_dates(directory, year)
    # `last_end` does not indicate freshness, because the MBTA sets it one year ahead.
    if feed_dates and (feed_dates.last_start > encode_date(last_date) or read_fetch_date(directory, year) >= last_date):
        return
    try:
        download_schedule_tables(base_url, directory, year, list(SCHEDULE_COLUMNS))
    except DownloadError as error:
        if not feed_dates or feed_dates.last_end < encode_date(last_date):
            raise
        print(f"Continuing with the saved {year} Schedule, which may be out of date: {error}", file=sys.stderr)


def download_schedule_tables(base_url: str, directory: Path, year: int, tables: Sequence[str]) -> None:
    """Download the Schedule `tables` for `year`, and record the fetch date if that is every table."""
    last_finished_date = get_last_finished_date()
    # `trips` is downloaded last, so that the Schedule is still stale after an interrupted refresh.
    ordered_tables = sorted(tables, key=lambda table: table == "trips")
    for table in tqdm(ordered_tables, f"downloading the {year} Schedule", leave=False, unit="table", disable=None):
        path = get_schedule_path(year, table)
        download_file(f"{base_url}/{path}", directory / path, partial(validate_schedule_file, table=table))
    if len(tables) == len(SCHEDULE_COLUMNS):
        get_fetch_date_path(directory, year).write_text(str(last_finished_date))


def get_fetch_date_path(directory: Path, year: int) -> Path:
    """Return the file that records a Schedule's fetch date. Modification times would not survive copying."""
    return (directory / get_schedule_path(year, "trips")).with_name("fetched-for.txt")


def read_fetch_date(directory: Path, year: int) -> date:
    """Return the last service date that was finished when the Schedule was downloaded, or `date.min` if unknown."""
    try:
        return date.fromisoformat(get_fetch_date_path(directory, year).read_text().strip())
    except OSError, ValueError:
        return date.min


def validate_daily_file(path: Path) -> None:
    """Raise unless the daily file at `path` has subway rows and all required values are readable."""
    with connect() as connection, translate_duckdb_errors(path):
        if not has_subway_rows(connection, path):
            raise UnpublishedError("the file is empty")
        create_view(connection, "daily", [path], DAILY_COLUMNS)
        connection.execute("SELECT max(COLUMNS(*)) FROM daily").fetchall()


def validate_schedule_file(path: Path, table: str) -> None:
    """Raise unless all required values of the Schedule `table` at `path` are readable. Only calendars may be empty."""
    with connect() as connection, translate_duckdb_errors(path):
        if not create_schedule_view(connection, path, table) and "calendar" not in table:
            raise InputError("the file is empty")
        connection.execute(f"SELECT max(COLUMNS(*)) FROM {table}").fetchall()
