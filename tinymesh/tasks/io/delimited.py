"""Delimited text files: detection of the header and the delimiter, and loading with DuckDB."""

import codecs
import csv
import gzip
import io
import itertools
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

import pyarrow as pa
from attrs import frozen

from tinymesh.fold.common.errors import InputError
from tinymesh.tasks.io.cells import match_regex
from tinymesh.tasks.io.column_names import find_column_index, normalize_column_name
from tinymesh.tasks.io.sql import Connection, escape_glob, quote_string

DELIMITERS = ",;\t|"
SPACE = " "
"""The delimiter of a file whose cells are separated by runs of spaces."""

MAX_HEADER_LINE_NUMBER = 100
MAX_SCORED_CHARACTERS = 100_000
MAX_LINE_BYTES = 2_000_000
MAX_DECOMPRESSED_BYTES = 4 * 2**30
MAX_BLANK_LINES = 100_000
BLOCK_SIZE = 2**16
COMMENT_LINE = re.compile(r"\s*$|[#%]\s")
POSITIONAL_NAME = re.compile(r"column\d+")
LIST_COLUMN_NAME = re.compile(r"feat|list|vector|embedding|values", re.IGNORECASE)
NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
ENCODING_HINT = "set encoding (--encoding) to the file's, such as 'cp1252' or 'utf-16', or save the file as UTF-8"
REJECT_MESSAGES = frozendict(
    {
        "MISSING COLUMNS": "has fewer cells than the {reference}",
        "TOO MANY COLUMNS": "has more cells than the {reference}: quote each cell that contains the delimiter",
        "UNQUOTED VALUE": "has a quote that does not close at the end of a cell",
        "INVALID ENCODING": f"is not UTF-8: {ENCODING_HINT}",
        "LINE SIZE OVER MAXIMUM": f"is longer than the limit of {MAX_LINE_BYTES:,} bytes",
    }
)


@frozen
class Layout:
    """The format of a text file. The data starts after `skip_count` lines, and each row has `cell_count` cells."""

    path: Path
    encoding: str
    delimiter: str
    header: Sequence[str]
    skip_count: int
    cell_count: int
    has_quoted_title: bool
    ends_with_list: bool = False


def is_gzip(path: Path) -> bool:
    """Return whether `path` has the suffix `.gz`."""
    return path.suffix.lower() == ".gz"


