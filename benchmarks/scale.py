"""How cost scales with the node count, the event count and skew."""

from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

import tinymesh
from benchmarks.synthetic_logs import simulate_arrays, simulate_trips
from benchmarks.timing import Result, Workload, measure_best_times, measure_seconds
from tinymesh.fold import Event, Fold, Group, Memory, Query, Relation, groups, last_value

MILLION = 1_000_000
REPLAYED_EVENT_COUNT = 100_000
MAX_SECONDS_PER_EVENT = 1e-5


def prepare_fold_replay(node_count: int) -> Workload:
    """Return a last-value replay with one event in each group, over a memory that already holds every node."""
    fold = Fold(last_value())
    _, memory = fold.step(Memory(), Group(0, tuple(Event(0, node, 0.0) for node in range(node_count))))
    nodes = np.random.default_rng(0).integers(node_count, size=REPLAYED_EVENT_COUNT).tolist()
    events = [Event(time, node, 1.0) for time, node in enumerate(nodes, 1)]
    return lambda: deque(fold.replay(groups(events), memory), 1)


def benchmark_pure_fold() -> Iterator[Result]:
    """Time the pure fold for each event, and `Fold.reads` on a million unsorted records."""
    times = measure_best_times({"small": prepare_fold_replay(100), "large": prepare_fold_replay(MILLION)}, 3)
    small_seconds, large_seconds = (seconds / REPLAYED_EVENT_COUNT for seconds in times.values())
    yield Result("Pure fold, an event, 100 nodes", small_seconds, target=MAX_SECONDS_PER_EVENT)
    yield Result(
        "Pure fold, an event, 1M nodes",
        large_seconds,
        target=min(MAX_SECONDS_PER_EVENT, 3 * small_seconds),
        note=f"{large_seconds / small_seconds:.1f} times 100 nodes'",
    )
    time, node, values, (source, destination) = simulate_arrays(MILLION, 1000)
    events = list(map(Event, time.tolist(), node.tolist(), values[:, 0].tolist(), strict=True))
    queries = [Query(event.time, event.node) for event in events]
    fold = Fold(last_value(), Relation.of(zip(source.tolist(), destination.tolist(), strict=True)))
    yield Result("Pure fold, 1M events and 1M queries", measure_seconds(partial(fold.reads, events, queries)))


def prepare_reads(event_count: int, node_count: int, **simulation_options: float) -> Workload:
    """Return a call of `GruMemory.reads` on a simulated log."""
    time, node, values, edges = simulate_arrays(event_count, node_count, **simulation_options)
    return partial(tinymesh.GruMemory(3, 4).reads, time, node, values, edges=edges)


def benchmark_replay() -> Iterator[Result]:
    """Time `GruMemory.reads` on large and skewed logs."""
    workloads = {
        "1M events": prepare_reads(MILLION, 1000),
        "one node with half the events": prepare_reads(MILLION, 1000, skew=0.5),
        "1M nodes": prepare_reads(MILLION, MILLION),
        "a hub with 100,000 edges": prepare_reads(MILLION, 100_000, hub_degree=100_000),
        "10M events": prepare_reads(10 * MILLION, 1000),
    }
    times = measure_best_times(workloads, 3)
    for name, seconds in times.items():
        target = 12 * times["1M events"] if name == "10M events" else None
        note = f"{seconds / times['1M events']:.1f} times 1M events'"
        yield Result(f"Reads, {name}", seconds, target=target, note=note)


def fit_and_predict(table: dict[str, np.ndarray]) -> None:
    """Read `table`, fit an `actor/true` model, and forecast after every event."""
    log = tinymesh.read_events(table, time="time", node="stop", actor="trip")
    tinymesh.fit(tinymesh.next_gap(log)).predict(log)


def benchmark_fit() -> Iterator[Result]:
    """Time `fit_and_predict` on one million and on ten million events."""
    fit_and_predict(simulate_trips(1000))
    small_seconds = measure_seconds(partial(fit_and_predict, simulate_trips(MILLION)))
    yield Result("Table to actor forecasts, 1M events", small_seconds)
    large_seconds = measure_seconds(partial(fit_and_predict, simulate_trips(10 * MILLION)))
    note = f"{large_seconds / small_seconds:.1f} times 1M events'"
    yield Result("Table to actor forecasts, 10M events", large_seconds, target=12 * small_seconds, note=note)
