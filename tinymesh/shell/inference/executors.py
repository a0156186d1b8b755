"""Run a network on a device: forward passes and training steps, each one or two launches of fused kernels."""

from collections.abc import Callable, Mapping

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    Float32Array,
    FloatArray,
    Int32Array,
    Int64Array,
    append_sentinel_row,
)
from tinymesh.shell.compiler.geometry import TileGeometry
from tinymesh.shell.compiler.ir import OUTPUT
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import CACHE_LINE_FLOATS, GradientGraphs, Network
from tinymesh.shell.compiler.tiles import CHUNK_SIZE
from tinymesh.shell.kernels.adam import BETAS, emit_adam_step
from tinymesh.shell.kernels.forward_backward import NOISE_SIZE, emit_forward, emit_forward_backward
from tinymesh.shell.kernels.scan_ops import DeviceTable, choose_geometry, count_gradient_shards
from tinymesh.shell.runtime.device import Device, DeviceArray, allocate_aligned
from tinymesh.shell.runtime.launcher import KernelArgument, Launcher
from tinymesh.shell.runtime.persistent_launcher import LaunchSeries, PersistentLauncher

type MemoryTables = Mapping[str, tuple[DeviceTable, DeviceTable]]
"""The `(states, event inputs)` of each of a network's memories, by name."""


@frozen(eq=False)
class SampleTables:
    """The kernels' inputs, with one row for each of `sample_count` samples."""

    sample_count: int
    context: DeviceTable
    candidates: DeviceTable
    messages: DeviceTable
    state_indices: DeviceArray[np.int32]

    def list_kernel_arguments(
        self, network: Network, weights: DeviceTable, memories: MemoryTables
    ) -> list[KernelArgument]:
        """Return the array arguments that the forward and the forward-backward kernels have in common."""
        memory_tables = [*memories[name] for name in network.cells]
        return [weights, self.context, self.candidates, self.messages, self.state_indices, *memory_tables]


class ForwardExecutor:
    """A network's forward kernel, bound to `tables` for repeated launches."""

    def __init__(
        self, device: Device, network: Network, weights: DeviceTable, tables: SampleTables, memories: MemoryTables
    ) -> None:
        sample_count = tables.sample_count
        output_count = len(network.head.outputs[OUTPUT])
        geometry = choose_geometry(device, network.head, sample_count, training=False)
        if device.is_host and sample_count == 1:
            # A stream scores one query at a time, for which one SIMD vector is faster than a full tile.
            geometry = TileGeometry(device.vector_width, device.vector_width)
        tile_count = geometry.count_tiles(sample_count)
        padded_shape = round_up(sample_count, CHUNK_SIZE), round_up(output_count)
        self._outputs = DeviceArray.create_zeros(device, padded_shape, np.float32)
        self._unpadded_region = slice(sample_count), slice(output_count)
        self._launch = Launcher(device, emit_forward, network, geometry, job_count=tile_count).bind_arguments(
            [self._outputs, *tables.list_kernel_arguments(network, weights, memories)],
            (tile_count, tables.state_indices.shape[1]),
            sample_count * network.head.flop_count,
        )

    def __call__(self) -> Float32Array:
        """Run the kernel, and return a copy of its outputs with shape `[samples, outputs]`."""
        self._launch()
        return self._outputs.copy_to_host()[self._unpadded_region].copy()


