"""The memory layer's forward pass on NumPy arrays, with ages. Queries are indexed in chunks, to bound memory."""

from functools import partial

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Float32Array,
    FloatArray,
    Int64Array,
    argsort_stable,
    take_with_default,
)
from tinymesh.fold.index.asof_join import partition_queries
from tinymesh.fold.index.columns import Events, Queries, compute_sort_key
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import CellGraph
from tinymesh.shell.kernels.scan_ops import DeviceTable, gather_weighted_rows
from tinymesh.shell.layers.array_log import ArrayLog
from tinymesh.shell.layers.packed_replay import PackedReplay
from tinymesh.shell.layers.read_indexer import PackedIndices, ReadIndexer
from tinymesh.shell.runtime.device import Device, DeviceArray
from tinymesh.shell.runtime.thread_pool import map_parallel, run_concurrently

AGE_COLUMN_COUNT = 4
"""The float32 columns that hold two float64 ages at the end of a result row, so that one move reorders the row."""


@frozen(eq=False)
class MemoryReads:
    """The reads of some queries. Where there is no earlier event, a state is zeros and an age is NaN.

    Attributes:
        state: The state of the query's node, with shape `[queries, hidden]`.
        age: The cutoff minus the time of that state's last event, with shape `[queries]`.
        neighbours: The weighted mean of the incoming neighbors' states, with shape `[queries, hidden]`.
        neighbour_age: The weighted mean of those states' ages, with shape `[queries]`.
    """

    state: Float32Array
    age: FloatArray
    neighbours: Float32Array
    neighbour_age: FloatArray


def compute_reads(
    device: Device, cell: CellGraph, weights: Float32Array, log: ArrayLog, inputs: FloatArray
) -> MemoryReads:
    """Replay `log` through `cell`, with flat `weights` and `inputs` of shape `[events, inputs]`."""
    events, queries, query_rows = sort_log(log, inputs)
    indexer, query_slices = run_concurrently(
        partial(ReadIndexer.from_events, events, log.relation), partial(partition_queries, log.relation, queries.node)
    )
    states = DeviceArray.create_zeros(device, (len(events) + 2, round_up(cell.state_size)), np.float32)
    compute_states(cell, states, weights, events.values, indexer.layout)
    del events  # Free the sorted values before the results are allocated.
    read_width = round_up(cell.hidden_size)
    results = np.empty((len(queries), 2 * read_width + AGE_COLUMN_COUNT), np.float32)

    def process_chunk(query_slice: slice) -> None:
        scatter_rows(results, query_rows[query_slice], read_chunk(indexer, states, queries[query_slice], read_width))

    list(map_parallel(process_chunk, query_slices))
    age, neighbor_age = view_ages(results).T
    return MemoryReads(
        results[:, : cell.hidden_size], age, results[:, read_width:][:, : cell.hidden_size], neighbor_age
    )


def compute_states(
    cell: CellGraph, states: DeviceTable, weights: Float32Array, inputs: FloatArray, layout: PackedIndices
) -> None:
    """Upload `weights`, `inputs` and `layout`, and write the state after every event to `states`."""
    upload_array = partial(DeviceArray, states.device)
    device_inputs = upload_array(inputs.astype(np.float32, copy=False))
    PackedReplay(cell, states, device_inputs, upload_array(weights), list(map(upload_array, layout))).compute_states()


def sort_log(log: ArrayLog, inputs: FloatArray) -> tuple[Events, Queries, Int64Array]:
    """Return the sorted events, the queries in time order, for cache locality, and each query's original row."""
    if log.has_default_queries:
        events, order = log.sort_events(inputs)
        return events, Queries.from_columns(events.time, events.node, episode=events.episode), order

    def sort_queries() -> tuple[Queries, Int64Array]:
        order = argsort_stable(compute_sort_key(log.queries.episode, log.queries.cutoff))
        return log.queries[order], order

    sorted_events, sorted_queries = run_concurrently(partial(log.sort_events, inputs), sort_queries)
    return sorted_events[0], *sorted_queries


def read_chunk(indexer: ReadIndexer, states: DeviceTable, queries: Queries, read_width: int) -> Float32Array:
    """Return a row for each of `queries`: its node's state, its neighbors' mean state, and both ages."""
    reads = indexer.find_reads(queries)
    output = DeviceArray.create_zeros(states.device, (len(queries), 2 * read_width + AGE_COLUMN_COUNT), np.float32)
    for block, index in enumerate(indexer.build_gather_indices(reads)):
        device_index = index.to_device(states.device)
        gather_weighted_rows(output, states, device_index, column_count=read_width, first_column=block * read_width)
    results = output.copy_to_host()
    event_times = indexer.events.time
    event_rows = indexer.sequences.rows
    update_times = take_with_default(event_times, event_rows[reads.positions], 0)
    message_times = event_times.take(event_rows[reads.messages.position])
    ages = view_ages(results)
    ages[:, 0] = np.where(reads.positions == NULL_INDEX, np.nan, queries.cutoff - update_times)
    ages[:, 1] = reads.messages.compute_mean(np.repeat(queries.cutoff, reads.messages.counts) - message_times)
    return results


def view_ages(results: Float32Array) -> FloatArray:
    """Return the last `AGE_COLUMN_COUNT` columns of `results` as two float64 columns."""
    return results.view(np.float64)[:, -2:]


def scatter_rows(table: Float32Array, rows: Int64Array, values: Float32Array) -> None:
    """Assign `table[rows] = values`, copying each row as one item, which is faster."""
    row_dtype = np.dtype((np.void, values.itemsize * values.shape[1]))
    table.view(row_dtype).put(rows, values.view(row_dtype))
