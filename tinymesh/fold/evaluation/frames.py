"""Adapters that give the leakage audit one interface to data frames, dicts of arrays and lists of records."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import attrs
import numpy as np
from attrs import frozen
from numpy.typing import NDArray
lazy import narwhals as nw

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.fold.common.errors import InputError

type DataFrame = nw.DataFrame[Any]
"""An alias is evaluated lazily, so attrs can read a field's annotation without importing Narwhals."""


class Table(Protocol):
    """An immutable table that can be converted back to the type that the user passed."""

    @property
    def native(self) -> Any:
        """The table in the user's type."""

    @property
    def column_names(self) -> list[str]:
        """The names of the columns."""

    def read_column(self, name: str) -> NDArray[Any]:
        """Return the column `name`. Timezone-aware timestamps are converted to naive UTC."""

    def take_rows(self, rows: Int64Array) -> Self:
        """Return a copy of `rows`."""

    def add_offsets(self, name: str, offsets: NDArray[Any]) -> Self:
        """Return a copy with `offsets` added to the column `name`."""


def wrap_table(native: Any) -> Table:
    """Return the adapter of `native`, or raise `InputError` if its type is not supported."""
    if isinstance(native, Sequence) and len(native) and attrs.has(type(native[0])):
        return RecordTable(native)
    if isinstance(native, Mapping):
        return DictTable(native)
    if isinstance(frame := nw.from_native(native, eager_only=True, pass_through=True), nw.DataFrame):
        return FrameTable(frame)
    raise InputError(
        "events and queries must each be a pandas or Polars data frame, a dict of arrays, "
        f"or a non-empty list of records, got {type(native).__name__}"
    )


def require_column(table: Table, name: str) -> NDArray[Any]:
    """Return the column `name` of `table`, or raise `InputError` if there is none."""
    if name not in table.column_names:
        raise InputError(f"there is no column {name!r}; the columns are {', '.join(map(repr, table.column_names))}")
    return table.read_column(name)


@frozen(eq=False)
class RecordTable:
    """A `Table` over a non-empty sequence of attrs records."""

    native: Sequence[Any]

    @property
    def column_names(self) -> list[str]:
        """The field names of the records."""
        return list(attrs.fields_dict(type(self.native[0])))

    def read_column(self, name: str) -> NDArray[Any]:
        """Return the field `name` of each record, as an object array unless all values are scalars."""
        values = [getattr(record, name) for record in self.native]
        return np.array(values) if all(map(np.isscalar, values)) else np.fromiter(values, object)

    def take_rows(self, rows: Int64Array) -> Self:
        """Return the records at `rows`."""
        return type(self)([self.native[row] for row in rows.tolist()])

    def add_offsets(self, name: str, offsets: NDArray[Any]) -> Self:
        """Return copies of the records with `offsets` added to the field `name`."""
        records = [
            attrs.evolve(record, **{name: add_offset(getattr(record, name), offset)})
            for record, offset in zip(self.native, offsets.tolist(), strict=True)
        ]
        return type(self)(records)


@frozen(eq=False)
class DictTable:
    """A `Table` over a mapping from column names to arrays."""

    native: Mapping[str, Any]

    @property
    def column_names(self) -> list[str]:
        """The keys of the mapping."""
        return list(self.native)

    def read_column(self, name: str) -> NDArray[Any]:
        """Return the column `name`. Timezone-aware timestamps are converted to naive UTC."""
        column = nw.from_native(self.native[name], series_only=True, pass_through=True)
        return column.to_numpy() if isinstance(column, nw.Series) else np.asarray(column)

    def take_rows(self, rows: Int64Array) -> Self:
        """Return a dict of copies of `rows`."""
        return type(self)({name: np.asarray(column)[rows] for name, column in self.native.items()})

    def add_offsets(self, name: str, offsets: NDArray[Any]) -> Self:
        """Return a dict with `offsets` added to the column `name`, whose dtype is preserved."""
        dtype = self.read_column(name).dtype
        offsets = cast_offsets(offsets, dtype).astype(dtype.str.replace("M", "m"))
        return type(self)({**self.native, name: np.asarray(self.native[name]) + offsets})


@frozen(eq=False)
class FrameTable:
    """A `Table` over an eager data frame."""

    frame: DataFrame

    @property
    def native(self) -> Any:
        """The data frame in its own library's type."""
        return self.frame.to_native()

    @property
    def column_names(self) -> list[str]:
        """The names of the columns."""
        return self.frame.columns

    def read_column(self, name: str) -> NDArray[Any]:
        """Return the column `name`. Timezone-aware timestamps are converted to naive UTC."""
        return self.frame.get_column(name).to_numpy()

    def take_rows(self, rows: Int64Array) -> Self:
        """Return a copy of `rows`. An unnamed pandas index is reset."""
        frame = self.frame[rows]
        index = nw.maybe_get_index(frame)
        return type(self)(nw.maybe_reset_index(frame) if index is not None and index.name is None else frame)

    def add_offsets(self, name: str, offsets: NDArray[Any]) -> Self:
        """Return a copy with `offsets` added to the column `name`."""
        column = self.frame.get_column(name)
        offsets = cast_offsets(offsets, column.to_numpy().dtype)
        shifted = column + nw.new_series(name, offsets, backend=self.frame.implementation)
        # A join rejects keys of different dtypes, so timestamps keep theirs.
        return type(self)(
            self.frame.with_columns(shifted.cast(column.dtype) if column.dtype.is_temporal() else shifted)
        )


def cast_offsets(offsets: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Cast `offsets` to a type that can be added to a column of `dtype`. Integers use at least 32 bits."""
    if dtype.kind == "M":
        return offsets.astype("m8[us]")
    return offsets.astype(dtype if dtype.kind == "f" or dtype.itemsize > 2 else np.int32)


def add_offset(value: Any, offset: float) -> object:
    """Add `offset` to `value`, or to each element of a tuple. None is returned unchanged."""
    if isinstance(value, tuple):
        return tuple(element + offset for element in value)
    return None if value is None else value + offset
