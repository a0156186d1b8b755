"""The description of a data source, which a model stores so that it reads new data as it read its training data."""

from typing import Any, Literal, Self, get_args

import numpy as np
from attrs import evolve, frozen

type Unit = Literal["s", "ms", "us", "ns"]
type DateOrder = Literal["dmy", "mdy", "ymd"]
type DecimalMark = Literal[".", ","]
type RepeatedHour = Literal["earlier", "later", "in_order"]
type Numbering = Literal["epoch", "counter", "digits"]
"""The meaning of numeric times: offsets from the Unix epoch, any other counter, or dates such as 20240131."""

type TimeAxis = Literal["timestamps", "steps"]
"""The meaning of a source's ticks: instants, or the step indices of a regular series."""

MAX_TICKS = 2**62
TICKS_PER_SECOND: frozendict[Unit, int] = frozendict({"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9})
PARSE_OPTION_CHOICES: frozendict[str, tuple[str, ...]] = frozendict(
    unit=get_args(Unit.__value__),
    date_order=get_args(DateOrder.__value__),
    decimal=get_args(DecimalMark.__value__),
    repeated_hour=get_args(RepeatedHour.__value__),
)
"""The valid values, besides None, of each enumerated field of `ParseOptions`."""


@frozen
class ParseOptions:
    """The options that resolve ambiguities in a table.

    Attributes:
        timezone: The time zone of timestamps without a UTC offset.
        unit: The unit of numeric times.
        date_order: The order of day, month and year in text dates.
        decimal: The decimal mark of text numbers.
        repeated_hour: The rule for local times that occur twice when daylight saving time ends.
        detected_date_order: The date order of the training table, which applies if a later table is ambiguous.
        detected_decimal: The same for the decimal mark.
        detected_numbering: The same for the meaning of numeric times.
        encoding: The encoding of text files.
        infer_numeric_times: Whether to infer the unit of numeric times, and dates such as 20240131.
        parse_null_actors: Whether an actor id such as `NA` or `NULL` means that the event has no actor.
        merge_duplicates: Whether identical rows with an actor are one event.
        detect_series_dates: Whether to search a series' data frame for its date column.
    """

    timezone: str = "UTC"
    unit: Unit | None = None
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    repeated_hour: RepeatedHour | None = None
    detected_date_order: DateOrder | None = None
    detected_decimal: DecimalMark | None = None
    detected_numbering: Numbering | None = None
    encoding: str = "utf-8"
    infer_numeric_times: bool = True
    parse_null_actors: bool = True
    merge_duplicates: bool = True
    detect_series_dates: bool = True

    @property
    def ticks_per_second(self) -> int:
        """The number of `unit`s per second; 1 if `unit` is None."""
        return TICKS_PER_SECOND[self.unit or "s"]


@frozen
class EventColumns:
    """The column names of an event table. A time or a node may span several columns, and a node may have none."""

    time: str | tuple[str, ...]
    node: str | tuple[str, ...]
    actor: str | None = None
    categories: tuple[str, ...] = ()
    values: tuple[str, ...] = ()
    episode: str | None = None
    known_at: str | tuple[str, ...] | None = None


@frozen
class QueryColumns:
    """The column names of a query table, excluding its label columns."""

    cutoff: str | tuple[str, ...]
    node: str | tuple[str, ...]
    known: tuple[str, ...] = ()
    actor: str | None = None
    episode: str | None = None


@frozen
class Schema:
    """The source of a task, with the arguments that it was read with.

    Attributes:
        reader: The stored name of the source. It is a key of `tinymesh.tasks.sources.SOURCE_TYPES`.
        ticks_per_second: The resolution of all integer times.
        parse_options: The options for parsing a table.
        events: The columns of the event table, if the source has one.
        queries: The columns of the query table, if the labels are user-supplied.
        series_time: The date columns of a regular series.
        time_axis: The meaning of the ticks, which determines how times are displayed.
    """

    reader: str
    ticks_per_second: int = 1
    parse_options: ParseOptions = ParseOptions()
    events: EventColumns | None = None
    queries: QueryColumns | None = None
    series_time: tuple[str, ...] = ()
    time_axis: TimeAxis = "timestamps"

    @property
    def has_timestamps(self) -> bool:
        """Whether ticks convert to timestamps. Series steps and counters do not."""
        return self.time_axis == "timestamps" and self.parse_options.detected_numbering != "counter"

    @property
    def timezone_label(self) -> str | None:
        """The time zone to display beside an hour of day; None for series steps."""
        return self.parse_options.timezone if self.time_axis == "timestamps" else None

    def format_time(self, time: float) -> str:
        """Format `time`, in seconds since the Unix epoch or in series steps, for display."""
        return f"{np.datetime64(int(time), 's')}Z" if self.time_axis == "timestamps" else f"step {time:.0f}"

    def override_parse_options(self, **overrides: str | None) -> Self:
        """Return a copy in which each non-empty value of `overrides` replaces the parse option of that name."""
        changes: dict[str, Any] = {name: value for name, value in overrides.items() if value}
        return evolve(self, parse_options=evolve(self.parse_options, **changes))
