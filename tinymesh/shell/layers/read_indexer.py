"""The as-of index of the memory layers: where each state is stored, and which states each query reads."""

from typing import NamedTuple, Self

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    Int32Array,
    Int64Array,
    argsort_stable,
    concatenate_ranges,
)
from tinymesh.fold.index.asof_join import Horizon, Messages, Sequences
from tinymesh.fold.index.columns import Events, Queries
from tinymesh.fold.relations import Relation
from tinymesh.shell.compiler.tiles import CHUNK_SIZE
from tinymesh.shell.kernels.scan_ops import GatherIndex, sort_sequences_by_length
from tinymesh.shell.runtime.device import allocate_aligned


class PackedIndices(NamedTuple):
    """The packed scan's index arrays. States are stored time step by time step, in groups of `CHUNK_SIZE` sequences.

    `sequences` has a pair for each sequence, longest first: its group's first index in `step_offsets`, and its length.
    `step_offsets` has the first state row of each time step of each group. `input_rows` has each state's input row.
    """

    sequences: Int32Array
    step_offsets: Int32Array
    input_rows: Int32Array


@frozen(eq=False)
class StateReads:
    """The reads of some queries: the position of each one's node state, or `NULL_INDEX`, and its `messages`."""

    positions: Int64Array
    messages: Messages


@frozen(eq=False)
class ReadIndexer:
    """Indexes queries against sorted `events`. `state_rows` maps positions to state rows, and `NULL_INDEX` to row 0."""

    events: Events
    relation: Relation
    sequences: Sequences
    layout: PackedIndices
    state_rows: Int32Array

    @classmethod
    def from_events(cls, events: Events, relation: Relation) -> Self:
        """Lay out the states of `events`. The layout's `input_rows` refer to the rows of `events`."""
        sequences = Sequences.from_events(events, events.node)
        sequence_table, step_offsets, state_rows = pack_sequences(sequences.is_start)
        input_rows = allocate_aligned((len(events) + 1,), np.int32)
        input_rows[state_rows[:-1]] = sequences.rows[:-1]
        layout = PackedIndices(sequence_table, step_offsets, input_rows)
        # Indexing reads no values, so the indexer must not keep them in memory.
        return cls(evolve(events, values=np.zeros((len(events), 0))), relation, sequences, layout, state_rows)

    def find_reads(self, queries: Queries) -> StateReads:
        """Return the states that `queries` read, for one slice from `partition_queries`."""
        horizon = Horizon.from_queries(self.events, queries)
        return StateReads(
            self.sequences.find_latest(queries.node, horizon),
            Messages.from_relation(self.relation, self.sequences, queries.node, horizon, slice(0, len(queries))),
        )

    def build_gather_indices(self, reads: StateReads) -> tuple[GatherIndex, GatherIndex]:
        """Return the gathers of each query's node state, and of the weighted mean of its neighbors' states."""
        query_count = len(reads.positions)
        messages = reads.messages
        node_index = GatherIndex(
            np.ones(query_count, np.float32),
            self.state_rows.take(reads.positions),
            np.arange(query_count + 1, dtype=np.int32),
        )
        neighbor_rows = self.state_rows.take(messages.position)
        return node_index, GatherIndex.from_counts(messages.weight, neighbor_rows, messages.counts)


def pack_sequences(is_start: BoolArray) -> tuple[Int32Array, Int32Array, Int32Array]:
    """Return `sequences`, `step_offsets` and `state_rows` for the sequences that `is_start` marks."""
    table = sort_sequences_by_length(is_start)
    table = table[: np.count_nonzero(table[:, 1])]
    group_lengths = table[::CHUNK_SIZE, 1]
    group_first_steps = np.cumsum(group_lengths) - group_lengths
    # The rank by length of each sequence, in position order.
    ranks = argsort_stable(table[:, 0].astype(np.int64))
    lengths = table[ranks, 1].astype(np.int64)
    steps = concatenate_ranges(group_first_steps[ranks // CHUNK_SIZE], lengths)
    step_offsets = np.cumsum(np.append(1, np.bincount(steps)), dtype=np.int32)
    state_rows = np.empty(len(is_start) + 1, np.int32)
    lanes = np.repeat((ranks % CHUNK_SIZE).astype(np.int32), lengths)
    event_state_rows = state_rows[:-1]
    np.add(step_offsets.take(steps), lanes, out=event_state_rows)
    state_rows[NULL_INDEX] = 0
    table[:, 0] = np.repeat(group_first_steps, CHUNK_SIZE)[: len(table)]
    return table.ravel(), step_offsets, state_rows
