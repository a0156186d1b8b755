"""The compiled replay of a log: scans along its sequences, and batches of queries that read their states."""

from collections.abc import Mapping
from functools import partial
from typing import Self

import numpy as np
from attrs import evolve, field, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Float32Array,
    Int32Array,
    append_sentinel_row,
    create_chunk_slices,
)
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.replay_index import MessageIndex, QueryReads, ReplayIndex
from tinymesh.fold.index.asof_join import Messages, Sequences
from tinymesh.fold.index.columns import Events, Queries
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import EMBEDDING_INDEX_COUNT, CellGraph, Network
from tinymesh.shell.inference.executors import MemoryTables, SampleTables
from tinymesh.shell.inference.input_buffers import InputBuffers
from tinymesh.shell.inference.model import Model
from tinymesh.shell.kernels.scan_ops import (
    DeviceTable,
    Scan,
    allocate_event_table,
    gather_messages,
    sort_sequences_by_length,
)
from tinymesh.shell.runtime.device import Device, DeviceArray
from tinymesh.shell.runtime.thread_pool import map_parallel

ROW_CHUNK_SIZE = 8192


@frozen(eq=False)
class QueryBatch:
    """The input `buffers` and the `messages` of some queries, with the counts of their `QueryReads`."""

    buffers: InputBuffers
    messages: MessageIndex
    incidence_count: int
    message_count: int

    @classmethod
    def from_reads(cls, device: Device, spec: FeatureSpec, reads: QueryReads) -> Self:
        """Compute the inputs of `reads` in parallel, and copy them to `device`."""
        buffers = InputBuffers.create_empty(device, spec, len(reads.queries))

        def pack_chunk(rows: slice) -> None:
            context = reads.create_query_context(spec, rows)
            buffers.pack_rows(rows, context, reads.compute_idle_ticks(rows), reads.observe_candidates(rows))
            buffers.set_state_indices(rows, 0, reads.state_positions[rows], reads.state_depths[rows])

        list(map_parallel(pack_chunk, create_chunk_slices(len(buffers), ROW_CHUNK_SIZE)))
        buffers.copy_to_device()
        return cls(buffers, reads.messages, reads.incidence_count, reads.message_count)

    def sample_messages(self, rng: np.random.Generator) -> None:
        """Point read 1 of each query at one of its messages, sampled by weight with `rng`."""
        draws = rng.random(len(self.buffers))
        depths = self.messages.compute_depths()

        def sample_chunk(messages: Messages) -> None:
            ends = np.cumsum(messages.counts)
            cumulative_weight = np.append(0, np.cumsum(messages.weight))
            thresholds = cumulative_weight[ends - messages.counts] + draws[messages.rows]
            sampled_ends = cumulative_weight.searchsorted(thresholds, "right")
            sampled = np.minimum(sampled_ends, ends) - 1
            sampled_positions = append_sentinel_row(messages.position, NULL_INDEX)[sampled]
            positions = np.where(messages.counts, sampled_positions, NULL_INDEX)[:, None]
            self.buffers.set_state_indices(messages.rows, 1, positions, depths[positions])

        self.messages.map_messages(sample_chunk)
        self.buffers.copy_to_device()


@frozen(eq=False)
class ScanTable:
    """The cell `inputs` of one memory's events in sequence order, and its `sequences` sorted by length."""

    inputs: Float32Array
    sequences: Int32Array


