"""Classification of times that are plain numbers: epoch times in some unit, or dates written as digits."""

import re

import numpy as np

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.fold.config.schema import TICKS_PER_SECOND, ParseOptions, Unit
from tinymesh.tasks.io.time_text import parse_clock, parse_date, split_timestamp

RECENT_EPOCH_RANGE = 631_152_000, 4_102_444_800
"""The years 1990 to 2099 in epoch seconds. A number is in this range in at most one unit."""

MAX_EPOCH_SECONDS = 10**11
"""The year 5138."""

YEARS = range(1700, 2100)
SAMPLE_SIZE = 200
MIN_MATCH_FRACTION = 0.9
"""A few invalid dates do not turn a column into seconds: they are reported as errors."""

YEAR = r"(19|20)\d\d"
TRAILING_YEAR = r"(0[1-9]|[1-39]\d)"
MONTH = r"(0[1-9]|1[0-2])"
DAY_OF_MONTH = r"(0[1-9]|[12]\d|3[01])"
AMBIGUOUS_DATE_FORMATS = frozendict(
    {
        "YYYY": YEAR,
        "YYYYQ": rf"{YEAR}[1-4]",
        "YYYYWW": rf"{YEAR}(0[1-9]|[1-4]\d|5[0-3])",
        "YYYYDDD": rf"{YEAR}(?!000)([0-2]\d\d|3[0-5]\d|36[0-6])",
        "YYMMDD": rf"\d\d{MONTH}{DAY_OF_MONTH}",
        "DDMMYY": rf"{DAY_OF_MONTH}{MONTH}{TRAILING_YEAR}",
        "MMDDYY": rf"{MONTH}{DAY_OF_MONTH}{TRAILING_YEAR}",
        "MMYYYY": rf"{MONTH}{YEAR}",
        "DDMMYYYY": rf"{DAY_OF_MONTH}{MONTH}{YEAR}",
        "MMDDYYYY": rf"{MONTH}{DAY_OF_MONTH}{YEAR}",
        "YYMMDDhh": rf"\d\d{MONTH}{DAY_OF_MONTH}([01]\d|2[0-4])",
    }
)
"""Digit formats that are not parsed. Numbers that match one are rejected, since they may not be seconds."""

MINUTE_FORMAT = rf"\d\d{MONTH}{DAY_OF_MONTH}([01]\d|2[0-3])[0-5]\d"
"""YYMMDDhhmm, which overlaps recent epoch seconds."""


def infer_epoch_unit(number: int) -> Unit | None:
    """Return the unit in which `number` is in `RECENT_EPOCH_RANGE`, if any.

    >>> infer_epoch_unit(1_700_000_000_000), infer_epoch_unit(3600)
    ('ms', None)
    """
    for unit, ticks_per_second in TICKS_PER_SECOND.items():
        if RECENT_EPOCH_RANGE[0] <= number // ticks_per_second < RECENT_EPOCH_RANGE[1]:
            return unit
    return None


def is_compact_date(number: int) -> bool:
    """Return whether `number` is a valid YYYYMM, optionally followed by the day, hour, minute and second."""
    text = str(number)
    if len(text) not in (6, 8, 10, 12, 14) or not "19" <= text[:2] <= "20":
        return False
    date_text, clock, _, _ = split_timestamp(text)
    return parse_date(date_text, "ymd") is not None and clock <= "25" and parse_clock(clock, "") is not None


def can_infer_format(options: ParseOptions) -> bool:
    """Return whether neither `options.unit` nor an earlier table fixes the meaning of numeric times."""
    return options.infer_numeric_times and options.unit is None and options.detected_numbering in (None, "digits")


def sample_distinct(numbers: Int64Array) -> list[int]:
    """Return the distinct values among about `SAMPLE_SIZE` evenly spaced `numbers`."""
    sample: list[int] = np.unique(numbers[:: len(numbers) // SAMPLE_SIZE + 1]).tolist()
    return sample


def are_compact_dates(numbers: Int64Array) -> bool:
    """Return whether nearly all of a sample of `numbers` satisfy `is_compact_date`."""
    sample = sample_distinct(numbers)
    return sum(map(is_compact_date, sample)) > MIN_MATCH_FRACTION * len(sample)


def find_ambiguous_date_formats(numbers: Int64Array) -> list[str]:
    """Return the names of the digit formats that nearly all of a sample of `numbers` match."""
    sample = list(map(str, sample_distinct(numbers)))
    names = []
    for name, pattern in AMBIGUOUS_DATE_FORMATS.items():
        # An integer has lost the leading zero of a day, month or year.
        padded_sample = (text.zfill(len(name)) for text in sample if len(name) - len(text) in (0, 1))
        if sum(map(bool, map(re.compile(pattern).fullmatch, padded_sample))) > MIN_MATCH_FRACTION * len(sample):
            names.append(name)
    # Epoch seconds match by chance for a few hours at most, so this format needs several days.
    if len({text[:6] for text in sample}) > 2 and all(re.fullmatch(MINUTE_FORMAT, text) for text in sample):
        names.append("YYMMDDhhmm")
    return names


def describe_unit_mismatch(number: int, options: ParseOptions) -> str | None:
    """Return an error text if `number` is a recent epoch time in another unit than the earlier times had."""
    actual_unit = infer_epoch_unit(number)
    expected_unit = options.unit or "s"
    if options.detected_numbering != "epoch" or actual_unit is None or actual_unit == expected_unit:
        return None
    direction = "beyond" if TICKS_PER_SECOND[actual_unit] > options.ticks_per_second else "before"
    return (
        f"is far {direction} the other times, as if its unit were {actual_unit}: pass a timestamp, or a number in "
        f"the events' unit ({expected_unit}); the cutoffs in results are ticks"
    )
