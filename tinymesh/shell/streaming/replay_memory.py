"""Conversion of a compiled replay's state tables to the pure fold's `Memory`."""

import numpy as np

from tinymesh.fold.common.array_ops import NULL_INDEX, Float32Array, Int64Array, IntArray
from tinymesh.fold.index.columns import Events
from tinymesh.fold.memory import Memory, MemoryEntry, Snapshot, Visit
from tinymesh.fold.records import Arrival, Event, Location
from tinymesh.shell.inference.batch_replay import MemoryStates
from tinymesh.shell.streaming.model_fold import EMPTY_VECTOR, CellState

type Entries = tuple[MemoryEntry[CellState], ...]


def build_memory(states: MemoryStates) -> Memory[CellState]:
    """Return the memory after the events of `states`, which must all belong to one episode."""
    events = states.replay.index.events
    if not len(events):
        return Memory()
    builder = EntryBuilder(states)
    snapshot = Snapshot(
        nodes=builder.build_node_entries(),
        actors=builder.build_actor_entries(),
        visits=tuple(collect_visits(events, states.replay.index.find_recent_visits()).items()),
        time=int(events.time[-1]),
        seen=len(events),
        episode=events.names.episodes[events.episode[-1]],
        finished=(),
    )
    return snapshot.restore()


def get_location(events: Events, row: int) -> Location:
    """Return the node and categories of the event at `row`."""
    return events.names.nodes[events.node[row]], events.names.categories[events.category[row]]


def collect_visits(events: Events, rows: IntArray) -> dict[Location, tuple[Visit, ...]]:
    """Return the visits at `rows`, which are oldest first, by location and newest first."""
    visits: dict[Location, tuple[Visit, ...]] = {}
    for row in rows.tolist():
        location = get_location(events, row)
        visits[location] = ((events.names.actors[events.actor[row]], row), *visits.get(location, ()))
    return visits


class EntryBuilder:
    """Builds the memory entries of nodes and actors from a replay."""

    def __init__(self, states: MemoryStates) -> None:
        self._index = states.replay.index
        self._events = self._index.events
        self._gaps = self._index.asof_index.compute_gaps()
        self._event_time = self._events.event_time
        self._previous_actor_rows = self._index.get_previous_actor_rows()
        self._state_tables: dict[str, Float32Array] = {
            name: table.copy_to_host() for name, (table, _) in states.memories.items()
        }

    def build_node_entries(self) -> Entries:
        """Return the entry of each node that has an event."""
        node = self._events.node
        updates = self._index.sequences["node"]
        last_positions = updates.get_last_positions()
        position_by_node = np.full(len(self._events.names.nodes), NULL_INDEX)
        position_by_node[node[updates.rows[last_positions]]] = last_positions
        node_sequences = self._index.asof_index.node_sequences
        rows = node_sequences.rows[node_sequences.get_last_positions()]
        return self._build_entries("node", rows, position_by_node[node[rows]])

    def build_actor_entries(self) -> Entries:
        """Return the entry of each actor that has not expired."""
        rows, positions = self._index.find_live_actors(int(self._events.time[-1]))
        return self._build_entries("actor", rows, positions) if len(rows) else ()

    def _build_entries(self, name: str, rows: IntArray, positions: Int64Array) -> Entries:
        """Return the entries whose latest events are at `rows`, and whose states are at `positions` of `name`."""
        entries = []
        update_rows = self._index.sequences[name].rows
        for event, row, position in zip(self._events[rows].records(), rows.tolist(), positions.tolist(), strict=True):
            update_time = None if position == NULL_INDEX else self._events.time.item(update_rows.item(position))
            arrival = self._build_arrival(event, row)
            entries.append(MemoryEntry(self._build_state(name, position), update_time, arrival, row))
        return tuple(entries)

    def _build_arrival(self, event: Event, row: int) -> Arrival:
        gaps = self._gaps
        gap = None if gaps.previous[row] == NULL_INDEX else int(gaps.ticks[row])
        is_tied = bool(gaps.tied[row])
        is_after_tie = bool(gaps.after_tie[row])
        previous_row = int(self._previous_actor_rows[row])
        if previous_row == NULL_INDEX:
            return Arrival(event, gap, is_tied, is_after_tie)
        hop = event.ingestion_time - int(self._events.time[previous_row])
        return Arrival(event, gap, is_tied, is_after_tie, hop, get_location(self._events, previous_row))

    def _build_state(self, name: str, position: int) -> CellState:
        index = self._index
        update_rows = index.sequences[name].rows
        row = update_rows[position]
        event_count = int(index.depths[name][position])
        times = self._event_time[update_rows[position - event_count + 1 : position + 1]] if event_count else [0]
        table = self._state_tables.get(name)
        return CellState(
            hidden=EMPTY_VECTOR if table is None else table[position + 1].copy(),
            inputs=index.event_inputs[row].copy(),
            measurement=float(index.asof_index.measurements[row]),
            event_count=event_count,
            first_time=int(times[0]),
            last_time=int(np.max(times)),
        )
