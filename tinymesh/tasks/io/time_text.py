"""The grammar of dates and clock times in text, shared by table columns and by single values in streams."""

import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache

from tinymesh.fold.common.time_units import DAY, HOUR
from tinymesh.fold.config.schema import DateOrder

MAX_HOURS = 72
"""Timetables write times after midnight as hours above 24."""

AMBIGUOUS_YEARS = range(40, 69)
"""Two-digit years that are plausible in both centuries. Lower ones are 20xx, and higher ones are 19xx."""

DATE_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
EPOCH_DATE = date(1970, 1, 1)
MONTH_NAMES = (
    *("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE"),
    *("JULY", "AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER"),
)
IGNORED_DATE_TOKENS = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|(?<=\d)(ST|ND|RD|TH|M)(?![A-Z])|[年月日]")
CLOCK_SUFFIX = re.compile(
    r"\s*+(?:([AP])\.?M\.?)?\s*+(Z|UTC|GMT)?\s*+(?:([-+])(\d\d?):?([0-5]\d)?)?\s*+(?:UTC|\[.*\])?", re.ASCII
)
MAX_TIME_LENGTH = 200
FORMAT_HINT = "write it like 2025-03-04 08:00:00"

# These patterns use the syntax common to Python's `re` and DuckDB's RE2.
REWRITE_RULES = (
    # Insert the colons of 20240131T0800 and 2024-01-31T08.
    (r"^(\d{8}[T _]?|\d{4}-\d\d-\d\d[T ])(\d\d)(\d\d)?(\d\d)?([^:\d]|$)", r"\1 \2:\3:\4\5"),
    # Move the year of C's `ctime` format, Wed Jan 31 08:00:00 2024, before the clock.
    (r"^([A-Z ]+\d\d?) (\d\d:\d\d:.*) (\d{4})$", r"\1 \3 \2"),
)
TIMESTAMP_PATTERN = r"^(.*?)(?:[T ,_:]+(\d\d?:\d{0,2}(?::\d{0,2})?)(?:[.,](\d+))?(.*))?$"
TIMESTAMP_GROUPS = ("date", "clock", "fraction", "suffix")


def split_timestamp(text: str) -> tuple[str, ...]:
    """Split `text` into the upper-case `TIMESTAMP_GROUPS`. An absent group is empty."""
    text = text.strip().upper()
    if len(text) > MAX_TIME_LENGTH:
        return text, "", "", ""
    for pattern, replacement in REWRITE_RULES:
        text = re.sub(pattern, replacement, text, flags=re.ASCII)
    match = re.match(TIMESTAMP_PATTERN, text, re.ASCII | re.DOTALL)
    return match.groups("") if match else (text, "", "", "")


def tokenize_date(text: str) -> tuple[list[str], list[str]] | None:
    """Return the numeric fields of an upper-case date and its named month as a number, or None if it is malformed."""
    if len(text) > MAX_TIME_LENGTH:
        return None
    if re.fullmatch(r"\d{6}|\d{8}", text):
        text = f"{text[:4]} {text[4:6]} {text[6:]}"
    tokens = re.findall(r"[A-Z]+|[0-9]+|[^-/., ]", IGNORED_DATE_TOKENS.sub(" ", text))
    numbers = [token for token in tokens if token.isascii() and token.isdigit() and len(token) <= 4]
    words = [token for token in tokens if len(token) >= 3]
    months = [str(month) for word in words for month, name in enumerate(MONTH_NAMES, 1) if name.startswith(word)]
    if len(months) > 1 or len(numbers) + len(months) != len(tokens) or len(tokens) not in (2, 3):
        return None
    return numbers, months


def expand_year(digits: str, has_day: bool) -> int | None:
    """Return the year of `digits`, or None if it is ambiguous. Two digits need a day, or they could be the day."""
    year = int(digits)
    if len(digits) == 4:
        return year
    if len(digits) != 2 or not has_day or year in AMBIGUOUS_YEARS:
        return None
    return year + (2000 if year < AMBIGUOUS_YEARS.start else 1900)


