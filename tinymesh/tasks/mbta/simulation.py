"""A discrete-event simulation of one day on a subway network that resembles Boston's."""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cache

import numpy as np
from attrs import define, field, frozen

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.fold.common.time_units import HOUR

SERVICE_START_SECONDS = 5 * HOUR
SERVICE_END_SECONDS = 25 * HOUR
RUSH_HOURS = (7, 8, 16, 17, 18)
DWELL_SECONDS = 30
MIN_HEADWAY_SECONDS = 45
TURNAROUND_SECONDS = 150
MAX_LAYOVER_SECONDS = 1500
VEHICLE_TIMEOUT_SECONDS = 240
"""How long a trip waits at its first station for a vehicle before a new one enters service."""

DISPATCH_RETRY_SECONDS = 60
DROPPED_TRIP_PROBABILITY = 0.04
ADDED_TRIP_PROBABILITY = 0.04
INCIDENT_PROBABILITY = 0.002


@frozen
class Route:
    """A route with its stations in direction 0 and its nominal headway."""

    name: str
    trunk: str
    stations: tuple[str, ...]
    headway_seconds: int


def create_stations(segment: str, count: int) -> tuple[str, ...]:
    """Return `count` station ids for the track `segment`."""
    return tuple(f"sim-{segment}-{number:02}" for number in range(count))


ROUTES = (
    Route("Red", "Red", create_stations("red", 13) + create_stations("red-a", 4), 840),
    Route("Red", "Red", create_stations("red", 13) + create_stations("red-b", 5), 840),
    Route("Orange", "Orange", create_stations("orange", 20), 500),
    Route("Blue", "Blue", create_stations("blue", 12), 430),
    Route("Mattapan", "Mattapan", create_stations("mattapan", 8), 560),
    Route("Green-B", "Green", create_stations("green", 13)[5:] + create_stations("green-b", 16), 690),
    Route("Green-C", "Green", create_stations("green", 13)[5:] + create_stations("green-c", 13), 690),
    Route("Green-D", "Green", create_stations("green", 13) + create_stations("green-d", 13), 690),
    Route("Green-E", "Green", create_stations("green", 10) + create_stations("green-e", 14), 690),
)


@frozen(eq=False)
class Trip:
    """A trip that leaves its first station `start_seconds` after the service day's origin."""

    name: str
    route: Route
    direction: int
    start_seconds: int

    @property
    def stations(self) -> tuple[str, ...]:
        """The stations in travel order."""
        return self.route.stations[::-1] if self.direction else self.route.stations

    @property
    def scheduled_departures(self) -> Int64Array:
        """The scheduled departure from each station, in seconds."""
        hop_seconds = (seconds + DWELL_SECONDS for seconds in compute_running_times(self.stations))
        return np.cumsum([self.start_seconds, *hop_seconds])


@define
class TripRun:
    """A simulated trip, with its arrival at each station and its departure from each but the last."""

    trip: Trip
    vehicle: str = ""
    arrivals: list[int] = field(factory=list)
    departures: list[int] = field(factory=list)


@define
class VehiclePool:
    """The idle vehicles at each route's terminals, as queues of (ready time, vehicle id)."""

    queues: defaultdict[tuple[int, str], deque[tuple[int, str]]] = field(factory=lambda: defaultdict(deque))
    serial_numbers: Iterator[int] = field(factory=itertools.count)

    def acquire_vehicle(self, trip: Trip, now: int) -> tuple[int, str] | None:
        """Return the ready time and id of a vehicle for `trip`, or None if the trip must wait for one."""
        queue = self.queues[id(trip.route), trip.stations[0]]
        while queue and now - queue[0][0] > MAX_LAYOVER_SECONDS:
            queue.popleft()
        if queue:
            return queue.popleft()
        if now - trip.start_seconds < VEHICLE_TIMEOUT_SECONDS and trip.start_seconds > SERVICE_START_SECONDS + HOUR:
            return None
        return now, f"{trip.route.trunk[0]}-{next(self.serial_numbers):03}"

    def release_vehicle(self, run: TripRun, now: int) -> None:
        """Queue the vehicle of `run` at its last station."""
        self.queues[id(run.trip.route), run.trip.stations[-1]].append((now + TURNAROUND_SECONDS, run.vehicle))


@cache
def compute_running_times(stations: tuple[str, ...]) -> tuple[int, ...]:
    """Return the nominal seconds between adjacent `stations`, which are the same in both directions."""
    return tuple(55 + sum((first + second).encode()) * 37 % 80 for first, second in itertools.pairwise(stations))


