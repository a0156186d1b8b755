"""Host-side entry points of the scan and gather kernels."""

import threading
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from tinymesh.fold.baselines.forecast import BaselineForecast
from tinymesh.fold.common.array_ops import (
    BoolArray,
    Float32Array,
    FloatArray,
    Int32Array,
    Int64Array,
    IntArray,
    append_sentinel_row,
    argsort_stable,
    get_run_bounds,
)
from tinymesh.fold.index.asof_join import Messages
from tinymesh.shell.compiler.geometry import TileGeometry, choose_block_geometry, choose_cpu_geometry
from tinymesh.shell.compiler.ir import Graph
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import EMBEDDING_INDEX_COUNT, CellGraph
from tinymesh.shell.compiler.tiles import CHUNK_SIZE
from tinymesh.shell.kernels.gather import count_gather_jobs, emit_take, emit_weighted_gather
from tinymesh.shell.kernels.scan import emit_scan_forward, emit_single_step
from tinymesh.shell.kernels.sequence_layouts import ContiguousLayout
from tinymesh.shell.runtime.device import Device, DeviceArray, allocate_aligned, select_device
from tinymesh.shell.runtime.launcher import KernelArgument, Launcher

type DeviceTable = DeviceArray[np.float32]

MAX_HOST_SHARD_COUNT = 16
"""The limit on a CPU's gradient shards. It is independent of the thread count, so that results are too."""

MAX_GPU_SHARD_COUNT = 1024
MAX_GPU_SHARD_FLOATS = 2**24
"""The limit on the total size of a GPU's gradient shards, which every step clears and sums."""

GATHERED_ROW_FLOPS = 100
"""The cost of gathering one row, in equivalent multiply-adds."""


def allocate_event_table(event_count: int, column_count: int) -> Float32Array:
    """Return zeros in the scan's layout: position `p` is row `p + 1`, and the last row absorbs inactive lanes."""
    return allocate_aligned((event_count + 2, round_up(column_count)), np.float32)


def sort_sequences_by_length(is_start: BoolArray) -> Int32Array:
    """Return `(first row, length)` of each sequence that `is_start` marks, longest first, padded with zero rows."""
    starts, lengths = get_run_bounds(is_start)
    order = argsort_stable(lengths.max(initial=0) - lengths)
    sequences = allocate_aligned((round_up(len(starts) + 1, CHUNK_SIZE), 2), np.int32)
    sequences[: len(starts), 0] = starts[order] + 1
    sequences[: len(starts), 1] = lengths[order]
    return sequences


def choose_geometry(device: Device, graph: Graph, item_count: int, *, training: bool) -> TileGeometry:
    """Return the geometry of a kernel that runs `graph` on `item_count` samples or sequences."""
    if device.is_host:
        return choose_cpu_geometry(device.vector_width, training=training)
    return choose_block_geometry(graph, item_count, device.renderer.shared_max)


