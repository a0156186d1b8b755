"""The specification: a step `(memory, group) -> (reads, next_memory)`, and replay as its left fold."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
from attrs import evolve, frozen
from toolz import accumulate, concat, curry, drop, frequencies, pipe, pluck

from tinymesh.fold.common.array_ops import NULL_INDEX
from tinymesh.fold.common.errors import InputError, OrderError
from tinymesh.fold.grouping import argsort_records, get_group_key, partition_into_groups, split_records
from tinymesh.fold.index.reachability import MAX_VISITORS, Reach
from tinymesh.fold.memory import Memory, MemoryEntry
from tinymesh.fold.records import Arrival, Candidate, Cell, Event, Group, Id, Message, Query, Read
from tinymesh.fold.relations import Relation

type StepResult[State] = tuple[tuple[Read[State], ...], Memory[State]]
type NodeEntries[State] = Mapping[Id, MemoryEntry[State]]

get_node = attrgetter("node")


@frozen
class Fold[State]:
    """The reference implementation of memory and queries, which processes one group at a time.

    Args:
        cell: The cell of each node.
        relation: The edges along which a query reads its node's in-neighbors.
        actor_cell: The cell of each actor, or None to keep no actor states.
        reach: The relation that selects a query's candidate actors.

    Raises:
        InputError: If only one of `actor_cell` and `reach` is given.

    >>> from tinymesh.fold.cells import last_value
    >>> fold = Fold(last_value(), Relation.of([("a", "b")]))
    >>> (read,) = fold.reads([Event(1, "a", 7.0), Event(3, "a", 9.0)], [Query(3, "b")])
    >>> read.messages
    (Message(source='a', weight=1.0, state=7.0, age=2),)
    """

    cell: Cell[State]
    relation: Relation | None = None
    actor_cell: Cell[State] | None = None
    reach: Reach | None = None

    def __attrs_post_init__(self) -> None:
        if (self.actor_cell is None) != (self.reach is None):
            raise InputError("actor_cell and reach must both be set or both be None")

    def step(self, memory: Memory[State], group: Group) -> StepResult[State]:
        """Answer a group's queries, and then apply its events.

        Args:
            memory: The memory before `group`. It is not modified.
            group: All events and queries at one time.

        Returns:
            A read for each of `group.queries`, and the memory after `group.events`.

        Raises:
            OrderError: If `group.time` is not after `memory.time`, or `group.episode` has already ended.
            InputError: If a record's time or episode differs from the group's.
        """
        if group.episode != memory.episode:
            memory = select_episode(memory, group.episode)
        if memory.time is not None and group.time <= memory.time:
            raise OrderError(
                f"time {group.time} is out of order after time {memory.time}: group times must strictly increase, "
                "so records with equal times must be in one group"
            )
        validate_group(group)
        reads = tuple([self._read_query(memory, query) for query in group.queries]) if group.queries else ()
        if not group.events:
            return reads, memory
        events, tied_nodes = sort_group_events(group.events)
        return reads, self.apply_events(memory, group.time, events, tied_nodes)

    def replay(self, groups: Iterable[Group], memory: Memory[State] | None = None) -> Iterator[StepResult[State]]:
        """Apply `step` to a stream of groups, lazily.

        Args:
            groups: Groups in time order within each episode.
            memory: The initial memory. By default it is empty.

        Returns:
            An iterator of each group's reads and the memory after it.

        Raises:
            InputError: During iteration, as `step` does.
        """

        def apply_group(previous: StepResult[State], group: Group) -> StepResult[State]:
            return self.step(previous[1], group)

        initial: StepResult[State] = (), Memory() if memory is None else memory
        results: Iterator[StepResult[State]] = drop(1, accumulate(apply_group, groups, initial))
        return results

    def reads(self, events: Iterable[Event], queries: Iterable[Query]) -> list[Read[State]]:
        """Answer queries from a table of events.

        Args:
            events: `Event` records in any order, or an `Events` table such as `log.events`.
            queries: Queries in any order.

        Returns:
            A read for each query, in the order of `queries`.

        Raises:
            InputError: If an event's `known_at` is before its `time`.
        """
        query_list = list(queries)
        query_count = len(query_list)
        records: list[Event | Query] = [*query_list, *events]
        order = argsort_records(records)
        sorted_records = map(records.__getitem__, order)
        if self.reach is None:
            sorted_reads = list(self._replay_node_reads(sorted_records))
        else:
            sorted_reads = pipe(sorted_records, partition_into_groups, self.replay, curry(pluck, 0), concat, list)
        ranks = np.argsort([index for index in order if index < query_count]).tolist()
        return [sorted_reads[rank] for rank in ranks]

    def read(self, memory: Memory[State], query: Query) -> Read[State]:
        """Answer one query.

        Args:
            memory: A memory that holds only events before `query.cutoff`.
            query: The query.

        Returns:
            The read of `query`.

        Raises:
            OrderError: If `query.cutoff` is not after `memory.time`, or `query.episode` has already ended.
        """
        memory = select_episode(memory, query.episode)
        if memory.time is not None and query.cutoff <= memory.time:
            raise OrderError(f"cutoff {query.cutoff} must be after time {memory.time}, which is already in memory")
        return self._read_query(memory, query)

    def apply_events(
        self, memory: Memory[State], time: int, events: Iterable[Event], tied_nodes: Collection[Id]
    ) -> Memory[State]:
        """Return `memory` after removing expired actors and applying `events` at `time`. No order is checked.

        `events` must be sorted by `get_content_key`. `tied_nodes` are the nodes with several events at `time`.
        """
        reach = self.reach
        if reach is not None:
            memory = remove_expired_actors(memory, time, reach.max_age)
        nodes = memory.nodes
        actors = memory.actors
        visits = memory.visits
        expiry = memory.expiry
        serial = memory.seen
        for event in events:
            node_entry = nodes.get(event.node)
            if self.actor_cell is None or reach is None or event.actor is None:
                arrival = create_arrival(event, time, event.node in tied_nodes, node_entry, None)
            else:
                actor_entry = actors.get(event.actor)
                if actor_entry is None:
                    expiry = expiry.insert(memory.expired + len(expiry), (time, event.actor))
                actor_entry = get_live_entry(actor_entry, time, reach.max_age)
                arrival = create_arrival(event, time, event.node in tied_nodes, node_entry, actor_entry)
                actors = actors.insert(event.actor, update_entry(self.actor_cell, actor_entry, arrival, time, serial))
                location = event.node, event.category
                visits = visits.insert(location, ((event.actor, serial), *visits.get(location, ()))[:MAX_VISITORS])
            nodes = nodes.insert(event.node, update_entry(self.cell, node_entry, arrival, time, serial))
            serial += 1
        return Memory(nodes, actors, visits, expiry, memory.expired, time, serial, memory.episode, memory.finished)

    def _replay_node_reads(self, sorted_records: Iterable[Event | Query]) -> Iterator[Read[State]]:
        """Yield the reads that `replay` gives for the groups of `sorted_records`, in a fold without actor states.

        No intermediate memory is returned, so a local `dict` replaces the persistent maps. Its entries have no
        serial number, which only actors and snapshots use.
        """
        nodes: dict[Id, MemoryEntry[State]] = {}
        current_episode = None
        for (episode, time), records in groupby(sorted_records, get_group_key):
            if episode != current_episode:
                current_episode = episode
                nodes.clear()
            group_events, queries = split_records(records, time)
            for query in queries:
                yield self._read_node(nodes, query, ())
            events, tied_nodes = sort_group_events(group_events)
            for event in events:
                entry = nodes.get(event.node)
                arrival = create_arrival(event, time, event.node in tied_nodes, entry, None)
                nodes[event.node] = update_entry(self.cell, entry, arrival, time, NULL_INDEX)

    def _read_query(self, memory: Memory[State], query: Query) -> Read[State]:
        candidates = () if self.reach is None else select_candidates(self.reach, memory, query)
        return self._read_node(memory.nodes, query, candidates)

    def _read_node(
        self, nodes: NodeEntries[State], query: Query, candidates: tuple[Candidate[State], ...]
    ) -> Read[State]:
        messages = () if self.relation is None else collect_messages(self.relation, nodes, query)
        entry = nodes.get(query.node)
        if entry is None:
            return Read(query, self.cell.initial, None, None, messages, candidates)
        age = None if entry.updated is None else query.cutoff - entry.updated
        return Read(query, entry.state, age, entry.last, messages, candidates)


def select_episode[State](memory: Memory[State], episode: Id | None) -> Memory[State]:
    """Return `memory` if `episode` is its current episode, and otherwise an empty memory for `episode`."""
    if episode == memory.episode:
        return memory
    if episode in memory.finished:
        raise OrderError(f"episode {episode!r} cannot resume after episode {memory.episode!r} has started")
    finished = memory.finished if memory.time is None else memory.finished.insert(memory.episode)
    return Memory(episode=episode, finished=finished)


def validate_group(group: Group) -> None:
    """Raise `InputError` if a record's ingestion time or episode differs from that of `group`."""
    for event in group.events:
        if event.ingestion_time != group.time or event.episode != group.episode:
            raise create_membership_error(event, group)
    for query in group.queries:
        if query.cutoff != group.time or query.episode != group.episode:
            raise create_membership_error(query, group)


