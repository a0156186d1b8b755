"""The scan kernels, which run a cell forward or backward along sequences, and the single step of a stream."""

from attrs import evolve

from tinymesh.shell.compiler.backend import assign_tile
from tinymesh.shell.compiler.cpu_backend import CpuBackend
from tinymesh.shell.compiler.geometry import TileGeometry
from tinymesh.shell.compiler.ir import OUTPUT, Graph
from tinymesh.shell.compiler.kernel_builder import KernelBuilder, round_up
from tinymesh.shell.compiler.kernel_values import Value
from tinymesh.shell.compiler.parameter_layout import CellGraph
from tinymesh.shell.compiler.tiles import WeightBuffer
from tinymesh.shell.kernels.cell_step import CellStep
from tinymesh.shell.kernels.sequence_layouts import PackedLayout, SequenceLayout


def emit_scan_forward(
    builder: KernelBuilder, cell: CellGraph, layout: type[SequenceLayout], geometry: TileGeometry
) -> None:
    """Write the state of `cell` after each event to `states`, for `tile_count` tiles of sequences in `layout`."""
    states, events, weights = (builder.declare_array() for _ in range(3))
    index_arrays = [builder.declare_index_array() for _ in range(layout.INDEX_ARRAY_COUNT)]
    tile_count, spare_row, weight_offset, embedding_offset = builder.declare_integers(4, geometry.thread_count)
    backend = geometry.create_backend(builder)
    step = CellStep(backend, cell, cell.step)
    next_state = step.outputs[OUTPUT]
    with backend.keep_weights_resident(), builder.emit_grid_stride_loop(tile_count) as tile_index:
        sequences = layout(backend, index_arrays, tile_index * backend.lane_count)
        assign_tile(backend, step.state, 0.0)
        with builder.emit_loop(sequences.get_step_count()) as time:
            time_step = sequences.locate_step(time)
            time_step.gather_events(step, events)
            step.gather_embeddings(step.x, WeightBuffer(weights, embedding_offset), step.embedding)
            step.emit_step(WeightBuffer(weights, weight_offset))
            with backend.overlap_operations():
                assign_tile(backend, step.state, next_state)
                backend.scatter_rows(next_state, states, time_step.locate_rows(next_state.row_count, spare_row))


def emit_scan_backward(builder: KernelBuilder, cell: CellGraph, gradient_graph: Graph, geometry: TileGeometry) -> None:
    """Backpropagate `hidden_gradients` through sequences in `PackedLayout`, recomputing each step from `states`.

    The kernel adds to `shard_count` shards of `weight_gradients`, and writes `event_gradients`.
    """
    weight_gradients, event_gradients, hidden_gradients, states, events, weights = (
        builder.declare_array() for _ in range(6)
    )
    index_arrays = [builder.declare_index_array() for _ in range(PackedLayout.INDEX_ARRAY_COUNT)]
    tile_count, shard_count, shard_size = builder.declare_integers(3, geometry.thread_count)
    backend = geometry.create_backend(builder)
    step = CellStep(backend, cell, gradient_graph)
    state_gradient = step.outputs["state"]
    hidden_upstream = step.upstream.slice_rows(0, round_up(cell.hidden_size))
    # Queries do not read these rows of the state, such as the cell state of an LSTM.
    unread_rows = hidden_upstream.row_count, state_gradient.row_count - hidden_upstream.row_count

    def emit_time_step(sequences: PackedLayout, time: Value, shard_weights: WeightBuffer) -> None:
        current = sequences.locate_step(time)
        previous = sequences.locate_step(time.select_less(1, 0, time - 1))
        with backend.limit_lanes(current.active_count):
            with backend.overlap_operations():
                current.gather_events(step, events)
                previous = evolve(previous, active_count=time.select_less(1, 0, current.active_count))
                backend.gather_rows(step.state, states, previous.locate_rows(step.state.row_count, 0))
                locate_gradient = current.locate_rows(hidden_upstream.row_count, 0)
                backend.gather_rows(hidden_upstream, hidden_gradients, locate_gradient)
            with backend.overlap_operations():
                assign_tile(backend, hidden_upstream, hidden_upstream, addend=state_gradient)
                assign_tile(backend, step.upstream.slice_rows(*unread_rows), state_gradient.slice_rows(*unread_rows))
            step.emit_step(shard_weights)
        locate_event = current.locate_events(cell.input_size)
        backend.scatter_unpadded_rows(
            step.outputs["x"], event_gradients, locate_event, cell.input_size, current.active_count
        )

    with builder.emit_grid_stride_loop(shard_count) as shard:
        shard_weights = WeightBuffer(weights, 0, weight_gradients, shard * shard_size)
        with backend.keep_weights_resident(), builder.emit_strided_loop(shard, tile_count, shard_count) as tile_index:
            sequences = PackedLayout(backend, index_arrays, tile_index * backend.lane_count)
            assign_tile(backend, state_gradient, 0.0)
            with builder.emit_loop(sequences.get_step_count()) as iteration:
                emit_time_step(sequences, sequences.get_step_count() - 1 - iteration, shard_weights)


def emit_single_step(builder: KernelBuilder, cell: CellGraph) -> None:
    """Update one `state` in place with one `event`, on a CPU. All lanes of a SIMD vector compute the same values."""
    state, event, weights = (builder.declare_array() for _ in range(3))
    weight_offset, embedding_offset = builder.declare_integers(2)
    backend = CpuBackend(builder, builder.vector_width)
    step = CellStep(backend, cell, cell.step)
    backend.gather_rows(step.x, event, lambda _: 0)
    step.gather_embeddings(step.x, WeightBuffer(weights, embedding_offset), step.embedding)
    for lanes, row in backend.iterate_tile(step.state):
        lanes.store(step.state, row, state.load(row))
    step.emit_step(WeightBuffer(weights, weight_offset))
    for lanes, row in backend.iterate_tile(step.outputs[OUTPUT]):
        state.store(row, lanes.load(step.outputs[OUTPUT], row).split_lanes()[0])
