"""Lookup of columns by name, ignoring letter case and spacing."""

import re
import unicodedata
from collections.abc import Sequence

from attrs import frozen
from toolz import frequencies

from tinymesh.fold.common.errors import InputError


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, with each run of spaces and underscores replaced by one space."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def find_column_index(name: str, header: Sequence[str], source_label: object) -> int:
    """Return the index of `name` in `header`. An exact match takes precedence over a normalized one."""
    indices = [index for index, column in enumerate(header) if column == name]
    if not indices:
        key = normalize_column_name(name)
        indices = [index for index, column in enumerate(header) if normalize_column_name(column) == key]
    if len(indices) > 1:
        raise InputError(f"{source_label} has {len(indices)} columns named {name!r}: rename all but one")
    if not indices:
        listing = ", ".join(map(repr, header[:30]))[:400]
        raise InputError(f"{source_label} has no column {name!r}; it has {listing}")
    return indices[0]


def strip_name(name: str) -> str:
    """Return `name` without surrounding whitespace. A name with none keeps its `str` subclass, such as `NumericId`."""
    return name if name == name.strip() else name.strip()


@frozen
class ColumnSelection:
    """The columns to load: all `required` ones, the `optional` ones that exist, and optionally all the others."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    include_others: bool = False

    def resolve_names(self, header: Sequence[str], source_label: object) -> tuple[str, ...]:
        """Return the distinct names to load from a table with `header`. Unnamed columns are omitted."""
        available = set(map(normalize_column_name, header))
        names = [*self.required, *(name for name in self.optional if normalize_column_name(name) in available)]
        if self.include_others:
            selected = {find_column_index(name, header, source_label) for name in names}
            others = [strip_name(name) for index, name in enumerate(header) if index not in selected and name.strip()]
            if duplicates := [name for name, count in frequencies(others).items() if count > 1]:
                raise InputError(f"{source_label} has several columns named {duplicates[0]!r}: rename all but one")
            names += others
        return tuple(dict.fromkeys(names))
