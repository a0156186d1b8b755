"""The as-of replay as a differentiable layer, for custom tinygrad models and training loops."""

from typing import Any

from numpy.typing import ArrayLike
from tinygrad import Tensor

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.settings import Training
from tinymesh.shell.compiler.cell_tracing import CellModule, TracedCell
from tinymesh.shell.compiler.tracing import get_parameters
from tinymesh.shell.layers.array_log import ArrayLog, Edges
from tinymesh.shell.layers.memory_index import MemoryIndex
from tinymesh.shell.layers.replay_ops import ReplayOps, get_replay_ops
from tinymesh.shell.runtime.device import select_device
from tinymesh.shell.training.model_spec import translate_trace_errors


class MemoryLayer:
    """Runs a recurrent cell along each node's events, and returns each query's node state from before its cutoff.

    Gradients reach the cell's weights and the inputs `x`, through whole sequences.

    Args:
        cell: A tinygrad module with the signature `cell(x, state) -> state`.
        hidden: The size of the state that queries read, from 1 to 256.
        device: The device of the fused kernels. The default is tinygrad's `DEV` variable, else `"CPU"`.

    Raises:
        InputError: If `cell` is not a module instance, or `hidden` is out of range.
        DeviceError: If `device` is unknown or not usable.

    >>> from tinymesh.nn import GRU
    >>> layer = MemoryLayer(GRU(3, 8), 8)
    >>> layer(Tensor.ones(4, 3), time=[1, 2, 2, 5], node=[0, 0, 1, 1], queries=([2, 9], [0, 1])).shape
    (2, 8)
    """

    def __init__(self, cell: CellModule, hidden: int, *, device: str | None = None) -> None:
        if isinstance(cell, type) or not callable(cell):
            raise InputError(f"cell must be a module instance, such as GRU(inputs, hidden), got {cell!r}")
        if not Training(hidden=hidden).hidden:
            raise InputError(f"hidden must be at least 1, got {hidden}")
        self.cell = cell
        self.hidden = int(hidden)
        self._device = select_device(device)
        self._ops_by_input_size: dict[int, ReplayOps] = {}

    @staticmethod
    def index(
        *,
        time: ArrayLike,
        node: ArrayLike,
        queries: tuple[ArrayLike, ...] | None = None,
        episode: ArrayLike | None = None,
        edges: Edges | None = None,
    ) -> MemoryIndex:
        """Build a reusable index of the states that the queries read.

        Args:
            time: Integer event times with shape `[events]`, in any order.
            node: Zero-based node ids with shape `[events]`.
            queries: The columns `(cutoff, node)` or `(cutoff, node, episode)`. The default is a query at each
                event's time and node, which reads only earlier events.
            episode: Zero-based episode ids with shape `[events]`. Each episode starts from empty memory.
            edges: The columns `(source, target)` or `(source, target, weight)`, or a list of such rows.

        Returns:
            An index that is valid for any inputs and weights.

        Raises:
            InputError: If a column is invalid, or there is no event or no query.
        """
        log = ArrayLog.from_arrays(time, node, episode, queries, [] if edges is None else edges)
        return MemoryIndex.from_log(log, include_neighbors=edges is not None)

    def __call__(self, x: Tensor, index: MemoryIndex | None = None, **index_arguments: Any) -> Tensor:
        """Return the state that each query reads.

        Args:
            x: The cell's inputs, with shape `[events, inputs]`.
            index: The result of `MemoryLayer.index`.
            **index_arguments: The arguments of `MemoryLayer.index`, instead of `index`.

        Returns:
            A tensor with shape `[queries, hidden]`. With `edges` it is `[queries, 2 * hidden]`: the node's state,
            then the weighted mean of its incoming neighbors' states. A state with no earlier event is zeros.

        Raises:
            InputError: If `x` has the wrong shape, the cell cannot be traced, or not exactly one of `index` and
                `index_arguments` is given.
        """
        if (index is None) == (not index_arguments):
            raise InputError("pass either index, or time, node and any other arguments of MemoryLayer.index")
        index = index or self.index(**index_arguments)
        if not isinstance(x, Tensor) or x.ndim != 2 or x.shape[0] != index.event_count:
            raise InputError(
                f"x must be a Tensor with shape ({index.event_count}, inputs), a row for each event, got {x!r:.120}"
            )
        weights = [weight.float() for weight in get_parameters(self.cell).values()]
        reads = self._get_ops(int(x.shape[1]))(index, x.float(), weights)
        return reads[:, : self.hidden].reshape(index.query_count, -1).to(x.device)

    def _get_ops(self, input_size: int) -> ReplayOps:
        """Return the cell's operations, tracing it on the first call with each `input_size`."""
        if input_size not in self._ops_by_input_size:
            with translate_trace_errors():
                traced_cell = TracedCell(self.cell, input_size, self.hidden)
                gradient_graph = traced_cell.trace_gradient(["state", "x"])
            self._ops_by_input_size[input_size] = get_replay_ops(self._device, traced_cell.cell_graph, gradient_graph)
        return self._ops_by_input_size[input_size]
