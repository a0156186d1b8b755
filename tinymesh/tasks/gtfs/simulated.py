"""A SIMULATED vehicle feed, for examples and tests that run offline."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.time_units import HOUR

START_TIME = 1_709_539_200
"""2024-03-04T08:00Z, a Monday."""

MAX_MINUTES = 10_080
POLL_INTERVAL_SECONDS = 10
INCOMING_SECONDS = 25
STOP_COUNT = 10
FLEET_SIZE = 16
HEADWAY_SECONDS = {"Amber": 240, "Teal": 330}
COLUMNS = ("feed_time", "time", "vehicle", "trip", "route", "stop", "stop_sequence", "status")
STATUS_CYCLE = ("IN_TRANSIT_TO", "INCOMING_AT", "STOPPED_AT")


def simulate_feed(minutes: int = 120, seed: int = 0) -> dict[str, NDArray[np.generic]]:
    """Simulate a vehicle feed: two routes of ten stops with drifting running times, polled every 10 seconds.

    Args:
        minutes: The duration, from 1 to 10,080.
        seed: The random seed.

    Returns:
        A flat table for `read_positions`, as equal-length arrays by column name.

    Raises:
        InputError: If `minutes` is not an integer in range.
    """
    if not (isinstance(minutes, int | np.integer) and 1 <= minutes <= MAX_MINUTES):
        raise InputError(f"minutes must be an integer from 1 to {MAX_MINUTES:,}, got {minutes!r}")
    rng = np.random.default_rng(seed)
    rows = sorted([*simulate_route(route, START_TIME + 60 * minutes, rng) for route in HEADWAY_SECONDS])
    return {name: np.array(values) for name, values in zip(COLUMNS, zip(*rows, strict=True), strict=True)}


def simulate_route(route: str, end_time: int, rng: np.random.Generator) -> Iterator[tuple[object, ...]]:
    """Yield a row of `COLUMNS` for each poll of each trip of `route` before `end_time`."""
    nominal_seconds = rng.uniform(70, 150, STOP_COUNT)
    phase = rng.uniform(0, 2 * np.pi) + np.arange(STOP_COUNT) / 4
    # Trips start one hour early, so that the first snapshot has vehicles along the entire route.
    for trip_index, departure in enumerate(range(START_TIME - HOUR, end_time, HEADWAY_SECONDS[route])):
        drift = 1 + 0.25 * np.sin(phase + (departure - START_TIME) / 1500)
        running_seconds = nominal_seconds * drift * rng.lognormal(0, 0.05, STOP_COUNT)
        dwell_seconds = rng.uniform(20, 45, STOP_COUNT)
        incoming_seconds = np.full(STOP_COUNT, INCOMING_SECONDS)
        durations = np.column_stack([running_seconds - incoming_seconds, incoming_seconds, dwell_seconds])
        state_starts = (departure + rng.uniform(-40, 40) + np.append(0, durations.cumsum())).astype(np.int64)
        first_poll = max(START_TIME, -(-state_starts[0] // POLL_INTERVAL_SECONDS) * POLL_INTERVAL_SECONDS)
        feed_times = np.arange(first_poll, min(end_time, state_starts[-1]), POLL_INTERVAL_SECONDS)
        ids = f"{route}-car-{trip_index % FLEET_SIZE}", f"{route}-{trip_index}", route
        for feed_time, state in zip(feed_times, state_starts.searchsorted(feed_times, "right") - 1, strict=True):
            stop_index, status_index = divmod(state, len(STATUS_CYCLE))
            stop_id = f"{route[0]}{stop_index + 1:02}"
            yield feed_time, state_starts[state], *ids, stop_id, stop_index + 1, STATUS_CYCLE[status_index]
