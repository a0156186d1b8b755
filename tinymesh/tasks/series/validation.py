"""Validation of a series' values, season lengths and horizon."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve
from numpy.typing import ArrayLike

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.records import Id, normalize_id
from tinymesh.tasks.io.missing import count_nonzero_masks
from tinymesh.tasks.io.series import MAX_CELLS, Series

MIN_TRAINING_SERIES_STEPS = 3


def validate_series(series: Series, nodes: Sequence[Id] | None, min_steps: int = MIN_TRAINING_SERIES_STEPS) -> Series:
    """Return `series` with validated float values, and with its missing values counted in `masks`."""
    values = validate_series_values(series.values, nodes, allow_missing=True, min_steps=min_steps)
    masks = series.masks if series.grid else count_nonzero_masks(missing_values=np.isnan(values))
    return evolve(series, values=values, masks=masks)


def validate_series_values(
    series: ArrayLike,
    nodes: Sequence[Id] | None,
    *,
    allow_missing: bool = False,
    min_steps: int = MIN_TRAINING_SERIES_STEPS,
) -> FloatArray:
    """Return `series` as a finite `[steps, nodes]` float array, in which NaN is valid if `allow_missing`."""
    try:
        values = np.asarray(series, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"series must be an array of numbers: {error}") from None
    if values.ndim != 2 or len(values) < min_steps or not 0 < values.size <= MAX_CELLS:
        raise InputError(
            f"series must have shape [steps, nodes] with at least {min_steps} steps and at most {MAX_CELLS:,} cells, "
            f"got {values.shape}"
        )
    if nodes is not None:
        _validate_node_names(nodes, values.shape[1])
    is_invalid = np.isinf(values) if allow_missing else ~np.isfinite(values)
    if is_invalid.any():
        step, column = np.argwhere(is_invalid)[0].tolist()
        node = column if nodes is None else nodes[column]
        raise InputError(f"node {node} has {values[step, column]} at step {step}: expected a finite number")
    return values


def _validate_node_names(nodes: Sequence[Id], column_count: int) -> None:
    distinct_count = len(set(map(normalize_id, nodes)))
    if not distinct_count == len(nodes) == column_count:
        raise InputError(
            f"nodes must be {column_count} distinct names, one per column, "
            f"got {len(nodes)} of which {distinct_count} are distinct"
        )


def validate_seasons(steps_per_day: int, period: int, max_period: int) -> None:
    """Raise `InputError` unless `1 <= steps_per_day <= period <= max_period`."""
    if not 1 <= steps_per_day <= period <= max_period:
        raise InputError(
            f"day and period must be step counts with 1 <= day <= period <= {max_period:,}, "
            f"got day={steps_per_day} and period={period}"
        )


def validate_horizon(horizon: int, validation_step_count: int) -> int:
    """Return `horizon` as an int, if every step ahead has a target in the validation split."""
    if isinstance(horizon, bool) or not isinstance(horizon, int | np.integer) or horizon < 1:
        raise InputError(f"horizon must be an integer >= 1, got {horizon!r}")
    if horizon > validation_step_count:
        raise InputError(
            f"horizon={horizon:,} exceeds the {validation_step_count:,} validation steps (10% of the series): "
            "reduce horizon, or pass a longer series"
        )
    return int(horizon)


def validate_query_count(cell_count: int, horizon: int) -> None:
    """Raise `InputError` if `cell_count * horizon` exceeds `MAX_CELLS`."""
    if cell_count * horizon > MAX_CELLS:
        raise InputError(
            f"{cell_count:,} cells with horizon={horizon:,} give {cell_count * horizon:,} queries, "
            f"over the limit of {MAX_CELLS:,}: pass fewer steps or nodes"
        )
