"""A loaded table, which reports invalid cells by file, row and column."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pyarrow as pa
from attrs import frozen

from tinymesh.fold.common.array_ops import BoolArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.records import to_tuple
from tinymesh.tasks.io.cells import get_type_timezone, to_text


@frozen(eq=False)
class Table:
    """Arrow columns in the source's row order, keyed by the names that the caller requested.

    `parts` has the label and row count of each file, or of the in-memory source. `delimiter` is None unless the
    source is text. `has_named_timezones` is False if the zones of the timestamp types are not the user's choice.
    """

    columns: Mapping[str, pa.ChunkedArray]
    parts: Sequence[tuple[object, int]]
    delimiter: str | None = None
    has_named_timezones: bool = True
    files: Sequence[Path] = ()
    checksum: Future[str] | None = None

    def __len__(self) -> int:
        return sum(row_count for _, row_count in self.parts)

    @property
    def sha256(self) -> str | None:
        """The combined checksum of `files`, or None for an in-memory source."""
        return None if self.checksum is None else self.checksum.result()

    def get_timezone(self, names: Sequence[str]) -> str | None:
        """Return the time zone of the first zoned timestamp column in `names`, if any."""
        if not self.has_named_timezones:
            return None
        return next(filter(None, (get_type_timezone(self.columns[name].type) for name in names)), None)

    def reject_rows(self, names: str | Sequence[str], mask: BoolArray, problem: str) -> None:
        """Raise `InputError` for the first row in `mask`, with its cells in the columns `names` and `problem`."""
        if not mask.any():
            return
        row = int(mask.argmax())
        names = to_tuple(names)
        value = " ".join(to_text(self.columns[name].slice(row, 1))[0].as_py() or "" for name in names).strip()
        message = f"{value[:80]!r} {problem}" if value else f"the cell is empty, so it {problem}"
        raise InputError(f"{self._describe_row(row)}, column {' and '.join(map(repr, names))}: {message}")

    def _describe_row(self, row: int) -> str:
        """Return the 1-based number of `row` in its part, with the file name if there are several parts."""
        part_ends = np.cumsum([row_count for _, row_count in self.parts])
        part_index = int(part_ends.searchsorted(row, "right"))
        label, row_count = self.parts[part_index]
        description = f"data row {row - part_ends[part_index] + row_count + 1}"
        return f"{label}, {description}" if len(self.parts) > 1 else description
