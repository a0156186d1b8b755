"""Removal and counting of rows that lack a required field."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import BoolArray
from tinymesh.fold.common.errors import InputError
from tinymesh.tasks.io.parsing import mark_blank_rows
from tinymesh.tasks.io.table import Table

MAX_INCOMPLETE_FRACTION = 0.1
"""Above this fraction the wrong column was probably selected, and the remaining rows would be biased."""


@frozen(eq=False)
class RequiredField:
    """A field, such as `time`, with its source `columns` and the rows in which it is missing."""

    name: str
    columns: Sequence[str]
    missing_mask: BoolArray


def count_nonzero_masks(**masks: BoolArray | int) -> dict[str, int]:
    """Return the sum of each mask or count in `masks`, omitting zeros."""
    return {name: count for name, mask in masks.items() if (count := int(np.sum(mask)))}


def select_complete_rows(
    table: Table, fields: Sequence[RequiredField], row_kind: str
) -> tuple[BoolArray, dict[str, int]]:
    """Return the mask of rows that have all `fields`, and counts of the others by their first missing field.

    `row_kind`, which is `rows` or `queries`, is part of each count's key.
    """
    keep_mask = np.ones(len(table), bool)
    if not any(field.missing_mask.any() for field in fields):
        return keep_mask, {}
    # Spreadsheets export any number of blank rows, whereas each row of a frame of queries expects a forecast.
    if table.delimiter or row_kind != "queries":
        keep_mask = ~mark_blank_rows(table)
    counts = count_nonzero_masks(**{f"empty_{row_kind}": ~keep_mask})
    row_count = np.count_nonzero(keep_mask)
    if not row_count:
        raise InputError(f"{table.parts[0][0]} has no rows with a value in {list(table.columns)}")
    for field in fields:
        drop_mask = field.missing_mask & keep_mask
        drop_count = int(drop_mask.sum())
        if drop_count > MAX_INCOMPLETE_FRACTION * row_count:
            problem = (
                f"gives no {field.name}; {drop_count:,} of {row_count:,} rows have none, and at most "
                f"{MAX_INCOMPLETE_FRACTION:.0%} can be dropped: fill them in or remove them"
            )
            table.reject_rows(field.columns, drop_mask, problem)
        if drop_count:
            key = f"{row_kind}_with_no_{field.name}"
            counts[key] = counts.get(key, 0) + drop_count
            keep_mask = keep_mask & ~drop_mask
    return keep_mask, counts
