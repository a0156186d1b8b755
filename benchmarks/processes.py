"""Whole commands, each in a new process. A cold run has an empty cache directory."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from benchmarks.timing import Result
from tinymesh.fold.config.arms import list_family_arms

REPOSITORY_DIRECTORY = Path(__file__).parent.parent
FIRST_FIT_PROGRAM = """
import tinygrad, tinymesh
from benchmarks.synthetic_logs import simulate_trips
log = tinymesh.read_events(simulate_trips({event_count}, line_count=1), time="time", node="stop", actor="trip")
tinymesh.fit(tinymesh.next_gap(log), cell={cell})
"""
VALIDATION_FROM = "2025-09-26T00:00-04:00"
TEST_FROM = "2025-10-01T00:00-04:00"
NEW_YORK_OPTIONS = (
    "--time time --node stop --actor trip --category route --max-gap 7200 --test --arms actor/true --seeds 0 "
    f"--out out --validation-from {VALIDATION_FROM} --test-from {TEST_FROM}"
)


def run_python(cache_directory: str, *arguments: object) -> tuple[float, str]:
    """Run Python with `cache_directory` as its cache and working directory, and return its wall time and stdout."""
    environment = os.environ | {"XDG_CACHE_HOME": cache_directory, "PYTHONPATH": str(REPOSITORY_DIRECTORY)}
    command = [sys.executable, *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=cache_directory, env=environment, capture_output=True, text=True, check=True)
    return time.perf_counter() - start_time, process.stdout


def measure_command(cache_directory: str, *arguments: object) -> float:
    """Return the wall time of the `tinymesh` command with `arguments`."""
    return run_python(cache_directory, "-m", "tinymesh", *arguments)[0]


def count_cached_kernels(cache_directory: str) -> int:
    """Return the number of compiled kernels in `cache_directory`."""
    return len(list(Path(cache_directory).rglob("tinymesh/*")))


def measure_first_fit(cache_directory: str, name: str, event_count: int, cell: str, target: float) -> Result:
    """Time a process that fits an `actor` model. `cell` is a Python expression."""
    initial_count = count_cached_kernels(cache_directory)
    seconds, _ = run_python(cache_directory, "-c", FIRST_FIT_PROGRAM.format(event_count=event_count, cell=cell))
    compiled_count = count_cached_kernels(cache_directory) - initial_count
    return Result(f"First fit, {name}", seconds, target=target, note=f"{compiled_count} kernels compiled")


def benchmark_startup() -> Iterator[Result]:
    """Time the import, the help text and first fits."""
    with tempfile.TemporaryDirectory() as cache_directory:
        import_seconds = min(run_python(cache_directory, "-c", "import tinymesh")[0] for _ in range(3))
        yield Result("import tinymesh", import_seconds, target=0.2)
        help_seconds = min(measure_command(cache_directory, "--help") for _ in range(3))
        yield Result("tinymesh --help", help_seconds, target=0.3)
        yield measure_first_fit(cache_directory, "1,000 events, cold", 1000, "None", target=5)
        yield measure_first_fit(cache_directory, "1,000 events, warm", 1000, "None", target=5)
        yield measure_first_fit(cache_directory, "then 1,700 events", 1700, "None", target=5)
    with tempfile.TemporaryDirectory() as cache_directory:
        yield measure_first_fit(cache_directory, "a new cell, cold", 1000, "tinygrad.nn.LSTMCell", target=6)


def benchmark_month() -> Iterator[Result]:
    """Time a cold study of the simulated MBTA month."""
    arms = ",".join(list_family_arms("topology", "memory"))
    with tempfile.TemporaryDirectory() as cache_directory:
        seconds = measure_command(cache_directory, "mbta", "--arms", arms)
    yield Result("Simulated month, 9 arms, cold", seconds, target=45)


def benchmark_example() -> Iterator[Result]:
    """Time the MBTA example, with all twelve learned arms."""
    with tempfile.TemporaryDirectory() as cache_directory:
        seconds, _ = run_python(cache_directory, REPOSITORY_DIRECTORY / "examples/mbta_memory.py")
    yield Result("examples/mbta_memory.py, cold", seconds, target=120)


def benchmark_montevideo() -> Iterator[Result]:
    """Time the whole study with a cold cache, and then the seasonal baseline alone."""
    arguments = "montevideo", "--data", Path(os.environ["TINYMESH_DATA"]).absolute(), "--test"
    with tempfile.TemporaryDirectory() as cache_directory:
        yield Result("Montevideo study, cold", measure_command(cache_directory, *arguments), target=60)
        seconds = measure_command(cache_directory, *arguments, "--arms", "hour_of_week")
        yield Result("Montevideo seasonal baseline, warm", seconds, target=3)


def benchmark_new_york() -> Iterator[Result]:
    """Time a study from the file to a test score, against the LightGBM script that `TINYMESH_REFERENCE` names."""
    table_path = Path(os.environ["TINYMESH_DATA"], "nyc-subway/departures.parquet").absolute()
    with tempfile.TemporaryDirectory() as cache_directory:
        seconds = measure_command(cache_directory, "study", table_path, *NEW_YORK_OPTIONS.split())
        mae = json.loads(Path(cache_directory, "out/test.json").read_text())["arms"]["actor/true"]["mean"]["mae"]
        if not (script_path := os.environ.get("TINYMESH_REFERENCE")):
            yield Result("New York, cold", seconds, note=f"test MAE {mae:.1f} s; TINYMESH_REFERENCE is not set")
            return
        boundaries = [int(datetime.fromisoformat(text).timestamp()) for text in (VALIDATION_FROM, TEST_FROM)]
        peer_seconds, peer_output = run_python(cache_directory, Path(script_path).absolute(), table_path, *boundaries)
    peer_mae = float(re.findall(r"test ([\d.]+)", peer_output)[-1])
    if mae >= peer_mae:
        raise AssertionError(f"expected a test MAE below LightGBM's {peer_mae} s, got {mae:.1f} s")
    yield Result("New York, cold", seconds, peer_seconds, 2, f"LightGBM; test MAE {mae:.1f} s against {peer_mae} s")
