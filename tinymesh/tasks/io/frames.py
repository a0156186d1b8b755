"""Conversion of in-memory tables to Arrow columns."""

from collections.abc import Mapping, Sized
from contextlib import suppress
from datetime import datetime
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import narwhals as nw
lazy import pyarrow.dataset as ds

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.records import normalize_id
from tinymesh.tasks.io.cells import TEXT
from tinymesh.tasks.io.id_matching import parse_id
from tinymesh.tasks.io.sql import evaluate_sql

type NativeColumns = list[tuple[str, Any]]
"""Column names with their cells in the source's type, so that only the requested columns are converted."""

SOURCE_TYPES = "a file, a directory, a data frame, an Arrow table, a DuckDB relation or a dict of columns"
TEXT_TYPES = (pa.string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view(), pa.null())


@runtime_checkable
class ArrowStream(Protocol):
    """An object that implements the Arrow PyCapsule stream interface."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


def is_table(source: object) -> bool:
    """Return whether `source` is an in-memory table with named columns."""
    if isinstance(source, np.ndarray):
        return source.dtype.names is not None
    return (
        isinstance(source, Mapping | ArrowStream)
        or is_pandas_like(source)
        or isinstance(nw.from_native(source, pass_through=True), nw.DataFrame | nw.LazyFrame)
        or isinstance(source, ds.Dataset)
    )


def is_pandas_like(source: object) -> bool:
    """Return whether `source` is a data frame or a series with the API of pandas."""
    if isinstance(source, Mapping):
        return False
    return nw.dependencies.is_pandas_like_dataframe(source) or nw.dependencies.is_pandas_like_series(source)


def get_columns(source: object) -> NativeColumns:
    """Return the data columns of `source`, followed by the levels of a pandas index that have other names."""
    columns = get_data_columns(source)
    names = {name for name, _ in columns}
    return columns + [(name, cells) for name, cells in get_index_columns(source) if name not in names]


def get_data_columns(source: Any) -> NativeColumns:
    """Return the columns of `source` without its index."""
    if not is_table(source):
        raise InputError(f"a table must be {SOURCE_TYPES}, got {type(source).__name__}")
    if isinstance(source, np.ndarray):
        return [(name, source[name]) for name in source.dtype.names or ()]
    # Narwhals rejects duplicate column names, which pandas and Arrow allow and which matter only if requested.
    if isinstance(source, pa.Table):
        return list(zip(source.column_names, source.columns, strict=True))
    if isinstance(source, Mapping) or is_pandas_like(source):
        frame = source if isinstance(source, Mapping) or source.ndim == 2 else source.to_frame()
        return [(format_column_label(label), cells) for label, cells in frame.items()]
    try:
        return collect_columns(source)
    except Exception as error:  # A lazy table runs the user's query here, which can raise any exception.
        raise InputError(f"this {type(source).__name__} could not be computed: check that it runs by itself") from error


def collect_columns(source: Any) -> NativeColumns:
    """Materialize a Narwhals-compatible frame, an Arrow stream or an Arrow dataset."""
    frame = nw.from_native(source, pass_through=True)
    if isinstance(frame, nw.DataFrame | nw.LazyFrame):
        return [(column.name, column.to_native()) for column in frame.lazy().collect().iter_columns()]
    return get_data_columns(pa.table(source) if isinstance(source, ArrowStream) else source.to_table())


def format_column_label(label: object) -> str:
    """Return a column label as text. Numbers and tuples are spelled as ids, since a series' labels are node ids."""
    return label if isinstance(label, str) else parse_id(label) or str(label)


def get_index_columns(source: Any) -> NativeColumns:
    """Return the levels of a pandas index, or none for other sources. An unnamed level is called `index`."""
    if not is_pandas_like(source):
        return []
    index = source.index
    return [(str(name or "index"), index.get_level_values(level)) for level, name in enumerate(index.names)]


def to_arrow_column(name: str, cells: Any) -> pa.ChunkedArray:
    """Convert the `cells` of column `name` to Arrow. Cells of mixed types become text."""
    if isinstance(cells, dict):
        cells = list(cells.values())
    if isinstance(cells, str | bytes | set) or not isinstance(cells, Sized) or getattr(cells, "ndim", 1) != 1:
        raise InputError(f"column {name!r} must be a list or an array with one cell for each row")
    with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        return convert_homogeneous_cells(cells)
    return pa.chunked_array([[None if cell is np.ma.masked else normalize_id(cell) for cell in cells]], TEXT)  # type: ignore[attr-defined]


def convert_homogeneous_cells(cells: Any) -> pa.ChunkedArray:
    """Convert `cells` to one Arrow type, raising `TypeError` or an Arrow error if that would change a value."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "mM" and not cells.dtype.name.endswith("s]"):
        cells = cells.astype(f"{cells.dtype.kind}8[s]")
    column = pa.chunked_array(cells if isinstance(cells, ArrowStream) else [pa.array(cells, from_pandas=True)])
    has_objects = isinstance(cells, list | tuple) or str(getattr(cells, "dtype", "")) == "object"
    if not (has_objects and (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type))):
        return column
    # Arrow gives all datetime objects the type and zone of the first cell, and truncates them to microseconds.
    datetimes = [cell for cell in cells if isinstance(cell, datetime) and cell == cell]
    if not datetimes:
        return column
    if pa.types.is_date(column.type) or len({str(cell.tzinfo) for cell in datetimes}) > 1:
        raise TypeError("the cells mix dates and datetimes, or time zones")
    unit = "ns" if any(getattr(cell, "nanosecond", 0) for cell in datetimes) else column.type.unit
    return pa.chunked_array([pa.array(cells, pa.timestamp(unit, column.type.tz), from_pandas=True)])


def normalize_column_type(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert `column` to `TEXT` or to a boolean, numeric or temporal type, with null for NaN."""
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        # Arrow's `take` does not support the string views that Polars exports.
        value_type = TEXT if pa.types.is_string_view(data_type.value_type) else data_type.value_type
        chunks = [chunk.dictionary.cast(value_type).take(chunk.indices) for chunk in column.chunks]
        return normalize_column_type(name, pa.chunked_array(chunks, value_type))
    if isinstance(data_type, pa.BaseExtensionType):
        return normalize_column_type(name, convert_extension_column(name, column))
    if pa.types.is_nested(data_type):
        raise InputError(f"column {name!r} holds lists or records ({data_type}): each cell must be a scalar")
    if pa.types.is_interval(data_type):
        return evaluate_sql("epoch_us(cell)", column)[0].cast(pa.duration("us"))
    if pa.types.is_floating(data_type):
        column = column.cast(pa.float64()) if pa.types.is_float16(data_type) else column
        is_nan = pc.is_nan(column)
        return pc.if_else(is_nan, None, column) if pc.any(is_nan).as_py() else column
    return column.cast(TEXT) if data_type in TEXT_TYPES or pa.types.is_fixed_size_binary(data_type) else column


def convert_extension_column(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert pandas periods to their start times, and other extension types, such as intervals and UUIDs, to text."""
    if column.type.extension_name == "pandas.period":
        return pa.chunked_array(column.to_pandas().dt.start_time)
    cells = column.to_pandas() if column.type.extension_name == "pandas.interval" else column.to_pylist()
    return to_arrow_column(name, list(map(normalize_id, cells)))
