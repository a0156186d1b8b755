"""Time several implementations of one workload in interleaved rounds, so that noise affects them equally."""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from toolz import unique

type Workload = Callable[[], object]

COOLDOWN_SECONDS = 0.05
"""PyTorch's threads spin after a call, which would slow the next workload."""

SHORT_RUN_SECONDS = 0.2
"""A shorter run is repeated immediately, with active threads and warm caches."""

RETAINED_VARIANT_COUNT = 2
"""The number of peer variants that are timed after the first round."""

MAXRSS_PER_GIGABYTE = 1e9 if sys.platform == "darwin" else 1e6


@dataclass(frozen=True)
class Result:
    """One report row. `target` is the minimum `peer_seconds / seconds`, or with no peer the maximum `seconds`."""

    name: str
    seconds: float
    peer_seconds: float | None = None
    target: float | None = None
    note: str = ""

    @property
    def misses_target(self) -> bool:
        """Whether there is a target, and it is not met."""
        if self.target is None:
            return False
        if self.peer_seconds is None:
            return self.seconds > self.target
        return self.peer_seconds / self.seconds < self.target


def format_duration(seconds: float) -> str:
    """Return `seconds` with three significant digits and a unit."""
    for scale, unit in (1, "s"), (1e-3, "ms"):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} µs"


def measure_seconds(workload: Workload) -> float:
    """Return the wall time of one run of `workload`."""
    start_time = time.perf_counter()
    workload()
    return time.perf_counter() - start_time


def measure_best_times(workloads: Mapping[str, Workload], round_count: int = 5) -> dict[str, float]:
    """Return each workload's minimum wall time over `round_count` interleaved rounds."""
    times: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(round_count):
        for name, workload in workloads.items():
            time.sleep(COOLDOWN_SECONDS)
            times[name].append(measure_seconds(workload))
            if times[name][-1] < SHORT_RUN_SECONDS:
                times[name].append(measure_seconds(workload))
    return {name: min(samples) for name, samples in times.items()}


def compare_with_peers(
    name: str,
    workload: Workload,
    peer_variants: Mapping[str, Workload],
    target: float | None = None,
    *,
    round_count: int = 5,
    operation_count: int = 1,
) -> Result:
    """Time `workload` against the fastest of `peer_variants`. Each is warm, and runs `operation_count` operations.

    Variants whose names are equal up to a comma are one implementation, and the note has the best time of each.
    """
    first_times = measure_best_times(peer_variants, 1)
    retained_labels = sorted(first_times, key=first_times.__getitem__)[:RETAINED_VARIANT_COUNT]
    retained_variants = {label: peer_variants[label] for label in retained_labels}
    final_times = measure_best_times({"tinymesh": workload, **retained_variants}, round_count)
    peer_times = {
        label: min(seconds, final_times.get(label, seconds)) / operation_count for label, seconds in first_times.items()
    }
    best_label, *other_labels = unique(sorted(peer_times, key=peer_times.__getitem__), key=get_implementation_name)
    other_notes = [f"{get_implementation_name(label)} {format_duration(peer_times[label])}" for label in other_labels]
    note = "; ".join([best_label, *other_notes])
    return Result(name, final_times["tinymesh"] / operation_count, peer_times[best_label], target, note)


def get_implementation_name(variant_label: str) -> str:
    """Return `variant_label` up to its first comma."""
    return variant_label.partition(",")[0]


def assert_close(actual: ArrayLike, expected: ArrayLike, tolerance: float = 1e-4) -> None:
    """Assert that the largest difference is within `tolerance` times the largest magnitude in `expected`."""
    absolute_tolerance = tolerance * np.abs(np.asarray(expected)).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=absolute_tolerance, equal_nan=False)
