"""Parsing of one series step, as passed to `SeriesStream.observe`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.records import normalize_id
from tinymesh.tasks.io.id_matching import create_id_matcher


class RowParser:
    """Parses rows whose columns are `node_names`, in the column order of the training series."""

    def __init__(self, node_names: Sequence[str]) -> None:
        self._node_names = node_names
        self._match_id = create_id_matcher(node_names)
        self._column_indices: dict[str | None, int] = {name: index for index, name in enumerate(node_names)}

    def get_column_index(self, node: object) -> int:
        """Return the column index of `node`."""
        if (index := self._column_indices.get(self._match_id(node))) is None:
            raise InputError(f"{node!r} is not a node of the model's series, whose first is {self._node_names[0]!r}")
        return index

    def parse_row(self, values: Any) -> FloatArray:
        """Return the `[nodes]` counts in `values`, a sequence or a mapping by node. NaN marks a missing one."""
        if hasattr(values, "items"):
            values = self._order_by_column(values)
        elif isinstance(values, np.ma.MaskedArray):
            values = values.tolist()
        cells = np.array(values, object, ndmin=1)
        if cells.shape != (len(self._node_names),):
            raise InputError(
                f"values must be one row of {len(self._node_names):,} values or a mapping by node, "
                f"got shape {cells.shape}"
            )
        return np.array([parse_count(cell, node) for cell, node in zip(cells, self._node_names, strict=True)])

    def _order_by_column(self, values_by_node: Any) -> list[object]:
        values_by_column: dict[int, object] = {}
        for node, value in values_by_node.items():
            if (index := self.get_column_index(node)) in values_by_column:
                raise InputError(f"values has two entries for node {self._node_names[index]!r}: pass one per node")
            values_by_column[index] = value
        return [values_by_column.get(index) for index in range(len(self._node_names))]


def parse_count(cell: Any, node: str) -> float:
    """Return `cell` as a non-negative float, or NaN if it is missing. `node` is for the error message."""
    try:
        count = np.nan if cell is np.ma.masked or normalize_id(cell) is None else float(cell)
    except TypeError, ValueError, OverflowError:
        count = None
    if count is None or count < 0 or count == np.inf:
        raise InputError(f"node {node} has {cell!r}: expected a finite count >= 0, or NaN for a missing value")
    return count
