"""Every feature at its defaults, on a small log and on a large one, through the API and the command line."""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

import tinymesh
from benchmarks.processes import measure_command
from benchmarks.synthetic_logs import simulate_counts, simulate_couriers
from benchmarks.timing import Result, format_duration

SMALL_EVENT_COUNT = 20_000
LARGE_EVENT_COUNT = 1_000_000
STREAMED_EVENT_COUNT = 500
STREAMED_STEP_COUNT = 20
COLUMNS = frozendict(time="time", node="depot", actor="courier", category="fleet", value="load")
TASK_BUILDERS = frozendict(
    {
        "next_gap": tinymesh.next_gap,
        "next_value": tinymesh.next_value,
        "next_wait": tinymesh.next_wait,
        "next_arrival": tinymesh.next_arrival,
        "next_node": tinymesh.next_node,
        "next_gap of actors": partial(tinymesh.next_gap, of="actor"),
    }
)


class Timer:
    """Records the wall time of calls by name."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def measure_call(
        self, name: str, function: Callable, *arguments: object, operation_count: int = 1, **options: object
    ) -> Any:
        """Call `function` once, record its time divided by `operation_count`, and return its result."""
        start_time = time.perf_counter()
        result = function(*arguments, **options)
        self.seconds[name] = (time.perf_counter() - start_time) / operation_count
        return result


def measure_both_sizes(*measure_functions: Callable[[Timer, int], None]) -> list[Result]:
    """Return the times on the large input, with the small input's in the note. A warm-up run fills the kernel cache."""
    small_timer = Timer()
    large_timer = Timer()
    runs = (Timer(), SMALL_EVENT_COUNT), (small_timer, SMALL_EVENT_COUNT), (large_timer, LARGE_EVENT_COUNT)
    with warnings.catch_warnings(action="ignore", category=tinymesh.TinymeshWarning):
        for timer, event_count in runs:
            for measure_function in measure_functions:
                measure_function(timer, event_count)
    return [
        Result(name, seconds, note=f"{format_duration(small_timer.seconds[name])} on the small input")
        for name, seconds in large_timer.seconds.items()
    ]


def stream_events(stream: tinymesh.Stream, events: list[tinymesh.Event], queries_actor: bool) -> None:
    """Ingest each event and forecast: for its actor three depots ahead if `queries_actor`, else for its node."""
    for event in events:
        stream.advance(event)
        if queries_actor:
            direction = 1 - 2 * int(event.category[0])
            stream.predict(f"d{(int(event.node[1:]) + 3 * direction) % 400}", actor=event.actor)
        else:
            stream.predict(event.node)


def stream_series(stream: tinymesh.SeriesStream, rows: np.ndarray) -> None:
    """Ingest each row of a series, and forecast after it."""
    for row in rows:
        stream.observe(row)
        stream.predict()


def measure_targets(timer: Timer, event_count: int) -> None:
    """Time each target's task, fit, forecasts after every event, and stream."""
    table = simulate_couriers(event_count)
    log = tinymesh.read_events(table, **COLUMNS)
    is_history = table["time"] < np.sort(table["time"])[-4 * STREAMED_EVENT_COUNT]
    history_log, future_log = (
        tinymesh.read_events({name: column[mask] for name, column in table.items()}, **COLUMNS)
        for mask in (is_history, ~is_history)
    )
    events = list(future_log.events[:STREAMED_EVENT_COUNT].records())
    for name, build_task in TASK_BUILDERS.items():
        task = timer.measure_call(f"{name}: task", build_task, log)
        model = timer.measure_call(f"{name}: fit", tinymesh.fit, task)
        timer.measure_call(f"{name}: predict", model.predict, log)
        stream = timer.measure_call(f"{name}: stream(history)", model.stream, history_log)
        run_stream = partial(stream_events, stream, events, queries_actor="actor/memoryless" in task.learned_arms)
        timer.measure_call(f"{name}: a streamed event and forecast", run_stream, operation_count=len(events))


