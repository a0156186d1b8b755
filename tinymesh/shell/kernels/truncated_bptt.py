"""Truncated backpropagation through time: recomputes each state that a sample reads from an earlier stored state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise
from typing import NamedTuple

from attrs import evolve, frozen

from tinymesh.shell.compiler.backend import Backend, assign_tile
from tinymesh.shell.compiler.ir import OUTPUT, Graph
from tinymesh.shell.compiler.kernel_values import Accumulator, Index, Pointer, Value
from tinymesh.shell.compiler.parameter_layout import CellGraph
from tinymesh.shell.compiler.tiles import IntegerSequence, RowLocator, Tile, WeightBuffer
from tinymesh.shell.kernels.cell_step import FIRST_EVENT_ROW, CellStep

type StateLocator = Callable[[Index, Index], tuple[Value, Value]]
"""Maps `(lane, read index)` to the row of that state, and its depth: the number of events applied to it."""


@frozen
class TrainableMemory:
    """The `states` and `events` tables of a memory whose cell's weights start at `weight_offset`.

    `reads` receives the states that each lane reads, concatenated, and `read_gradients` holds their gradients.
    """

    states: Pointer
    events: Pointer
    locate_state: StateLocator
    weight_offset: int
    reads: Tile
    read_gradients: Tile


class SavedStep(NamedTuple):
    """The inputs of one step, saved for the backward pass. `active_mask` is 0 before the start of a lane's sequence."""

    state: Tile
    x: Tile
    embedding: Tile
    active_mask: Tile


