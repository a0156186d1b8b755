"""The part of a series stream's state that is stored among its model's tables."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.records import Event
from tinymesh.shell.inference.model import Model
from tinymesh.shell.streaming.model_fold import get_event_values
from tinymesh.tasks.series.decayed_sums import DECAY_TIME_CONSTANTS, DecayedSums

TABLE_PREFIX = "stream_"
SUM_TABLES = ("stream_steps", "stream_sums")
BEFORE_JUMP_SUM_TABLES = ("stream_steps_before_jump", "stream_sums_before_jump")
JUMP_ROW_TABLE = "stream_jump_rows"
PARKED_ROW_TABLE = "stream_parked_rows"


class StreamTables(NamedTuple):
    """The decayed sums now and before an unconfirmed jump, the steps since that jump, and the parked steps.

    A step is an event whose time is the step's index and whose value is its row.
    """

    sums: DecayedSums | None = None
    sums_before_jump: DecayedSums | None = None
    jump_steps: tuple[Event, ...] = ()
    parked_steps: tuple[Event, ...] = ()


def attach_tables(model: Model, stream_tables: StreamTables) -> Model:
    """Return `model` with `stream_tables` in its tables, in place of those of any other stream."""
    tables = {name: table for name, table in model.tables.items() if not name.startswith(TABLE_PREFIX)}
    for names, sums in (SUM_TABLES, stream_tables.sums), (BEFORE_JUMP_SUM_TABLES, stream_tables.sums_before_jump):
        if sums is not None:
            tables |= zip(names, (np.array([sums.cutoff, sums.profile_step], np.float64), sums.sums), strict=True)
    for name, steps in (JUMP_ROW_TABLE, stream_tables.jump_steps), (PARKED_ROW_TABLE, stream_tables.parked_steps):
        if steps:
            tables[name] = np.array([(step.time, *get_event_values(step)) for step in steps], np.float64)
    return evolve(model, tables=tables)


def read_tables(tables: Mapping[str, FloatArray], node_count: int) -> StreamTables:
    """Return what `attach_tables` stored in `tables`, for a series of `node_count` nodes."""
    return StreamTables(
        read_sums(tables, SUM_TABLES, node_count),
        read_sums(tables, BEFORE_JUMP_SUM_TABLES, node_count),
        read_steps(tables, JUMP_ROW_TABLE, node_count),
        read_steps(tables, PARKED_ROW_TABLE, node_count),
    )


def read_sums(tables: Mapping[str, FloatArray], names: tuple[str, str], node_count: int) -> DecayedSums | None:
    """Return the sums in the two `tables` with `names`, or None if they are absent."""
    if names[0] not in tables:
        return None
    steps, sums = (tables.get(name, np.zeros(0)) for name in names)
    sum_shape = (1, len(DECAY_TIME_CONSTANTS), node_count)
    if steps.shape != (2,) or sums.shape != sum_shape or not np.isfinite(steps).all():
        raise InputError(
            f"the saved stream is damaged: {names} must be finite with the shapes (2,) and {sum_shape}, "
            f"got {steps.shape} and {sums.shape}"
        )
    return DecayedSums(int(steps[0]), int(steps[1]), sums)


def read_steps(tables: Mapping[str, FloatArray], name: str, node_count: int) -> tuple[Event, ...]:
    """Return the steps in the table `name`, each row of which is a step's index followed by its values."""
    rows = tables.get(name, np.zeros((0, 1 + node_count)))
    if rows.shape[1:] != (1 + node_count,) or not np.isfinite(rows[:, 0]).all():
        raise InputError(
            f"the saved stream is damaged: {name} must have finite indices and {1 + node_count} columns, "
            f"got shape {rows.shape}"
        )
    return tuple(Event(int(index), "", tuple(values)) for index, *values in rows.tolist())
