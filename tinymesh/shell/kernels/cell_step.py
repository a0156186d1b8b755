"""One step of a cell on a tile, shared by the scan and training kernels."""

from collections.abc import Iterator

from tinymesh.shell.compiler.backend import Backend
from tinymesh.shell.compiler.ir import OUTPUT, UPSTREAM, Graph
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.kernel_values import Index
from tinymesh.shell.compiler.lowering import LoweredGraph
from tinymesh.shell.compiler.parameter_layout import EMBEDDING, EMBEDDING_INDEX_COUNT, CellGraph, compute_offsets
from tinymesh.shell.compiler.tiles import RowLocator, Tile, WeightBuffer

FIRST_EVENT_ROW = 1
"""The row that inactive lanes read in training. The zeros of row 0 could produce a NaN, which masking cannot remove."""


class CellStep:
    """`graph`, which is the step of `cell` or its gradient, and its input tiles.

    The tile `x` holds a full row of the event table, including the embedding indices.
    """

    def __init__(self, backend: Backend, cell: CellGraph, graph: Graph) -> None:
        self.backend = backend
        self.cell = cell
        self._lowered = LoweredGraph(backend, graph, compute_offsets(cell.shapes))
        self.outputs = self._lowered.outputs
        self.x = backend.allocate_tile(cell.row_width)
        self.state = self._lowered.get_input_tile("state", cell.state_size)
        self.upstream = self._lowered.get_input_tile(UPSTREAM, 0 if OUTPUT in graph.outputs else cell.state_size)
        self.embedding = self._lowered.get_input_tile(EMBEDDING, EMBEDDING_INDEX_COUNT * round_up(cell.embedding_size))

    def emit_step(self, weights: WeightBuffer, **input_overrides: Tile) -> None:
        """Compute the `outputs`. `input_overrides` replace the input tiles by name."""
        self._lowered.emit_graph(weights, **({"x": self.x} | input_overrides))

    def gather_embeddings(self, x: Tile, embeddings: WeightBuffer, destination: Tile) -> None:
        """Copy the rows of `embeddings` that the events in `x` index into `destination`."""
        with self.backend.overlap_operations():
            for first_row, row_count, locate_row in self._iterate_embeddings(x, embeddings.offset):
                self.backend.gather_rows(destination.slice_rows(first_row, row_count), embeddings.values, locate_row)

    def accumulate_embedding_gradients(self, x: Tile, embeddings: WeightBuffer) -> None:
        """Add the `EMBEDDING` output to the gradient of the rows of `embeddings` that the events in `x` index."""
        assert embeddings.gradients is not None
        table_offset = embeddings.shard_offset + embeddings.offset
        for first_row, row_count, locate_row in self._iterate_embeddings(x, table_offset):
            gradient = self.outputs[EMBEDDING].slice_rows(first_row, row_count)
            self.backend.scatter_rows(gradient, embeddings.gradients, locate_row, accumulate=True)

    def _iterate_embeddings(self, x: Tile, table_offset: Index) -> Iterator[tuple[Index, int, RowLocator]]:
        """Yield `(first tile row, row count, locator in the embedding table)` for each embedding index of an event."""
        if not (row_width := round_up(self.cell.embedding_size)):
            return
        with self.backend.builder.emit_loop(EMBEDDING_INDEX_COUNT) as column:

            def locate_row(lane: Index) -> Index:
                embedding_index = self.backend.load_scalar(x, lane, self.cell.input_size + column).to_index()
                return embedding_index * row_width + table_offset

            yield column * row_width, row_width, locate_row
