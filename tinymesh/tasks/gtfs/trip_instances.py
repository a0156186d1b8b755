"""Identification of the trip instance of each vehicle position, as the reference's TripDescriptor defines it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tinymesh.fold.common.array_ops import NULL_INDEX, Int64Array
from tinymesh.fold.index.columns import compute_sort_key
from tinymesh.tasks.gtfs.fields import INVALID_TIME, parse_time
from tinymesh.tasks.gtfs.service_days import format_time
from tinymesh.tasks.io.missing import count_nonzero_masks
from tinymesh.tasks.io.parsing import encode_sorted_ids

KEY_SEPARATOR = "\x1f"


class IdColumn(NamedTuple):
    """Sorted distinct `ids`, and each row's index in them (`NULL_INDEX` if it has no id)."""

    ids: Sequence[str]
    codes: Int64Array

    def decode_rows(self, rows: Int64Array) -> list[str]:
        """Return the id of each of `rows`, or an empty string if it has none."""
        if not self.ids:
            return [""] * len(rows)
        return [self.ids[code] if code != NULL_INDEX else "" for code in self.codes[rows].tolist()]


class TripDescriptor(NamedTuple):
    """The fields that can identify a trip. A missing field is an empty string."""

    trip: str
    start_time: str
    start_date: str
    route: str
    direction: str
    vehicle: str
    affected_trip: str
    modified_start_time: str
    modified_start_date: str


class TripIdentity(NamedTuple):
    """An `actor`, the key of its `instance`, and how they were derived."""

    actor: str
    instance: str
    is_named_by_vehicle: bool
    has_invalid_start_time: bool


FALLBACK_FIELDS = ("route", "direction", "vehicle", "affected_trip")
"""These identify only a trip that has no trip id."""


def identify_trip(descriptor: TripDescriptor) -> TripIdentity:
    """Return the identity of `descriptor`. The actor is empty if nothing identifies the trip or its vehicle."""
    # During a detour, the reference requires the trip's own fields to be empty and `modified_trip` to identify it.
    trip = descriptor.trip or descriptor.affected_trip
    start_time = descriptor.start_time or descriptor.modified_start_time
    start_date = descriptor.start_date or descriptor.modified_start_date
    seconds = parse_time(start_time) if start_time else INVALID_TIME
    suffix = "" if seconds == INVALID_TIME else f"@{format_time(seconds)}"
    if trip:
        actor = f"{trip}{suffix}" if suffix else trip
    elif descriptor.vehicle:
        actor = descriptor.vehicle
    elif descriptor.route and descriptor.direction and suffix:
        actor = f"{descriptor.route}:{descriptor.direction}{suffix}"
    else:
        actor = ""
    return TripIdentity(
        actor=actor,
        instance=actor and format_instance_key(actor, f"{start_date}{suffix or start_time}"),
        is_named_by_vehicle=not trip and bool(descriptor.vehicle),
        has_invalid_start_time=bool(start_time) and not suffix,
    )


def format_instance_key(actor: str, start: str) -> str:
    """Return the key of the instance of `actor` that has the start date and time `start`."""
    return f"{actor}{KEY_SEPARATOR}{start}"


def identify_trips(read_ids: Callable[[str], IdColumn]) -> tuple[IdColumn, IdColumn, dict[str, int]]:
    """Return each row's actor and instance key, and the mask counts, given a function that reads each field."""
    trip = read_ids("trip")
    unused_fields = () if (trip.codes == NULL_INDEX).any() else FALLBACK_FIELDS
    empty_column = IdColumn((), np.full(len(trip.codes), NULL_INDEX))
    columns = [
        trip,
        *(empty_column if name in unused_fields else read_ids(name) for name in TripDescriptor._fields[1:]),
    ]
    keys = compute_sort_key(trip.codes, *(column.codes for column in columns[1:] if column.ids))
    _, first_rows, codes = np.unique(keys, return_index=True, return_inverse=True)
    descriptors = map(TripDescriptor, *(column.decode_rows(first_rows) for column in columns), strict=True)
    identities = list(map(identify_trip, descriptors))
    actors, actor_codes = encode_sorted_ids([identity.actor for identity in identities])
    instances, instance_codes = encode_sorted_ids([identity.instance for identity in identities])
    masks = count_nonzero_masks(
        trips_named_by_vehicle=np.array([identity.is_named_by_vehicle for identity in identities], bool)[codes],
        invalid_start_times=np.array([identity.has_invalid_start_time for identity in identities], bool)[codes],
    )
    return IdColumn(actors, actor_codes[codes]), IdColumn(instances, instance_codes[codes]), masks
