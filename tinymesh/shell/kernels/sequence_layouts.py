"""The two memory layouts of the sequences that a scan reads and writes.

In both, sequences are sorted by descending length and consecutive sequences share a tile, so a tile runs for as many
steps as its first sequence has. Row 0 of the state table is zeros, and finished lanes write to a spare last row.
"""

from collections.abc import Sequence
from typing import ClassVar, Protocol, override

from attrs import frozen

from tinymesh.shell.compiler.backend import Backend
from tinymesh.shell.compiler.kernel_values import Index, Pointer, Value
from tinymesh.shell.compiler.tiles import CHUNK_SIZE, RowLocator
from tinymesh.shell.kernels.cell_step import FIRST_EVENT_ROW, CellStep


class TimeStep(Protocol):
    """The location of each lane's event and state at one time step."""

    def gather_events(self, step: CellStep, events: Pointer) -> None:
        """Copy each lane's row of `events` into `step.x`."""

    def locate_rows(self, row_width: int, default_row: Index) -> RowLocator:
        """Return the locator for a state table with `row_width` columns. Finished lanes get `default_row`."""


class SequenceLayout(Protocol):
    """The sequences in one tile, which starts at `first_sequence`, as described by `INDEX_ARRAY_COUNT` arrays."""

    INDEX_ARRAY_COUNT: ClassVar[int]

    def __init__(self, backend: Backend, index_arrays: Sequence[Pointer], first_sequence: Value) -> None: ...

    def get_step_count(self) -> Value:
        """Return the length of the tile's longest sequence."""

    def locate_step(self, time: Index) -> TimeStep:
        """Return the location of the time step at index `time`."""


@frozen
class ContiguousStep(TimeStep):
    """A time step of a `ContiguousLayout`."""

    sequences: Pointer
    first_sequence: Value
    time: Index

    @override
    def gather_events(self, step: CellStep, events: Pointer) -> None:
        step.backend.gather_rows(step.x, events, self.locate_rows(step.x.row_count, 0))

    @override
    def locate_rows(self, row_width: int, default_row: Index) -> RowLocator:
        def locate_row(lane: Index) -> Index:
            first_row, length = (
                self.sequences.load((self.first_sequence + lane) * 2 + column).to_index() for column in range(2)
            )
            return length.select_less(self.time + 1, default_row, first_row + self.time) * row_width

        return locate_row


class ContiguousLayout(SequenceLayout):
    """Each sequence occupies consecutive rows of a padded event table and of the state table, as truncated BPTT needs.

    The index array `sequences` holds `(first row, length)` for each sequence.
    """

    INDEX_ARRAY_COUNT = 1

    def __init__(self, backend: Backend, index_arrays: Sequence[Pointer], first_sequence: Value) -> None:
        (self._sequences,) = index_arrays
        self._first_sequence = first_sequence

    @override
    def get_step_count(self) -> Value:
        return self._sequences.load(self._first_sequence * 2 + 1).to_index()

    @override
    def locate_step(self, time: Index) -> ContiguousStep:
        return ContiguousStep(self._sequences, self._first_sequence, time)


@frozen
class PackedStep(TimeStep):
    """A time step of a `PackedLayout`: the first `active_count` lanes have consecutive rows from `first_row` on."""

    event_order: Pointer
    first_row: Value
    active_count: Value

    @override
    def gather_events(self, step: CellStep, events: Pointer) -> None:
        input_size = step.cell.input_size
        step.backend.gather_rows(step.x, events, self.locate_events(input_size), input_size)

    @override
    def locate_rows(self, row_width: int, default_row: Index) -> RowLocator:
        return lambda lane: self.active_count.select_less(lane + 1, default_row, self.first_row + lane) * row_width

    def locate_events(self, input_size: int) -> RowLocator:
        """Return the locator for the caller's `[events, input_size]` array."""
        return lambda lane: self.event_order.load(self.locate_rows(1, FIRST_EVENT_ROW)(lane)).to_index() * input_size


class PackedLayout(SequenceLayout):
    """States are time-major within each group of `CHUNK_SIZE` sequences, and events stay in the caller's array.

    The index arrays are `sequences`, with `(its group's first index in step_rows, length)` for each sequence;
    `step_rows`, with the first row of each time step of each group; and `event_order`, with the event of each row.
    """

    INDEX_ARRAY_COUNT = 3

    def __init__(self, backend: Backend, index_arrays: Sequence[Pointer], first_sequence: Value) -> None:
        sequences, self._step_rows, self._event_order = index_arrays
        self._lane_count = backend.lane_count
        self._offset_in_group = first_sequence % CHUNK_SIZE
        self._first_step, self._step_count = (
            sequences.load(first_sequence * 2 + column).to_index() for column in range(2)
        )

    @override
    def get_step_count(self) -> Value:
        return self._step_count

    @override
    def locate_step(self, time: Index) -> PackedStep:
        start, stop = (self._step_rows.load(self._first_step + time + offset).to_index() for offset in range(2))
        remaining_count = stop - start - self._offset_in_group
        first_row = start + self._offset_in_group
        active_count = remaining_count.select_less(self._lane_count, remaining_count, self._lane_count)
        return PackedStep(self._event_order, first_row, active_count)