@contextmanager
def open_decompressed(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    """Open `path` for binary reading, decompressing a gzip file."""
    try:
        with gzip.open(path) if is_gzip(path) else path.open("rb") as file:
            yield file
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise InputError(f"cannot read {path}: it is not a complete gzip file") from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open `path` as text in `encoding`, with universal newlines."""
    try:
        with open_decompressed(path) as file, io.TextIOWrapper(file, encoding) as text:
            yield text
    except LookupError:
        raise InputError(f"encoding must be a text encoding such as 'utf-8' or 'cp1252', got {encoding!r}") from None
    except UnicodeError:
        raise InputError(f"{path} is not text in the encoding {encoding!r}: {ENCODING_HINT}") from None


def read_first_lines(path: Path, encoding: str) -> list[str]:
    """Return the lines that can contain the header, and one more, without a byte order mark."""
    with open_text(path, encoding) as text:
        lines = list(itertools.islice(iter(partial(text.readline, MAX_LINE_BYTES), ""), MAX_HEADER_LINE_NUMBER + 1))
    lines = [line.lstrip("\ufeff") for line in lines]
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} is empty")
    if "\0" in lines[0]:
        raise InputError(f"{path} is neither Parquet nor text in the encoding {encoding!r}: {ENCODING_HINT}")
    for line_number, line in enumerate(lines, 1):
        if len(line) >= MAX_LINE_BYTES - 1:
            raise InputError(f"{path}, line {line_number} {REJECT_MESSAGES['LINE SIZE OVER MAXIMUM']}")
    return lines


def split_line(line: str, delimiter: str) -> list[str]:
    """Split `line` into cells. A line with a cell over the `csv` module's size limit has none."""
    try:
        return next(
            csv.reader([line.strip() if delimiter == SPACE else line], delimiter=delimiter, skipinitialspace=True)
        )
    except csv.Error:
        return []


def split_header(line: str, delimiter: str, keys: Set[str]) -> list[str]:
    """Split `line` into column names, removing a leading comment mark unless that gives up one of `keys`."""
    names = split_line(line, delimiter)
    if delimiter == SPACE and names[:1] == ["#"]:
        return names[1:]
    if names and normalize_column_name(names[0]) not in keys and normalize_column_name(names[0].lstrip("#")) in keys:
        names[0] = names[0].lstrip("#").strip()
    return names


def split_first_row(lines: Sequence[str], delimiter: str) -> list[str]:
    """Return the cells of the first line in `lines` that has a non-blank cell."""
    return next((split_line(line, delimiter) for line in lines if line.strip(f" \xa0\n{DELIMITERS}")), [])


def count_matches(names: Sequence[str], keys: Set[str]) -> int:
    """Return how many of the normalized column names `keys` occur in `names`."""
    return len(keys & set(map(normalize_column_name, names)))


def score_header(lines: Sequence[str], keys: Set[str], index: int, delimiter: str) -> tuple[int, ...]:
    """Return a sort key for `lines[index]` as the header. The number of matches with `keys` ranks first."""
    names = split_header(lines[index][:MAX_SCORED_CHARACTERS], delimiter, keys)
    match_count = count_matches(names, keys)
    if delimiter != SPACE:
        return match_count, True, len(names) > 1, -index
    if not match_count or set(DELIMITERS) & set(lines[index].strip()):
        return (-1,)
    # A title is also words between spaces, but no data row of the same width follows it.
    row = split_first_row(lines[index + 1 :], SPACE)
    return match_count, False, len(row) == len(names) and not count_matches(row, keys), -index


def has_list_column(header: Sequence[str], first_row: Sequence[str], keys: Set[str]) -> bool:
    """Return whether the last column of `header` is named as a list, holds several numbers and is not in `keys`."""
    return (
        0 < len(header) < len(first_row)
        and bool(LIST_COLUMN_NAME.search(header[-1]))
        and normalize_column_name(header[-1]) not in keys
        and all(map(NUMBER.fullmatch, first_row[len(header) - 1 :]))
    )


def count_comment_lines(lines: Sequence[str]) -> int:
    """Return the number of leading `lines` that are blank or are comments."""
    return len(list(itertools.takewhile(COMMENT_LINE.match, lines)))


def detect_layout(path: Path, names: Sequence[str], encoding: str) -> Layout:
    """Return the layout of `path`. The header is the first line with the most of `names`, which skips titles."""
    lines = read_first_lines(path, encoding)
    keys = set(map(normalize_column_name, names))
    candidates = itertools.product(range(min(len(lines), MAX_HEADER_LINE_NUMBER)), DELIMITERS + SPACE)
    index, delimiter = max(candidates, key=lambda candidate: score_header(lines, keys, *candidate))
    header = split_header(lines[index], delimiter, keys)
    if keys and all(map(POSITIONAL_NAME.fullmatch, keys)) and not count_matches(header, keys):
        return detect_headerless_layout(path, lines, encoding)
    skip_count = index + 1
    if COMMENT_LINE.match(lines[index]):
        skip_count += count_comment_lines(lines[skip_count:])
    first_row = split_first_row(lines[skip_count:], delimiter)
    ends_with_list = has_list_column(header, first_row, keys)
    # Surplus cells cannot shift a column if they belong to a final list, or are empty in every row.
    allows_surplus = ends_with_list or not "".join(first_row[len(header) :]).strip()
    cell_count = max(len(header), len(first_row)) if allows_surplus else len(header)
    has_quoted_title = '"' in "".join(lines[:index] + lines[index + 1 : skip_count])
    return Layout(path, encoding, delimiter, header, skip_count, cell_count, has_quoted_title, ends_with_list)


def detect_headerless_layout(path: Path, lines: Sequence[str], encoding: str) -> Layout:
    """Return the layout of a file that has only comments before its rows, with the columns `column0`, `column1`..."""
    skip_count = count_comment_lines(lines)
    first_line = "".join(lines[skip_count : skip_count + 1])
    # A comma comes last, because it is also a decimal mark.
    delimiter = next((delimiter for delimiter in "\t;|," if len(split_line(first_line, delimiter)) > 1), SPACE)
    header = [f"column{index}" for index in range(len(split_line(first_line, delimiter)))]
    return Layout(path, encoding, delimiter, header, skip_count, len(header), '"' in "".join(lines[:skip_count]))


def has_uniform_line_endings(path: Path) -> bool:
    """Return whether all lines of `path` end with LF, or all with CRLF. Enforce `MAX_DECOMPRESSED_BYTES`."""
    endings: set[str] = set()
    is_compressed = is_gzip(path)
    with open_decompressed(path) as file:
        while block := file.read(BLOCK_SIZE):
            if block.endswith(b"\r"):
                block += file.read(1)
            if b"\r" in block:
                is_crlf = block.count(b"\r") == block.count(b"\n") == block.count(b"\r\n")
                endings.add("CRLF" if is_crlf else "mixed")
            elif b"\n" in block:
                endings.add("LF")
            if is_compressed and file.tell() > MAX_DECOMPRESSED_BYTES:
                raise InputError(
                    f"{path} decompresses to over {MAX_DECOMPRESSED_BYTES // 2**30} GiB: "
                    "decompress it, or save it as Parquet"
                )
    return len(endings) <= 1 and "mixed" not in endings


@contextmanager
def prepare_for_duckdb(layout: Layout) -> Iterator[Path]:
    """Yield `layout.path` if DuckDB can read it, and otherwise a temporary normalized copy."""
    is_utf8 = codecs.lookup(layout.encoding).name in ("utf-8", "utf-8-sig")
    # DuckDB would treat an unbalanced quote in a title as the start of a multi-line cell.
    if has_uniform_line_endings(layout.path) and is_utf8 and layout.delimiter != SPACE and not layout.has_quoted_title:
        yield layout.path
        return
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, "rows.csv")
        with open_text(layout.path, layout.encoding) as text, copy_path.open("w", encoding="utf-8", newline="") as copy:
            write_normalized_copy(layout, text, copy)
        yield copy_path


