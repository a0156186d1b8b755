"""Loading of selected columns from any supported source."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa
from attrs import evolve

from tinymesh.fold.common.errors import InputError, require_type
from tinymesh.tasks.io import delimited, frames, parquet
from tinymesh.tasks.io.column_names import ColumnSelection, find_column_index
from tinymesh.tasks.io.files import compute_combined_checksum, expand_paths, get_source_paths, is_parquet
from tinymesh.tasks.io.sql import connect
from tinymesh.tasks.io.table import Table

MAX_ROWS = 50_000_000


def load_table(
    source: object,
    names: Sequence[str | None],
    *,
    optional: Sequence[str] = (),
    include_others: bool = False,
    encoding: str = "utf-8",
    pad_short_rows: bool = False,
    allow_empty: bool = False,
) -> Table:
    """Load the columns `names`, ignoring None, and those of `optional` that exist, from files or an in-memory table.

    `include_others` loads all other columns too. `encoding` and `pad_short_rows` apply to text files only.
    A table with no rows is an error unless `allow_empty`.
    """
    required = tuple(name for name in names if name is not None)
    for name in required:
        require_type(name, str, "a column name must be a string")
    require_type(encoding, str, "encoding must be a string such as 'utf-8' or 'cp1252'")
    selection = ColumnSelection(required, tuple(optional), include_others)
    paths = get_source_paths(source)
    source_label = describe_source(source)
    with translate_read_errors(source_label):
        table = load_files(paths, selection, encoding, pad_short_rows) if paths else load_frame(source, selection)
    if not len(table) and not allow_empty:
        raise InputError(f"{source_label} has no rows")
    return table


def read_header(source: object, names: Sequence[str], encoding: str = "utf-8") -> Sequence[str]:
    """Return the column names of `source`, or of its first file. `names` locates the header of a text file."""
    paths = get_source_paths(source)
    with translate_read_errors(describe_source(source)):
        if not paths:
            return [name for name, _ in frames.get_columns(source)]
        files = expand_paths(paths)
        if not is_parquet(files[0]):
            return delimited.detect_layout(files[0], names, encoding).header
        with parquet.open_parquet(files[0]) as file:
            return [*parquet.get_header(file), *(parquet.parse_partitions(files[0]) if files != paths else ())]


def read_all_columns(source: object, names: Sequence[str] = (), encoding: str = "utf-8") -> pa.Table:
    """Return every column of `source` in its order. `names` locates the header of a text file."""
    if not get_source_paths(source):
        columns = frames.get_data_columns(source)
        return pa.table({name: frames.to_arrow_column(name, cells) for name, cells in columns})
    header = read_header(source, names, encoding)
    return pa.table(
        dict(load_table(source, [name.strip() for name in header if name.strip()], encoding=encoding).columns)
    )


def describe_source(source: object) -> str:
    """Return a label of `source` for error messages."""
    return ", ".join(map(str, get_source_paths(source)[:3])) or f"this {type(source).__name__}"


@contextmanager
def translate_read_errors(source_label: str) -> Iterator[None]:
    """Convert DuckDB, Arrow and OS errors to an `InputError` that names `source_label`, keeping the cause."""
    try:
        yield
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except (duckdb.OutOfMemoryException, MemoryError) as error:
        raise InputError(f"{source_label} does not fit in memory: read fewer rows or columns") from error
    except (duckdb.Error, pa.ArrowException, UnicodeError) as error:
        message = f"cannot read {source_label}: it is damaged, or its cells are not text, numbers or times"
        raise InputError(message) from error
    except OSError as error:
        message = f"cannot read {error.filename or source_label}: {error.strerror or 'it is damaged'}"
        raise InputError(message) from error


def validate_row_count(source_label: object, row_count: int) -> None:
    """Raise `InputError` if `row_count` exceeds `MAX_ROWS`."""
    if row_count > MAX_ROWS:
        raise InputError(f"{source_label} has {row_count:,} rows, and the limit is {MAX_ROWS:,}")


def load_frame(source: object, selection: ColumnSelection) -> Table:
    """Load `selection` from an in-memory table."""
    source_label = describe_source(source)
    native_columns = frames.get_columns(source)
    header = [name for name, _ in native_columns]
    columns = {}
    for name in selection.resolve_names(header, source_label):
        _, cells = native_columns[find_column_index(name, header, source_label)]
        columns[name] = frames.normalize_column_type(name, frames.to_arrow_column(name, cells))
    lengths = sorted(set(map(len, columns.values())))
    if len(lengths) > 1:
        raise InputError(f"the columns of a table must all have the same length, got {lengths[0]} and {lengths[-1]}")
    row_count = max(lengths, default=0)
    validate_row_count(source_label, row_count)
    # A relation's time zone is a setting of its connection, which defaults to the machine's.
    has_named_timezones = not isinstance(source, duckdb.DuckDBPyRelation)
    return Table(columns, [(source_label, row_count)], has_named_timezones=has_named_timezones)


def load_files(paths: Sequence[Path], selection: ColumnSelection, encoding: str, pad_short_rows: bool) -> Table:
    """Load `selection` from the files of `paths`, and start computing their checksum in a background thread."""
    files = expand_paths(paths)
    formats = set(map(is_parquet, files))
    if len(formats) > 1:
        raise InputError(
            f"{describe_source(paths)} holds both Parquet and text: select one format with a pattern such as *.parquet"
        )
    if formats.pop():
        table = load_parquet_files(files, selection, is_partitioned=files != paths)
    else:
        table = load_text_files(files, selection, encoding, pad_short_rows)
    # Loading uses every core, whereas the parsing that follows leaves one idle.
    executor = ThreadPoolExecutor(1)
    checksum = executor.submit(compute_combined_checksum, files)
    executor.shutdown(wait=False)
    return evolve(table, files=files, checksum=checksum)


def load_parquet_files(files: Sequence[Path], selection: ColumnSelection, is_partitioned: bool) -> Table:
    """Load `selection` from Parquet `files`. If `is_partitioned`, Hive partition keys can be selected by name."""
    parts = []
    for path in files:
        with parquet.open_parquet(path) as file:
            parts.append((path, file.metadata.num_rows))
    validate_row_count(files[0] if len(files) == 1 else "the table", sum(row_count for _, row_count in parts))
    with parquet.open_parquet(files[0]) as file:
        header = parquet.get_header(file)
    if is_partitioned and not selection.include_others:
        header += parquet.parse_partitions(files[0])
    names = selection.resolve_names(header, files[0])
    columns_by_file = [parquet.read_columns(path, names, is_partitioned) for path in files]
    columns = {
        name: parquet.concatenate_columns(name, files, file_columns)
        for name, file_columns in zip(names, zip(*columns_by_file, strict=True), strict=True)
    }
    return Table(columns, parts)


def load_text_files(files: Sequence[Path], selection: ColumnSelection, encoding: str, pad_short_rows: bool) -> Table:
    """Load `selection` from text `files`, each of which can have a different layout."""
    first_layout = delimited.detect_layout(files[0], selection.required + selection.optional, encoding)
    names = selection.resolve_names(first_layout.header, files[0])
    tables = []
    row_count = 0
    with connect() as connection:
        connection.execute("SET enable_external_file_cache = false")
        for path in files:
            layout = first_layout if path == files[0] else delimited.detect_layout(path, names, encoding)
            tables.append(delimited.read_cells(connection, layout, names, pad_short_rows))
            row_count += len(tables[-1])
            validate_row_count(path if len(files) == 1 else "the table", row_count)
    columns = dict(zip(names, pa.concat_tables(tables).columns, strict=True))
    return Table(columns, list(zip(files, map(len, tables), strict=True)), first_layout.delimiter)
