"""The kernels that run a network on tiles of samples: forward for inference, and forward and backward for training.

A sample's row of `state_indices` holds its node's embedding index, followed by `(state row, depth)` for each state
that it reads, starting with its node's.
"""

from collections.abc import Callable, Collection

from attrs import evolve
from toolz import groupby

from tinymesh.shell.compiler.backend import Backend
from tinymesh.shell.compiler.geometry import TileGeometry
from tinymesh.shell.compiler.ir import OUTPUT, UPSTREAM, Graph
from tinymesh.shell.compiler.kernel_builder import KernelBuilder, round_up
from tinymesh.shell.compiler.kernel_values import Index, Pointer, Value
from tinymesh.shell.compiler.lowering import LoweredGraph
from tinymesh.shell.compiler.parameter_layout import (
    CACHE_LINE_FLOATS,
    EMBEDDING,
    GradientGraphs,
    Network,
    compute_offsets,
)
from tinymesh.shell.compiler.tiles import Tile, WeightBuffer
from tinymesh.shell.kernels.truncated_bptt import StateLocator, TrainableMemory, TruncatedBptt

TABLE_INPUTS = ("context", "slots", "messages")
FIRST_READ_INDEX = {"node": 0, "actor": 1}
NOISE_SIZE = 2**17
"""The size of the pool of uniform random numbers. Each training step reads it from a different offset."""

NOISE_ROW_STRIDE = 257 * CACHE_LINE_FLOATS

type SampleLocator = Callable[[Index], Value]
"""Maps a lane to the index of its sample."""