def get_headway_factor(hour: int, is_weekend: bool) -> float:
    """Return the ratio of the scheduled headway at `hour` to the route's nominal headway."""
    if is_weekend or hour >= 21:
        return 1.25
    return 0.7 if hour in RUSH_HOURS else 1.0


@cache
def build_timetable(is_weekend: bool) -> tuple[Trip, ...]:
    """Return the scheduled trips of a weekday or a weekend day."""
    service = "weekend" if is_weekend else "weekday"
    trips: list[Trip] = []
    for (route_index, route), direction in itertools.product(enumerate(ROUTES), (0, 1)):
        branch_count = 2 if route.trunk == "Red" else 4
        start = SERVICE_START_SECONDS + route_index * route.headway_seconds // branch_count % route.headway_seconds
        while start < SERVICE_END_SECONDS:
            trips.append(Trip(f"{service}-{len(trips)}", route, direction, start))
            start += round(route.headway_seconds * get_headway_factor(start // HOUR, is_weekend))
    return tuple(trips)


def sample_trips(is_weekend: bool, rng: np.random.Generator) -> Iterator[Trip]:
    """Yield the timetable's trips, with some randomly dropped and some added."""
    for index, trip in enumerate(build_timetable(is_weekend)):
        if rng.random() >= DROPPED_TRIP_PROBABILITY:
            yield trip
        if rng.random() < ADDED_TRIP_PROBABILITY:
            prefix = "ADDED" if rng.random() < 0.8 else "NONREV"
            start = trip.start_seconds + trip.route.headway_seconds // 2
            yield Trip(f"{prefix}-{index}", trip.route, trip.direction, start)


def sample_delay_factors(count: int, rng: np.random.Generator) -> list[float]:
    """Return `count` multipliers of running times: log-normal noise plus rare incidents."""
    noise = rng.lognormal(0, 0.12, count)
    has_incident = rng.random(count) < INCIDENT_PROBABILITY
    factors: list[float] = (noise + np.where(has_incident, rng.exponential(4, count), 0)).tolist()
    return factors


def compute_departure(arrival: int, previous_departure: int, is_weekend: bool) -> int:
    """Return a train's departure time. Dwell time grows with the gap since `previous_departure`, so trains bunch."""
    boarding_rate = 0.045 if arrival // HOUR in RUSH_HOURS and not is_weekend else 0.025
    boarding_seconds = min(max(arrival - previous_departure, 0), 1200) * boarding_rate
    return max(arrival + int(DWELL_SECONDS / 2 + boarding_seconds), previous_departure + MIN_HEADWAY_SECONDS)


def simulate_day(is_weekend: bool, rng: np.random.Generator) -> list[TripRun]:
    """Simulate every trip of one service day."""
    runs = [TripRun(trip) for trip in sample_trips(is_weekend, rng)]
    stations = [run.trip.stations for run in runs]
    running_times = list(map(compute_running_times, stations))
    trip_factors = rng.lognormal(0, 0.05, len(runs)).tolist()
    delay_factors = iter(sample_delay_factors(sum(map(len, stations)), rng))
    event_queue = [(run.trip.start_seconds + int(rng.exponential(40)), index) for index, run in enumerate(runs)]
    heapq.heapify(event_queue)
    vehicle_pool = VehiclePool()
    last_departures: dict[tuple[str, int], int] = {}
    while event_queue:
        now, run_index = heapq.heappop(event_queue)
        run = runs[run_index]
        stop_index = len(run.departures)
        if stop_index == 0:
            if (assignment := vehicle_pool.acquire_vehicle(run.trip, now)) is None:
                heapq.heappush(event_queue, (now + DISPATCH_RETRY_SECONDS, run_index))
                continue
            ready_time, run.vehicle = assignment
            now = max(now, ready_time)
        run.arrivals.append(now)
        if stop_index == len(running_times[run_index]):
            vehicle_pool.release_vehicle(run, now)
            continue
        lane = stations[run_index][stop_index], run.trip.direction
        departure = compute_departure(now, last_departures.get(lane, now - run.trip.route.headway_seconds), is_weekend)
        last_departures[lane] = departure
        run.departures.append(departure)
        running_time = int(running_times[run_index][stop_index] * trip_factors[run_index] * next(delay_factors))
        heapq.heappush(event_queue, (departure + running_time, run_index))
    return runs