def write_normalized_copy(layout: Layout, text: TextIO, copy: TextIO) -> None:
    """Copy `text` with placeholders up to the header, and with a tab for each run of delimiting spaces."""
    copy.writelines("-\n" for _ in itertools.islice(text, layout.skip_count))
    if layout.delimiter != SPACE:
        shutil.copyfileobj(text, copy)
        return
    lines = (line.lstrip("\ufeff").replace("\t", SPACE).strip() for line in text)
    reader = csv.reader(lines, delimiter=SPACE, skipinitialspace=True, strict=True)
    try:
        csv.writer(copy, delimiter="\t", lineterminator="\n").writerows(reader)
    except csv.Error as error:
        raise InputError(
            f"{layout.path}, line {layout.skip_count + reader.line_num}: invalid quoting ({error})"
        ) from None


def find_columns(layout: Layout, names: Sequence[str]) -> list[int]:
    """Return the index of each of `names` in the header. If none is there, the error explains positional names."""
    try:
        return [find_column_index(name, layout.header, layout.path) for name in names]
    except InputError as error:
        if count_matches(layout.header, set(map(normalize_column_name, names))):
            raise
        raise InputError(f"{error}. If it has no header, name its columns column0, column1 and so on") from None


def read_cells(connection: Connection, layout: Layout, names: Sequence[str], pad_short_rows: bool) -> pa.Table:
    """Return the columns `names` as text, with null for empty cells. With `pad_short_rows`, absent cells are null."""
    indices = find_columns(layout, names)
    surplus_indices = () if layout.ends_with_list else range(len(layout.header), layout.cell_count)
    select_list = ", ".join(f"nullif(c{index}, '')" for index in (*indices, *surplus_indices))
    columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(layout.cell_count))
    delimiter = "\t" if layout.delimiter == SPACE else layout.delimiter
    # DuckDB ignores surplus cells that equal `nullstr`, so its default would hide a shifted row with an empty end.
    row_options = "null_padding = true, parallel = false" if pad_short_rows else "nullstr = '\x1e'"
    with prepare_for_duckdb(layout) as path:
        cells = connection.sql(
            f"SELECT {select_list} FROM read_csv({quote_string(escape_glob(path))}, columns = {{{columns}}}, "
            f"delim = '{delimiter}', quote = '\"', escape = '\"', header = false, auto_detect = false, "
            f"skip = {layout.skip_count}, compression = '{'gzip' if is_gzip(path) else 'none'}', {row_options}, "
            f"hive_partitioning = false, max_line_size = {MAX_LINE_BYTES}, "
            f"store_rejects = true, rejects_limit = {MAX_BLANK_LINES})"
        ).to_arrow_table()
    validate_rejected_lines(connection, layout)
    validate_surplus_cells(layout, cells.columns[len(names) :])
    return cells.select(range(len(names))).rename_columns(list(names))


def validate_surplus_cells(layout: Layout, columns: Sequence[pa.ChunkedArray]) -> None:
    """Raise `InputError` unless `columns`, which follow the last column of the header, are blank."""
    for column in columns:
        if (mask := match_regex(column, r"\S")).any():
            problem = REJECT_MESSAGES["TOO MANY COLUMNS"].format(reference="header")
            raise InputError(f"{layout.path}, data row {mask.argmax() + 1} {problem}")


def validate_rejected_lines(connection: Connection, layout: Layout) -> None:
    """Raise `InputError` for the first line that DuckDB rejected, unless all of its cells are blank."""
    rejects = connection.execute("SELECT line, error_type, csv_line FROM reject_errors ORDER BY line").fetchall()
    connection.execute("DROP TABLE reject_errors; DROP TABLE reject_scans")
    reference = "header" if layout.cell_count == len(layout.header) else "first row"
    for line_number, error_type, text in rejects:
        if text.strip(f" \xa0\r\n{DELIMITERS}") or len(rejects) == MAX_BLANK_LINES:
            problem = REJECT_MESSAGES.get(error_type, "is not a valid row").format(reference=reference)
            raise InputError(f"{layout.path}, line {line_number}: {text.strip()[:80]!r} {problem}")