@lru_cache(2**12)
def parse_date(text: str, order: DateOrder) -> int | None:
    """Return the epoch seconds of the start of an upper-case day, ISO week or month, or None if invalid in `order`.

    >>> [parse_date(text, "dmy") // DAY for text in ("02.01.70", "JAN 2ND, 1970", "19700102", "1970-02", "1970-W02")]
    [1, 1, 1, 31, 4]
    """
    try:
        day = date.fromisoformat(text) if re.match(r"\d{4}-?W\d", text) else assemble_date(text, order)
    except ValueError:
        return None
    return None if day is None else (day - EPOCH_DATE).days * DAY


def assemble_date(text: str, order: DateOrder) -> date | None:
    """Return the date of `text`, or None. `order` applies to three numbers of which the first is not the year."""
    if (tokens := tokenize_date(text)) is None:
        return None
    numbers, months = tokens
    has_day = len(numbers) + len(months) == 3
    field_order: str = order
    if len(numbers[0]) == 4:
        field_order = "ymd"
    elif months or not has_day:
        field_order = "dmy"
    if months:
        field_order = field_order.replace("m", "") + "m"
    if not has_day:
        field_order = field_order.replace("d", "")
    fields = dict(zip(field_order, numbers + months, strict=True))
    year = expand_year(fields["y"], has_day)
    return None if year is None else date(year, int(fields["m"]), int(fields.get("d", 1)))


def describe_year_problem(date_text: str) -> str | None:
    """Return why the year of the upper-case `date_text` is ambiguous, or None if it is not."""
    if (tokens := tokenize_date(date_text)) is None:
        return None
    numbers, months = tokens
    if any(len(number) > 2 for number in numbers):
        return None
    if len(numbers) + len(months) == 2:
        return "has no year, or a two-digit year that could be the day"
    if years := [number for number in numbers if int(number) in AMBIGUOUS_YEARS]:
        return f"has a two-digit year that could be 19{years[0]} or 20{years[0]}"
    return None


def describe_invalid_time(date_text: str) -> str:
    """Return the error text for an invalid time whose date part is `date_text`."""
    if problem := describe_year_problem(date_text):
        return f"{problem}: write the year with four digits, like 2025-03-04"
    return f"is not a time: {FORMAT_HINT}"


def is_date_like(text: str) -> bool:
    """Return whether `text` is a date, even one with an ambiguous year, and not a number or a pair of numbers."""
    date_text = split_timestamp(text)[0]
    if text.replace(".", "", 1).isdigit():
        return False
    if any(parse_date(date_text, order) is not None for order in DATE_ORDERS):
        return True
    return describe_year_problem(date_text) is not None and not re.fullmatch(r"\W*\d+\W\d+", date_text)


def parse_clock(clock: str, suffix: str) -> tuple[int, int | None] | None:
    """Return the seconds since midnight and the UTC offset in seconds, if there is one; or None if invalid.

    >>> parse_clock("25:10", ""), parse_clock("12:30:05", " AM -05:00")
    ((90600, None), (1805, -18000))
    """
    hour, minute, second, *_ = (int(part or 0) for part in f"{clock}::".split(":"))
    match = CLOCK_SUFFIX.fullmatch(suffix)
    if not match or hour >= MAX_HOURS or max(minute, second) > 59:
        return None
    meridiem, utc_name, sign, offset_hours, offset_minutes = match.groups()
    if (meridiem and hour > 12) or int(offset_hours or 0) > 23:
        return None
    if meridiem:
        hour = hour % 12 + (12 if meridiem == "P" else 0)
    offset = 0 if utc_name else None
    if sign:
        offset = int(f"{sign}1") * (int(offset_hours) * HOUR + int(offset_minutes or 0) * 60)
    return hour * HOUR + minute * 60 + second, offset


def count_date_cells(cells: Sequence[str]) -> int:
    """Return how many leading `cells` form the date: up to three short numbers or month names, or else one."""
    is_date_field = [bool(re.fullmatch(r"\d{1,4}|[A-Za-z]{3,9}", cell)) for cell in cells[:3]]
    return max(1, [*is_date_field, False].index(False))


def join_time_cells(cells: Sequence[str]) -> str:
    """Join the `cells` of a multi-column time into one timestamp.

    >>> join_time_cells(["2024", "1", "31", "8"]), join_time_cells(["2024-01-31", "8:30 PM"])
    ('2024-1-31 8:', '2024-01-31 8:30 PM')
    """
    date_count = count_date_cells(cells)
    clock = ":".join(cells[date_count:])
    if clock.isdigit():
        clock += ":"
    return f"{'-'.join(cells[:date_count])} {clock}".strip()
