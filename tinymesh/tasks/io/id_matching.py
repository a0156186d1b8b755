"""Matching of ids against a vocabulary.

Text ids match only the same text. An id from a numeric cell has lost its spelling, so it also matches a known id with
the same numeric value: the number 1 matches `001`. The result depends on the id alone, so a stream and a table agree.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from numbers import Number

from toolz import frequencies, groupby

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.records import normalize_id

NUMBER = re.compile(r"\+?(-?)(\d+)(?:\.(\d*))?")


class NumericId(str):
    """The text of an id that was a number in its source."""

    __slots__ = ()


class CompositeId(str):
    """The text of an id that joins several cells with colons. `numeric_parts` marks the parts that were numbers."""

    numeric_parts: tuple[bool, ...]


def parse_id(value: object) -> str | None:
    """Return `normalize_id(value)` as a string type that records which of its parts were numbers."""
    if (text := normalize_id(value)) is None:
        return None
    if isinstance(value, NumericId | CompositeId):
        return value
    if isinstance(value, Number) and not isinstance(value, bool):
        return NumericId(text)
    if not isinstance(value, tuple):
        return text
    numeric_parts = (*(*get_numeric_parts(parse_id(cell) or "") for cell in value),)
    if not any(numeric_parts):
        return text
    composite = CompositeId(text)
    composite.numeric_parts = numeric_parts
    return composite


def get_numeric_parts(name: str) -> tuple[bool, ...]:
    """Mark the colon-separated parts of `name` that were numbers in their source."""
    if isinstance(name, CompositeId):
        return name.numeric_parts
    return (True,) if isinstance(name, NumericId) else (False,) * (name.count(":") + 1)


def canonicalize_numeric_id(name: str) -> str:
    """Remove the insignificant zeros from each colon-separated part of `name` that is a number.

    >>> [canonicalize_numeric_id(name) for name in ("001", "1.50", "Red:07", "100")]
    ['1', '1.5', 'Red:7', '100']
    """
    parts = name.strip().split(":")
    for index, part in enumerate(parts):
        if number := NUMBER.fullmatch(part):
            sign, integer, fraction = number.groups("")
            parts[index] = f"{sign}{integer.lstrip('0') or 0}.{fraction.rstrip('0')}".rstrip(".")
    return ":".join(parts)


def has_same_text_parts(name: str, other: str) -> bool:
    """Return whether each part of `name` that was not a number equals the corresponding part of `other`."""
    parts = zip(get_numeric_parts(name), name.split(":"), other.split(":"), strict=True)
    return all(is_numeric or part == other_part for is_numeric, part, other_part in parts)


def create_id_matcher(known_ids: Iterable[object]) -> Callable[[object], str | None]:
    """Return a function that maps an id to its spelling in `known_ids`, or to `normalize_id` of it if it is unknown.

    >>> list(map(create_id_matcher(["001", "a"]), [1, "1", "a", 2, None]))
    ['001', '1', 'a', '2', None]
    """
    spellings = dict.fromkeys(map(str, known_ids))
    # Vocabularies from frames keep surrounding spaces, and those of 0.1.0 keep spellings such as "7.0".
    get_aliases = cache(lambda: {normalize_id(spelling.strip()): spelling for spelling in spellings})
    get_numeric_groups = cache(lambda: groupby(canonicalize_numeric_id, spellings))

    def match_id(value: object) -> str | None:
        if (text := normalize_id(value)) is None or text in spellings:
            return text
        name = parse_id(value) or text
        if not any(get_numeric_parts(name)):
            return get_aliases().get(text, text)
        group: list[str] = get_numeric_groups().get(canonicalize_numeric_id(text), [])
        matches = [spelling for spelling in group if has_same_text_parts(name, spelling)]
        if len(matches) > 1:
            raise InputError(f"the id {text!r} could be {matches[0]!r} or {matches[1]!r}: pass the ids as text")
        return matches[0] if matches else text

    return match_id


def match_ids(ids: Sequence[object], known_ids: Iterable[object]) -> tuple[str, ...]:
    """Return the distinct `ids` as `known_ids` spells them. Ids that would become equal keep their spelling."""
    return keep_ids_distinct(ids, list(map(create_id_matcher(known_ids), ids)))


def match_reference_ids(ids: Sequence[object], event_ids: Sequence[object]) -> tuple[str, ...]:
    """Return the distinct `ids` of edges, queries or a timetable as `event_ids` spells them.

    Unlike in `match_ids`, either side can be numeric: the text `001` matches an event id that was the number 1.
    """
    matches = match_ids(ids, event_ids)
    numeric_ids = [name for name in event_ids if isinstance(name, NumericId | CompositeId)]
    if not numeric_ids:
        return matches
    spellings = dict(zip(match_ids(numeric_ids, matches), map(str, numeric_ids), strict=True))
    return keep_ids_distinct(matches, [spellings.get(name, name) for name in matches])


def keep_ids_distinct(ids: Sequence[object], replacements: Sequence[str | None]) -> tuple[str, ...]:
    """Return `replacements`, with the original from `ids` wherever a replacement is not unique."""
    counts = frequencies(replacements)
    return tuple(str(new if counts[new] == 1 else old) for old, new in zip(ids, replacements, strict=True))
