"""PyTorch variants: recurrent modules (cuDNN on a GPU), eager code, `torch.compile` and CUDA graphs."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.peers.cuda import USE_CUDA, activate_primary_context, capture_cuda_graph, synchronize_device
from benchmarks.peers.models import (
    CELLS,
    COMPARED_SEQUENCE_STRIDE,
    ArrayLibrary,
    ArraysByName,
    ModelFunction,
    ScanVariant,
    State,
    TrainerVariant,
)
from tinymesh.shell.kernels.adam import BETAS

type ChunkScan = Callable[[torch.Tensor, State], tuple[torch.Tensor, State]]
"""Maps the inputs of consecutive time steps and the preceding state to the hidden states and the final state."""

DEVICE = "cuda" if USE_CUDA else "cpu"
TORCH = ArrayLibrary(
    namespace=torch,
    sigmoid=torch.sigmoid,
    relu=torch.relu,
    softmax=torch.softmax,
    detach=torch.detach,
    linear=torch.nn.functional.linear,
    split=torch.chunk,
    take_rows=lambda table, rows: table.index_select(0, rows),
)
UNROLLED_STEP_COUNT = 8
"""`torch.compile` unrolls the time loop, so a compiled call covers only this many steps."""

TF32_TOLERANCE = 3e-3
"""cuDNN multiplies in TensorFloat-32 by default, which keeps 10 bits of mantissa."""


def to_tensors(arrays: ArraysByName, *, requires_grad: bool = False) -> dict[str, torch.Tensor]:
    """Return copies of `arrays` on `DEVICE`."""
    return {name: torch.tensor(array, device=DEVICE, requires_grad=requires_grad) for name, array in arrays.items()}


def to_arrays(tensors: ArraysByName) -> dict[str, np.ndarray]:
    """Return `tensors` as NumPy arrays."""
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


class ScanProblem:
    """A cell's scan over `inputs` with shape `[time, sequences, inputs]`, and back if there is a `state_gradient`."""

    def __init__(
        self, cell_name: str, weights: ArraysByName, inputs: np.ndarray, state_gradient: np.ndarray | None
    ) -> None:
        self._apply_cell, self._state_member_count = CELLS[cell_name]
        self._inputs = inputs
        self._state_gradient = state_gradient
        self._hidden_size = weights["weight_hh"].shape[1]
        self._module = getattr(torch.nn, cell_name)(inputs.shape[2], self._hidden_size).to(DEVICE)
        self._module.load_state_dict({f"{name}_l0": tensor for name, tensor in to_tensors(weights).items()})
        self._weights = {name: getattr(self._module, f"{name}_l0") for name in weights}

    def scan_with_module(self, inputs: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
        """Scan whole sequences with `nn.GRU` or `nn.LSTM`, which starts from zeros and ignores `state`."""
        return self._module(inputs)[0], state

    def scan_unrolled(self, inputs: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
        """Scan with a Python loop, with the batch as the last axis."""
        hidden_states = []
        for step_inputs in inputs:
            state = self._apply_cell(TORCH, self._weights, step_inputs, state, 0)
            hidden_states.append(state[0])
        return torch.stack(hidden_states), state

    def create_variant(
        self, scan_chunk: ChunkScan, batch_size: int, chunk_length: int, feature_axis: int, *, use_graph: bool = False
    ) -> ScanVariant:
        """Return a variant that calls `scan_chunk` on `chunk_length` steps of `batch_size` sequences at a time."""
        split_array = partial(split_into_chunks, batch_size=batch_size, length=chunk_length, feature_axis=feature_axis)
        input_batches = split_array(self._inputs)
        gradient_batches = [] if self._state_gradient is None else split_array(self._state_gradient)
        state_shape = (batch_size, self._hidden_size) if feature_axis else (self._hidden_size, batch_size)
        launch_kernels = partial(self._scan_batches, scan_chunk, input_batches, gradient_batches, state_shape)
        if use_graph:
            launch_kernels = capture_cuda_graph(launch_kernels)

        def run_scan() -> tuple[list[list[torch.Tensor]], ArraysByName]:
            activate_primary_context()
            outputs = launch_kernels()
            synchronize_device()
            return outputs

        def compute_outputs() -> tuple[np.ndarray, ArraysByName]:
            state_batches, gradients = run_scan()
            samples = [
                torch.cat([chunk.movedim(1 + feature_axis, 2)[:, ::COMPARED_SEQUENCE_STRIDE] for chunk in chunks])
                for chunks in state_batches
            ]
            return torch.cat(samples, 1).cpu().numpy(), to_arrays(gradients)

        return ScanVariant(run_scan, compute_outputs, TF32_TOLERANCE if USE_CUDA else ScanVariant.tolerance)

    def _scan_batches(
        self,
        scan_chunk: ChunkScan,
        input_batches: list[list[torch.Tensor]],
        gradient_batches: list[list[torch.Tensor]],
        state_shape: tuple[int, int],
    ) -> tuple[list[list[torch.Tensor]], ArraysByName]:
        """Return the hidden states of each chunk of each batch, and the weight gradients."""
        backward = bool(gradient_batches)
        self._module.zero_grad()
        state_batches = []
        for batch_index, input_chunks in enumerate(input_batches):
            create_zeros = partial(torch.zeros, state_shape, device=DEVICE, requires_grad=backward)
            state = tuple(create_zeros() for _ in range(self._state_member_count))
            state_chunks = []
            with torch.set_grad_enabled(backward):
                for input_chunk in input_chunks:
                    hidden_states, state = scan_chunk(input_chunk, state)
                    state_chunks.append(hidden_states)
            if backward:
                torch.autograd.backward(state_chunks, gradient_batches[batch_index])
            state_batches.append([chunk.detach() for chunk in state_chunks])
        return state_batches, {name: weight.grad for name, weight in self._weights.items() if backward}


def split_into_chunks(array: np.ndarray, batch_size: int, length: int, feature_axis: int) -> list[list[torch.Tensor]]:
    """Split `[time, sequences, features]` into batches of sequences, and each into chunks of `length` steps."""
    batches = torch.tensor(array, device=DEVICE).split(batch_size, 1)
    return [[chunk.movedim(2, 1 + feature_axis).contiguous() for chunk in batch.split(length)] for batch in batches]


def create_scan_variants(
    cell_name: str, weights: ArraysByName, inputs: np.ndarray, state_gradient: np.ndarray | None
) -> Iterator[tuple[str, ScanVariant]]:
    """Yield the labeled variants of a `ScanProblem`."""
    activate_primary_context()
    torch.compiler.reset()
    problem = ScanProblem(cell_name, weights, inputs, state_gradient)
    step_count, sequence_count, _ = inputs.shape
    create_module_variant = partial(problem.create_variant, problem.scan_with_module)
    create_compiled_variant = partial(problem.create_variant, torch.compile(problem.scan_unrolled, dynamic=False))
    if USE_CUDA:
        yield "cuDNN, eager", create_module_variant(sequence_count, step_count, 1)
        yield "cuDNN, CUDA graph", create_module_variant(sequence_count, step_count, 1, use_graph=True)
        yield (
            "PyTorch compiled, CUDA graph",
            create_compiled_variant(sequence_count, UNROLLED_STEP_COUNT, 0, use_graph=True),
        )
        return
    for batch_size in sequence_count, sequence_count // 5, sequence_count // 25:
        yield f"PyTorch `nn.{cell_name}`, batches of {batch_size}", create_module_variant(batch_size, step_count, 1)
    # Each compilation takes many seconds, so only the fastest of both layouts and two batch sizes is included.
    batch_size = sequence_count if weights["weight_hh"].shape[1] <= 8 else sequence_count // 5
    label = f"PyTorch compiled with the batch last, batches of {batch_size}"
    yield label, create_compiled_variant(batch_size, UNROLLED_STEP_COUNT, 0)


class Trainer:
    """Trains copies of `weights` with fused Adam."""

    def __init__(self, model: ModelFunction, weights: ArraysByName, tables: ArraysByName, learning_rate: float) -> None:
        self._model = model
        self._tables = tables
        self._weights = to_tensors(weights, requires_grad=True)
        self._optimizer = torch.optim.Adam(
            self._weights.values(), learning_rate, BETAS, fused=True, capturable=USE_CUDA
        )

    def run_step(self, sample_rows: torch.Tensor) -> None:
        """Run one optimizer step on `sample_rows`."""
        self._optimizer.zero_grad()
        _, loss = self._model(TORCH, self._weights, self._tables, sample_rows)
        loss.backward()
        self._optimizer.step()

    def capture_step(self, batch_size: int) -> Callable[[torch.Tensor], None]:
        """Return `run_step` as a CUDA graph replay. The warm-up's changes to weights and moments are reverted."""
        initial_weights = [weight.detach().clone() for weight in self._weights.values()]
        static_rows = torch.arange(batch_size, device=DEVICE)
        replay_graph = capture_cuda_graph(partial(self.run_step, static_rows))
        for weight, initial_weight in zip(self._weights.values(), initial_weights, strict=True):
            weight.detach().copy_(initial_weight)
            for moment in self._optimizer.state[weight].values():
                moment.zero_()

        def replay_step(sample_rows: torch.Tensor) -> None:
            static_rows.copy_(sample_rows)
            replay_graph()

        return replay_step

    def create_variant(self, run_step: Callable[[torch.Tensor], None]) -> TrainerVariant:
        """Return a variant that calls `run_step` for each batch."""

        def run_steps(batches: np.ndarray) -> None:
            activate_primary_context()
            for sample_rows in torch.as_tensor(batches, device=DEVICE):
                run_step(sample_rows)
            synchronize_device()

        return TrainerVariant(run_steps, partial(to_arrays, self._weights))


def create_trainer_variants(
    model: ModelFunction, weights: ArraysByName, tables: ArraysByName, learning_rate: float, batch_size: int
) -> Iterator[tuple[str, TrainerVariant]]:
    """Yield the labeled variants that train `model`. On a GPU each step is a CUDA graph."""
    activate_primary_context()
    torch.compiler.reset()
    device_tables = to_tensors(tables)
    for label, function in ("PyTorch eager", model), ("PyTorch compiled", torch.compile(model, dynamic=False)):
        trainer = Trainer(function, weights, device_tables, learning_rate)
        if USE_CUDA:
            yield f"{label}, CUDA graph", trainer.create_variant(trainer.capture_step(batch_size))
        else:
            yield label, trainer.create_variant(trainer.run_step)


def compute_model_outputs(
    model: ModelFunction, weights: ArraysByName, tables: ArraysByName, sample_count: int
) -> np.ndarray:
    """Return the outputs of `model` for the first `sample_count` samples, computed on the CPU."""
    weight_tensors = {name: torch.tensor(weight) for name, weight in weights.items()}
    table_tensors = {name: torch.from_numpy(table) for name, table in tables.items()}
    outputs, _ = model(TORCH, weight_tensors, table_tensors, torch.arange(sample_count))
    return outputs.numpy()
