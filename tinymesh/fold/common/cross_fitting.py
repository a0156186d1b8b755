"""The cross-fitting splitter, with which an estimator keeps a training row's label out of that row's inputs.

An estimator is fitted once for each fold, on the rows that a hold-out scheme selects. A row reads the fit of its own
fold. Rows after the training period have the fold index `fold_count`, whose fit uses all training rows.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import BoolArray, Int64Array

DEFAULT_FOLD_COUNT = 8


@frozen(eq=False)
class TimeFolds:
    """Consecutive time intervals that partition the training period. `ends` holds the last time of each."""

    ends: Int64Array

    @classmethod
    def from_quantiles(cls, times: Int64Array, *, round_up: bool, fold_count: int = DEFAULT_FOLD_COUNT) -> Self:
        """Split `times` into at most `fold_count` folds of equal row count. Equal times share a fold.

        `round_up` selects the rounding of a boundary that falls between two rows.
        """
        numerators = np.arange(1, fold_count + 1) * len(times)
        row_counts = -(-numerators // fold_count) if round_up else numerators // fold_count
        return cls(np.unique(np.sort(times)[row_counts - 1]))

    @classmethod
    def from_blocks(cls, step_count: int, block_size: int, fold_count: int) -> Self:
        """Split `range(step_count)` into at most `fold_count` folds, each a multiple of `block_size` steps.

        >>> TimeFolds.from_blocks(10, 2, 3).ends.tolist()
        [3, 7, 9]
        """
        fold_size = block_size * -(-step_count // (block_size * fold_count))
        return cls(np.append(np.arange(fold_size, step_count, fold_size), step_count) - 1)

    def find_folds(self, times: Int64Array) -> Int64Array:
        """Return the fold index of each of `times`, which is `len(ends)` after the training period."""
        return np.searchsorted(self.ends, times)

    def create_purged_masks(self, start_times: Int64Array, end_times: Int64Array) -> list[BoolArray]:
        """Return the training mask of each fold index: the rows whose interval does not overlap that fold.

        >>> masks = TimeFolds(np.array([4, 9])).create_purged_masks(np.array([0, 3, 6]), np.array([1, 5, 7]))
        >>> np.array(masks).tolist()
        [[False, False, True], [True, False, False], [True, True, True]]
        """
        first_fold = self.find_folds(start_times)
        last_fold = self.find_folds(end_times)
        masks = [(cv_fold < first_fold) | (last_fold < cv_fold) for cv_fold in range(len(self.ends))]
        return [*masks, np.ones(len(start_times), bool)]

    def create_expanding_masks(self, times: Int64Array) -> list[BoolArray]:
        """Return the training mask of each fold index: the rows whose `times` are in an earlier fold.

        >>> np.array(TimeFolds(np.array([4, 9])).create_expanding_masks(np.array([0, 6]))).tolist()
        [[False, False], [True, False], [True, True]]
        """
        return [np.zeros(len(times), bool), *(times <= end for end in self.ends)]

    def find_expanding_ends(self, steps: Int64Array) -> Int64Array:
        """Return, for each of `steps`, the exclusive end of the folds before its own; 0 in the first fold."""
        fold_starts: Int64Array = np.append(0, self.ends + 1)
        return fold_starts[self.find_folds(steps)]


def assign_interleaved_folds(steps: Int64Array, step_count: int, block_size: int, fold_count: int) -> Int64Array:
    """Assign blocks of `block_size` steps to folds round-robin. `steps` from `step_count` on get `fold_count`.

    >>> assign_interleaved_folds(np.arange(7), 6, 2, 2).tolist()
    [0, 0, 1, 1, 0, 0, 2]
    """
    return np.where(steps < step_count, steps // block_size % fold_count, fold_count)


def group_rows_by_fold(cv_folds: Int64Array) -> Iterator[tuple[int, Int64Array]]:
    """Yield each distinct value of `cv_folds`, in ascending order, with the rows that have it."""
    for cv_fold in np.unique(cv_folds).tolist():
        yield cv_fold, np.flatnonzero(cv_folds == cv_fold)