class NetworkKernel:
    """Declares the arguments that both kernels take, and gathers the inputs of `graph` from them.

    The integer arguments are the kernel's `integer_count` `integers`, and then the column count of `state_indices`.
    """

    def __init__(
        self, builder: KernelBuilder, network: Network, graph: Graph, geometry: TileGeometry, integer_count: int
    ) -> None:
        self.network = network
        self.weights = builder.declare_array()
        self._tables = {name: builder.declare_array() for name in TABLE_INPUTS}
        self._state_indices = builder.declare_index_array()
        self._memory_tables = {name: (builder.declare_array(), builder.declare_array()) for name in network.cells}
        *self.integers, self._index_row_width = builder.declare_integers(integer_count + 1, geometry.thread_count)
        self.backend = geometry.create_backend(builder)
        self.head = LoweredGraph(self.backend, graph, compute_offsets(network.all_shapes))

    def gather_inputs(self, locate_sample: SampleLocator, frozen_memories: Collection[str]) -> None:
        """Fill the head's inputs from the sample tables, the embeddings and the stored states of `frozen_memories`."""
        for name, tile in self.head.inputs.items():
            if name in TABLE_INPUTS:
                self.gather_samples(tile, self._tables[name], locate_sample)
            elif name == EMBEDDING:
                self.backend.gather_rows(tile, self.weights, lambda lane: self.locate_embedding(locate_sample(lane)))
            elif name in frozen_memories:
                self._gather_states(tile, name, locate_sample)

    def gather_samples(self, tile: Tile, table: Pointer, locate_sample: SampleLocator) -> None:
        """Fill `tile` from `table`, which has one row for each sample."""
        self.backend.gather_rows(tile, table, lambda lane: locate_sample(lane) * tile.row_count)

    def locate_embedding(self, sample: Value) -> Value:
        """Return the offset in the weight buffer of the node embedding of `sample`."""
        embedding_index = self._state_indices.load(sample * self._index_row_width).to_index()
        return embedding_index * round_up(self.network.embedding_size) + self.network.embedding_offset

    def create_bptt_passes(
        self, graphs: GradientGraphs, locate_sample: SampleLocator, weights: WeightBuffer
    ) -> list[TruncatedBptt]:
        """Return one `TruncatedBptt` for each group of trainable memories whose cells have equal graphs."""
        embeddings = evolve(weights, offset=self.network.embedding_offset)
        gradient_graphs = dict(graphs.steps)
        groups = groupby(lambda name: (self.network.cells[name], gradient_graphs[name]), gradient_graphs)
        passes = []
        for (cell, graph), names in groups.items():
            memories = [self._create_trainable_memory(name, locate_sample) for name in names]
            passes.append(TruncatedBptt(self.backend, cell, graph, graphs.bptt_length, memories, weights, embeddings))
        return passes

    def _create_trainable_memory(self, name: str, locate_sample: SampleLocator) -> TrainableMemory:
        states, events = self._memory_tables[name]
        read_gradients = self.head.outputs[name]
        reads = self.head.get_input_tile(name, read_gradients.row_count)
        locate_state = self._create_state_locator(name, locate_sample)
        weight_offset = self.network.get_weight_offset(name)
        return TrainableMemory(states, events, locate_state, weight_offset, reads, read_gradients)

    def _create_state_locator(self, memory: str, locate_sample: SampleLocator) -> StateLocator:
        def locate_state(lane: Index, read: Index) -> tuple[Value, Value]:
            offset = locate_sample(lane) * self._index_row_width + (read + FIRST_READ_INDEX[memory]) * 2
            return self._state_indices.load(offset + 1).to_index(), self._state_indices.load(offset + 2).to_index()

        return locate_state

    def _gather_states(self, tile: Tile, memory: str, locate_sample: SampleLocator) -> None:
        states, _ = self._memory_tables[memory]
        row_width = round_up(self.network.cells[memory].state_size)
        locate_state = self._create_state_locator(memory, locate_sample)
        with self.backend.builder.emit_loop(tile.row_count // row_width) as read:
            destination = tile.slice_rows(read * row_width, row_width)
            self.backend.gather_rows(destination, states, lambda lane: locate_state(lane, read)[0] * row_width)


def emit_forward(builder: KernelBuilder, network: Network, geometry: TileGeometry) -> None:
    """Write the `outputs` of `network` for `tile_count` tiles of consecutive samples."""
    outputs = builder.declare_array()
    kernel = NetworkKernel(builder, network, network.head, geometry, integer_count=1)
    backend = kernel.backend
    (tile_count,) = kernel.integers
    with builder.emit_grid_stride_loop(tile_count) as tile_index:

        def locate_sample(lane: Index) -> Value:
            return tile_index * backend.lane_count + lane

        with backend.overlap_operations():
            kernel.gather_inputs(locate_sample, network.cells)
        kernel.head.emit_graph(WeightBuffer(kernel.weights))
        output = kernel.head.outputs[OUTPUT]
        backend.scatter_rows(output, outputs, lambda lane: locate_sample(lane) * output.row_count)


def emit_forward_backward(
    builder: KernelBuilder, network: Network, graphs: GradientGraphs, geometry: TileGeometry
) -> None:
    """Write the loss gradient of the samples in `batches`, from `batch_offset` on. A negative index is padding.

    Tiles are assigned round-robin to `shard_count` shards of `gradients`, so sums do not depend on the worker count.
    """
    gradients, loss_inputs, noise = (builder.declare_array() for _ in range(3))
    batches = builder.declare_index_array()
    kernel = NetworkKernel(builder, network, graphs.head, geometry, integer_count=5)
    backend = kernel.backend
    head = kernel.head
    tile_count, batch_offset, shard_count, shard_size, noise_offset = kernel.integers

    def emit_tile(tile_index: Value, weights: WeightBuffer) -> None:
        def load_batch_entry(lane: Index) -> Value:
            return batches.load(batch_offset + tile_index * backend.lane_count + lane).to_index()

        def locate_sample(lane: Index) -> Value:
            sample = load_batch_entry(lane)
            return sample.select_less(0, 0, sample)

        with backend.overlap_operations():
            kernel.gather_inputs(locate_sample, network.cells.keys() - dict(graphs.steps).keys())
            kernel.gather_samples(head.get_input_tile("guide", 0), loss_inputs, locate_sample)
            sample_mask = head.get_input_tile(UPSTREAM, 1)
            backend.fill_row(sample_mask, lambda lane: load_batch_entry(lane).select_less(0, 0.0, 1.0))
            if "noise" in head.inputs:
                gather_noise(backend, head.inputs["noise"], noise, noise_offset + tile_index * backend.lane_count)
        bptt_passes = kernel.create_bptt_passes(graphs, locate_sample, weights)
        for bptt in bptt_passes:
            bptt.emit_forward()
        head.emit_graph(weights)
        for bptt in bptt_passes:
            bptt.emit_backward()
        if EMBEDDING in head.outputs:
            backend.scatter_rows(
                head.outputs[EMBEDDING],
                gradients,
                lambda lane: weights.shard_offset + kernel.locate_embedding(locate_sample(lane)),
                accumulate=True,
            )

    # The worker that accumulates a shard also clears it, which loads it into that worker's cache sequentially.
    with builder.emit_grid_stride_loop(shard_count) as shard:
        backend.clear_array(gradients, shard * shard_size, shard_size)
    with (
        builder.emit_grid_stride_loop(shard_count) as shard,
        builder.emit_strided_loop(shard, tile_count, shard_count) as tile_index,
    ):
        emit_tile(tile_index, WeightBuffer(kernel.weights, 0, gradients, shard * shard_size))


def gather_noise(backend: Backend, tile: Tile, noise: Pointer, offset: Value) -> None:
    """Fill `tile` from the circular pool `noise`, starting at `offset`."""
    for lanes, row in backend.iterate_tile(tile, max_width=backend.builder.vector_width):
        index = (offset + row * NOISE_ROW_STRIDE + lanes.first_lane) % NOISE_SIZE
        lanes.store(tile, row, noise.load(index, lanes.width))
