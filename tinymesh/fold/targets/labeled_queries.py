"""Queries with their labels."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from attrs import evolve, field, frozen

from tinymesh.fold.common.array_ops import BoolArray, FloatArray, Int64Array, create_constant_column
from tinymesh.fold.evaluation.metrics import Slicing
from tinymesh.fold.index.columns import ColumnarRecord, Queries, concatenate_rows


@frozen(eq=False)
class Censoring(ColumnarRecord):
    """The `duration` of each outcome, NaN if it is censored, and the `limit` at which it is or would be censored.

    Both count from the same origin, in seconds or in the unit of a user's labels.
    """

    duration: FloatArray
    limit: FloatArray


@frozen(eq=False)
class LabeledQueries:
    """`queries` with their `labels`, the tick at which each label became known, and `slicings` for error reports.

    `row` is each query's index in the user's table, or None if that is its index here. Class labels are indexes
    into `classes`. A censored label is NaN. `censoring` is None unless labels can be censored.
    """

    queries: Queries
    labels: FloatArray
    label_time: Int64Array
    slicings: Mapping[str, Slicing] = field(factory=frozendict)
    row: Int64Array | None = None
    classes: tuple[str, ...] = ()
    censoring: Censoring | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Int64Array) -> Self:
        return evolve(
            self,
            queries=self.queries[rows],
            labels=self.labels[rows],
            label_time=self.label_time[rows],
            slicings={name: evolve(slicing, codes=slicing.codes[rows]) for name, slicing in self.slicings.items()},
            censoring=self.censoring and self.censoring[rows],
            row=rows if self.row is None else self.row[rows],
        )

    def append_rows(self, other: Self) -> Self:
        """Return these rows followed by those of `other`, which must have the same slicings and classes."""
        return evolve(
            self,
            queries=concatenate_rows(self.queries, other.queries),
            labels=np.append(self.labels, other.labels),
            label_time=np.append(self.label_time, other.label_time),
            slicings={
                name: evolve(slicing, codes=np.append(slicing.codes, other.slicings[name].codes))
                for name, slicing in self.slicings.items()
            },
            row=None,
            censoring=self.censoring and Censoring.concatenate_rows([self.censoring, other.get_censoring()]),
        )

    def get_censoring(self) -> Censoring:
        """Return `censoring`, or if that is None the labels as durations that are never censored."""
        return self.censoring or Censoring(self.labels, create_constant_column(len(self), np.float64(np.inf)))

    def censor_rows(self, is_censored: BoolArray) -> Self:
        """Return these rows with the labels in `is_censored` as lower bounds."""
        if not is_censored.any():
            return self
        labels = np.where(is_censored, np.nan, self.labels)
        return evolve(self, labels=labels, censoring=Censoring(labels, np.where(is_censored, self.labels, np.inf)))
