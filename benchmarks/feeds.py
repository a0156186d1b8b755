"""A real vehicle feed, streamed one snapshot at a time."""

import os
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

import tinymesh
from benchmarks.timing import Result, assert_close, measure_seconds
from tinymesh.fold.common.array_ops import get_run_bounds, mark_run_starts

SNAPSHOTS_PER_BOARD = 10


def assert_boards_match_batch(model: tinymesh.Forecaster, positions: pa.Table, boards: Sequence[Any]) -> None:
    """Assert that the quantiles of each board row with an approaching vehicle equal `model.predict`'s."""
    has_vehicle = np.concatenate([board.status != "none_coming" for board in boards])

    def concatenate_field(name: str) -> np.ndarray:
        return np.concatenate([getattr(board, name) for board in boards])[has_vehicle]

    queries = {
        "cutoff": concatenate_field("cutoff"),
        "stop": concatenate_field("node"),
        "trip": concatenate_field("actor"),
    }
    assert_close(concatenate_field("quantiles"), model.predict(positions, queries).quantiles)


def benchmark_board() -> Iterator[Result]:
    """Fit on the first half of an MBTA morning, and time `advance` and `board` on the second half."""
    path = Path(os.environ["TINYMESH_DATA"], "mbta-countdown/vehicle_positions.parquet")
    positions = duckdb.read_parquet(str(path)).order("feed_time").to_arrow_table()
    feed_times = positions["feed_time"].to_numpy()
    starts, lengths = (bounds[len(bounds) // 2 :] for bounds in get_run_bounds(mark_run_starts(feed_times)))
    history = positions[: starts[0]]
    with warnings.catch_warnings(action="ignore", category=tinymesh.TinymeshWarning):
        model = tinymesh.fit(tinymesh.next_arrival(tinymesh.read_positions(history)), all_data=True)
    stream = model.stream(history)
    advance_seconds = []
    board_seconds = []
    boards = []
    for snapshot_index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        advance_seconds.append(measure_seconds(partial(stream.advance, positions.slice(start, length))))
        if snapshot_index % SNAPSHOTS_PER_BOARD == 0:
            start_time = time.perf_counter()
            boards.append(stream.board(cutoff=int(feed_times[start]) + 1))
            board_seconds.append(time.perf_counter() - start_time)
    assert_boards_match_batch(model, positions, boards)
    note = f"{len(advance_seconds):,} snapshots"
    yield Result("A snapshot of the MBTA's vehicles", float(np.median(advance_seconds)), note=note)
    note = f"{len(set(boards[0].node))} stops; 99% within {np.quantile(board_seconds, 0.99) * 1e3:.0f} ms"
    yield Result("A board for the whole MBTA subway", float(np.median(board_seconds)), target=0.05, note=note)
