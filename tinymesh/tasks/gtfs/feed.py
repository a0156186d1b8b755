"""Access to the files of a GTFS zip archive or directory."""

import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from compression import zstd
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import pyarrow as pa
from attrs import frozen
from toolz import groupby

from tinymesh.fold.common.errors import InputError
from tinymesh.tasks.io.cells import TEXT
from tinymesh.tasks.io.delimited import MAX_DECOMPRESSED_BYTES
from tinymesh.tasks.io.files import get_source_paths
from tinymesh.tasks.io.loading import load_table, translate_read_errors
from tinymesh.tasks.io.table import Table

REQUIRED_FILES = (("agency.txt",), ("trips.txt",), ("stop_times.txt",), ("calendar.txt", "calendar_dates.txt"))
"""A feed must have at least one file of each group."""

FEED_FILES = frozenset([*group for group in REQUIRED_FILES]) | {"frequencies.txt", "stops.txt"}
MAX_BLANK_FILE_BYTES = 6
"""The size of a byte order mark and a line ending."""


@frozen
class Feed:
    """The feed at `path`. `files` has the local path of each of its non-empty `FEED_FILES`."""

    path: Path
    files: Mapping[str, Path]
    encoding: str

    @contextmanager
    def open_table(self, file_name: str, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Table]:
        """Yield text columns of `file_name`, and prefix any `InputError` with the feed's path and `file_name`.

        An absent file has no rows. An absent `optional` column is null, as are the trailing fields that a row omits.
        """
        path = self.files.get(file_name)
        try:
            table = Table({}, [], ",")
            if path is not None:
                table = load_table(
                    path, required, optional=optional, encoding=self.encoding, pad_short_rows=True, allow_empty=True
                )
            null_column = pa.chunked_array([pa.nulls(len(table), TEXT)])
            columns = {name: table.columns.get(name, null_column) for name in (*required, *optional)}
            yield Table(columns, [(file_name, len(table))], table.delimiter)
        except InputError as error:
            # For a zip archive, `path` is a temporary file that the user does not know.
            message = str(error).replace(str(path), file_name) if path else str(error)
            raise InputError(f"{self.path}: {message if file_name in message else f'{file_name}, {message}'}") from None


@contextmanager
def open_feed(source: object, encoding: str) -> Iterator[Feed]:
    """Open the GTFS zip archive or directory at `source`, whose files are text in `encoding`."""
    if len(paths := get_source_paths(source)) != 1:
        raise InputError(f"source must be the path of one GTFS zip file or directory, got a {type(source).__name__}")
    path = paths[0]
    with tempfile.TemporaryDirectory() as temporary_directory, translate_read_errors(str(path)):
        files = find_feed_files(path) if path.is_dir() else extract_feed_files(path, Path(temporary_directory))
        files = {name: file for name, file in files.items() if file.stat().st_size > MAX_BLANK_FILE_BYTES}
        for group in REQUIRED_FILES:
            if files.keys().isdisjoint(group):
                raise InputError(f"{path} is not a complete GTFS feed: {' or '.join(group)} is missing or empty")
        yield Feed(path, files, encoding)


def find_feed_files(directory: Path) -> dict[str, Path]:
    """Return the feed's files in `directory` or, if it has no trips.txt, in a subdirectory at any depth."""
    paths = list(directory.glob("*.txt", case_sensitive=False))
    if not any(path.name.lower() == "trips.txt" for path in paths):
        paths += directory.glob("*/**/*.txt", case_sensitive=False)
    members = [path.relative_to(directory).as_posix() for path in paths]
    return {name: directory / member for name, member in select_feed_members(members, directory).items()}


def select_feed_members(members: Sequence[str], path: Path) -> dict[str, str]:
    """Return the feed's files among the relative paths `members`, by lowercase name.

    The feed is in the least deeply nested directory that has trips.txt or, without one, any of `FEED_FILES`.
    """
    paths = {member: PurePosixPath(member.replace("\\", "/")) for member in members}
    feed_members = [member for member in members if paths[member].name.lower() in FEED_FILES]
    feeds = {
        directory: {paths[member].name.lower(): member for member in directory_members}
        for directory, directory_members in groupby(lambda member: paths[member].parent, feed_members).items()
    }
    directories = [directory for directory, files in feeds.items() if "trips.txt" in files] or list(feeds)
    if not directories:
        return {}
    first, *others = sorted(directories, key=lambda directory: (len(directory.parts), directory))
    if siblings := [directory for directory in others if not directory.is_relative_to(first)]:
        raise InputError(f"{path} contains several feeds, such as {first} and {siblings[0]}: pass one of them")
    return feeds[first]


def extract_feed_files(path: Path, output_directory: Path) -> dict[str, Path]:
    """Extract the `FEED_FILES` of the zip archive at `path`. Member paths never become output paths."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_DECOMPRESSED_BYTES:
                raise InputError(f"{path} decompresses to over {MAX_DECOMPRESSED_BYTES // 2**30} GiB: extract it first")
            members = select_feed_members(archive.namelist(), path)
            for name, member in members.items():
                with archive.open(member) as compressed, (output_directory / name).open("wb") as output:
                    shutil.copyfileobj(compressed, output)
    except zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, EOFError:
        raise InputError(f"cannot read {path}: it is not a complete zip file; pass a GTFS zip or directory") from None
    except RuntimeError:
        raise InputError(f"cannot read {path}: its encryption or compression is unsupported; extract it") from None
    return {name: output_directory / name for name in members}
