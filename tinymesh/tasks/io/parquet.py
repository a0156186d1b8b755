"""Parquet files, read with Arrow, which keeps case-sensitive names, time zones and pandas types."""

import base64
import importlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from tinymesh.fold.common.errors import InputError
from tinymesh.tasks.io.cells import TEXT, get_type_timezone, is_numeric, to_text
from tinymesh.tasks.io.column_names import find_column_index
from tinymesh.tasks.io.frames import normalize_column_type
from tinymesh.tasks.io.sql import connect, escape_glob, quote_identifier, quote_string

UNNAMED_INDEX = "__index_level_0__"
NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "NULL")
MAX_EXACT_FLOAT = 2**53
TIME_UNITS = ("s", "ms", "us", "ns")


def open_parquet(path: Path, int96_unit: str = "us") -> pq.ParquetFile:
    """Open `path`, decoding INT96 timestamps in `int96_unit`."""
    try:
        metadata = pq.read_metadata(path)
    except pa.ArrowInvalid:
        raise InputError(f"cannot read {path}: it is not a complete Parquet file") from None
    if b"pandas." in get_serialized_schema(metadata):
        # Importing this module registers the period and interval extension types with Arrow.
        with suppress(ImportError):
            importlib.import_module("pandas.core.arrays.arrow.extension_types")
    return pq.ParquetFile(path, coerce_int96_timestamp_unit=int96_unit)


def get_serialized_schema(metadata: pq.FileMetaData) -> bytes:
    """Return the Arrow schema that the writer stored in `metadata`, or empty bytes."""
    return base64.b64decode((metadata.metadata or {}).get(b"ARROW:schema", b""))


def parse_partitions(path: Path) -> dict[str, str | None]:
    """Return the keys and values of the Hive partition directories in `path`, such as `stop=007`."""
    pairs = (part.split("=", 1) for part in path.parent.parts if "=" in part)
    return {unquote(key): None if value in NULL_PARTITIONS else unquote(value) for key, value in pairs}


def get_header(file: pq.ParquetFile) -> list[str]:
    """Return the column names of `file`, with `index` for an unnamed pandas index."""
    return ["index" if name == UNNAMED_INDEX else name for name in file.schema_arrow.names]


def read_columns(path: Path, names: Sequence[str], is_partitioned: bool) -> list[pa.ChunkedArray]:
    """Return the columns `names` of `path`. If `is_partitioned`, partition keys are additional text columns."""
    with open_parquet(path) as file:
        header = get_header(file)
        partitions = parse_partitions(path) if is_partitioned else {}
        keys = [key for key in partitions if key not in header]
        columns = []
        for name in names:
            index = find_column_index(name, [*header, *keys], path)
            if index < len(header):
                column = read_column(path, file, file.schema_arrow.names[index])
            else:
                value = pa.scalar(partitions[keys[index - len(header)]], TEXT)
                column = pa.chunked_array([pa.repeat(value, file.metadata.num_rows)])
            columns.append(normalize_column_type(name, column))
    return columns


def read_column(path: Path, file: pq.ParquetFile, name: str) -> pa.ChunkedArray:
    """Return column `name` of `file`. INT96 timestamps are instants unless the writer's schema marks them naive."""
    column = file.read([name])[name]
    field = next((field for field in file.schema if field.path == name), None)
    if field is not None and field.converted_type == "INTERVAL":
        # Arrow has no decoder for this type.
        with connect() as connection:
            scan = f"read_parquet({quote_string(escape_glob(path))}, hive_partitioning = false)"
            intervals: pa.Table = connection.sql(f"SELECT {quote_identifier(name)} FROM {scan}").to_arrow_table()
        return intervals[0]
    if field is None or field.physical_type != "INT96":
        return column
    # Nanoseconds overflow silently outside the years 1677 to 2262, so they are used only if every value fits.
    with suppress(pa.ArrowInvalid), open_parquet(path, "ns") as nanosecond_file:
        column.cast(pa.timestamp("ns"))
        column = nanosecond_file.read([name])[name]
    schema = get_serialized_schema(file.metadata)
    timezone = get_type_timezone(pa.ipc.read_schema(pa.py_buffer(schema)).field(name).type) if schema else "UTC"
    return column.cast(pa.timestamp(column.type.unit, timezone))


def describe_type(data_type: pa.DataType) -> str:
    """Return the category of `data_type`. Files can be concatenated only if a column's categories are equal."""
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return "times with a zone" if get_type_timezone(data_type) else "times with no zone"
    return "durations" if pa.types.is_duration(data_type) else "numbers or text"


def concatenate_columns(name: str, files: Sequence[Path], columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Concatenate column `name` of several `files` in a type that represents every value exactly."""
    populated = [(file, column) for file, column in zip(files, columns, strict=True) if column.null_count < len(column)]
    first_file, first_column = (populated or [(files[0], columns[0])])[0]
    for file, column in populated:
        expected, actual = describe_type(first_column.type), describe_type(column.type)
        if actual != expected:
            raise InputError(f"column {name!r} holds {expected} in {first_file}, but {actual} in {file}")
    for data_type in list_common_types([column for _, column in populated] or [first_column]):
        with suppress(pa.ArrowInvalid):
            return concatenate_as_type(columns, data_type)
    return concatenate_as_type([to_text(column) for column in columns], TEXT)


def list_common_types(columns: Sequence[pa.ChunkedArray]) -> list[pa.DataType]:
    """Return the types other than text that can hold all of `columns`, in order of preference."""
    types = list(dict.fromkeys(column.type for column in columns))
    if len(types) == 1:
        return types
    if all(map(is_numeric, types)):
        floats = (column for column in columns if pa.types.is_floating(column.type))
        are_exact = all(pc.max(pc.abs(column)).as_py() <= MAX_EXACT_FLOAT for column in floats)
        return [pa.int64(), pa.float64()] if are_exact else [pa.float64()]
    if describe_type(types[0]) == "numbers or text":
        return []
    unit = max(
        (data_type.unit for data_type in types if not pa.types.is_date(data_type)), key=TIME_UNITS.index, default="ms"
    )
    return [pa.duration(unit) if pa.types.is_duration(types[0]) else pa.timestamp(unit, get_type_timezone(types[0]))]


def concatenate_as_type(columns: Sequence[pa.ChunkedArray], data_type: pa.DataType) -> pa.ChunkedArray:
    """Concatenate `columns` as `data_type`, raising `ArrowInvalid` if a cast loses information."""
    chunks = [
        pa.nulls(len(chunk), data_type) if chunk.null_count == len(chunk) else chunk.cast(data_type)
        for column in columns
        for chunk in column.chunks
    ]
    return pa.chunked_array(chunks, data_type)
