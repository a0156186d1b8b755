"""Matrix products on the tiles of a GPU work group. Each thread computes a block of results in registers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attrs import frozen

from tinymesh.fold.common.array_ops import Int64Array
from tinymesh.shell.compiler.contraction_axes import split_dot_axes, split_gradient_axes
from tinymesh.shell.compiler.kernel_builder import ROW_ALIGNMENT, WARP_SIZE
from tinymesh.shell.compiler.kernel_values import Accumulator, Index, Value
from tinymesh.shell.compiler.loops import iterate_rows
from tinymesh.shell.compiler.thread_block import ThreadBlock, look_up_row, unravel_index
from tinymesh.shell.compiler.tiles import TensorView, Tile, WeightBuffer

MAX_DOT_ACCUMULATORS = 32
MAX_DOT_COLUMNS = 4
MAX_GRADIENT_BLOCK_SIZE = 8
LOAD_COST = 4
"""The cost of one load instruction, relative to a multiply-add."""

MIN_ACTIVE_WARPS = 4
"""A multiprocessor issues instructions of this many warps at once, so using fewer saves no time."""


def find_divisors(count: int, max_divisor: int) -> list[int]:
    """Return the divisors of `count` up to `max_divisor`."""
    return [divisor for divisor in range(1, max_divisor + 1) if count % divisor == 0]


def estimate_warp_count(item_count: int, thread_count: int) -> int:
    """Return the number of warp executions, including idle issue slots, that `item_count` items take."""
    return max(math.ceil(item_count / WARP_SIZE), math.ceil(item_count / thread_count) * MIN_ACTIVE_WARPS)


def look_up_block(table: Int64Array, block_index: Index, block_size: int) -> list[list[Index]]:
    """Return `block_size` rows of `table`. They are strided, so that consecutive blocks start at consecutive rows."""
    block_count = len(table) // block_size
    return [look_up_row(table, block_index + position * block_count) for position in range(block_size)]


class DotPlan(NamedTuple):
    """Each item is `column_count` columns by `lane_count` lanes. If `is_resident`, weights stay in registers."""

    column_count: int
    lane_count: int
    is_resident: bool


class DotAddresses(NamedTuple):
    """The addresses of one item: of its `left` row, and of the `right` row, output and bias of each column."""

    first_lane: Index
    left: Index
    right: list[Index]
    outputs: list[Index]
    biases: list[Index]


class BlockDot:
    """Implements `Backend.emit_dot`. Each sum runs over its terms in order, so results do not depend on the plan."""

    def __init__(
        self, block: ThreadBlock, output_rows: Int64Array, left: TensorView, right: TensorView, bias: TensorView | None
    ) -> None:
        self._block = block
        self._axes = split_dot_axes(output_rows, left, right, bias)
        self._bias = bias
        self._plan = min(self._enumerate_plans(), key=self._estimate_cost)

    def emit_product(self, tile: Tile) -> None:
        """Compute the product into `tile`."""
        block = self._block
        plan = self._plan
        resident_weights = self._load_resident_weights() if plan.is_resident else None
        for item in block.iterate_items(math.prod(self._get_item_shape(plan))):
            addresses = self._locate_item(item)
            accumulators = [self._create_accumulators(address, addresses.first_lane) for address in addresses.biases]
            for left_term, factors in self._iterate_terms(addresses, resident_weights):
                values = block.load_lanes(
                    self._axes.left, addresses.left + left_term, addresses.first_lane, plan.lane_count
                )
                for column_accumulators, column_factors in zip(accumulators, factors, strict=True):
                    for accumulator, value, factor in zip(column_accumulators, values, column_factors, strict=True):
                        accumulator.add_value(value * factor)
            for row, column_accumulators in zip(addresses.outputs, accumulators, strict=True):
                sums = [accumulator.get_value() for accumulator in column_accumulators]
                block.store_lanes(tile, row, addresses.first_lane, sums)

    def _enumerate_plans(self) -> Iterator[DotPlan]:
        block = self._block
        free_count = block.resident.free_weight_count if block.resident else 0
        for column_count in find_divisors(len(self._axes.columns), MAX_DOT_COLUMNS):
            for lane_count in find_divisors(block.lane_count, MAX_DOT_ACCUMULATORS // column_count):
                plan = DotPlan(column_count, lane_count, is_resident=False)
                is_single_pass = math.prod(self._get_item_shape(plan)) <= block.thread_count
                fits_registers = column_count * len(self._axes.terms) <= free_count
                yield plan._replace(is_resident=self._axes.right.is_weight and is_single_pass and fits_registers)

    def _estimate_cost(self, plan: DotPlan) -> int:
        """Return the approximate instruction cost of one term of all items."""
        vector_count = math.ceil(plan.lane_count / ROW_ALIGNMENT)
        if plan.is_resident:
            loads_per_column = 0
        elif not self._axes.right.is_weight:
            loads_per_column = vector_count
        elif len(self._axes.columns) > 1 and self._axes.columns[1, 0] != 1:
            # The load is not coalesced: a warp reads one cache line for each of its columns.
            loads_per_column = WARP_SIZE * plan.lane_count // self._block.lane_count
        else:
            loads_per_column = 1
        load_count = vector_count + plan.column_count * loads_per_column
        warp_count = estimate_warp_count(math.prod(self._get_item_shape(plan)), self._block.thread_count)
        return warp_count * (plan.column_count * plan.lane_count + LOAD_COST * load_count)

    def _get_item_shape(self, plan: DotPlan) -> tuple[int, int, int, int]:
        lane_group_count = self._block.lane_count // plan.lane_count
        return (
            len(self._axes.groups),
            len(self._axes.rows),
            len(self._axes.columns) // plan.column_count,
            lane_group_count,
        )

    def _locate_item(self, item: Value) -> DotAddresses:
        group, row, column_block, lane_group = unravel_index(item, self._get_item_shape(self._plan))
        left_base, right_base, output_base, bias_base = look_up_row(self._axes.groups, group)
        left_row, output_row, bias_row = look_up_row(self._axes.rows, row)
        columns = look_up_block(self._axes.columns, column_block, self._plan.column_count)
        return DotAddresses(
            lane_group * self._plan.lane_count,
            left_base + left_row,
            [right_base + offset for offset, _, _ in columns],
            [output_base + output_row + offset for _, offset, _ in columns],
            [bias_base + bias_row + offset for _, _, offset in columns],
        )

    def _load_resident_weights(self) -> list[list[list[Value]]]:
        """Load the thread's weights before the resident loop, and return their `[terms, columns, lanes]`."""
        block = self._block
        assert block.resident is not None
        block.resident.free_weight_count -= self._plan.column_count * len(self._axes.terms)
        with block.builder.insert_at(block.resident.entry):
            addresses = self._locate_item(block.get_next_item(math.prod(self._get_item_shape(self._plan))))
            return [self._load_factors(addresses, right_term) for right_term in self._axes.terms[:, 1].tolist()]

    def _load_factors(self, addresses: DotAddresses, right_term: Index) -> list[list[Value]]:
        return [
            self._block.load_lanes(self._axes.right, address + right_term, addresses.first_lane, self._plan.lane_count)
            for address in addresses.right
        ]

    def _iterate_terms(
        self, addresses: DotAddresses, resident_weights: list[list[list[Value]]] | None
    ) -> Iterator[tuple[Index, list[list[Value]]]]:
        """Yield the left offset and the right factors of each term: unrolled if resident, and otherwise in a loop."""
        if resident_weights is not None:
            yield from zip(self._axes.terms[:, 0].tolist(), resident_weights, strict=True)
            return
        for left_term, right_term in iterate_rows(self._block.builder, self._axes.terms):
            yield left_term, self._load_factors(addresses, right_term)

    def _create_accumulators(self, bias_address: Index, first_lane: Index) -> list[Accumulator]:
        lane_count = self._plan.lane_count
        if self._bias is None:
            return Accumulator.create_zeros(self._block.builder, 1, lane_count)
        return [Accumulator(bias) for bias in self._block.load_lanes(self._bias, bias_address, first_lane, lane_count)]


