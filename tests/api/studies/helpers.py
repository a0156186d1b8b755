"""Helpers for the tests of studies and backtests."""


def read_files(directory):
    """Return the content of each visible file in `directory`, by name."""
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


def list_entries(directory):
    """Return the names in `directory`, including hidden ones other than the lock file."""
    return {path.name for path in directory.iterdir()} - {".lock"}
