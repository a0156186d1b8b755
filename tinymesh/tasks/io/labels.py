"""Parsing of a label column as numbers or classes."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
from attrs import frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, BoolArray, FloatArray
from tinymesh.fold.config.schema import ParseOptions
from tinymesh.fold.distributions.negative_binomial import MAX_COUNT
from tinymesh.tasks.io.cells import NULL_TOKENS, TEXT, match_regex, to_trimmed_text
from tinymesh.tasks.io.parsing import parse_ids, parse_numbers
from tinymesh.tasks.io.table import Table

type LabelKind = Literal["value", "mean", "duration", "count", "class"]
LABEL_KINDS: tuple[LabelKind, ...] = get_args(LabelKind.__value__)
TRUE_PATTERN = r"(?i)^(true|t|yes|y|1([.,]0*)?)$"
FALSE_PATTERN = r"(?i)^(false|f|no|n|0([.,]0*)?)$"


@frozen
class LabelColumn:
    """The label `column`, the `time` columns that say when each label became known, and the user's `kind`, if any.

    The column `censored` marks the durations that are only lower bounds.
    """

    column: str
    time: str | Sequence[str]
    kind: LabelKind | None = None
    censored: str | None = None

    def parse_labels(self, table: Table, options: ParseOptions) -> tuple[FloatArray, tuple[str, ...]]:
        """Return the labels (NaN if missing) and the class names. If there are classes, labels are their indices."""
        if self.kind == "class" or (self.kind is None and is_categorical(table.columns[self.column])):
            classes, codes = parse_ids(table, self.column, NULL_TOKENS - {"None"})
            return np.where(codes == NULL_INDEX, np.nan, codes), tuple(map(str, classes))
        values, _ = parse_numbers(table, self.column, options)
        if self.kind is None and np.isin(values[~np.isnan(values)], (0, 1)).all():
            return values, ("0", "1")
        if self.kind in ("duration", "count"):
            table.reject_rows(self.column, values < 0, f"is negative, which is invalid for kind={self.kind!r}")
        if self.kind == "count":
            is_invalid = (values % 1 > 0) | (values > MAX_COUNT)
            table.reject_rows(self.column, is_invalid, f"is no whole number up to {MAX_COUNT:,}")
        return values, ()

    def parse_censored(self, table: Table, labels: FloatArray) -> BoolArray:
        """Return the mask of the `labels` that are censored."""
        if self.censored is None:
            return np.zeros(len(labels), bool)
        text = to_trimmed_text(table.columns[self.censored])
        is_censored = match_regex(text, TRUE_PATTERN)
        is_invalid = ~is_censored & ~match_regex(text, FALSE_PATTERN) & ~np.isnan(labels)
        table.reject_rows(self.censored, is_invalid, "must be true or false, 1 or 0, or yes or no")
        problem = "is missing in a censored row, which needs the duration that it has lasted"
        table.reject_rows(self.column, is_censored & np.isnan(labels), problem)
        return is_censored


def is_categorical(column: pa.ChunkedArray) -> bool:
    """Return whether `column` is boolean, or most of its cells have letters. A few words among numbers are errors."""
    if column.type != TEXT:
        return bool(pa.types.is_boolean(column.type))
    text = to_trimmed_text(column)
    numeric_count = match_regex(text, r"^[^\pL]*([eE][-+]?\d+)?$").sum()
    return bool(2 * numeric_count < len(text) - text.null_count)
