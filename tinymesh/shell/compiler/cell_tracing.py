"""Tracing of a recurrent cell whose state is a tensor or a tuple of tensors."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

from tinygrad import Tensor

from tinymesh.fold.common.errors import InputError
from tinymesh.shell.compiler.ir import Graph
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.parameter_layout import EMBEDDING, EMBEDDING_INDEX_COUNT, CellGraph
from tinymesh.shell.compiler.tinygrad_context import isolate_context, substitute_placeholders
from tinymesh.shell.compiler.tracing import Shape, Tracer, get_parameters, get_shapes

type CellModule = Callable[[Tensor, Any], Any]
type StateStructure = Shape | list[Shape]
"""The per-sample shape of a tensor state, or the list of those shapes for a tuple state."""

MAX_STATE_TENSORS = 4


class TracedCell:
    """The traced `cell_graph` of `module`. If `embedding_size` is nonzero, `x` ends with a sum of two embeddings."""

    def __init__(self, module: CellModule, input_size: int, hidden_size: int, embedding_size: int = 0) -> None:
        weights = get_parameters(module)
        with isolate_context(), substitute_placeholders(weights):
            structure = infer_state_structure(module, input_size + embedding_size, hidden_size)
        state_size = sum(map(prod, structure)) if isinstance(structure, list) else prod(structure)
        input_shapes: dict[str, Shape] = {"x": (input_size,), "state": (state_size,)}
        if embedding_size:
            input_shapes[EMBEDDING] = (EMBEDDING_INDEX_COUNT, round_up(embedding_size))
        self._tracer = Tracer("the cell", partial(apply_cell, module, structure, embedding_size), input_shapes, weights)
        step = self._tracer.trace_forward()
        self.cell_graph = CellGraph(step, get_shapes(weights), input_size, hidden_size, state_size, embedding_size)

    def trace_gradient(self, input_names: Collection[str]) -> Graph:
        """Trace the gradients of the weights and of the inputs in `input_names`."""
        graph = self._tracer.trace_gradient(input_names)
        if graph.get_source_sizes("noise"):
            raise InputError("a cell cannot draw random numbers, as dropout does: its states are stored and replayed")
        return graph


def apply_cell(
    module: CellModule, structure: StateStructure, embedding_size: int, inputs: Mapping[str, Tensor]
) -> Tensor:
    """Call `module` on the flat `inputs["state"]`, unpacked to `structure`, and return the flat next state."""
    shapes = structure if isinstance(structure, list) else [structure]
    flat_states = inputs["state"].split([prod(shape) for shape in shapes], dim=1)
    states = tuple(state.reshape(-1, *shape) for state, shape in zip(flat_states, shapes, strict=True))
    x = inputs["x"]
    if embedding_size:
        x = x.cat(inputs[EMBEDDING][:, 0, :embedding_size] + inputs[EMBEDDING][:, 1, :embedding_size], dim=1)
    next_states: list[Tensor] = module(x, states) if isinstance(structure, list) else [module(x, states[0])]
    return Tensor.cat(*(state.flatten(1) for state in next_states), dim=1)


def infer_state_structure(module: CellModule, input_size: int, hidden_size: int) -> StateStructure:
    """Return the state structure that `module` both accepts and returns. Try a tensor first, and then tuples."""
    batch_size = hidden_size + MAX_STATE_TENSORS + 1

    def get_output_structure(structure: StateStructure) -> StateStructure:
        state = (
            tuple(Tensor.empty(batch_size, *shape) for shape in structure)
            if isinstance(structure, list)
            else Tensor.empty(batch_size, *structure)
        )
        next_state = module(Tensor.empty(batch_size, input_size), state)
        tensors = [next_state] if isinstance(next_state, Tensor) else list(next_state)
        if tensors[0].shape != (batch_size, hidden_size) or any(part.shape[:1] != (batch_size,) for part in tensors):
            actual = ", ".join(str(list(tensor.shape)) for tensor in tensors)
            raise InputError(
                f"a cell must return a state of shape [batch, {hidden_size}], got {actual} for batch={batch_size}"
            )
        shapes = [tuple(map(int, tensor.shape[1:])) for tensor in tensors]
        return shapes[0] if isinstance(next_state, Tensor) else shapes

    def find_fixed_point(initial_structure: StateStructure) -> StateStructure:
        structure = get_output_structure(initial_structure)
        if structure != initial_structure and (actual := get_output_structure(structure)) != structure:
            raise InputError(f"a cell must return a state with the shapes of its input state {structure}, got {actual}")
        return structure

    try:
        return find_fixed_point((hidden_size,))
    except Exception:
        for tensor_count in range(2, MAX_STATE_TENSORS + 1):
            with suppress(Exception):
                return find_fixed_point([(hidden_size,)] * tensor_count)
        raise