@frozen
class GradientAddresses:
    """The addresses of one item: its rows of both operands, and the gradient offset of each pair of them."""

    left: list[Index]
    right: list[Index]
    outputs: list[Index]


class BlockWeightGradient:
    """Implements `Backend.accumulate_weight_gradient`. One thread sums all lanes of a weight, in lane order."""

    def __init__(self, block: ThreadBlock, offsets: Int64Array, operands: Sequence[TensorView]) -> None:
        self._block = block
        self._axes = split_gradient_axes(offsets, operands)
        self._is_sum = len(operands) == 1
        block_sizes = (
            find_divisors(len(axis), MAX_GRADIENT_BLOCK_SIZE) for axis in (self._axes.rows, self._axes.columns)
        )
        self._block_shape = min(itertools.product(*block_sizes), key=self._estimate_cost)

    def emit_accumulation(self, weights: WeightBuffer) -> None:
        """Add to the gradient in `weights`: after the resident loop if the sums fit in registers, else immediately."""
        block = self._block
        item_count = math.prod(self._get_item_shape(self._block_shape))
        sum_count = math.prod(self._block_shape)
        resident = block.resident
        if resident is None or item_count > block.thread_count or sum_count > resident.free_gradient_count:
            for item in block.iterate_items(item_count):
                accumulators = Accumulator.create_zeros(block.builder, 1, sum_count)
                self._accumulate_item(item, accumulators)
                self._flush_item(item, accumulators, weights)
            return
        resident.free_gradient_count -= sum_count
        first_thread = block.next_thread
        with block.builder.insert_at(resident.entry):
            resident_accumulators = Accumulator.create_zeros(block.builder, 1, sum_count)
        for item in block.iterate_items(item_count):
            self._accumulate_item(item, resident_accumulators)

        def flush_accumulators() -> None:
            for item in block.iterate_items(item_count, first_thread):
                self._flush_item(item, resident_accumulators, weights)

        resident.epilogues.append(flush_accumulators)

    def _estimate_cost(self, block_shape: tuple[int, ...]) -> int:
        """Return the approximate instruction cost of four lanes of one term of all items."""
        item_count = math.prod(self._get_item_shape(block_shape))
        cost_per_warp = ROW_ALIGNMENT * math.prod(block_shape) + LOAD_COST * sum(block_shape)
        return estimate_warp_count(item_count, self._block.thread_count) * cost_per_warp

    def _get_item_shape(self, block_shape: tuple[int, ...]) -> tuple[int, int, int]:
        return len(self._axes.groups), len(self._axes.rows) // block_shape[0], len(self._axes.columns) // block_shape[1]

    def _locate_item(self, item: Value) -> GradientAddresses:
        group, row_block, column_block = unravel_index(item, self._get_item_shape(self._block_shape))
        left_base, right_base, output_base = look_up_row(self._axes.groups, group)
        rows = look_up_block(self._axes.rows, row_block, self._block_shape[0])
        columns = look_up_block(self._axes.columns, column_block, self._block_shape[1])
        return GradientAddresses(
            [left_base + offset for offset, _ in rows],
            [right_base + offset for offset, _ in columns],
            [output_base + row + column for _, column in columns for _, row in rows],
        )

    def _accumulate_item(self, item: Value, accumulators: list[Accumulator]) -> None:
        block = self._block
        addresses = self._locate_item(item)

        def load_left_quad(address: Index, first_lane: Index) -> Sequence[Value | int]:
            if self._is_sum:
                return [1] * ROW_ALIGNMENT
            return block.load_lanes(self._axes.left, address, first_lane, ROW_ALIGNMENT)

        for left_term, right_term in iterate_rows(block.builder, self._axes.terms):
            with block.builder.emit_loop(block.lane_count // ROW_ALIGNMENT) as quad_index:
                first_lane = quad_index * ROW_ALIGNMENT
                left_quads = [load_left_quad(address + left_term, first_lane) for address in addresses.left]
                columns = itertools.batched(accumulators, len(left_quads), strict=True)
                for address, column_accumulators in zip(addresses.right, columns, strict=True):
                    right_quad = block.load_lanes(self._axes.right, address + right_term, first_lane, ROW_ALIGNMENT)
                    for accumulator, left_quad in zip(column_accumulators, left_quads, strict=True):
                        for value, factor in zip(right_quad, left_quad, strict=True):
                            accumulator.add_value(value * factor)

    def _flush_item(self, item: Value, accumulators: list[Accumulator], weights: WeightBuffer) -> None:
        assert weights.gradients is not None
        offsets = [weights.shard_offset + weights.offset + offset for offset in self._locate_item(item).outputs]
        # All loads come before the first store, so that their latencies overlap.
        previous_values = [weights.gradients.load(offset) for offset in offsets]
        for offset, previous, accumulator in zip(offsets, previous_values, accumulators, strict=True):
            weights.gradients.store(offset, previous + accumulator.get_value())
