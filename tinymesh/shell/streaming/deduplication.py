"""A persistent index of recent events, for detecting repeated deliveries."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rpds import HashTrieMap

from tinymesh.fold.records import Event
from tinymesh.fold.step import get_content_key
from tinymesh.shell.streaming.model_fold import get_event_values


def get_identity_key(event: Event) -> Hashable:
    """Return the fields that `event` shares with a repeated delivery of it. NaN values compare equal."""
    values = [value if value == value else None for value in get_event_values(event)]
    return event.time, event.node, event.actor, event.category, event.episode, *values


class RecentEvents(NamedTuple):
    """At least the events of the last `window` ticks, by identity key.

    They are stored in two generations, so that eviction takes constant time. `current` began at `start_time`.
    """

    window: int
    start_time: int
    current: HashTrieMap[Hashable, Event]
    previous: HashTrieMap[Hashable, Event]

    @classmethod
    def from_events(cls, events: Sequence[Event], window: int) -> RecentEvents:
        """Return the index of `events`, which are in ingestion order."""
        start_time = events[-1].ingestion_time if events else 0
        return cls(window, start_time, HashTrieMap({get_identity_key(event): event for event in events}), HashTrieMap())

    def add_event(self, event: Event) -> RecentEvents:
        """Return the index with `event`."""
        key = get_identity_key(event)
        if abs(event.ingestion_time - self.start_time) > self.window:
            return RecentEvents(self.window, event.ingestion_time, HashTrieMap({key: event}), self.current)
        return RecentEvents(self.window, self.start_time, self.current.insert(key, event), self.previous)

    def find_event(self, key: Hashable, latest_time: int) -> Event | None:
        """Return the event with the identity `key` if it is within the window before `latest_time`."""
        event = self.current.get(key) or self.previous.get(key)
        return event if event is not None and event.ingestion_time >= latest_time - self.window else None

    def list_events(self, latest_time: int) -> tuple[Event, ...]:
        """Return the events within the window before `latest_time`, in an order that does not depend on hashing."""
        events = (dict(self.previous.items()) | dict(self.current.items())).values()
        recent_events = [event for event in events if event.ingestion_time >= latest_time - self.window]
        return tuple(
            sorted(recent_events, key=lambda event: (event.ingestion_time, str(event.episode), get_content_key(event)))
        )
