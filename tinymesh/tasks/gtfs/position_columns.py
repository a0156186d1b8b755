"""The column names of a flat table of vehicle positions."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from toolz import groupby

from tinymesh.fold.common.errors import InputError
from tinymesh.tasks.io.column_names import normalize_column_name

REQUIRED_FIELDS = ("feed_time", "trip", "stop")
FIELD_PATHS = {
    "feed_time": ("feed_timestamp", "header.timestamp"),
    "trip": ("entity.vehicle.trip.trip_id",),
    "stop": ("entity.vehicle.stop_id",),
    "time": ("entity.vehicle.timestamp",),
    "status": ("entity.vehicle.current_status",),
    "route": ("entity.vehicle.trip.route_id",),
    "stop_sequence": ("entity.vehicle.current_stop_sequence",),
    "vehicle": ("entity.vehicle.vehicle.id", "entity.vehicle.vehicle.label"),
    "direction": ("entity.vehicle.trip.direction_id",),
    "start_time": ("entity.vehicle.trip.start_time",),
    "start_date": ("entity.vehicle.trip.start_date",),
    "affected_trip": ("entity.vehicle.trip.modified_trip.affected_trip_id",),
    "modified_start_time": ("entity.vehicle.trip.modified_trip.start_time",),
    "modified_start_date": ("entity.vehicle.trip.modified_trip.start_date",),
}
"""The paths of each field in a FeedMessage. A column is named for the field, or for a suffix of a path."""

QUALIFIED_FIELDS = ("feed_time", "vehicle", "modified_start_time", "modified_start_date")
"""The last part of these fields' paths, such as `timestamp` or `id`, would by itself name a different field."""

NO_STOPS_MESSAGE = "has no stop for any vehicle: a stop_id is required, as coordinates alone are not matched to stops"


def iterate_aliases(field: str) -> Iterator[str]:
    """Yield the column names of `field` in order of precedence.

    >>> list(iterate_aliases("stop"))
    ['stop', 'stop_id', 'vehicle.stop_id', 'entity.vehicle.stop_id']
    """
    yield field
    for path in FIELD_PATHS[field]:
        parts = path.split(".")
        min_length = 2 if field in QUALIFIED_FIELDS and len(parts) > 1 else 1
        yield from (".".join(parts[-length:]) for length in range(min_length, len(parts) + 1))


def compute_name_key(name: str) -> str:
    """Return `name` without letter case and separators, so that `stopId` and `stop_id` have the same key."""
    return re.sub(r"[ ./-]", "", normalize_column_name(name))


HEADER_NAMES = tuple([*iterate_aliases(field) for field in FIELD_PATHS])
"""The names that identify the header line of a text file."""


@lru_cache(maxsize=16)
def match_columns(header: tuple[str, ...]) -> frozendict[str, str]:
    """Return the column in `header` of each field that has one. A stream repeats its header, hence the cache."""
    names_by_key = groupby(compute_name_key, header)
    columns = {}
    for field in FIELD_PATHS:
        for alias in iterate_aliases(field):
            if names := names_by_key.get(compute_name_key(alias)):
                if len(names) > 1 and alias not in names:
                    raise InputError(f"the columns {names[0]!r} and {names[1]!r} both match {field}: rename one")
                columns[field] = alias if alias in names else names[0]
                break
    return frozendict(columns)


def resolve_columns(header: Sequence[str], label: str) -> dict[str, str]:
    """Return the column of each field in `header`. An absent required field keeps its name, for the loader's error."""
    columns = match_columns(tuple(header))
    if "stop" not in columns and any(re.search(r"^lat$|latitude$", compute_name_key(name)) for name in header):
        raise InputError(f"{label} {NO_STOPS_MESSAGE}")
    return {**{field: field for field in REQUIRED_FIELDS}, **columns}
