"""Scaling of numeric columns by their training statistics."""

from typing import Self

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import FloatArray, fill_nan


@frozen(eq=False)
class RobustScaler:
    """Each column's median `center`, and `scale`, the mean absolute deviation from it.

    `has_missing` says whether any training value was NaN.
    """

    center: FloatArray
    scale: FloatArray
    has_missing: bool = False

    @classmethod
    def fit_columns(cls, columns: FloatArray) -> Self:
        """Fit to `columns`, which are `[rows, width]` with NaN for a missing value."""
        center = np.zeros(columns.shape[1])
        scale = np.ones(columns.shape[1])
        for index, column in enumerate(columns.T):
            if len(values := column[~np.isnan(column)]):
                center[index] = np.median(values)
                scale[index] = np.abs(values - center[index]).mean() or 1.0
        return cls(center, scale, bool(np.isnan(columns).any()))

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.center)

    def __call__(self, columns: FloatArray) -> FloatArray:
        """Return standardized `columns`, with outliers compressed by arcsinh and with zero for NaN."""
        return fill_nan(2 * np.arcsinh((columns - self.center) / (2 * self.scale)), 0)