def measure_log_tools(timer: Timer, event_count: int) -> None:
    """Time the other functions that take a log, a model or a feed."""
    table = simulate_couriers(event_count)
    log = timer.measure_call("read_events, from arrays", tinymesh.read_events, table, **COLUMNS)
    queries = table | {"heavy": table["load"] > 5, "label_time": table["time"] + np.timedelta64(60, "s")}
    columns = {"cutoff": "time", "node": "depot", "actor": "courier", "label": "heavy", "label_time": "label_time"}
    query_task = timer.measure_call("from_queries: task", tinymesh.from_queries, log, queries, **columns)
    timer.measure_call("from_queries: fit", tinymesh.fit, query_task)
    gap_task = tinymesh.next_gap(log)
    timer.measure_call("next_gap: fit memory/true", tinymesh.fit, gap_task, "memory/true")
    timer.measure_call("next_gap: fit with nn.LSTM", tinymesh.fit, gap_task, cell=tinymesh.nn.LSTM)
    model = timer.measure_call("next_gap: fit all_data", tinymesh.fit, gap_task, all_data=True)
    timer.measure_call("reads", model.reads, log)
    timer.measure_call("explain", model.explain, log)
    with tempfile.TemporaryDirectory() as directory:
        timer.measure_call("Predictions.write, CSV", model.predict(log).write, Path(directory, "forecasts.csv"))
        timer.measure_call("Stream.save", model.stream(log).save, Path(directory, "stream"))
        timer.measure_call("resume", tinymesh.resume, Path(directory, "stream"))
    timer.measure_call("read_positions", tinymesh.read_positions, tinymesh.simulate_feed(event_count // 100))


def measure_series(timer: Timer, cell_count: int) -> None:
    """Time a series of 2,000 steps and `cell_count` values."""
    counts = simulate_counts(2000, cell_count // 2000)
    task = timer.measure_call("from_series: task", tinymesh.from_series, counts)
    model = timer.measure_call("from_series: fit", tinymesh.fit, task)
    timer.measure_call("from_series: predict", model.predict, counts)
    history, rows = np.split(counts, [-STREAMED_STEP_COUNT])
    stream = timer.measure_call("from_series: stream(history)", model.stream, history)
    timer.measure_call("from_series: a streamed step", stream_series, stream, rows, operation_count=len(rows))


def measure_commands(cache_directory: str, timer: Timer, event_count: int) -> None:
    """Time each command on a CSV, in a new process."""
    task_options = [*(*(f"--{name}", column) for name, column in COLUMNS.items()), "--target", "gap"]
    study_options = [*task_options, "--arms", "actor/true", "--seeds", "0"]
    with tempfile.TemporaryDirectory(dir=cache_directory) as directory:
        events_path = Path(directory, "events.csv")
        model_path = Path(directory, "model")
        pyarrow.csv.write_csv(pa.table(simulate_couriers(event_count)), events_path)
        for command, *arguments in (
            ("study", events_path, *study_options, "--test", "--out", Path(directory, "study")),
            ("backtest", events_path, *study_options, "--out", Path(directory, "backtest")),
            ("fit", events_path, *task_options, "--out", model_path),
            ("predict", model_path, events_path, "--out", Path(directory, "forecasts.parquet")),
        ):
            timer.measure_call(f"tinymesh {command}", measure_command, cache_directory, command, *arguments)


def benchmark_targets() -> Iterator[Result]:
    """Time every target."""
    yield from measure_both_sizes(measure_targets)


def benchmark_tools() -> Iterator[Result]:
    """Time the remaining API functions, and series."""
    yield from measure_both_sizes(measure_log_tools, measure_series)


def benchmark_commands() -> Iterator[Result]:
    """Time the command line."""
    with tempfile.TemporaryDirectory() as cache_directory:
        yield from measure_both_sizes(partial(measure_commands, cache_directory))
