"""The output of a baseline."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from attrs import field, frozen

from tinymesh.fold.common.array_ops import FloatArray, IntArray
from tinymesh.fold.common.json_types import Json


@frozen(eq=False)
class BaselineForecast:
    """A forecast that needs no training: `table[index]` for each query, and none where `index` is `NULL_INDEX`.

    For classes, each row of `table` holds the class probabilities.
    """

    table: FloatArray
    index: IntArray
    metadata: Mapping[str, Json] = field(factory=dict)

    @classmethod
    def from_array(cls, predictions: FloatArray, **metadata: Json) -> Self:
        """Wrap `predictions`, which has one row for each query and NaN where there is no forecast."""
        return cls(predictions, np.arange(len(predictions), dtype=np.int32), metadata)
