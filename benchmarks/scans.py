"""Scan a cell over a million events in sequences of equal length, which is the peers' best case."""

import numpy as np
from tinygrad import Tensor, TinyJit, nn

import tinymesh
from benchmarks.peers import jax_peer, torch_peer
from benchmarks.peers.models import COMPARED_SEQUENCE_STRIDE, ArraysByName, ScanVariant
from benchmarks.timing import Result, assert_close, compare_with_peers
from tinymesh.nn import GRU
from tinymesh.shell.compiler.cell_tracing import CellModule, TracedCell
from tinymesh.shell.compiler.parameter_layout import flatten_weights
from tinymesh.shell.compiler.tracing import get_parameters
from tinymesh.shell.kernels.scan_ops import Scan, allocate_event_table, sort_sequences_by_length
from tinymesh.shell.runtime.device import DeviceArray, select_device

SEQUENCE_COUNT = 6250
SEQUENCE_LENGTH = 160
EVENT_COUNT = SEQUENCE_COUNT * SEQUENCE_LENGTH
INPUT_SIZE = 3
CELL_CLASSES = frozendict(GRU=GRU, LSTM=nn.LSTMCell)


def prepare_forward_scan(cell: CellModule, hidden_size: int, weights: ArraysByName, inputs: np.ndarray) -> ScanVariant:
    """Return the scan that `fit` and `predict` run, with `inputs` already in its layout."""
    device = select_device()
    cell_graph = TracedCell(cell, INPUT_SIZE, hidden_size).cell_graph
    event_table = allocate_event_table(EVENT_COUNT, INPUT_SIZE)
    event_table[1:-1, :INPUT_SIZE] = inputs.swapaxes(0, 1).reshape(EVENT_COUNT, INPUT_SIZE)
    sequences = sort_sequences_by_length(np.arange(EVENT_COUNT) % SEQUENCE_LENGTH == 0)
    scan = Scan(device, cell_graph, event_table, sequences)
    flat_weights = DeviceArray(device, flatten_weights(cell_graph.shapes, weights))

    def run_scan() -> None:
        scan(flat_weights)
        device.synchronize()

    def compute_outputs() -> tuple[np.ndarray, ArraysByName]:
        states = scan(flat_weights).copy_to_host()[1:-1, :hidden_size]
        return states.reshape(SEQUENCE_COUNT, SEQUENCE_LENGTH, -1).swapaxes(0, 1)[:, ::COMPARED_SEQUENCE_STRIDE], {}

    return ScanVariant(run_scan, compute_outputs)


def prepare_layer_scan(
    cell: CellModule, hidden_size: int, weights: ArraysByName, inputs: np.ndarray, state_gradient: np.ndarray
) -> ScanVariant:
    """Return `MemoryLayer`'s forward and backward passes under `TinyJit`, with a query just after each event."""
    device = select_device()
    layer = tinymesh.MemoryLayer(cell, hidden_size)
    parameters = get_parameters(cell)
    for name, parameter in parameters.items():
        parameter.replace(Tensor(weights[name], device=device.name).realize())
    time, node = np.divmod(np.arange(EVENT_COUNT), SEQUENCE_COUNT)
    index = layer.index(time=time, node=node, queries=(time + 1, node))
    arguments = [
        Tensor(array.reshape(EVENT_COUNT, -1), device=device.name).realize() for array in (inputs, state_gradient)
    ]

    @TinyJit
    def run_step(event_inputs: Tensor, read_gradient: Tensor) -> list[Tensor]:
        reads = layer(event_inputs, index)
        outputs = [reads, *reads.gradient(*parameters.values(), gradient=read_gradient)]
        Tensor.realize(*outputs)
        return outputs

    def run_scan() -> list[Tensor]:
        outputs = run_step(*arguments)
        outputs[-1].numpy()  # Synchronize with tinygrad's queue.
        return outputs

    def compute_outputs() -> tuple[np.ndarray, ArraysByName]:
        # `TinyJit` replays the captured kernels from the third call on.
        run_scan()
        run_scan()
        reads, *gradients = (tensor.numpy() for tensor in run_scan())
        states = reads.reshape(state_gradient.shape)[:, ::COMPARED_SEQUENCE_STRIDE].copy()
        return states, dict(zip(parameters, gradients, strict=True))

    return ScanVariant(run_scan, compute_outputs)


def compare_scans(cell_name: str, hidden_size: int, target: float, *, backward: bool) -> Result:
    """Check every peer variant's states, and its weight gradients if `backward`, and then time them."""
    rng = np.random.default_rng(0)
    cell = CELL_CLASSES[cell_name](INPUT_SIZE, hidden_size)
    weights = {
        name: rng.uniform(-1, 1, parameter.shape).astype(np.float32) / hidden_size**0.5
        for name, parameter in get_parameters(cell).items()
    }
    inputs = rng.standard_normal((SEQUENCE_LENGTH, SEQUENCE_COUNT, INPUT_SIZE), np.float32)
    if backward:
        state_gradient = rng.standard_normal((SEQUENCE_LENGTH, SEQUENCE_COUNT, hidden_size), np.float32)
        scan = prepare_layer_scan(cell, hidden_size, weights, inputs, state_gradient)
    else:
        state_gradient = None
        scan = prepare_forward_scan(cell, hidden_size, weights, inputs)
    states, gradients = scan.compute_outputs()
    peer_workloads = {}
    for peer in torch_peer, jax_peer:
        for label, variant in peer.create_scan_variants(cell_name, weights, inputs, state_gradient):
            peer_states, peer_gradients = variant.compute_outputs()
            assert_close(states, peer_states, variant.tolerance)
            for name, gradient in gradients.items():
                assert_close(gradient, peer_gradients[name], 10 * variant.tolerance)
            peer_workloads[label] = variant.run_scan
    name = f"{cell_name} {'forward and backward' if backward else 'replay'}, hidden {hidden_size}"
    return compare_with_peers(name, scan.run_scan, peer_workloads, target)
