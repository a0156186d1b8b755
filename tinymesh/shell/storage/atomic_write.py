"""Atomic replacement of a file."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tinymesh.fold.common.errors import WriteError

DEFAULT_FILE_MODE = 0o666


@contextmanager
def translate_write_errors(path: Path, library_error: type[Exception] = OSError) -> Iterator[None]:
    """Raise `WriteError`, naming `path`, in place of an `OSError` or a `library_error`."""
    try:
        yield
    except (OSError, library_error) as error:
        write_error = WriteError(f"cannot write to {path}: {getattr(error, 'strerror', None) or error}")
        write_error.errno = getattr(error, "errno", None)
        raise write_error from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the content of `path` in one rename, preserving its mode and any symbolic link to it."""
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file_mode = path.stat().st_mode
        except FileNotFoundError:
            replace_file(path.resolve(), content, None)
            return
        if stat.S_ISREG(file_mode):
            replace_file(path.resolve(), content, stat.S_IMODE(file_mode))
        else:
            # A rename would delete a device or a pipe.
            path.write_bytes(content)


def replace_file(path: Path, content: bytes, permissions: int | None) -> None:
    """Write `content` to a temporary file with `permissions`, or else the default ones, and rename it to `path`."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    creation_mode = DEFAULT_FILE_MODE if permissions is None else permissions
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, creation_mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if permissions is not None:
            # The umask applied at creation may have cleared some bits.
            temporary_path.chmod(permissions)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
