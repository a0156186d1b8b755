"""Text formatting of numbers, counts and tables."""

import math
from collections.abc import Mapping, Sequence

lazy from tabulate import tabulate

MISSING_CELL = "-"

type Table = Sequence[Sequence[str]]
"""A header row followed by data rows."""


def format_table(table: Table, text_column_count: int = 0) -> str:
    """Return `table` as aligned text. The first `text_column_count` columns are left-aligned, and the others right.

    >>> print(format_table([["arm", "MAE"], ["plan", "12.5"]], 1))
    arm    MAE
    plan  12.5
    """
    alignments = ["left" if index < text_column_count else "right" for index in range(len(table[0]))]
    return tabulate(table, tablefmt="plain", disable_numparse=True, colalign=alignments)


def format_number(value: float | None) -> str:
    """Return `value` with about four significant digits, or a dash for None and NaN."""
    if value is None or math.isnan(value):
        return MISSING_CELL
    if value == 0:
        return f"{value:.0f}"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.3g}"
    magnitude = math.floor(math.log10(abs(float(f"{value:.4g}"))))
    return f"{value:,.{max(1, 3 - magnitude)}f}"


def format_percentage(fraction: float | None) -> str:
    """Return `fraction` as a percentage, or a dash for None and NaN."""
    return MISSING_CELL if fraction is None or math.isnan(fraction) else f"{fraction:.1%}"


def format_counts(counts: Mapping[str, object]) -> str:
    """Return the nonzero `counts` as a comma-separated list.

    >>> format_counts({"rows_with_no_time": 1200, "repeated_rows": 0})
    'rows with no time 1,200'
    """
    return ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items() if count)


def format_quantile_name(level: float) -> str:
    """Return the column name of the quantile at `level`.

    >>> format_quantile_name(0.05), format_quantile_name(0.975)
    ('q5', 'q97_5')
    """
    return f"q{100 * level:.7f}".rstrip("0").rstrip(".").replace(".", "_")


def format_interval_name(quantile_levels: Sequence[float]) -> str:
    """Return the name of the prediction interval between the outermost of `quantile_levels`."""
    return f"{100 * quantile_levels[0]:g}-{100 * quantile_levels[-1]:g}% interval"
