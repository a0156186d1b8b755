"""Validation of a caller's events, and conversion of their ids to the model's."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Real

from attrs import frozen

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import MAX_TICKS
from tinymesh.fold.records import Event, normalize_id

MAX_CACHED_IDS = 4096

type IdMatcher = Callable[[object], str | None]
"""Maps a caller's id to the model's form of it, or to None if it is missing."""


@frozen
class EventNormalizer:
    """Normalizes events that have `value_count` values and one category for each of `category_matchers`."""

    value_count: int
    match_node: IdMatcher
    match_actor: IdMatcher
    category_matchers: Sequence[IdMatcher]

    def normalize_event(self, event: Event) -> Event:
        """Return `event` with the model's ids. Raise `InputError` if it is invalid."""
        return self.create_event(
            event.time,
            event.node,
            event.value,
            event.actor,
            event.category,
            event.episode,
            event.known_at,
            event.masked,
        )

    def create_event(
        self,
        time: int,
        node: object,
        value: float | tuple[float, ...],
        actor: object,
        categories: Sequence[object],
        episode: object,
        known_at: int | None,
        masked: bool = False,
    ) -> Event:
        """Return the event with these fields and the model's ids. Raise `InputError` if it is invalid."""
        values = value if isinstance(value, tuple) else (value,)
        if len(values) != self.value_count or len(categories) != len(self.category_matchers):
            raise InputError(
                f"events must have {self.value_count} values and {len(self.category_matchers)} categories, "
                f"got value={value!r} and category={categories!r}"
            )
        for item in values:
            if not isinstance(item, (float, Real)) or math.isinf(item):
                raise InputError(f"each value must be a finite number or NaN, got value={value!r}")
        validate_times(time, time if known_at is None else known_at)
        if (node_id := self.match_node(node)) is None:
            raise InputError(f"the event at time {time} has no node, got node={node!r}")
        labels: tuple[str, ...] = ()
        if categories:
            labels = tuple(
                [match(label) or "" for match, label in zip(self.category_matchers, categories, strict=True)]
            )
        episode_id = None if episode is None else normalize_id(episode)
        return Event(time, node_id, value, self.match_actor(actor), labels, episode_id, known_at, masked)


def validate_times(time: int, known_at: int) -> None:
    """Raise `InputError` unless `time` and `known_at` are integer ticks in order."""
    if not (isinstance(time, int) and isinstance(known_at, int) and -MAX_TICKS < time <= known_at < MAX_TICKS):
        raise InputError(
            f"time and known_at must be integers within 2**62 with time <= known_at, got {time!r} and {known_at!r}"
        )


def cache_text_ids(match_id: IdMatcher) -> IdMatcher:
    """Return `match_id` with a cache for strings. Other ids may be unhashable, or equal although their texts differ."""
    match_text = lru_cache(MAX_CACHED_IDS)(match_id)
    return lambda value: match_text(value) if type(value) is str else match_id(value)