def create_membership_error(record: Event | Query, group: Group) -> InputError:
    """Return the error for a `record` whose group key differs from that of `group`."""
    return InputError(f"{record} does not belong in the group with time={group.time}, episode={group.episode!r}")


def get_content_key(event: Event) -> tuple[object, ...]:
    """Return the key that orders a group's events: node, actor, categories, time, value and mask."""
    actor = () if event.actor is None else (event.actor,)
    # NaN sorts last, as it does in `Events.sort_rows`.
    values = [(False, value) if value == value else (True,) for value in flatten_value(event.value)]
    return event.node, actor, event.category, event.time, values, event.masked


def flatten_value(value: object) -> list[object]:
    """Return the scalars of `value`, which is a scalar, an array, or a nested tuple or list of them."""
    if isinstance(value, tuple | list):
        return [*flatten_value(element) for element in value]
    return list(value.ravel().tolist()) if isinstance(value, np.ndarray) else [value]


def sort_group_events(events: Sequence[Event]) -> tuple[Sequence[Event], Collection[Id]]:
    """Return `events` sorted by `get_content_key`, and the nodes that have more than one of them."""
    if len(events) <= 1:
        return events, ()
    nodes = list(map(get_node, events))
    if len(set(nodes)) == len(nodes):
        return sorted(events, key=get_node), ()
    return sorted(events, key=get_content_key), {node for node, count in frequencies(nodes).items() if count > 1}


