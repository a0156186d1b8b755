"""Expansion of paths, directories and glob patterns to files, and file checksums."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tinymesh.fold.common.errors import InputError

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (*PARQUET_SUFFIXES, ".csv", ".tsv", ".tab", ".csv.gz", ".tsv.gz")
MAX_FILES = 100_000


def get_source_paths(source: object) -> list[Path]:
    """Return the path or paths in `source`, or an empty list if it is an in-memory table."""
    items: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return []
    if urls := [item for item in items if isinstance(item, str) and "://" in item]:
        raise InputError(f"{urls[0]} is not a file: download it first")
    if "" in items:
        raise InputError("the file name is empty")
    # Path.expanduser raises RuntimeError for an unknown user.
    return [Path(os.path.expanduser(item)) for item in items]  # noqa: PTH111


def expand_paths(paths: Sequence[Path]) -> list[Path]:
    """Return the distinct files of `paths`, in that order, and sorted by name within a directory or pattern."""
    files = list({file.resolve(): file for path in paths for file in expand_path(path)}.values())
    if len(files) > MAX_FILES:
        raise InputError(f"the source has {len(files):,} files, and the limit is {MAX_FILES:,}")
    return files


def expand_path(path: Path) -> list[Path]:
    """Return `path` if it is a file, the table files below it if it is a directory, and else its glob matches."""
    if path.is_file():
        return [path]
    absolute = path.absolute()
    if path.is_dir():
        files = [file for file in absolute.rglob("*") if is_table_file(file.relative_to(absolute)) and file.is_file()]
        if not files:
            raise InputError(f"the directory {path} holds no CSV, TSV or Parquet file")
        return sorted(files)
    if not set("*?[") & set(str(path)):
        raise InputError(f"{path} is not a file")
    root = Path(absolute.anchor)
    files = [file for file in root.glob(str(absolute.relative_to(root))) if file.is_file()]
    if not files:
        raise InputError(f"no file matches {path}")
    return sorted(files)


def is_table_file(relative_path: Path) -> bool:
    """Return whether `relative_path` has a table suffix and no component that starts with `.` or `_`."""
    is_hidden = any(part.startswith((".", "_")) for part in relative_path.parts)
    return not is_hidden and relative_path.name.lower().endswith(TABLE_SUFFIXES)


def is_parquet(path: Path) -> bool:
    """Return whether `path` has Parquet's magic number or a Parquet suffix."""
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() in PARQUET_SUFFIXES


def compute_checksum(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_combined_checksum(files: Sequence[Path]) -> str:
    """Return the SHA-256 of a single file, or the SHA-256 of the sorted checksums of several."""
    checksums = sorted(map(compute_checksum, files))
    return checksums[0] if len(checksums) == 1 else hashlib.sha256("".join(checksums).encode()).hexdigest()