class TrainStep:
    """Updates `weights` with AdamW where `trainable_mask` is 1. Gradients reach the cells by truncated BPTT.

    Each BPTT window starts from a stored state, and `refresh_states` recomputes those every `refresh_interval` steps.
    """

    def __init__(
        self,
        network: Network,
        gradient_graphs: GradientGraphs,
        weights: DeviceTable,
        trainable_mask: Float32Array,
        tables: SampleTables,
        loss_inputs: FloatArray | Float32Array,
        memories: MemoryTables,
        refresh_states: Callable[[], object] = lambda: None,
        refresh_interval: int = 2**62,
        seed: int = 0,
    ) -> None:
        device = self._device = weights.device
        self.weights = weights
        self.step_count = 0
        self._network = network
        self._gradient_graphs = gradient_graphs
        self._refresh_states = refresh_states
        self._refresh_interval = refresh_interval
        self._rng = np.random.default_rng([seed, 2])
        noise_size = NOISE_SIZE if gradient_graphs.head.get_source_sizes("noise") else CACHE_LINE_FLOATS
        self._noise = DeviceArray(device, self._rng.random(noise_size, np.float32))
        self._loss_inputs = DeviceArray(device, loss_inputs.astype(np.float32, copy=False))
        self._forward_arguments = tables.list_kernel_arguments(network, weights, memories)
        moments = [DeviceArray.create_zeros(device, trainable_mask.shape, np.float32) for _ in BETAS]
        self._optimizer_state = [weights, *moments, DeviceArray(device, trainable_mask)]
        self._optimizer_launcher = Launcher(device, emit_adam_step, job_count=len(trainable_mask))
        self._index_column_count = tables.state_indices.shape[1]
        depths = tables.state_indices.host[:, 2::2]
        self._empty_read_counts = append_sentinel_row((depths == 0).sum(1, np.uint8), depths.shape[1])
        cell_flops = sum(graph.flop_count for _, graph in gradient_graphs.steps)
        self._flops_per_sample = gradient_graphs.head.flop_count + gradient_graphs.bptt_length * cell_flops

    def run_steps(self, batches: Int64Array, learning_rates: FloatArray, weight_decay: float) -> None:
        """Run one optimizer step for each row of `batches`, which holds sample indices."""
        gradient_launches, shards = self.prepare_gradient_launches(batches)
        optimizer_launches = self._prepare_optimizer_launches(shards, learning_rates, weight_decay)
        flops_per_step = batches.shape[1] * self._flops_per_sample
        launcher = PersistentLauncher([gradient_launches, optimizer_launches], flops_per_step)
        remaining_steps = range(len(batches))
        while steps := remaining_steps[: self._refresh_interval - self.step_count % self._refresh_interval]:
            launcher.run_steps(steps)
            self.step_count += len(steps)
            remaining_steps = remaining_steps[len(steps) :]
            if self.step_count % self._refresh_interval == 0:
                self._refresh_states()

    def prepare_gradient_launches(self, batches: Int64Array) -> tuple[LaunchSeries, DeviceTable]:
        """Return a launch for each row of `batches`, and its gradient shards. `NULL_INDEX` marks padding."""
        device = self._device
        step_count, batch_size = batches.shape
        weight_count = self.weights.shape[0]
        geometry = choose_geometry(device, self._gradient_graphs.head, batch_size, training=True)
        tile_count = geometry.count_tiles(batch_size)
        shard_count = count_gradient_shards(device, tile_count, weight_count)
        sample_rows = self._arrange_batches(batches, tile_count, geometry.lane_count)
        shards = DeviceArray.create_zeros(device, (shard_count, weight_count), np.float32)
        launcher = Launcher(
            device, emit_forward_backward, self._network, self._gradient_graphs, geometry, job_count=shard_count
        )
        arrays = [shards, self._loss_inputs, self._noise, DeviceArray(device, sample_rows), *self._forward_arguments]
        noise_offsets = CACHE_LINE_FLOATS * self._rng.integers(NOISE_SIZE // CACHE_LINE_FLOATS, size=(step_count,))
        batch_offsets = np.arange(step_count) * sample_rows.shape[1]
        integers = np.broadcast_arrays(
            tile_count, batch_offsets, shard_count, weight_count, noise_offsets, self._index_column_count
        )
        return LaunchSeries(launcher, arrays, np.stack(integers, 1)), shards

    def _arrange_batches(self, batches: Int64Array, tile_count: int, lane_count: int) -> Int32Array:
        """Pad each batch to `tile_count` tiles, and balance the state reads between the tiles."""
        step_count, batch_size = batches.shape
        sample_rows = allocate_aligned((step_count, tile_count * lane_count), np.int32)
        sample_rows[:, :batch_size] = batches
        sample_rows[:, batch_size:] = NULL_INDEX
        if not self._gradient_graphs.steps:
            return sample_rows
        # Sort by descending number of state reads and assign round-robin, so that each tile's active lanes come first.
        order = self._empty_read_counts[sample_rows].argsort(1, kind="stable")
        sorted_rows = np.take_along_axis(sample_rows, order, 1)
        return sorted_rows.reshape(step_count, lane_count, tile_count).swapaxes(1, 2).reshape(sample_rows.shape)

    def _prepare_optimizer_launches(
        self, shards: DeviceTable, learning_rates: FloatArray, weight_decay: float
    ) -> LaunchSeries:
        """Return an Adam launch for each of `learning_rates`."""
        step_indices = np.arange(len(learning_rates))
        bias_corrections = [1 / (1 - beta ** (self.step_count + 1 + step_indices)) for beta in BETAS]
        schedule = np.stack([learning_rates, *bias_corrections, learning_rates * weight_decay], 1)
        arrays = [*self._optimizer_state, shards, DeviceArray(self._device, schedule.astype(np.float32))]
        shard_count, weight_count = shards.shape
        integers = np.broadcast_arrays(weight_count, shard_count, step_indices)
        return LaunchSeries(self._optimizer_launcher, arrays, np.stack(integers, 1))
