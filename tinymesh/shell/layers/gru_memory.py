"""The memory layer's forward pass with a built-in GRU, on NumPy arrays."""

import functools
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from tinymesh.fold.common.array_ops import Float32Array, FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.settings import Training
from tinymesh.fold.records import Arrival, Cell
from tinymesh.shell.compiler.cell_tracing import TracedCell
from tinymesh.shell.compiler.parameter_layout import CellGraph, WeightShapes, flatten_weights
from tinymesh.shell.compiler.tinygrad_context import isolate_context
from tinymesh.shell.compiler.tracing import initialize_weights
from tinymesh.shell.kernels.scan_ops import CellStepper
from tinymesh.shell.layers.array_log import ArrayLog, Edges
from tinymesh.shell.layers.chunked_reads import MemoryReads, compute_reads
from tinymesh.shell.nn.cells import GRU
from tinymesh.shell.runtime.device import select_device


class GruMemory:
    """GRU node memory with fixed weights: the forward pass of a `MemoryLayer`, on NumPy arrays and with ages.

    Args:
        inputs: The number of values in each event.
        hidden: The size of the state, from 1 to 256.
        seed: The seed of the random weights, if `weights` is None.
        weights: The `state_dict()` of a one-layer, unidirectional `torch.nn.GRU`.
        device: The device of the fused kernels. The default is tinygrad's `DEV` variable, else `"CPU"`.

    Raises:
        InputError: If a size is out of range, or `weights` has wrong names or shapes, or a non-finite value.
        DeviceError: If `device` is unknown or not usable.
    """

    def __init__(
        self,
        inputs: int,
        hidden: int,
        *,
        seed: int = 0,
        weights: Mapping[str, ArrayLike] | None = None,
        device: str | None = None,
    ) -> None:
        if min(inputs, Training(hidden=hidden).hidden) < 1:
            raise InputError(f"inputs and hidden must be at least 1, got {inputs} and {hidden}")
        self.device = select_device(device)
        module, self._cell_graph = trace_gru(int(inputs), int(hidden))
        if weights is None:
            named_weights = initialize_weights(module, np.random.default_rng(seed))
        else:
            named_weights = convert_torch_weights(weights, self._cell_graph.shapes)
        self.weights = flatten_weights(self._cell_graph.shapes, named_weights)

    def cell(self) -> Cell[Float32Array]:
        """Return the same GRU as a cell for the pure fold.

        Returns:
            A cell whose state is a float32 array with shape `[hidden]`.
        """
        stepper = CellStepper(self._cell_graph, self.weights)
        input_size = self._cell_graph.input_size
        initial_state, padding = np.split(stepper.initial_state, [self._cell_graph.hidden_size])

        def update_state(state: Float32Array, arrival: Arrival) -> Float32Array:
            if np.size(arrival.value) != input_size:
                raise InputError(f"this GRU takes {input_size} values in each event, got {arrival.event}")
            return stepper(np.concatenate([state, padding]), arrival.value)[: len(initial_state)]

        return Cell(initial_state, update_state)

    def reads(
        self,
        time: ArrayLike,
        node: ArrayLike,
        values: ArrayLike,
        *,
        edges: Edges = ((), ()),
        episode: ArrayLike | None = None,
        queries: tuple[ArrayLike, ...] | None = None,
    ) -> MemoryReads:
        """Replay the events, and return what each query reads from before its cutoff.

        Args:
            time: Integer event times with shape `[events]`, in any order.
            node: Zero-based node ids with shape `[events]`.
            values: Finite GRU inputs with shape `[events, inputs]`.
            edges: The columns `(source, target)` or `(source, target, weight)`, or a list of such rows.
            episode: Zero-based episode ids with shape `[events]`. Each episode starts from empty memory.
            queries: The columns `(cutoff, node)` or `(cutoff, node, episode)`. The default is a query at each
                event's time and node, which reads only earlier events.

        Returns:
            The states and ages of each query's node and incoming neighbors, in the order of the queries.

        Raises:
            InputError: If a column has the wrong type, shape or range.
        """
        log = ArrayLog.from_arrays(time, node, episode, queries, edges)
        inputs = parse_values(values, (len(log.time), self._cell_graph.input_size))
        return compute_reads(self.device, self._cell_graph, self.weights, log, inputs)


@functools.lru_cache(64)
def trace_gru(input_size: int, hidden_size: int) -> tuple[GRU, CellGraph]:
    """Return the built-in GRU module with these sizes, and its traced graph."""
    with isolate_context():
        module = GRU(input_size, hidden_size)
        return module, TracedCell(module, input_size, hidden_size).cell_graph


def parse_values(values: ArrayLike, shape: tuple[int, int]) -> FloatArray:
    """Return `values` as a finite array with `shape`."""
    array = np.asarray(values)
    if array.size != shape[0] * shape[1] or array.shape[:1] != shape[:1]:
        raise InputError(f"values must have shape {shape}, got {array.shape}")
    array = array.reshape(shape)
    if not np.isfinite(array).all():
        row, column = np.argwhere(~np.isfinite(array))[0]
        raise InputError(f"values must be finite, got {array[row, column]} at row {row}, column {column}")
    return array


def convert_torch_weights(state_dict: Mapping[str, ArrayLike], shapes: WeightShapes) -> dict[str, Float32Array]:
    """Validate a `torch.nn.GRU`'s `state_dict` against `shapes`, and return it under the built-in GRU's names."""
    expected_shapes = {f"{name}_l0": shape for name, shape in shapes}
    if set(state_dict) != set(expected_shapes):
        raise InputError(
            f"weights must have the keys of a one-layer, unidirectional GRU, {list(expected_shapes)}, "
            f"got {list(state_dict)}"
        )
    arrays = {name: np.asarray(state_dict[name], np.float32) for name in expected_shapes}
    for name, array in arrays.items():
        if array.shape != expected_shapes[name]:
            raise InputError(f"weights[{name!r}] must have shape {expected_shapes[name]}, got {array.shape}")
        if not np.isfinite(array).all():
            raise InputError(f"weights[{name!r}] must be finite, got NaN or infinity")
    return {name.removesuffix("_l0"): array for name, array in arrays.items()}
