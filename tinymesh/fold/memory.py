"""The state of the fold. It uses persistent maps, so that a step does not copy the states of other nodes."""

from operator import attrgetter

from attrs import field, frozen
from rpds import HashTrieMap, HashTrieSet

from tinymesh.fold.records import Arrival, Id, Location

type Visit = tuple[Id, int]
"""An actor, and the serial number of its event at a location."""


@frozen(weakref_slot=False)
class MemoryEntry[State]:
    """The `state` of a node or actor, the time it was `updated`, and its `last` arrival with its `serial` number."""

    state: State
    updated: int | None
    last: Arrival
    serial: int


@frozen
class Memory[State]:
    """The immutable state of the fold within one episode. `Memory()` is empty.

    Attributes:
        nodes: The entry of each node that has had an event.
        actors: The entry of each actor that has not expired.
        visits: The latest visits to each location, newest first.
        expiry: A FIFO queue that holds each actor once, with the ingestion time of one of its events.
        expired: The key of the front of `expiry`, whose keys are consecutive.
        time: The time of the latest group that had events.
        seen: The number of events applied, which is the next serial number.
        episode: The id of the current episode.
        finished: The ids of earlier episodes, which cannot recur.
    """

    nodes: HashTrieMap[Id, MemoryEntry[State]] = field(factory=HashTrieMap)
    actors: HashTrieMap[Id, MemoryEntry[State]] = field(factory=HashTrieMap)
    visits: HashTrieMap[Location, tuple[Visit, ...]] = field(factory=HashTrieMap)
    expiry: HashTrieMap[int, tuple[int, Id]] = field(factory=HashTrieMap)
    expired: int = 0
    time: int | None = None
    seen: int = 0
    episode: Id | None = None
    finished: HashTrieSet[Id | None] = field(factory=HashTrieSet)


@frozen
class Snapshot[State]:
    """A `Memory` as tuples, for serialization. Its attributes correspond to those of `Memory`.

    >>> Snapshot.of(Memory()).restore().nodes == Memory().nodes
    True
    """

    nodes: tuple[MemoryEntry[State], ...]
    actors: tuple[MemoryEntry[State], ...]
    visits: tuple[tuple[Location, tuple[Visit, ...]], ...]
    time: int | None
    seen: int
    episode: Id | None
    finished: tuple[Id | None, ...]

    @classmethod
    def of(cls, memory: Memory[State]) -> Snapshot[State]:
        """Create a snapshot.

        Args:
            memory: The memory to flatten.

        Returns:
            A snapshot whose element order does not depend on hash values.
        """
        return cls(
            nodes=tuple(sorted(memory.nodes.values(), key=attrgetter("serial"))),
            actors=tuple(sorted(memory.actors.values(), key=attrgetter("serial"))),
            visits=tuple(sorted(memory.visits.items())),
            time=memory.time,
            seen=memory.seen,
            episode=memory.episode,
            finished=tuple(sorted(memory.finished, key=str)),
        )

    def restore(self) -> Memory[State]:
        """Rebuild the memory.

        Returns:
            A memory that gives the same reads as the original.
        """
        actors = {entry.last.event.actor: entry for entry in self.actors if entry.last.event.actor is not None}
        expiry_queue = [(entry.last.event.ingestion_time, actor) for actor, entry in actors.items()]
        return Memory(
            nodes=HashTrieMap({entry.last.event.node: entry for entry in self.nodes}),
            actors=HashTrieMap(actors),
            visits=HashTrieMap(self.visits),
            expiry=HashTrieMap(dict(enumerate(expiry_queue))),
            time=self.time,
            seen=self.seen,
            episode=self.episode,
            finished=HashTrieSet(self.finished),
        )