def create_arrival[State](
    event: Event, time: int, tied: bool, node_entry: MemoryEntry[State] | None, actor_entry: MemoryEntry[State] | None
) -> Arrival:
    """Return the arrival of `event` at the ingestion time `time`, given the previous entries of its node and actor."""
    gap = None if node_entry is None else event.time - node_entry.last.event.time
    after_tie = node_entry is not None and node_entry.last.tied
    if actor_entry is None:
        return Arrival(event, gap, tied, after_tie)
    previous = actor_entry.last.event
    return Arrival(event, gap, tied, after_tie, time - previous.ingestion_time, (previous.node, previous.category))


def update_entry[State](
    cell: Cell[State], entry: MemoryEntry[State] | None, arrival: Arrival, time: int, serial: int
) -> MemoryEntry[State]:
    """Return the successor of `entry`, which is None before any event, after `cell` receives `arrival` at `time`."""
    state = cell.initial if entry is None else entry.state
    if cell.accepts is None or cell.accepts(arrival):
        return MemoryEntry(cell.update(state, arrival), time, arrival, serial)
    return MemoryEntry(state, None if entry is None else entry.updated, arrival, serial)


def get_live_entry[State](entry: MemoryEntry[State] | None, time: int, max_age: int) -> MemoryEntry[State] | None:
    """Return an actor's `entry`, or None if its latest event is more than `max_age` ticks before `time`."""
    return entry if entry is not None and time - entry.last.event.ingestion_time <= max_age else None


def remove_expired_actors[State](memory: Memory[State], time: int, max_age: int) -> Memory[State]:
    """Return `memory` without the queued actors whose latest event is more than `max_age` ticks before `time`."""
    actors = memory.actors
    expiry = memory.expiry
    front = memory.expired
    while front in expiry and time - expiry[front][0] > max_age:
        _, actor = expiry[front]
        expiry = expiry.remove(front)
        front += 1
        if (entry := get_live_entry(actors[actor], time, max_age)) is None:
            actors = actors.remove(actor)
        else:
            expiry = expiry.insert(front + len(expiry), (entry.last.event.ingestion_time, actor))
    return memory if front == memory.expired else evolve(memory, actors=actors, expiry=expiry, expired=front)


def collect_messages[State](relation: Relation, nodes: NodeEntries[State], query: Query) -> tuple[Message[State], ...]:
    """Return a message from each in-neighbor of `query.node` whose state has been updated."""
    messages = [
        Message(source, weight, entry.state, query.cutoff - entry.updated)
        for source, weight in relation.incoming.get(query.node, ())
        if (entry := nodes.get(source)) is not None and entry.updated is not None
    ]
    return tuple(messages)


def select_candidates[State](reach: Reach, memory: Memory[State], query: Query) -> tuple[Candidate[State], ...]:
    """Return the actor that `query` names, or else the `reach.candidates` live actors with the lowest rank."""
    edges_by_location = reach.incoming_locations.get(query.node, {})
    get_entry = memory.actors.get
    if query.actor is not None:
        if (entry := get_live_entry(get_entry(query.actor), query.cutoff, reach.max_age)) is None:
            return ()
        event = entry.last.event
        edge = edges_by_location.get((event.node, event.category), NULL_INDEX)
        return (Candidate(entry.state, query.cutoff - event.ingestion_time, entry.last, edge, 0),)
    ranked_actors = [
        (reach.rank_candidate(edge, age, passed), edge, passed, age, entry)
        for location, edge in edges_by_location.items()
        for passed, (actor, serial) in enumerate(memory.visits.get(location, ()))
        if (entry := get_entry(actor)) is not None
        and entry.serial == serial
        and (age := query.cutoff - entry.last.event.ingestion_time) <= reach.max_age
    ]
    best_actors = sorted(ranked_actors)[: reach.candidates]
    return tuple([Candidate(entry.state, age, entry.last, edge, passed) for _, edge, passed, age, entry in best_actors])
