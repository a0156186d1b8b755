"""The input and output records of the fold."""

import unicodedata
from collections.abc import Callable, Iterable

from attrs import frozen

type Id = str | int
"""The identifier of a node, actor or episode. The ids of one kind are all strings or all integers."""

type Location = tuple[Id, tuple[str, ...]]
"""A node and an event's categories, which distinguish the branches that pass through the node."""


def normalize_id(value: object) -> str | None:
    """Return the canonical text of the id `value`, whatever its source type, or None if it is missing.

    >>> [normalize_id(value) for value in (7, 7.0, "7.0", "007", True, "TRUE", float("nan"), "")]
    ['7', '7', '7', '007', 'true', 'true', None, None]
    >>> normalize_id(("Red", 7.0))
    'Red:7'
    """
    if isinstance(value, tuple):
        components = [normalize_id(component) or "" for component in value]
        return ":".join(components) if any(components) else None
    text = str(value).rstrip("\0")
    if not text.isascii():
        # Ids that render identically must compare equal, whatever their Unicode composition.
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    if not text or (not isinstance(value, str) and text in ("None", "nan", "<NA>", "NaT")):
        return None
    if text.endswith(".0") and text[:-2].lstrip("-").isdigit():
        return text[:-2]
    return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text


def to_tuple[T: Id](names: T | Iterable[T] | None) -> tuple[T, ...]:
    """Convert `names`, which is one name, an iterable of names or None, to a tuple."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        return tuple(names)
    return () if names is None else (names,)


@frozen
class Event:
    """A timestamped observation at a node.

    Attributes:
        time: The time at which the event occurred, in integer ticks.
        node: The id of the node.
        value: The measurement: a number, or a tuple or array of numbers.
        actor: The id of the actor that caused the event, if any.
        category: The categorical attributes, such as a route and a direction.
        episode: The id of the episode. Each episode starts with empty memory.
        known_at: The time at which the event became available, if that is later than `time`.
        masked: Whether the measurement is invalid. A masked event still updates its actor's location.
    """

    time: int
    node: Id
    value: float | tuple[float, ...] = ()
    actor: Id | None = None
    category: tuple[str, ...] = ()
    episode: Id | None = None
    known_at: int | None = None
    masked: bool = False

    @property
    def ingestion_time(self) -> int:
        """The time at which the fold applies the event: `known_at` if it is set, else `time`."""
        return self.time if self.known_at is None else self.known_at


@frozen
class Query:
    """A request for the state of a node.

    Attributes:
        cutoff: The exclusive upper bound on the ingestion time of visible events, in integer ticks.
        node: The id of the node.
        episode: The id of the episode whose events are visible.
        actor: The id of the actor, if it is known in advance, such as a flight's aircraft.
    """

    cutoff: int
    node: Id
    episode: Id | None = None
    actor: Id | None = None

    @property
    def ingestion_time(self) -> int:
        """The time at which the fold answers the query, which is `cutoff`."""
        return self.cutoff


@frozen
class Group:
    """All events and queries that share an episode and an ingestion time.

    Attributes:
        time: The ingestion time, in integer ticks.
        events: The events, in any order.
        queries: The queries. None of them sees `events`.
        episode: The id of the episode.
    """

    time: int
    events: tuple[Event, ...] = ()
    queries: tuple[Query, ...] = ()
    episode: Id | None = None


@frozen(weakref_slot=False)
class Arrival:
    """The input of a cell: an event, and its differences from earlier events.

    Attributes:
        event: The event.
        gap: The ticks since the node's previous event, or None for its first.
        tied: Whether the node has another event in the same group.
        after_tie: The value of `tied` for the node's previous event.
        hop: The ticks since the actor's previous event, or None if the actor is not in memory.
        origin: The location of the actor's previous event, or None if the actor is not in memory.
    """

    event: Event
    gap: int | None = None
    tied: bool = False
    after_tie: bool = False
    hop: int | None = None
    origin: Location | None = None

    @property
    def time(self) -> int:
        """The value of `event.time`."""
        return self.event.time

    @property
    def value(self) -> float | tuple[float, ...]:
        """The value of `event.value`."""
        return self.event.value


@frozen
class Cell[State]:
    """The state transition function of one node or actor.

    Attributes:
        initial: The state before any event.
        update: A function from a state and an `Arrival` to the next state. It must not mutate its arguments.
        accepts: An optional filter. An arrival that it rejects changes neither the state nor its age.
    """

    initial: State
    update: Callable[[State, Arrival], State]
    accepts: Callable[[Arrival], bool] | None = None


@frozen(weakref_slot=False)
class Message[State]:
    """The state of an in-neighbor of a query's node.

    Attributes:
        source: The id of the neighbor.
        weight: The weight of the edge from `source`.
        state: The neighbor's state.
        age: The ticks from the neighbor's last update to the cutoff.
    """

    source: Id
    weight: float
    state: State
    age: int


@frozen
class Candidate[State]:
    """An actor that may be the next to reach a query's node.

    Attributes:
        state: The actor's state.
        age: The ticks from the ingestion of the actor's latest event to the cutoff.
        last: The actor's latest arrival.
        edge: The index of the `Reach` edge from the actor's location to the node, or -1 if there is none.
        passed: The number of later visits to the actor's location.
    """

    state: State
    age: int
    last: Arrival
    edge: int
    passed: int


@frozen(weakref_slot=False)
class Read[State]:
    """The result of a query.

    Attributes:
        query: The query.
        state: The state of the query's node.
        age: The ticks from the node's last update to the cutoff, or None before its first update.
        last: The node's latest arrival, or None before its first event.
        messages: A message from each in-neighbor that has been updated.
        candidates: The actor that the query names, or else the candidate actors in rank order.
    """

    query: Query
    state: State
    age: int | None = None
    last: Arrival | None = None
    messages: tuple[Message[State], ...] = ()
    candidates: tuple[Candidate[State], ...] = ()
