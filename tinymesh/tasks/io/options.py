"""Validation of reader arguments."""

from collections.abc import Sequence

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import PARSE_OPTION_CHOICES, ParseOptions
from tinymesh.tasks.io.timezones import get_timezone

MAX_NUMERIC_COLUMNS = 256


def validate_parse_options(options: ParseOptions) -> None:
    """Raise `InputError` if a field of `options` has an invalid value."""
    get_timezone(options.timezone)
    for name, choices in PARSE_OPTION_CHOICES.items():
        if (value := getattr(options, name)) not in (*choices, None):
            raise InputError(f"{name} must be one of {[*choices, None]}, not {value!r}")


def validate_numeric_column_count(names: Sequence[str]) -> None:
    """Raise `InputError` if there are more than `MAX_NUMERIC_COLUMNS` `names`."""
    if len(names) > MAX_NUMERIC_COLUMNS:
        raise InputError(f"{len(names)} numeric columns were named, and the limit is {MAX_NUMERIC_COLUMNS}")
