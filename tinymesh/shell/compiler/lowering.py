"""Lowering: emits the code of a scheduled graph for all lanes of a tile."""

from collections.abc import Callable, Mapping

import numpy as np
from attrs import frozen
from toolz import groupby, valmap

from tinymesh.fold.common.array_ops import BoolArray, Int64Array
from tinymesh.fold.index.columns import compute_sort_key
from tinymesh.shell.compiler.backend import Backend
from tinymesh.shell.compiler.elementwise import ELEMENTWISE_EMITTERS, ScaledValue, emit_elementwise
from tinymesh.shell.compiler.fusion_passes import fuse_biases, fuse_sigmoids
from tinymesh.shell.compiler.ir import REDUCTION_OPS, Graph
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.kernel_values import Accumulator, Index
from tinymesh.shell.compiler.loops import iterate_rows, split_axes, stack_columns
from tinymesh.shell.compiler.scheduling import WEIGHT_GRADIENT, ContractionStep, ElementwiseStep, Schedule
from tinymesh.shell.compiler.tiles import IntegerSequence, LaneGroup, TensorView, Tile, WeightBuffer

MAX_INLINE_INTEGERS = 4
"""If a constant tensor has more distinct integers than this, as class indices do, a loop generates them."""

REDUCTION_IDENTITIES = {"add": 0.0, "mul": 1.0, "max": -np.inf}

type Instruction = tuple[str, tuple[int, ...]]
"""An IR operation and the indices of earlier instructions, `("load", (source index,))` or `("constant", (id,))`."""

type ViewFactory = Callable[[Int64Array, bool], TensorView]
"""Maps a schedule's `(addresses, is_weight)` to their location in memory."""


@frozen(eq=False)
class LoopBody:
    """The `instructions` of an elementwise loop, the `sources` that they load, and the indices of the `results`."""

    instructions: list[Instruction]
    sources: list[TensorView]
    results: list[int]