@frozen(eq=False)
class ScanSource:
    """All that scan tables are built from. It holds no other index, so those can be freed first."""

    spec: FeatureSpec
    events: Events
    event_inputs: Float32Array
    sequences: Mapping[str, Sequences]

    @classmethod
    def from_index(cls, index: ReplayIndex) -> Self:
        """Take the parts of `index` that `build_table` needs."""
        return cls(index.spec, index.events, index.event_inputs, index.sequences)

    def build_table(self, memory_name: str, *, has_embeddings: bool) -> ScanTable:
        """Lay out the events of a memory. With `has_embeddings`, each row ends with its two embedding indexes."""
        sequences = self.sequences[memory_name]
        width = self.event_inputs.shape[1]
        table = allocate_event_table(len(sequences), width + EMBEDDING_INDEX_COUNT if has_embeddings else width)

        def fill_chunk(positions: slice) -> None:
            rows = sequences.rows[positions]
            chunk = table[1:][positions]
            chunk[:, :width] = self.event_inputs.take(rows, 0)
            if has_embeddings:
                chunk[:, width] = self.spec.node_embedding_rows.take(self.events.node[rows], mode="clip")
                chunk[:, width + 1] = self.spec.category_embedding_rows.take(self.events.category[rows], mode="clip")

        list(map_parallel(fill_chunk, create_chunk_slices(len(sequences), ROW_CHUNK_SIZE)))
        return ScanTable(table, sort_sequences_by_length(sequences.is_start))


@frozen(eq=False)
class BatchReplay:
    """A log's `index` on a `device`. `scan_tables` holds any memories' tables that were built in advance."""

    device: Device
    index: ReplayIndex
    scan_tables: Mapping[str, ScanTable] = field(factory=frozendict)

    @classmethod
    def from_events(cls, device: Device, spec: FeatureSpec, *logs: Events) -> Self:
        """Replay the concatenation of `logs`, whose codes are those of `spec`."""
        return cls(device, spec.context_reader.index_events(spec, *logs, mapper=map_parallel))

    @property
    def events(self) -> Events:
        """The events to whose rows the index refers."""
        return self.index.events

    def build_query_batch(self, queries: Queries) -> QueryBatch:
        """Return everything that `queries` read except the states."""
        return QueryBatch.from_reads(self.device, self.index.spec, self.index.read_queries(queries))

    def create_scan(self, memory_name: str, cell: CellGraph) -> Scan:
        """Return the scan of `cell` along the sequences of a memory."""
        table = self.scan_tables.get(memory_name)
        if table is None:
            table = ScanSource.from_index(self.index).build_table(memory_name, has_embeddings=cell.embedding_size > 0)
        return Scan(self.device, cell, table.inputs, table.sequences)


@frozen(eq=False)
class MemoryStates:
    """The states of a `network`'s memories after every event of a `replay`, computed with `weights`."""

    replay: BatchReplay
    network: Network
    weights: DeviceTable
    memories: MemoryTables

    @classmethod
    def from_model(cls, replay: BatchReplay, model: Model) -> Self:
        """Scan with the weights of `model`. Each scan's inputs are freed, since only training reads them again."""
        network = model.network
        weights = DeviceArray(replay.device, network.flatten_weights(model.weights))
        no_inputs = DeviceArray.create_zeros(replay.device, (0,), np.float32)
        memories = {
            name: (run_scan(replay.create_scan(name, cell), network, name, weights), no_inputs)
            for name, cell in network.memories
        }
        return cls(replay, network, weights, memories)

    def build_tables(self, batch: QueryBatch) -> SampleTables:
        """Return the tables of `batch`, with its mean message states if the network reads those."""
        tables = batch.buffers.tables
        message_width = round_up(self.network.head.get_source_sizes("input").get("messages", 0))
        shape = (len(tables.state_indices.host), message_width)
        tables = evolve(tables, messages=DeviceArray.create_zeros(self.replay.device, shape, np.float32))
        self.gather_message_states(batch, tables)
        return tables

    def gather_message_states(self, batch: QueryBatch, tables: SampleTables) -> None:
        """Write the weighted mean state of each query's messages in `batch` to `tables.messages`."""
        if tables.messages.host.size:
            node_states, _ = self.memories["node"]
            batch.messages.map_messages(partial(gather_messages, tables.messages, 0, node_states))


def run_scan(scan: Scan, network: Network, memory_name: str, weights: DeviceTable) -> DeviceTable:
    """Run the `scan` of a memory with its part of the flat `weights` of `network`, and return its states."""
    return scan(weights, network.get_weight_offset(memory_name), network.embedding_offset)
