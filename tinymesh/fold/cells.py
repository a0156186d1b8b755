"""Built-in cells. A custom cell is any other `Cell(initial, update)`."""

import numpy as np

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.records import Arrival, Cell

type Value = float | tuple[float, ...]


def last_value() -> Cell[Value | None]:
    """Create a cell that stores the latest value.

    Returns:
        A cell whose state is the latest event's value, or None before any event.
    """
    return Cell(None, lambda _, arrival: arrival.event.value)


def moving_average(rate: float) -> Cell[float | None]:
    """Create a cell that computes an exponential moving average of each event's first value.

    Args:
        rate: The smoothing factor: the weight of the newest value, in (0, 1].

    Returns:
        A cell whose state is the average, or None before any event.

    Raises:
        InputError: If `rate` is out of range.
    """
    if not 0 < rate <= 1:
        raise InputError(f"rate must be in (0, 1], got {rate}")

    def update_mean(mean: float | None, arrival: Arrival) -> float:
        value = float(np.ravel(arrival.value)[0])
        return value if mean is None else mean + rate * (value - mean)

    return Cell(None, update_mean)


def ring_buffer(size: int) -> Cell[tuple[Value, ...]]:
    """Create a cell that stores the latest values.

    Args:
        size: The maximum number of values.

    Returns:
        A cell whose state is a tuple of values, oldest first.

    Raises:
        InputError: If `size` is less than 1.
    """
    if size < 1:
        raise InputError(f"size must be at least 1, got {size}")
    return Cell((), lambda values, arrival: (*values, arrival.value)[-size:])
