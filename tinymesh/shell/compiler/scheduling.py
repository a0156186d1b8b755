"""Scheduling: the order of a graph's operations, and the tile rows that hold their results.

A schedule is a sequence of stages. Each stage stores elementwise results in one fused pass, and then computes the dot
products and reductions that read them. Other elementwise results are recomputed where they are used, unless they are
expensive and a later stage also needs them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, Int64Array, find_sorted
from tinymesh.shell.compiler.gradient_terms import GradientTerm, split_weight_gradient
from tinymesh.shell.compiler.ir import REDUCTION_OPS, SOURCE_OPS, Graph
from tinymesh.shell.compiler.kernel_builder import round_up
from tinymesh.shell.compiler.loops import is_affine, is_separable

EXPENSIVE_OPS = ("exp2", "log2", "sin", "sqrt", "reciprocal", "logistic")
WEIGHT_GRADIENT = "weight_gradient"


@frozen(eq=False)
class ScheduledOperand:
    """`[groups, rows, terms]` addresses: virtual rows, or offsets in the weight buffer if `is_weight`."""

    addresses: Int64Array
    is_weight: bool = False


@frozen(eq=False)
class ElementwiseStep:
    """Stores each `(ids, virtual rows)` of `stores`. It evaluates `computed_nodes` and loads all other values."""

    stores: list[tuple[Int64Array, Int64Array]]
    computed_nodes: set[int]


@frozen(eq=False)
class ContractionStep:
    """A `dot` or a reduction that writes the virtual rows `output`.

    If `op` is `WEIGHT_GRADIENT`, it is a dot product (or a sum, given one operand) that also reduces over the samples,
    and `output` holds offsets in the gradient buffer.
    """

    op: str
    operands: tuple[ScheduledOperand, ...]
    output: Int64Array


class Schedule:
    """The `steps` that compute `graph`, whose weights start at `weight_offsets`.

    `addresses` maps each stored id to a virtual row, and each weight id to its offset. Virtual rows are written once;
    `physical_rows` maps them to the `row_count` rows of a tile, which are reused.
    """

    def __init__(self, graph: Graph, weight_offsets: Mapping[str, int]) -> None:
        self.graph = graph
        self.addresses = np.full(graph.id_count, NULL_INDEX)
        self.inputs: dict[str, Int64Array] = {}
        self.steps: list[ElementwiseStep | ContractionStep] = []
        self._block_bounds = [0]
        self._copies: list[tuple[Int64Array, Int64Array]] = []
        self._producers = [graph.find_producers(node.operands) for node in graph.nodes]
        self._stored_nodes = {index for index, node in enumerate(graph.nodes) if not node.is_elementwise}
        self._allocate_sources(weight_offsets)
        self.outputs = {name: self._allocate_rows(round_up(len(ids))) for name, ids in graph.outputs.items()}
        pinned_block_count = len(self._block_bounds) - 1
        self._schedule_stages(
            [
                *split_weight_gradient(graph, ids, weight_offsets[name] + np.arange(len(ids)))
                for name, ids in graph.gradients.items()
            ]
        )
        self.physical_rows = self._assign_physical_rows(pinned_block_count)
        self.row_count = int(self.physical_rows.max(initial=0)) + 1

    def group_independent_steps(self) -> Iterator[list[ElementwiseStep | ContractionStep]]:
        """Yield runs of consecutive `steps` in which no step writes a row or gradient that another one accesses."""
        group: list[ElementwiseStep | ContractionStep] = []
        accessed: set[int] = set()
        written: set[int] = set()
        for step in self.steps:
            step_written = self._get_written_locations(step)
            virtual_rows = (rows[rows != NULL_INDEX] for rows in self._get_accessed_rows(step))
            step_accessed = step_written | {*self.physical_rows[rows].tolist() for rows in virtual_rows}
            if step_written & accessed or step_accessed & written:
                yield group
                group = []
                accessed = set()
                written = set()
            group.append(step)
            accessed |= step_accessed
            written |= step_written
        yield group

    def _get_written_locations(self, step: ElementwiseStep | ContractionStep) -> set[int]:
        """Return the physical rows that `step` writes, and `row_count + offset` for each gradient that it updates."""
        if isinstance(step, ElementwiseStep):
            return {*self.physical_rows[rows].tolist() for _, rows in step.stores}
        locations = self.row_count + step.output if step.op == WEIGHT_GRADIENT else self.physical_rows[step.output]
        return set(locations.ravel().tolist())

    def _allocate_sources(self, weight_offsets: Mapping[str, int]) -> None:
        noise_ids = []
        for node_index, node in enumerate(self.graph.nodes):
            ids = self.graph.get_node_ids(node_index)
            if node.op == "weight":
                self.addresses[ids] = weight_offsets[node.name] + np.arange(node.size)
            elif node.op == "input":
                self.inputs[node.name] = self._allocate_rows(round_up(node.size))
                self.addresses[ids] = self.inputs[node.name][: node.size]
            elif node.op == "noise":
                noise_ids += ids.tolist()
        if noise_ids:
            self.addresses[noise_ids] = self.inputs["noise"] = self._allocate_rows(len(noise_ids))

    def _schedule_stages(self, gradient_terms: list[GradientTerm]) -> None:
        graph = self.graph
        live_nodes = self._find_live_nodes(gradient_terms)
        materialized_nodes = {*find_broadcast_producers(graph, index) for index in live_nodes}
        materialized_nodes = materialized_nodes | self._find_chained_sigmoids(live_nodes)
        ready_stages = [0] * len(graph.nodes)
        nodes_by_stage = defaultdict(list)

        def get_ready_stage(producers: list[int]) -> int:
            return max((ready_stages[index] for index in producers), default=0)

        for index in sorted(live_nodes):
            ready_stages[index] = get_ready_stage(self._producers[index])
            if graph.nodes[index].op not in SOURCE_OPS and (index in self._stored_nodes or index in materialized_nodes):
                nodes_by_stage[ready_stages[index]].append(index)
                ready_stages[index] += 1
        last_computed_in: dict[int, ElementwiseStep] = {}
        for stage in range(max(ready_stages, default=0) + 1):
            step = ElementwiseStep([], set())
            self.steps.append(step)
            for name, ids in graph.outputs.items():
                if get_ready_stage(graph.find_producers([ids])) == stage:
                    self._add_store(step, ids, self.outputs[name][: len(ids)])
            for index in nodes_by_stage[stage]:
                if index not in materialized_nodes:
                    self._add_contraction(step, index)
            for term in gradient_terms:
                if get_ready_stage(graph.find_producers(term.operands)) == stage:
                    operands = tuple(self._locate_operand(step, ids) for ids in term.operands)
                    self.steps.append(ContractionStep(WEIGHT_GRADIENT, operands, term.offsets))
            for index in materialized_nodes.intersection(nodes_by_stage[stage]):
                self._materialize_node(step, index)
            self._select_computed_nodes(step, last_computed_in)

    def _find_live_nodes(self, gradient_terms: list[GradientTerm]) -> set[int]:
        roots = [*self.graph.outputs.values(), *(*term.operands for term in gradient_terms)]
        live_nodes = set(self.graph.find_producers(roots))
        for index in reversed(range(len(self.graph.nodes))):
            if index in live_nodes:
                live_nodes.update(self._producers[index])
        return live_nodes

    def _find_chained_sigmoids(self, live_nodes: set[int]) -> set[int]:
        """Return the sigmoids that feed another sigmoid. In one loop, the dependency chain would stall the pipeline."""
        nodes = self.graph.nodes
        nearest_sigmoids = defaultdict[int, set[int]](set)
        chained_sigmoids = set[int]()
        for index in sorted(index for index in live_nodes if nodes[index].is_elementwise):
            nearest_sigmoids[index] = {*nearest_sigmoids[producer] for producer in self._producers[index]}
            if nodes[index].op == "logistic":
                chained_sigmoids = chained_sigmoids | nearest_sigmoids[index]
                nearest_sigmoids[index] = {index}
        return chained_sigmoids

    def _add_contraction(self, step: ElementwiseStep, node_index: int) -> None:
        node = self.graph.nodes[node_index]
        is_reduction = node.op in REDUCTION_OPS
        operands = tuple(self._locate_operand(step, ids[None] if is_reduction else ids) for ids in node.operands)
        rows = self._allocate_rows(node.size)
        self.addresses[self.graph.get_node_ids(node_index)] = rows
        output = rows.reshape((1, -1, 1) if is_reduction else node.dot_shape)
        self.steps.append(ContractionStep(node.op, operands, output))

    def _locate_operand(self, step: ElementwiseStep, ids: Int64Array) -> ScheduledOperand:
        """Return existing strided addresses of `ids`. If there are none, make `step` store a contiguous copy."""
        is_weight = [self.graph.nodes[index].op == "weight" for index in self.graph.find_producers([ids])]
        has_constants = ids.min() < 0
        if not has_constants and all(is_weight) and is_separable(self.addresses[ids]):
            return ScheduledOperand(self.addresses[ids], is_weight=True)
        candidates = [] if has_constants or any(is_weight) else [self.addresses[ids]]
        candidates += [np.append(rows, NULL_INDEX)[find_sorted(copied_ids, ids)] for copied_ids, rows in self._copies]
        for rows in candidates:
            first_block, last_block = np.searchsorted(self._block_bounds, [rows.min(), rows.max()], "right")
            if rows.min() >= 0 and first_block == last_block and is_affine(rows):
                return ScheduledOperand(rows)
        rows = self._allocate_rows(ids.size)
        self._add_store(step, ids.ravel(), rows)
        return ScheduledOperand(rows.reshape(ids.shape))

    def _add_store(self, step: ElementwiseStep, ids: Int64Array, rows: Int64Array) -> None:
        step.stores.append((ids, rows))
        distinct_ids, first_indices = np.unique(ids, return_index=True)
        self._copies.append((distinct_ids, rows[first_indices]))
        unassigned = np.flatnonzero(ids >= 0)
        addresses = self.addresses[ids[unassigned]]
        is_unassigned = addresses == NULL_INDEX
        unassigned = unassigned[is_unassigned]
        self.addresses[ids[unassigned]] = rows[unassigned]

    def _materialize_node(self, step: ElementwiseStep, node_index: int) -> None:
        ids = self.graph.get_node_ids(node_index)
        is_unassigned = self.addresses[ids] == NULL_INDEX
        if len(unassigned_ids := ids[is_unassigned]):
            self._add_store(step, unassigned_ids, self._allocate_rows(len(unassigned_ids)))

    def _select_computed_nodes(self, step: ElementwiseStep, last_computed_in: dict[int, ElementwiseStep]) -> None:
        """Fill `step.computed_nodes`. An expensive node that an earlier step computed is stored by that step."""
        graph = self.graph
        stack = graph.find_producers(ids for ids, _ in step.stores)
        while stack:
            if (index := stack.pop()) in self._stored_nodes or index in step.computed_nodes:
                continue
            if index in last_computed_in and graph.nodes[index].op in EXPENSIVE_OPS:
                # The node's current rows may belong to `step`, which has not written them yet.
                self.addresses[graph.get_node_ids(index)] = NULL_INDEX
                self._materialize_node(last_computed_in[index], index)
                self._stored_nodes.add(index)
            else:
                step.computed_nodes.add(index)
                stack += self._producers[index]
        last_computed_in |= dict.fromkeys(step.computed_nodes, step)
        self._stored_nodes |= {
            index for index in step.computed_nodes if (self.addresses[graph.get_node_ids(index)] != NULL_INDEX).all()
        }

    def _allocate_rows(self, row_count: int) -> Int64Array:
        self._block_bounds.append(self._block_bounds[-1] + row_count)
        return np.arange(*self._block_bounds[-2:])

    def _get_accessed_rows(self, step: ElementwiseStep | ContractionStep) -> Iterator[Int64Array]:
        if isinstance(step, ContractionStep):
            yield from (operand.addresses for operand in step.operands if not operand.is_weight)
            if step.op != WEIGHT_GRADIENT:
                yield step.output
            return
        yield from (rows for _, rows in step.stores)
        read_nodes = {*self._producers[index] for index in step.computed_nodes}
        read_nodes.update(self.graph.find_producers(ids for ids, _ in step.stores))
        for index in read_nodes - step.computed_nodes:
            if self.graph.nodes[index].op != "weight":
                yield self.addresses[self.graph.get_node_ids(index)]

    def _assign_physical_rows(self, pinned_block_count: int) -> Int64Array:
        """Allocate each block of virtual rows first-fit over its live range, which keeps the tile small."""
        bounds = self._block_bounds
        sizes = np.diff(bounds)
        first_use: dict[int, int] = {}
        last_use: dict[int, int] = {}
        for step_index, step in enumerate(self.steps):
            for rows in self._get_accessed_rows(step):
                for block in (np.unique(np.searchsorted(bounds, rows, "right")) - 1).tolist():
                    first_use.setdefault(block, step_index)
                    last_use[block] = step_index
        starts = np.array(bounds[:-1], np.int64)
        live_blocks: list[int] = []
        for block in sorted((block for block in first_use if block >= pinned_block_count), key=first_use.__getitem__):
            live_blocks = [live_block for live_block in live_blocks if last_use[live_block] >= first_use[block]]
            start = bounds[pinned_block_count]
            for live_block in sorted(live_blocks, key=starts.__getitem__):
                if starts[live_block] < start + sizes[block]:
                    start = max(start, int(starts[live_block] + sizes[live_block]))
            starts[block] = start
            live_blocks.append(block)
        return np.repeat(starts - bounds[:-1], sizes) + np.arange(bounds[-1])


def find_broadcast_producers(graph: Graph, node_index: int) -> Iterator[int]:
    """Yield the elementwise nodes whose results the elementwise node at `node_index` reads more than once."""
    if not graph.nodes[node_index].is_elementwise:
        return
    for ids in graph.nodes[node_index].operands:
        distinct_ids, counts = np.unique(ids, return_counts=True)
        producers = graph.find_producers([distinct_ids[counts > 1]])
        yield from (index for index in producers if graph.nodes[index].is_elementwise)
