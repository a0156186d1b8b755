"""Format results as the Markdown tables of the manual."""

from collections.abc import Iterator, Sequence

from benchmarks.timing import Result, format_duration

type Measurement = tuple[Result, float]
"""A result, and its process's peak memory in gigabytes."""

COMPARISON_HEADINGS = "Work", "tinymesh", "Best peer", "Ratio", "Peak", "Peer variant"
TIMING_HEADINGS = "Work", "Time", "Peak", "Note"


def format_row(*cells: str) -> str:
    """Return a Markdown table row."""
    return f"| {' | '.join(cells)} |"


def format_result(result: Result, peak_gigabytes: float) -> str:
    """Return a row for `COMPARISON_HEADINGS`, or for `TIMING_HEADINGS` if `result` has no peer."""
    cells = [result.name, format_duration(result.seconds)]
    if result.peer_seconds is not None:
        cells += [format_duration(result.peer_seconds), f"{result.peer_seconds / result.seconds:.1f}\u00d7"]
    return format_row(*cells, f"{peak_gigabytes:.1f} GB", result.note)


def format_report(measurements: Sequence[Measurement]) -> Iterator[str]:
    """Yield the lines of both tables, and then a line for each missed target."""
    comparisons = [format_result(result, peak) for result, peak in measurements if result.peer_seconds is not None]
    timings = [format_result(result, peak) for result, peak in measurements if result.peer_seconds is None]
    for headings, rows in (COMPARISON_HEADINGS, comparisons), (TIMING_HEADINGS, timings):
        if rows:
            yield from ("", format_row(*headings), "|---" * len(headings) + "|", *rows)
    for result, _ in measurements:
        if result.target is not None and result.misses_target:
            target = format_duration(result.target) if result.peer_seconds is None else f"{result.target:.3g}\u00d7"
            yield f"\nTarget of {target} missed: {result.name}"
