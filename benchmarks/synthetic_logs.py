"""Simulated event logs of any size."""

import numpy as np

type EdgeColumns = tuple[np.ndarray, np.ndarray]

START_TIME = 1_700_000_000


def simulate_arrays(
    event_count: int, node_count: int, *, skew: float = 0.0, hub_degree: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray, EdgeColumns]:
    """Return unsorted times, nodes and values, and three incoming edges for each node.

    Node 0 gets the fraction `skew` of the events, and the last node gets `hub_degree` additional incoming edges.
    """
    rng = np.random.default_rng(0)
    time = START_TIME + rng.integers(4 * event_count, size=event_count)
    node = rng.integers(node_count, size=event_count)
    node[rng.random(event_count) < skew] = 0
    destination = np.concatenate([np.repeat(np.arange(node_count), 3), np.full(hub_degree, node_count - 1)])
    source = np.concatenate([rng.integers(node_count, size=3 * node_count), np.arange(hub_degree)])
    return time, node, rng.standard_normal((event_count, 3), np.float32), (source, destination)


def simulate_trips(event_count: int, line_count: int = 10, stop_count: int = 25) -> dict[str, np.ndarray]:
    """Return a table of trips along `line_count` lines of `stop_count` stops."""
    rng = np.random.default_rng(0)
    trip_count = event_count // stop_count
    start_times = np.cumsum(rng.integers(120, 600, (trip_count // line_count + 1, line_count)), 0).ravel()[:trip_count]
    time = START_TIME + start_times[:, None] + np.cumsum(rng.integers(80, 120, (trip_count, stop_count)), 1)
    trip, stop = np.divmod(np.arange(trip_count * stop_count), stop_count)
    return {"time": time.ravel(), "stop": trip % line_count * stop_count + stop, "trip": trip}


def simulate_couriers(event_count: int, node_count: int = 400, route_length: int = 40) -> dict[str, np.ndarray]:
    """Return a table of couriers on a ring of depots, with skipped depots, two fleets, loads and millisecond times."""
    rng = np.random.default_rng(1)
    courier_count = event_count // route_length
    fleet = rng.integers(2, size=(courier_count, 1))
    stride = (1 + (rng.random((courier_count, route_length)) < 0.05)) * (1 - 2 * fleet)
    depot = (rng.integers(node_count // 20, size=(courier_count, 1)) * 20 + stride.cumsum(1)) % node_count
    start_seconds = rng.exponential(45, (courier_count, 1)).cumsum(0)
    travel_seconds = (60 + depot % 7 * 20) * rng.gamma(25, 0.04, depot.shape)
    seconds = start_seconds + travel_seconds.cumsum(1)
    return {
        "time": np.datetime64("2026-03-02", "ms") + (1000 * seconds).astype("m8[ms]").ravel(),
        "depot": np.char.add("d", depot.ravel().astype(str)),
        "courier": np.arange(courier_count).repeat(route_length),
        "fleet": fleet.repeat(route_length),
        "load": (rng.normal(0, 5, (courier_count, 1)) + rng.normal(0, 1, depot.shape).cumsum(1)).ravel().round(2),
    }


def simulate_counts(step_count: int, node_count: int) -> np.ndarray:
    """Return hourly counts with shape `[step_count, node_count]`."""
    rng = np.random.default_rng(1)
    daily_cycle = 1.2 + np.sin(np.arange(step_count)[:, None] * np.pi / 12)
    return rng.poisson(rng.gamma(2, 2, node_count) * daily_cycle * rng.gamma(20, 0.05, (step_count, 1)))
