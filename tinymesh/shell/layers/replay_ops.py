"""The replay's forward and backward passes as tinygrad operations, on tensors that stay on the device."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from tinymesh.shell.compiler.ir import Graph
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import CellGraph, compute_buffer_size
from tinymesh.shell.kernels.clear import clear_rows
from tinymesh.shell.kernels.scan_ops import (
    DeviceTable,
    choose_geometry,
    count_gradient_shards,
    gather_weighted_rows,
)
from tinymesh.shell.layers.memory_index import MemoryIndex
from tinymesh.shell.layers.packed_replay import PackedReplay
from tinymesh.shell.layers.read_indexer import PackedIndices
from tinymesh.shell.runtime.custom_op import apply_custom_op
from tinymesh.shell.runtime.device import Device, DeviceArray, select_device

LAYOUT_ARRAY_COUNT = len(PackedIndices._fields)


class ReplayOps:
    """The differentiable replay of one `cell`, whose step has the gradient `gradient_graph`."""

    def __init__(self, device: Device, cell: CellGraph, gradient_graph: Graph) -> None:
        self._device = device
        self._cell = cell
        self._gradient_graph = gradient_graph
        self._read_width = round_up(cell.hidden_size)

    def __call__(self, index: MemoryIndex, inputs: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Return the reads, with shape `[queries * reads_per_query, padded hidden size]`."""
        device_name = self._device.name
        index = index.to_device(device_name)
        reads = create_empty(device_name, index.query_count * index.reads_per_query, self._read_width)
        states = create_empty(device_name, index.event_count + 2, round_up(self._cell.state_size))
        op_inputs = [
            inputs,
            self._flatten_weights(weights, inputs),
            *resolve_ties(index, inputs),
            *index.forward_gather,
        ]
        gradient_function = functools.partial(self._differentiate_forward, index.backward_gather)
        return apply_custom_op(self._device, self._run_forward, [reads, states], op_inputs, gradient_function)[0]

    def _flatten_weights(self, weights: Sequence[Tensor], inputs: Tensor) -> Tensor:
        """Concatenate `weights` on the device of `inputs`, in the layout of `flatten_weights`."""
        parts = [weight.to(inputs.device).flatten() for weight in weights] or [Tensor.zeros(1).float()]
        return Tensor.cat(*parts).pad_to(compute_buffer_size(self._cell.shapes))

    def _differentiate_forward(
        self, backward_gather: Sequence[Tensor], read_gradient: Tensor, arguments: list[Tensor]
    ) -> Sequence[Tensor | None]:
        """Return the gradients of the inputs and of the flat weights, and None for each index array."""
        _, states, inputs, weights, *index_arrays = arguments
        layout = index_arrays[:LAYOUT_ARRAY_COUNT]
        sequence_count = int(layout[0].shape[0]) // 2
        weight_count = int(weights.shape[0])
        geometry = choose_geometry(self._device, self._gradient_graph, sequence_count, training=True)
        shard_count = count_gradient_shards(self._device, geometry.count_tiles(sequence_count), weight_count)
        # The states' gradient is an output too, so that tinygrad reuses its buffer between steps.
        outputs = [
            create_empty(self._device.name, int(states.shape[0]), self._read_width),
            inputs.empty_like(),
            create_empty(self._device.name, shard_count, weight_count),
        ]
        op_inputs = [read_gradient, states, inputs, weights, *layout, *backward_gather]
        _, input_gradient, shards = apply_custom_op(self._device, self._run_backward, outputs, op_inputs)
        return input_gradient, shards.sum(0), *[None] * len(index_arrays)

    def _run_forward(
        self, reads: DeviceTable, states: DeviceTable, inputs: DeviceTable, weights: DeviceTable, *index_arrays: Any
    ) -> None:
        clear_rows(states, 1)
        PackedReplay(self._cell, states, inputs, weights, index_arrays[:LAYOUT_ARRAY_COUNT]).compute_states()
        gather_weighted_rows(reads, states, index_arrays[LAYOUT_ARRAY_COUNT:], column_count=self._read_width)

    def _run_backward(
        self, state_gradient: DeviceTable, input_gradient: DeviceTable, shards: DeviceTable, *op_inputs: Any
    ) -> None:
        read_gradient, states, inputs, weights, *index_arrays = op_inputs
        backward_gather = index_arrays[LAYOUT_ARRAY_COUNT:]
        gather_weighted_rows(state_gradient, read_gradient, backward_gather, column_count=self._read_width)
        replay = PackedReplay(self._cell, states, inputs, weights, index_arrays[:LAYOUT_ARRAY_COUNT])
        # tinygrad runs this operation again for each output that is realized separately, so it must be idempotent.
        clear_rows(shards, shards.shape[0])
        replay.compute_gradients(self._gradient_graph, state_gradient, input_gradient, shards)


@functools.cache
def get_replay_ops(device: Device, cell: CellGraph, gradient_graph: Graph) -> ReplayOps:
    """Return operations that cells with equal graphs share, so that tinygrad's caches do not grow with each layer."""
    return ReplayOps(device, cell, gradient_graph)


def create_empty(device_name: str, *shape: int) -> Tensor:
    """Return an uninitialized float32 tensor."""
    return Tensor.empty(*shape, device=device_name, dtype=dtypes.float32)


def resolve_ties(index: MemoryIndex, inputs: Tensor) -> list[Tensor]:
    """Return `index.layout` with the events of each tie in the order of their `inputs`. The CPU sorts them."""
    if not index.ties:
        return list(index.layout)
    *other_arrays, input_rows = index.layout
    output = input_rows.empty_like(device="CPU")
    op_inputs = [input_rows, *index.ties, inputs.detach()]
    return [*other_arrays, *apply_custom_op(select_device("CPU"), sort_tied_rows, [output], op_inputs)]


def sort_tied_rows(output: DeviceArray[np.int32], *arrays: DeviceArray[Any]) -> None:
    """Copy the layout's `input_rows` to `output`, sorting each tie lexicographically by its events' inputs."""
    input_rows, tied_rows, tie_groups, inputs = (array.host for array in arrays)
    tied_events = input_rows[tied_rows]
    output.host[:] = input_rows
    output.host[tied_rows] = tied_events[np.lexsort((*inputs[tied_events].T[::-1], tie_groups))]
