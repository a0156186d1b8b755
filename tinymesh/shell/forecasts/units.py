"""The unit in which reports show a task's labels and errors. Files always hold the labels' own unit."""

import numpy as np
from attrs import frozen

from tinymesh.fold.common.time_units import DAY, HOUR
from tinymesh.fold.evaluation.splits import TRAIN
from tinymesh.fold.task import Task
from tinymesh.shell.forecasts.formatting import format_number

MIN_VALUE_IN_UNIT = 2


@frozen
class DisplayUnit:
    """A unit with its plural `name` and its `symbol`, which equals `size` units of the labels."""

    name: str
    symbol: str
    size: float = 1

    def format_value(self, value: float | None) -> str:
        """Return `value`, which is in the labels' unit, as a number of this unit."""
        return format_number(None if value is None else value / self.size)

    def format_quantity(self, value: float) -> str:
        """Return `format_value` followed by the symbol."""
        return f"{self.format_value(value)} {self.symbol}".strip()


SECONDS = DisplayUnit("seconds", "s")
LONG_UNITS = DisplayUnit("days", "days", DAY), DisplayUnit("hours", "h", HOUR)


def choose_display_unit(task: Task) -> DisplayUnit:
    """Return the unit of the labels of `task`; for seconds, one that suits their training mean."""
    if task.unit != SECONDS.symbol:
        return DisplayUnit(task.unit, task.unit)
    return choose_time_unit(float(np.nanmean(task.target[task.split == TRAIN])))


def choose_time_unit(seconds: float) -> DisplayUnit:
    """Return the longest unit in which `seconds` is at least `MIN_VALUE_IN_UNIT`."""
    return next((unit for unit in LONG_UNITS if seconds >= MIN_VALUE_IN_UNIT * unit.size), SECONDS)
