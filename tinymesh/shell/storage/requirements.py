"""Checks of loaded values. Each raises `InputError` with the expected and the actual value."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tinymesh.fold.common.errors import InputError


def require_equal(description: str, actual: object, expected: object) -> None:
    """Require that `actual == expected`."""
    if actual != expected:
        raise InputError(f"{description} must be {expected!s:.200}, got {actual!s:.200}")


def require_shapes(description: str, shape: tuple[int, ...], *arrays: NDArray[Any]) -> None:
    """Require that each of `arrays` has `shape`."""
    for array in arrays:
        require_equal(f"the shape of {description}", array.shape, shape)


def require_range(description: str, values: ArrayLike, start: float, stop: float) -> None:
    """Require that all of `values` lie in `[start, stop)`."""
    array = np.asarray(values)
    is_in_range = (start <= array) & (array < stop)
    if not is_in_range.all():
        raise InputError(f"{description} must be in [{start}, {stop}), got {array[~is_in_range][0]}")


def require_positive(description: str, values: NDArray[Any]) -> None:
    """Require that all of `values` are positive and finite."""
    is_valid = (values > 0) & np.isfinite(values)
    if not is_valid.all():
        raise InputError(f"{description} must be positive and finite, got {values[~is_valid][0]}")


def require_unique(description: str, values: Sequence[Hashable]) -> None:
    """Require that no two of `values` are equal."""
    require_equal(f"the number of distinct {description}", len(set(values)), len(values))


def require_sorted(description: str, values: NDArray[Any]) -> None:
    """Require that the vector `values` is in ascending order."""
    if not (values[:-1] <= values[1:]).all():
        raise InputError(f"{description} must be in ascending order")
