"""The buffers that the kernels read for a batch of queries, and the one function that computes their content."""

from typing import Any, Self

import numpy as np
from attrs import frozen
from numpy.typing import ArrayLike, NDArray

from tinymesh.fold.common.array_ops import (
    Float32Array,
    FloatArray,
    Int32Array,
    Int64Array,
    IntArray,
    fill_nan,
    gather_rows,
)
from tinymesh.fold.features.candidates import CandidateObservations
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.queries import QUERY_FEATURES, QueryContext
from tinymesh.fold.features.registry import stack_columns
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.tiles import CHUNK_SIZE
from tinymesh.shell.inference.executors import SampleTables
from tinymesh.shell.runtime.device import Device, DeviceArray


@frozen(eq=False)
class InputBuffers:
    """The `tables` of a batch of queries, with each one's anchor, status, and seconds since its subject's last event.

    A row of `tables.state_indices` is the node's embedding row, and then a (state row, depth) pair for each read.
    Read 0 is the node's state. The others are the candidates' states, or one sampled message.
    `ahead` is as in `Queries`.
    """

    feature_spec: FeatureSpec
    tables: SampleTables
    anchor: FloatArray
    status: Int64Array
    elapsed: FloatArray
    ahead: Int32Array

    @classmethod
    def create_empty(cls, device: Device, spec: FeatureSpec, query_count: int) -> Self:
        """Allocate buffers for `query_count` queries. `tables.messages` has no columns, as those depend on weights."""
        row_count = round_up(query_count, CHUNK_SIZE)
        context_width = round_up(len(spec.column_names["queries"]))
        candidate_width = round_up(spec.candidate_count * len(spec.column_names["candidates"]))
        context, candidates, messages = (
            DeviceArray.create_zeros(device, (row_count, width), np.float32)
            for width in (context_width, candidate_width, 0)
        )
        state_indices = DeviceArray.create_zeros(device, (row_count, 3 + 2 * max(spec.candidate_count, 1)), np.int32)
        tables = SampleTables(query_count, context, candidates, messages, state_indices)
        ahead = np.zeros(query_count, np.int32)
        return cls(spec, tables, np.empty(query_count), np.empty(query_count, np.int64), np.empty(query_count), ahead)

    def __len__(self) -> int:
        return self.tables.sample_count

    @property
    def context(self) -> Float32Array:
        """The queries' input columns without padding."""
        return self.tables.context.host[: len(self), : len(self.feature_spec.column_names["queries"])]

    def pack_rows(
        self, rows: slice, query: QueryContext, idle_ticks: FloatArray, candidates: CandidateObservations | None
    ) -> None:
        """Write the result of `compute_inputs` to `rows`."""
        *inputs, anchor, status, elapsed = compute_inputs(self.feature_spec, query, idle_ticks, candidates)
        self.write_rows(rows, *inputs)
        self.anchor[rows] = anchor
        self.status[rows] = status
        self.elapsed[rows] = elapsed
        self.ahead[rows] = query.queries.ahead

    def write_rows(
        self, rows: slice | int, context: ArrayLike, candidates: ArrayLike, embedding_row: ArrayLike
    ) -> None:
        """Write the first three results of `compute_inputs`, which the kernels read, to `rows`."""
        spec = self.feature_spec
        self.tables.context.host[rows, : len(spec.column_names["queries"])] = context
        self.tables.candidates.host[rows, : spec.candidate_count * len(spec.column_names["candidates"])] = candidates
        self.tables.state_indices.host[rows, 0] = embedding_row

    def set_state_indices(self, rows: slice, first_read: int, positions: IntArray, depths: IntArray | int) -> None:
        """Point the reads of `rows` from `first_read` on at the states at `positions`, which is `[queries, reads]`."""
        pairs = self.tables.state_indices.host[rows, 1 + 2 * first_read :][:, : 2 * positions.shape[1]]
        pairs[:, ::2] = positions + 1
        pairs[:, 1::2] = depths

    def get_state_positions(self, read: int) -> Int64Array:
        """Return the position of the state that each query's `read` points at, or `NULL_INDEX`."""
        return self.tables.state_indices.host[: len(self), 1 + 2 * read].astype(np.int64) - 1

    def get_state_depths(self, read: int) -> Int64Array:
        """Return the number of events in the state that each query's `read` points at."""
        return self.tables.state_indices.host[: len(self), 2 + 2 * read].astype(np.int64)

    def copy_to_device(self) -> None:
        """Copy the tables that were written on the host to the device."""
        for table in self.tables.context, self.tables.candidates, self.tables.state_indices:
            table.copy_to_device()


def compute_inputs(
    spec: FeatureSpec, query: QueryContext, idle_ticks: FloatArray, candidates: CandidateObservations | None
) -> list[NDArray[Any]]:
    """Return each query's context, candidate inputs, embedding row, anchor, status and elapsed seconds.

    `idle_ticks` is the time since the last event at any node. The batch path and the stream share this function.
    """
    reader = spec.context_reader
    context = stack_columns(QUERY_FEATURES(spec, query))
    status, age = reader.assess_queries(spec, query, idle_ticks / spec.schema.ticks_per_second)
    embedding_rows = spec.node_embedding_rows
    embedding_row = gather_rows(embedding_rows, np.minimum(query.queries.node, len(embedding_rows) - 1))
    candidate_inputs = reader.encode_candidates(spec, query, candidates)
    return [context, candidate_inputs, embedding_row, query.anchor, status, fill_nan(age, 0)]