class TruncatedBptt:
    """Replays the last `length` events of each read of `memories`, which share `cell` and therefore one copy of code.

    The state of a sequence with fewer than `length` events stays zero until its first event. Lanes after the last one
    with a nonempty read are skipped.
    """

    def __init__(
        self,
        backend: Backend,
        cell: CellGraph,
        gradient_graph: Graph,
        length: int,
        memories: Sequence[TrainableMemory],
        weights: WeightBuffer,
        embeddings: WeightBuffer,
    ) -> None:
        self._backend = backend
        self._builder = backend.builder
        self._length = length
        self._weights = weights
        self._embeddings = embeddings
        self._forward_step = step = CellStep(backend, cell, cell.step)
        self._backward_step = CellStep(backend, cell, gradient_graph)
        self._state_size = step.state.row_count
        read_bounds = list(accumulate((memory.reads.row_count // self._state_size for memory in memories), initial=0))
        self._memories = list(zip(memories, (range(*bounds) for bounds in pairwise(read_bounds)), strict=True))
        self._read_count = read_bounds[-1]
        self._saved_sizes = self._state_size, step.x.row_count, step.embedding.row_count, 1
        # A step writes its result to the next step's saved state, so the last step needs one more state.
        self._history = backend.allocate_tile(self._read_count * length * sum(self._saved_sizes) + self._state_size)
        self._active_counts = backend.allocate_tile(self._read_count)

    def emit_forward(self) -> None:
        """Compute the `reads` of each memory, and save the inputs of every step."""
        backend = self._backend
        step = self._forward_step
        with backend.overlap_operations():
            for memory, _ in self._memories:
                assign_tile(backend, memory.reads, 0.0)
        with self._builder.emit_loop(self._read_count) as read:
            for memory, memory_read in self._dispatch_read(read):
                self._count_active_lanes(memory, memory_read, read)
            with self._limit_lanes(read):
                for memory, memory_read in self._dispatch_read(read):
                    self._gather_window(memory, memory_read, read)
                with self._builder.emit_loop(self._length) as time:
                    saved = self._get_saved_step(read, time)
                    step.gather_embeddings(saved.x, self._embeddings, saved.embedding)
                    step.emit_step(self._select_weights(read), state=saved.state, x=saved.x, embedding=saved.embedding)
                    next_state = self._get_saved_step(read, time + 1).state
                    assign_tile(backend, next_state, step.outputs[OUTPUT], scale=saved.active_mask)
                for memory, memory_read in self._dispatch_read(read):
                    destination = self._slice_read(memory.reads, memory_read)
                    assign_tile(backend, destination, self._get_saved_step(read, self._length).state)

    def emit_backward(self) -> None:
        """Backpropagate the `read_gradients` of each memory to the weights and embeddings, recomputing each step."""
        step = self._backward_step
        state_gradient = step.outputs["state"]
        with self._builder.emit_loop(self._read_count) as read_iteration:
            # Start with the last read, whose history is the most likely to be cached.
            read = self._read_count - 1 - read_iteration
            with self._limit_lanes(read):
                for memory, memory_read in self._dispatch_read(read):
                    assign_tile(self._backend, state_gradient, self._slice_read(memory.read_gradients, memory_read))
                with self._builder.emit_loop(self._length) as time_iteration:
                    saved = self._get_saved_step(read, self._length - 1 - time_iteration)
                    assign_tile(self._backend, step.upstream, state_gradient, scale=saved.active_mask)
                    step.emit_step(self._select_weights(read), state=saved.state, x=saved.x, embedding=saved.embedding)
                    step.accumulate_embedding_gradients(saved.x, self._embeddings)

    def _count_active_lanes(self, memory: TrainableMemory, memory_read: Index, read: Index) -> None:
        """Store the number of lanes up to and including the last one whose state has a nonzero depth."""
        active_count = Accumulator(self._builder.to_value(0.0))
        with self._builder.emit_loop(self._backend.lane_count) as lane:
            lane_count = IntegerSequence(self._builder).load(lane + 1)
            _, depth = memory.locate_state(lane, memory_read)
            active_count.set_value(depth.to_float().select_less(1.0, active_count.get_value(), lane_count))
        self._backend.store_scalar(self._active_counts, 0, read, active_count.get_value())

    def _limit_lanes(self, read: Index) -> AbstractContextManager[None]:
        return self._backend.limit_lanes(self._backend.load_scalar(self._active_counts, 0, read).to_index())

    def _gather_window(self, memory: TrainableMemory, memory_read: Index, read: Index) -> None:
        """Gather the state from `length` events before `read`, and the events after that state."""

        def locate_earlier_rows(lag: Index, default_row: int, row_width: int) -> RowLocator:
            def locate_row(lane: Index) -> Index:
                row, depth = memory.locate_state(lane, memory_read)
                return (depth - lag).select_less(1, default_row, row - lag) * row_width

            return locate_row

        backend = self._backend
        initial_state = self._get_saved_step(read, 0).state
        backend.gather_rows(initial_state, memory.states, locate_earlier_rows(self._length, 0, self._state_size))
        with self._builder.emit_loop(self._length) as time:
            saved = self._get_saved_step(read, time)
            lag = self._length - 1 - time
            backend.fill_row(
                saved.active_mask,
                lambda lane: (memory.locate_state(lane, memory_read)[1] - lag).select_less(1, 0.0, 1.0),
            )
            backend.gather_rows(saved.x, memory.events, locate_earlier_rows(lag, FIRST_EVENT_ROW, saved.x.row_count))

    def _dispatch_read(self, read: Index) -> Iterator[tuple[TrainableMemory, Index]]:
        """Emit a branch for each memory. Yield the memory, and the index of `read` among that memory's reads.

        The operations in a branch may overlap.
        """
        with self._backend.overlap_operations():
            for memory, read_range in self._memories:
                for memory_read in self._builder.emit_range_check(read, read_range):
                    yield memory, memory_read

    def _select_weights(self, read: Index) -> WeightBuffer:
        offset: Index = self._memories[0][0].weight_offset
        for memory, read_range in self._memories[1:]:
            assert isinstance(read, Value)
            offset = read.select_less(read_range.start, offset, memory.weight_offset)
        return evolve(self._weights, offset=offset)

    def _slice_read(self, tile: Tile, memory_read: Index) -> Tile:
        return tile.slice_rows(memory_read * self._state_size, self._state_size)

    def _get_saved_step(self, read: Index, time: Index) -> SavedStep:
        sizes = self._saved_sizes
        first_row = (read * self._length + time) * sum(sizes)
        offsets = accumulate(sizes, initial=0)
        return SavedStep(
            *(self._history.slice_rows(first_row + offset, size) for offset, size in zip(offsets, sizes, strict=False))
        )
