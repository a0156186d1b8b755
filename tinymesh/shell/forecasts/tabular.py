"""The base class of tabular results: printing, file output and conversion to data frames."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
lazy import polars

from tinymesh.fold.config.schema import TICKS_PER_SECOND, Schema
from tinymesh.shell.forecasts.formatting import format_table
from tinymesh.shell.forecasts.table_files import serialize_table
from tinymesh.shell.storage.atomic_write import write_atomically

type Columns = dict[str, NDArray[Any]]

MIN_TIMESTAMP_RESOLUTION = 1000
"""Timestamps have at least this many ticks per second, since Polars has no unit of seconds."""


class Tabular(ABC):
    """A result with a `table`, whose `time_columns` are in the ticks of `schema`."""

    __slots__ = ()
    time_columns: ClassVar[tuple[str, ...]] = ("cutoff",)
    schema: Schema

    @abstractmethod
    def table(self) -> Columns:
        """Return the columns by name, for `pandas.DataFrame`, `polars.DataFrame` or `pyarrow.table`."""

    def to_arrow(self) -> pa.Table:
        """Return an Arrow table, with times as timestamps in the data's time zone and null for missing values."""
        columns = convert_to_arrow(self.table())
        return pa.table(
            columns | {name: convert_to_timestamps(columns[name], self.schema) for name in self.time_columns}
        )

    def to_pandas(self) -> Any:
        """Return the table of `to_arrow` as a pandas data frame."""
        return self.to_arrow().to_pandas()

    def to_polars(self) -> Any:
        """Return the table of `to_arrow` as a Polars data frame."""
        return polars.from_arrow(self.to_arrow())

    def write(self, path: str | Path) -> None:
        """Write the columns of `table` to a file, atomically.

        Args:
            path: The output path. Its suffix selects the format: `.parquet`, `.csv` or `.tsv`.

        Raises:
            InputError: The suffix is none of these.
            WriteError: The file cannot be written.
        """
        path = Path(path)
        write_atomically(path, self.serialize_table(path.suffix))

    def serialize_table(self, suffix: str) -> bytes:
        """Return the content of the file that `write` creates for a path with `suffix`."""
        return serialize_table(pa.table(convert_to_arrow(self.table())), suffix)


def convert_to_arrow(columns: Columns) -> dict[str, pa.Array]:
    """Return `columns` as Arrow arrays, with null for NaN and None. Object arrays become strings."""
    return {
        name: pa.array(column, pa.string() if column.dtype == object else None, from_pandas=True)
        for name, column in columns.items()
    }


def convert_to_timestamps(ticks: pa.Array, schema: Schema) -> pa.Array:
    """Return `ticks` as timestamps. The steps of a series and the values of a counter remain integers."""
    if not schema.has_timestamps:
        return ticks
    resolution = max(schema.ticks_per_second, MIN_TIMESTAMP_RESOLUTION)
    unit = next(unit for unit, ticks_per_second in TICKS_PER_SECOND.items() if ticks_per_second == resolution)
    timezone = schema.parse_options.timezone.removeprefix("UTC") or "UTC"
    return pc.multiply(ticks, resolution // schema.ticks_per_second).cast(pa.timestamp(unit, timezone))


def format_preview(columns: Columns, row_description: str, max_row_count: int) -> str:
    """Return the row count and the last `max_row_count` rows of `columns`, without columns that are all None."""
    row_count = len(next(iter(columns.values())))
    suffix = f", the last {max_row_count}" if row_count > max_row_count else ""
    heading = f"{row_count:,} {row_description}{suffix}:"
    text_columns = [
        [name, *map(format_cell, column[-max_row_count:])]
        for name, column in columns.items()
        if any(value is not None for value in column[-max_row_count:])
    ]
    return f"{heading}\n{format_table(list(zip(*text_columns, strict=True)))}" if row_count else heading


def format_cell(value: object) -> str:
    """Return `value` as text, with six significant digits for a float."""
    return f"{value:.6g}" if isinstance(value, np.floating) else str(value)
