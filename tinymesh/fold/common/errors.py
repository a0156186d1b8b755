"""Exceptions for conditions that the caller can correct. The command line prints each as one line."""


class TinymeshError(Exception):
    """The base class of every exception that tinymesh raises deliberately."""


class InputError(TinymeshError, ValueError):
    """Input data or a setting is invalid."""


class OrderError(InputError):
    """Events, queries or episodes were supplied out of time order."""


class FolderError(TinymeshError, FileExistsError):
    """An output directory contains a different study, or a test split that was already scored."""


class WriteError(TinymeshError, OSError):
    """An output file could not be written, for example because the disk is full."""


class DownloadError(TinymeshError, ConnectionError):
    """A download failed or was incomplete."""


class DeviceError(TinymeshError, RuntimeError):
    """The selected device cannot run the kernels."""


class TinymeshWarning(UserWarning):
    """A result is valid, but is likely to be misinterpreted."""


def require_type(value: object, expected_type: type, requirement: str) -> None:
    """Raise `InputError`, with a message that starts with `requirement`, unless `value` is an `expected_type`."""
    if not isinstance(value, expected_type):
        raise InputError(f"{requirement}, not a {type(value).__name__}")
