"""The events at a stream's latest time, applied incrementally.

Tied events apply in content order, so a new event may sort before events that are already applied. Only the events
that follow it at its node or actor, transitively, are undone and reapplied. Events that arrive in content order
therefore take amortized constant time each.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import islice
from typing import Any, Literal, NamedTuple

from attrs import evolve
from rpds import HashTrieMap, List

from tinymesh.fold.memory import Memory
from tinymesh.fold.records import Event, Id
from tinymesh.fold.step import Fold, get_content_key, select_episode, sort_group_events
from tinymesh.shell.streaming.model_fold import CellState

type EntityKey = tuple[Literal["node", "actor"], Id]
type UndoLog = HashTrieMap[EntityKey, List[UndoRecord]]
"""The applied events of each node and actor, last in content order first."""

EMPTY_LIST: List[Any] = List()


class UndoRecord(NamedTuple):
    """An applied event, its (content key, serial number), and the memory before it."""

    event: Event
    sort_key: tuple[Any, ...]
    previous_memory: Memory[CellState]


class PendingGroup(NamedTuple):
    """The events at the latest time, to which more may be added.

    Attributes:
        base_memory: The memory before the group.
        events: The group's events, newest first.
        latest: The first of `events`, or None if there is none.
        memory: The memory after the oldest `applied_count` events, as far as any query can tell.
        applied_count: The number of events that `memory` includes.
        undo_log: None until an event is added after the first were applied.
        is_exact: False once an event was undone, which invalidates the event count and expiry queue of `memory`.
    """

    base_memory: Memory[CellState]
    events: List[Event]
    latest: Event | None
    memory: Memory[CellState]
    applied_count: int = 0
    undo_log: UndoLog | None = None
    is_exact: bool = True

    @classmethod
    def create_empty(cls, memory: Memory[CellState], episode: Id | None) -> PendingGroup:
        """Return a group of `episode` that follows `memory` and has no event yet."""
        memory = select_episode(memory, episode)
        return cls(memory, EMPTY_LIST, None, memory)

    @classmethod
    def from_events(cls, memory: Memory[CellState], events: Sequence[Event]) -> PendingGroup:
        """Return the group of the tied `events`, given in arrival order, that follows `memory`."""
        return reduce(cls.add_event, events, cls.create_empty(memory, events[0].episode if events else memory.episode))

    def add_event(self, event: Event) -> PendingGroup:
        """Return the group with the tied `event` added but not applied."""
        events = self.events.push_front(event)
        return PendingGroup(
            self.base_memory, events, event, self.memory, self.applied_count, self.undo_log, self.is_exact
        )

    def list_unapplied_events(self) -> list[Event]:
        """Return the events that `memory` does not include."""
        return list(islice(self.events, len(self.events) - self.applied_count))


def apply_group(fold: Fold[CellState], group: PendingGroup) -> PendingGroup:
    """Return `group` with all of its events applied."""
    event_count = len(group.events)
    if group.applied_count == event_count:
        return group
    if not group.applied_count:
        return PendingGroup(group.base_memory, group.events, group.latest, replay_group(fold, group), event_count)
    group = ensure_undo_log(fold, group)
    events = group.list_unapplied_events()
    group, undone_events = undo_successors(fold, group, events)
    return apply_with_undo_log(fold, group, [*events, *undone_events])._replace(applied_count=event_count)


def compute_exact_memory(fold: Fold[CellState], group: PendingGroup) -> Memory[CellState]:
    """Return the memory after `group`, from which the fold can continue."""
    if group.is_exact:
        group = apply_group(fold, group)
    return group.memory if group.is_exact else replay_group(fold, group)


def replay_group(fold: Fold[CellState], group: PendingGroup) -> Memory[CellState]:
    """Return the result of applying all events of `group` to its base memory in one step."""
    events, tied_nodes = sort_group_events(list(group.events))
    return fold.apply_events(group.base_memory, events[0].ingestion_time, events, tied_nodes)


def list_entity_keys(fold: Fold[CellState], event: Event) -> tuple[EntityKey, ...]:
    """Return the keys of the node and any actor whose states `event` updates."""
    if event.actor is None or fold.actor_cell is None:
        return (("node", event.node),)
    return ("node", event.node), ("actor", event.actor)


def push_undo_record(fold: Fold[CellState], undo_log: UndoLog, event: Event, memory: Memory[CellState]) -> UndoLog:
    """Return `undo_log` with a record that `event` was applied to `memory`."""
    record = UndoRecord(event, (get_content_key(event), memory.seen), memory)
    for key in list_entity_keys(fold, event):
        undo_log = undo_log.insert(key, undo_log.get(key, EMPTY_LIST).push_front(record))
    return undo_log


def ensure_undo_log(fold: Fold[CellState], group: PendingGroup) -> PendingGroup:
    """Return `group` with an undo log. Events that were applied together in one step become unapplied."""
    if group.undo_log is not None:
        return group
    if group.applied_count > 1:
        return group._replace(memory=group.base_memory, applied_count=0, undo_log=HashTrieMap())
    *_, first_event = group.events
    return group._replace(undo_log=push_undo_record(fold, HashTrieMap(), first_event, group.base_memory))


def undo_successors(
    fold: Fold[CellState], group: PendingGroup, new_events: Sequence[Event]
) -> tuple[PendingGroup, list[Event]]:
    """Undo the applied events whose results depend on `new_events`. Return the group and the undone events."""
    undo_log = group.undo_log
    assert undo_log is not None
    worklist: list[tuple[EntityKey, tuple[Any, ...]]] = []
    for event in new_events:
        worklist += [(key, (get_content_key(event), math.inf)) for key in list_entity_keys(fold, event)]
        if len(undo_log.get(("node", event.node), EMPTY_LIST)) == 1:
            # The node's only event becomes tied, so it is undone whatever its sort key.
            worklist.append((("node", event.node), ()))

    memory = group.memory
    undone_events = []
    while worklist:
        key, min_sort_key = worklist.pop()
        records = undo_log.get(key, EMPTY_LIST)
        for record in records:
            if record.sort_key < min_sort_key:
                break
            records = records.drop_first()
            memory = restore_entity(memory, key, record)
            worklist += [(other, record.sort_key) for other in list_entity_keys(fold, record.event) if other != key]
            if key[0] == "node":
                undone_events.append(record.event)
        undo_log = undo_log.insert(key, records)
    is_exact = group.is_exact and not undone_events
    return group._replace(memory=memory, undo_log=undo_log, is_exact=is_exact), undone_events


def restore_entity(memory: Memory[CellState], key: EntityKey, record: UndoRecord) -> Memory[CellState]:
    """Return `memory` with the node or actor `key` as it was before `record`."""
    kind, entity = key
    previous = record.previous_memory
    if kind == "actor":
        return evolve(memory, actors=copy_entry(previous.actors, memory.actors, entity))
    visits = copy_entry(previous.visits, memory.visits, (entity, record.event.category))
    return evolve(memory, nodes=copy_entry(previous.nodes, memory.nodes, entity), visits=visits)


def copy_entry[K, V](source: HashTrieMap[K, V], destination: HashTrieMap[K, V], key: K) -> HashTrieMap[K, V]:
    """Return `destination` with the value of `key` in `source`, or without `key` if `source` lacks it."""
    return destination.insert(key, source[key]) if key in source else destination.discard(key)


def apply_with_undo_log(fold: Fold[CellState], group: PendingGroup, events: Sequence[Event]) -> PendingGroup:
    """Apply `events` one by one. Each must sort after the applied events of its node and actor."""
    undo_log = group.undo_log
    assert undo_log is not None
    counts = Counter(event.node for event in events)
    tied_nodes = {node for node, count in counts.items() if count + len(undo_log.get(("node", node), EMPTY_LIST)) > 1}
    memory = group.memory
    for event in sorted(events, key=get_content_key):
        undo_log = push_undo_record(fold, undo_log, event, memory)
        memory = fold.apply_events(memory, event.ingestion_time, (event,), tied_nodes)
    return group._replace(memory=memory, undo_log=undo_log)
