"""Selection of usable service dates, and reporting of the others."""

import sys
from collections.abc import Collection, Sequence
from datetime import date
from itertools import groupby
from pathlib import Path

from tinymesh.fold.common.errors import InputError
from tinymesh.tasks.io.sql import Connection
from tinymesh.tasks.mbta.files import get_daily_path, has_subway_rows

SKIPPED_DATES_MESSAGE = "Skipping service dates whose files are missing or empty"
NO_PLAN_MESSAGE = "No plan on service dates that no Schedule covers"


def select_usable_dates(connection: Connection, directory: Path, service_dates: Sequence[date]) -> list[date]:
    """Return the `service_dates` whose daily files have subway rows. Raise `InputError` if there are none."""
    usable_dates = [day for day in service_dates if has_subway_rows(connection, directory / get_daily_path(day))]
    if not usable_dates:
        raise InputError(
            f"no usable service date in {directory / 'lamp'}: "
            f"each file for {format_date_ranges(service_dates)} is empty or missing"
        )
    return usable_dates


def find_uncovered_dates(service_dates: Sequence[date], episodes: Collection[object]) -> list[date]:
    """Return the `service_dates` that are not among the YYYYMMDD names in `episodes`."""
    return [day for day in service_dates if f"{day:%Y%m%d}" not in episodes]


def report_dates(message: str, service_dates: Sequence[date]) -> None:
    """Print `message` and `service_dates` to stderr, unless there are no dates."""
    if service_dates:
        print(f"{message}: {format_date_ranges(service_dates)}", file=sys.stderr)


def format_date_ranges(sorted_dates: Sequence[date]) -> str:
    """Format `sorted_dates`, with consecutive dates collapsed into ranges.

    >>> format_date_ranges([date(2026, 1, day) for day in (1, 2, 3, 9)])
    '2026-01-01 to 2026-01-03, 2026-01-09'
    """
    groups = groupby(enumerate(sorted_dates), lambda pair: pair[1].toordinal() - pair[0])
    ranges = ([day for _, day in group] for _, group in groups)
    return ", ".join(f"{dates[0]} to {dates[-1]}" if len(dates) > 1 else str(dates[0]) for dates in ranges)