class LoweredGraph:
    """A graph and its tile. Fill the `inputs`, call `emit_graph`, and then read the `outputs`."""

    def __init__(self, backend: Backend, graph: Graph, weight_offsets: Mapping[str, int]) -> None:
        self.backend = backend
        self.graph = fuse_sigmoids(fuse_biases(graph))
        self.schedule = Schedule(self.graph, weight_offsets)
        self.tile = backend.allocate_tile(self.schedule.row_count)
        self.inputs: dict[str, Tile] = valmap(self._slice_tile, self.schedule.inputs)
        self.outputs: dict[str, Tile] = valmap(self._slice_tile, self.schedule.outputs)

    def get_input_tile(self, name: str, size: int) -> Tile:
        """Return the tile of the input `name`. If the graph does not read it, allocate a tile for `size` floats."""
        return self.inputs.get(name) or self.backend.allocate_tile(round_up(size))

    def emit_graph(self, weights: WeightBuffer, **input_overrides: Tile) -> None:
        """Compute the outputs and add to any weight gradients. `input_overrides` replace tiles of `inputs` by name."""

        def create_view(addresses: Int64Array, is_weight: bool) -> TensorView:
            if is_weight:
                return TensorView(addresses, weights)
            rows = self.schedule.physical_rows[addresses]
            # Either all of `addresses` are in one input, or none is.
            for name, input_rows in self.schedule.inputs.items():
                if name in input_overrides and input_rows[0] <= addresses.flat[0] <= input_rows[-1]:
                    return TensorView(rows - input_rows[0], input_overrides[name])
            return TensorView(rows, self.tile)

        for steps in self.schedule.group_independent_steps():
            with self.backend.overlap_operations():
                for step in steps:
                    if isinstance(step, ElementwiseStep):
                        self._emit_elementwise_step(step, create_view)
                    else:
                        self._emit_contraction(step, create_view, weights)

    def _slice_tile(self, rows: Int64Array) -> Tile:
        return self.tile.slice_rows(int(rows[0]), len(rows))

    def _emit_contraction(self, step: ContractionStep, create_view: ViewFactory, weights: WeightBuffer) -> None:
        operands = [create_view(operand.addresses, operand.is_weight) for operand in step.operands]
        if step.op == WEIGHT_GRADIENT:
            self.backend.accumulate_weight_gradient(weights, step.output, operands)
            return
        output_rows = self.schedule.physical_rows[step.output]
        if step.op == "dot":
            self.backend.emit_dot(self.tile, output_rows, *operands)
        else:
            self._emit_reduction(REDUCTION_OPS[step.op], operands[0], output_rows)

    def _emit_reduction(self, op: str, terms: TensorView, output_rows: Int64Array) -> None:
        """Reduce each row of `terms` with the elementwise operation `op`."""
        builder = self.backend.builder
        (base,), row_offsets, term_offsets = split_axes(terms.addresses)
        table = stack_columns(base + row_offsets, output_rows.ravel())
        for lanes, (row, output_row) in self.backend.iterate_addresses(table):
            accumulator = Accumulator(builder.broadcast_scalar(REDUCTION_IDENTITIES[op], lanes.width))
            for (term_offset,) in iterate_rows(builder, stack_columns(term_offsets)):
                partial_result = accumulator.get_value()
                term = builder.broadcast_scalar(terms.load(row + term_offset, lanes), lanes.width)
                accumulator.set_value(ELEMENTWISE_EMITTERS[op](partial_result, term))
            lanes.store(self.tile, output_row, accumulator.get_value())

    def _emit_elementwise_step(self, step: ElementwiseStep, create_view: ViewFactory) -> None:
        """Partition the stores by expression. Partitions of equal length share a loop and common subexpressions."""
        labels = label_expressions(self.graph, step.computed_nodes)
        partitions = [
            (ids[labels[ids] == label], rows[labels[ids] == label])
            for ids, rows in step.stores
            for label in np.unique(labels[ids])
        ]
        for stores in groupby(lambda partition: len(partition[0]), partitions).values():
            body = self._build_loop_body(step, [ids for ids, _ in stores], create_view)
            output_rows = [self.schedule.physical_rows[rows] for _, rows in stores]
            table = stack_columns(*(source.addresses for source in body.sources), *output_rows)
            for lanes, addresses in self.backend.iterate_addresses(table):
                values = self._emit_instructions(body, lanes, addresses)
                for row, result in zip(addresses[len(body.sources) :], body.results, strict=True):
                    lanes.store(self.tile, row, values[result].emit_product())

    def _build_loop_body(self, step: ElementwiseStep, tensors: list[Int64Array], create_view: ViewFactory) -> LoopBody:
        """Return the instructions that compute one element of each of `tensors`, in post-order."""
        graph = self.graph
        instructions: list[Instruction] = []
        sources: list[TensorView] = []
        instruction_indices: dict[bytes, int] = {}
        stack = list(tensors)
        while stack:
            if (ids := stack.pop()).tobytes() in instruction_indices:
                continue
            node_index = int(graph.find_node_indices(ids[0]))
            if node_index in step.computed_nodes:
                operands = graph.get_operand_ids(node_index, ids)
                if pending := [operand for operand in operands if operand.tobytes() not in instruction_indices]:
                    stack += [ids, *pending]
                    continue
                arguments = tuple(instruction_indices[operand.tobytes()] for operand in operands)
                instructions.append((graph.nodes[node_index].op, arguments))
            elif node_index < 0 and (ids == ids[0]).all():
                instructions.append(("constant", (int(ids[0]),)))
            else:
                instructions.append(("load", (len(sources),)))
                sources.append(self._locate_source(node_index, ids, create_view))
            instruction_indices[ids.tobytes()] = len(instructions) - 1
        return LoopBody(instructions, sources, [instruction_indices[ids.tobytes()] for ids in tensors])

    def _locate_source(self, node_index: int, ids: Int64Array, create_view: ViewFactory) -> TensorView:
        if node_index < 0:
            return TensorView(self.graph.constants[-1 - ids].astype(np.int64), IntegerSequence(self.backend.builder))
        return create_view(self.schedule.addresses[ids], self.graph.nodes[node_index].op == "weight")

    def _emit_instructions(self, body: LoopBody, lanes: LaneGroup, addresses: list[Index]) -> list[ScaledValue]:
        builder = self.backend.builder
        values: list[ScaledValue] = []
        for op, arguments in body.instructions:
            if op == "constant":
                constant = float(self.graph.constants[-1 - arguments[0]])
                values.append(ScaledValue(builder.broadcast_scalar(constant, lanes.width), constant, is_constant=True))
            elif op == "load":
                loaded = body.sources[arguments[0]].load(addresses[arguments[0]], lanes)
                values.append(ScaledValue(builder.broadcast_scalar(loaded, lanes.width)))
            else:
                values.append(emit_elementwise(self.backend, op, *(values[index] for index in arguments)))
        return values


def label_expressions(graph: Graph, computed_nodes: set[int]) -> Int64Array:
    """Return a label for each id, equal for ids whose expressions over `computed_nodes` differ only in addresses."""
    first_ids = graph.id_offsets[graph.find_node_indices(np.arange(graph.id_count))]
    labels = np.append(first_ids, np.arange(-len(graph.constants), 0))
    for node_index in sorted(computed_nodes):
        operand_labels = (
            np.where(mark_generated_integers(graph, ids), -len(labels), labels[ids])
            for ids in graph.nodes[node_index].operands
        )
        labels[graph.get_node_ids(node_index)] += np.unique(compute_sort_key(*operand_labels), return_inverse=True)[1]
    return labels


def mark_generated_integers(graph: Graph, ids: Int64Array) -> BoolArray:
    """Return the mask of integer constants in `ids`, or all False if at most `MAX_INLINE_INTEGERS` are distinct."""
    is_exact_integer = (abs(graph.constants) < 2**24) & (graph.constants == graph.constants.round())
    integer_mask = np.isin(ids, -1 - np.flatnonzero(is_exact_integer))
    return integer_mask & (len(np.unique(ids[integer_mask])) > MAX_INLINE_INTEGERS)
