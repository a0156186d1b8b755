"""A `MemoryLayer`'s precomputed index."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import NDArray
from tinygrad import Tensor

from tinymesh.fold.common.array_ops import (
    Float32Array,
    Int32Array,
    IntArray,
    argsort_stable,
    mark_duplicates,
    mark_run_starts,
)
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.index.asof_join import partition_queries
from tinymesh.fold.index.columns import Queries
from tinymesh.shell.kernels.scan_ops import GatherIndex
from tinymesh.shell.layers.array_log import ArrayLog
from tinymesh.shell.layers.read_indexer import ReadIndexer


@frozen(eq=False)
class MemoryIndex:
    """The states that some queries read. It depends on no weight or input, so every training step can reuse it.

    `layout` holds `PackedIndices`. `forward_gather` is a `GatherIndex` from states to reads, and `backward_gather` its
    transpose. `ties` is the result of `find_ties`, or empty if no events share their node and time.
    """

    event_count: int
    query_count: int
    reads_per_query: int
    layout: tuple[Tensor, ...]
    forward_gather: tuple[Tensor, ...]
    backward_gather: tuple[Tensor, ...]
    ties: tuple[Tensor, ...]
    _device_copies: dict[str, Self] = field(factory=dict, init=False, repr=False)

    @classmethod
    def from_log(cls, log: ArrayLog, *, include_neighbors: bool) -> Self:
        """Index each query's node state, followed by its neighbors' mean state if `include_neighbors`."""
        event_count = len(log.time)
        query_count = len(log.queries)
        if not (event_count and query_count):
            raise InputError(
                f"a memory layer needs at least one event and one query, got {event_count} and {query_count}"
            )
        events, original_rows = log.sort_events(np.zeros((event_count, 0)))
        indexer = ReadIndexer.from_events(events, log.relation)
        reads_per_query = 2 if include_neighbors else 1
        read_rows, state_rows, weights = list_gather_entries(indexer, log.queries, reads_per_query)
        tied_rows, tie_groups = find_ties(indexer)
        return cls(
            event_count,
            query_count,
            reads_per_query,
            to_tensors(indexer.layout._replace(input_rows=original_rows[indexer.layout.input_rows].astype(np.int32))),
            to_tensors(compress_rows(read_rows, state_rows, weights, query_count * reads_per_query)),
            to_tensors(compress_rows(state_rows, read_rows, weights, event_count + 1)),
            to_tensors((tied_rows, tie_groups)) if len(tied_rows) else (),
        )

    def to_device(self, device_name: str) -> Self:
        """Return a copy with the kernels' arrays on `device_name`. It is cached, so that training uploads them once."""
        if device_name not in self._device_copies:
            self._device_copies[device_name] = evolve(
                self,
                layout=upload_tensors(self.layout, device_name),
                forward_gather=upload_tensors(self.forward_gather, device_name),
                backward_gather=upload_tensors(self.backward_gather, device_name),
            )
        return self._device_copies[device_name]


def to_tensors(arrays: Iterable[NDArray[Any]]) -> tuple[Tensor, ...]:
    """Return `arrays` as CPU tensors. An empty array gets one unused element, as a buffer cannot be empty."""
    return tuple(Tensor(array if len(array) else np.zeros(1, array.dtype), device="CPU") for array in arrays)


def upload_tensors(tensors: Iterable[Tensor], device_name: str) -> tuple[Tensor, ...]:
    """Return `tensors` realized on `device_name`."""
    copies = tuple(tensor.to(device_name) for tensor in tensors)
    Tensor.realize(*copies)
    return copies


def list_gather_entries(
    indexer: ReadIndexer, queries: Queries, reads_per_query: int
) -> tuple[IntArray, IntArray, Float32Array]:
    """Return the read row, state row and weight of each nonzero entry of the gather matrix, node states first."""
    entries: list[list[tuple[IntArray, IntArray, Float32Array]]] = [[] for _ in range(reads_per_query)]
    for query_slice in partition_queries(indexer.relation, queries.node):
        first_read_rows = np.arange(query_slice.start, query_slice.stop) * reads_per_query
        gather_indices = indexer.build_gather_indices(indexer.find_reads(queries[query_slice]))
        for read_offset, index in enumerate(gather_indices[:reads_per_query]):
            read_rows = np.repeat(first_read_rows + read_offset, np.diff(index.offsets))
            has_state = index.rows != 0
            entries[read_offset].append((read_rows[has_state], index.rows[has_state], index.weights[has_state]))
    read_rows, state_rows, weights = map(np.concatenate, zip(*(*chunks for chunks in entries), strict=True))
    return read_rows, state_rows, weights


def find_ties(indexer: ReadIndexer) -> tuple[Int32Array, Int32Array]:
    """Return the state rows of the events that share their node and time, and an id of each one's tie."""
    sequences = indexer.sequences
    groups = np.cumsum(sequences.is_start | mark_run_starts(indexer.events.time[sequences.rows[:-1]]), dtype=np.int32)
    is_tied = mark_duplicates(groups)
    return indexer.state_rows[:-1][is_tied], groups[is_tied]


def compress_rows(output_rows: IntArray, table_rows: IntArray, weights: Float32Array, row_count: int) -> GatherIndex:
    """Convert a sparse matrix with `row_count` rows from coordinate form to CSR."""
    order = argsort_stable(output_rows.astype(np.int64, copy=False))
    return GatherIndex.from_counts(weights[order], table_rows[order], np.bincount(output_rows, minlength=row_count))