def count_gradient_shards(device: Device, tile_count: int, weight_count: int) -> int:
    """Return the number of partial sums in which `tile_count` tiles accumulate a gradient of `weight_count` floats."""
    max_count = (
        MAX_HOST_SHARD_COUNT if device.is_host else min(MAX_GPU_SHARD_COUNT, MAX_GPU_SHARD_FLOATS // weight_count)
    )
    return max(min(tile_count, max_count), 1)


class Scan:
    """A `cell` bound to `inputs` from `allocate_event_table` and to `sequences` from `sort_sequences_by_length`."""

    def __init__(self, device: Device, cell: CellGraph, inputs: Float32Array, sequences: Int32Array) -> None:
        self.inputs = DeviceArray(device, inputs)
        self.states = DeviceArray.create_zeros(device, (len(inputs), round_up(cell.state_size)), np.float32)
        self._sequences = DeviceArray(device, sequences)
        self._flop_count = len(inputs) * cell.step.flop_count
        sequence_count = int(np.count_nonzero(sequences[:, 1]))
        geometry = choose_geometry(device, cell.step, sequence_count, training=False)
        self._tile_count = geometry.count_tiles(sequence_count)
        self._launcher = Launcher(
            device, emit_scan_forward, cell, ContiguousLayout, geometry, job_count=self._tile_count
        )

    def __call__(self, weights: DeviceTable, weight_offset: int = 0, embedding_offset: int = 0) -> DeviceTable:
        """Return the state after every event, in the layout of `inputs`. The next call overwrites it."""
        last_row = self.states.shape[0] - 1
        self._launcher(
            (self.states, self.inputs, weights, self._sequences),
            (self._tile_count, last_row, weight_offset, embedding_offset),
            self._flop_count,
        )
        return self.states


class CellStepper:
    """Applies a `cell` to one event at a time on the CPU. States include padding, and are never mutated."""

    def __init__(
        self, cell: CellGraph, weights: Float32Array, weight_offset: int = 0, embedding_offset: int = 0
    ) -> None:
        device = select_device("CPU")
        state = DeviceArray.create_zeros(device, (round_up(cell.state_size),), np.float32)
        event_row = DeviceArray.create_zeros(device, (cell.row_width,), np.float32)
        index_count = EMBEDDING_INDEX_COUNT if cell.embedding_size else 0
        self.initial_state = state.host.copy()
        self._state = state.host
        self._inputs = event_row.host[: cell.input_size]
        self._embedding_indices = event_row.host[cell.input_size :][:index_count]
        self._lock = threading.Lock()
        self._launch = Launcher(device, emit_single_step, cell, job_count=1).bind_arguments(
            (state, event_row, DeviceArray(device, weights)), (weight_offset, embedding_offset)
        )

    def __call__(self, state: Float32Array, inputs: ArrayLike, embedding_indices: ArrayLike = ()) -> Float32Array:
        """Return the state after one event."""
        with self._lock:
            self._state[:] = state
            self._inputs[:] = inputs
            self._embedding_indices[:] = embedding_indices
            self._launch()
            return self._state.copy()


class GatherIndex(NamedTuple):
    """A sparse matrix in CSR form: sum `i` reads the table `rows[offsets[i] : offsets[i + 1]]`, with `weights`."""

    weights: Float32Array
    rows: Int32Array
    offsets: Int32Array

    @classmethod
    def from_counts(cls, weights: FloatArray | Float32Array, rows: IntArray, counts: IntArray) -> Self:
        """Return the index in which sum `i` has the next `counts[i]` entries of `weights` and `rows`."""
        offsets = np.append(0, np.cumsum(counts))
        return cls(weights.astype(np.float32), rows.astype(np.int32, copy=False), offsets.astype(np.int32))

    def to_device(self, device: Device) -> list[KernelArgument]:
        """Return the three arrays on `device`."""
        return [DeviceArray(device, self.weights), DeviceArray(device, self.rows), DeviceArray(device, self.offsets)]


def gather_weighted_rows(
    output: DeviceTable,
    table: DeviceTable,
    index: Sequence[KernelArgument],
    *,
    column_count: int,
    first_row: int = 0,
    first_column: int = 0,
) -> None:
    """Write `index @ table[:, :column_count]` to `output[first_row:, first_column:]`, for a `GatherIndex`'s arrays."""
    device = output.device
    _, rows, offsets = index
    sum_count = offsets.shape[0] - 1
    job_count = count_gather_jobs(device.vector_width, sum_count, column_count)
    Launcher(device, emit_weighted_gather, column_count, job_count=job_count)(
        (output, table, *index),
        (job_count, sum_count, table.shape[1], output.shape[1], first_row, first_column),
        GATHERED_ROW_FLOPS * (rows.shape[0] + sum_count),
    )


def gather_messages(output: DeviceTable, first_column: int, states: DeviceTable, messages: Messages) -> None:
    """Write the weighted mean of the `states` that `messages` reads to `output[messages.rows, first_column:]`."""
    index = GatherIndex.from_counts(messages.weight, messages.position + 1, messages.counts).to_device(output.device)
    gather_weighted_rows(
        output, states, index, column_count=states.shape[1], first_row=messages.rows.start, first_column=first_column
    )


def gather_baseline_forecast(device: Device, baseline: BaselineForecast, query_rows: Int64Array) -> FloatArray:
    """Return the forecast of `baseline` for `query_rows`, with NaN where it has none."""
    values = append_sentinel_row(baseline.table.astype(np.float64), np.nan)
    indices = DeviceArray(device, (baseline.index[query_rows] % len(values)).astype(np.int32))
    output = DeviceArray.create_zeros(device, (2 * len(query_rows),), np.int32)
    launcher = Launcher(device, emit_take, job_count=len(query_rows))
    launcher((output, DeviceArray(device, values.view(np.int32)), indices), (len(query_rows),))
    return output.copy_to_host().view(np.float64)
