"""Reading a large file, against DuckDB's read of the same columns."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import duckdb

import tinymesh
from benchmarks.timing import MAXRSS_PER_GIGABYTE, Result, compare_with_peers

ROW_COUNT = 1_000_000
COLUMNS = {"time": "time", "node": "stop", "actor": "trip", "value": "load"}
SELECTED_COLUMNS = ", ".join(COLUMNS.values())
READ_PROGRAM = f"""
import resource, sys, time, tinymesh
start_time = time.perf_counter()
tinymesh.read_events(sys.argv[1], **{COLUMNS})
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def write_simulated_csv(path: Path, row_count: int, projection: str = "*") -> None:
    """Write a CSV with about 95 bytes in each row, of which `SELECTED_COLUMNS` take 40."""
    with duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.sql(f"""
            SELECT {projection} FROM (SELECT
                make_timestamp((1700000000 + 4 * i + (hash(i) % 60)::BIGINT) * 1000000) AS time,
                's' || hash(i, 1) % 500 AS stop, 't' || i // 25 AS trip, (hash(i, 2) % 10000) / 100 AS load,
                md5(i::VARCHAR) AS id, 'on time, says the driver' AS note
            FROM range({row_count}) AS numbers(i))
        """).write_csv(str(path))


def read_with_duckdb(path: Path) -> dict[str, object]:
    """Return `SELECTED_COLUMNS` as NumPy arrays."""
    with duckdb.connect() as connection:
        return connection.execute(f"SELECT {SELECTED_COLUMNS} FROM read_csv(?)", [str(path)]).fetchnumpy()


def benchmark_speed() -> Iterator[Result]:
    """Time the conversion of a million rows to validated, encoded and sorted events with a checksum."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "events.csv")
        write_simulated_csv(path, ROW_COUNT)
        read_log = partial(tinymesh.read_events, path, **COLUMNS)
        assert sorted(read_log().events.values[:, 0]) == sorted(read_with_duckdb(path)["load"])
        peer_variants = {"DuckDB to NumPy": partial(read_with_duckdb, path)}
        yield compare_with_peers("Read a CSV of 1M rows", read_log, peer_variants, 1 / 1.3, round_count=9)


def benchmark_memory() -> Iterator[Result]:
    """Measure the peak memory of reading ten million rows, with and without unused columns, in new processes."""
    peak_gigabytes = []
    for name, projection in ("selected columns only", SELECTED_COLUMNS), ("with two unused columns", "*"):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "events.csv")
            write_simulated_csv(path, 10 * ROW_COUNT, projection)
            seconds, maxrss = map(float, subprocess.check_output([sys.executable, "-c", READ_PROGRAM, path]).split())
            peak_gigabytes.append(maxrss / MAXRSS_PER_GIGABYTE)
            note = f"{peak_gigabytes[-1]:.2f} GB of memory for a file of {path.stat().st_size / 1e9:.2f} GB"
        yield Result(f"Read 10M rows, {name}", seconds, note=note)
    if (ratio := peak_gigabytes[1] / peak_gigabytes[0]) > 1.1:
        raise AssertionError(f"unused columns must raise peak memory by a factor of at most 1.1, got {ratio:.2f}")
